"""Compiles the kernels with PyTorch's own NVRTC, for GPUs that need not be there."""

import ctypes
import functools
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torchvision
from torch import nn

from fusedconv import freeze, fuse
from fusedconv.activations import KINDS, RELU, parse_activation
from fusedconv.backends.cuda import foresight
from fusedconv.backends.cuda.jit import compiler, nvrtc
from fusedconv.backends.cuda.jit.launch import Gpu, Launcher
from fusedconv.backends.cuda.jit.structs import PointerField, TensorMap, leaves
from fusedconv.backends.cuda.kernels import batch_norm, epilogue, filtered, pointwise, resample
from fusedconv.backends.cuda.kernels.channel_pass import Extent
from fusedconv.backends.cuda.kernels.hopper import candidates
from fusedconv.backends.cuda.kernels.hopper.launches import Convolution
from fusedconv.backends.problem import Axis, ConvProblem, Resampling
from fusedconv.graph.expression import FORMULAS, NUMBER, OPERAND, Builder, Symbol
from fusedconv.graph.layout import dense_strides
from fusedconv.graph.ops import LiveNorm, Pointwise
from fusedconv.graph.values import TensorSpec
from fusedconv.ops.filtered_lrelu_checks import check_filtered_lrelu
from tests.helpers import BFLOAT, DOUBLE, DTYPES, FLOAT, HALF

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")

C_TYPES = {
    ctypes.c_bool: "bool",
    ctypes.c_uint32: "unsigned",
    ctypes.c_int64: "long long",
    ctypes.c_float: "float",
    ctypes.c_double: "double",
    TensorMap: "hopper::Tiles",
}
CHECKS = """
template <class P> P parameters_of(void (*)(P));
template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T*> = true;
template <class T> constexpr bool is_int = is_same_v<T, int> || is_same_v<T, DType>;
template <class T> T value_of(const T&);
"""


def layout_checks(launch):
    """C++ that compiles only if each field has the name, place and type that Python gives it."""
    kind = type(launch.parameters)
    lines = [CHECKS, f"using Given = decltype(parameters_of(&{launch.variant.kernel}));"]
    lines += ["extern Given given;", f"static_assert(sizeof(Given) == {ctypes.sizeof(kind)});"]
    for path, offset, leaf in leaves(kind):
        found = f"decltype(value_of(given{path}))"
        test = {PointerField: f"is_pointer<{found}>", ctypes.c_int32: f"is_int<{found}>"}.get(leaf)
        test = test or f"is_same_v<{found}, {C_TYPES[leaf]}>"
        place = f"(size_t)__INTADDR__(&(*(Given*)0){path}) == {offset}"
        lines.append(f'static_assert({test} && {place}, "{path}");')
    return "\n".join(lines)


def compiled(launch, gpu):
    checked = launch.variant._replace(emitted=launch.variant.emitted + layout_checks(launch))
    return compiler.compile_variant(checked, gpu.capability, "--ptxas-options=-v")


def spilled_bytes(binary):
    return sum(map(int, re.search(r"(\d+) bytes spill stores, (\d+) bytes", binary.log).groups()))


def assert_all_compile(found, gpu):
    """Returns the kernels' names."""
    launches = {}
    for each in found:
        if isinstance(each, Convolution):
            each = each.launch()
        for launch in each.launches if isinstance(each, Launcher) else [each]:
            launches[launch.variant] = launch
    with ThreadPoolExecutor(4) as pool:
        binaries = list(pool.map(functools.partial(compiled, gpu=gpu), launches.values()))
    for variant, binary in zip(launches, binaries, strict=True):
        assert binary.image.startswith(b"\x7fELF")
        if variant.header.startswith("hopper/"):
            assert spilled_bytes(binary) == 0, variant.kernel
            assert "serialized" not in binary.log, binary.log
        if variant.header.startswith("filtered_lrelu/") and gpu.capability == compiler.HOPPER:
            # A few words that a tile reads once, for a third block's sake, and never an array.
            assert int(re.search(r"(\d+) bytes stack", binary.log)[1]) <= 24, variant.kernel
    return {re.search(r"\w+_kernel", variant.kernel)[0] for variant in launches}


@pytest.fixture(params=["oldest", "Hopper", "newest"])
def gpu(request):
    newest = divmod(nvrtc.architectures()[-1], 10)
    named = {"oldest": compiler.OLDEST, "Hopper": compiler.HOPPER, "newest": newest}
    return Gpu(0, named[request.param], 132)


def small_resnet():
    return torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [2, 2, 2, 1])


def small_efficientnet():
    return nn.Sequential(*torchvision.models.efficientnet_b0().features[:3])


def small_convnext():
    return nn.Sequential(*torchvision.models.convnext_tiny().features[:2])


@functools.cache
def graphs_of(network, dtype, trains):
    """What the runtime shows to the foresight, as a CPU runs this network."""
    shown, model, x = [], network(), torch.randn(2, 3, 32, 32)

    def show(tune, graph, *joinable):
        shown.append((replace(graph, nodes=[*graph.nodes]), *map(list, joinable)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(foresight, "start_compiling", show)
        if trains:
            with torch.autocast("cpu", dtype):
                fuse(model)(x)
        else:
            freeze(model, dtype)(x)
    return shown


TENSOR_CORES = {f"{kind}_conv_kernel" for kind in ("wide", "cluster", "halo", "stem")}
FOLDING = {"sample_weights_kernel", "fold_weights_kernel"}
TRAINING = {"columns_kernel", "totals_kernel", "epilogue_kernel", "weight_copy_kernel"}


@pytest.mark.parametrize(
    "network, dtype, trains, expected",
    [
        (small_resnet, HALF, False, {*FOLDING, "max_pool_kernel", "pad_channels_kernel"}),
        (small_resnet, BFLOAT, True, {*TRAINING, "max_pool_grad_kernel"}),
        (small_efficientnet, BFLOAT, False, {*FOLDING, "pointwise_kernel"}),
        (small_efficientnet, HALF, True, {*TRAINING, "pointwise_kernel"}),
        (small_convnext, FLOAT, False, {*FOLDING, "epilogue_kernel"}),
    ],
)
def test_a_networks_kernels_compile(gpu, network, dtype, trains, expected):
    found = [
        each
        for graph, *joinable in graphs_of(network, dtype, trains)
        for each in foresight.launches_of_graph(gpu, graph, True, *joinable)
    ]
    names = assert_all_compile(found, gpu)
    assert names >= expected
    if trains and gpu.capability == compiler.HOPPER:
        kernels = [x.variant.kernel for each in found for x in getattr(each, "launches", ())]
        assert any("general_conv" in name and "Unstored" in name for name in kernels)
    if network is small_resnet:
        assert names & TENSOR_CORES == (TENSOR_CORES if gpu.capability == (9, 0) else set())


def image(*shape, dtype, channels_last=True):
    return TensorSpec(shape, dense_strides(shape, channels_last), dtype, torch.device("cpu"))


@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
def test_the_wide_kernels_forms_for_large_layers_do_not_spill(dtype):
    gpu, x = Gpu(0, compiler.HOPPER, 132), image(64, 256, 28, 28, dtype=dtype)
    given, geometry = (x, image(256, 256, 3, 3, dtype=dtype), None), ((1, 1), (1, 1), (1, 1), 1)
    problems = [
        ConvProblem(*given, None, None, mask, *geometry, RELU, dtype, x.shape, True, **options)
        for mask, options in ((None, {}), (x, {}), (None, {"feeds_norm": True}))
    ]
    found = [Convolution(gpu, p, c) for p in problems for c in candidates.choices(gpu, p)]
    forms = {each.variant.kernel.rpartition("::")[2] for each in found}
    assert forms == {"kPlain>", "kLate>", "kScaled>", "kSummed>"}
    assert_all_compile(found, gpu)


def test_each_activation_compiles_forward_and_backward(gpu):
    extents = Extent(4096, 8, 1), Extent(4096, 8, 256), Extent(693, 7, 33)
    cases = zip(KINDS, itertools.cycle(DTYPES), itertools.cycle(extents))
    found = []
    for kind, dtype, extent in cases:
        described = gpu, dtype, extent, parse_activation(kind.name, None, None, 1.0)
        found.append(epilogue.forward(*described, (dtype, None, None, None), True))
        found.append(epilogue.activation_gradient(*described, dtype, dtype, True)[0])
    found.append(epilogue.forward(gpu, HALF, Extent(48, 3, 1), RELU, (HALF, *[None] * 3), True))
    found.append(epilogue.gradient(gpu, HALF, extents[1], torch.bool, FLOAT, HALF, False)[0])
    x = image(2, 4, 16, 16, dtype=DOUBLE, channels_last=False)
    found.append(batch_norm.forward_launcher(gpu, x, LiveNorm(0.1, 1e-5), 4, True, True, True)[0])
    assert assert_all_compile(found, gpu) >= {"epilogue_kernel", "runs_kernel", "columns_kernel"}


@pytest.mark.parametrize("dtype, precision", [(BFLOAT, FLOAT), (DOUBLE, DOUBLE)])
def test_each_formula_and_each_kind_of_operand_compiles(gpu, dtype, precision):
    builder, y = Builder(), image(2**12, 2**10, 31, 33, dtype=dtype, channels_last=False)
    last, others = Symbol(OPERAND, 0), (Symbol(OPERAND, 1), Symbol(OPERAND, 2), Symbol(NUMBER, 0))
    for name in FORMULAS:
        last = builder(name, last, *others, 0.5)
    operands = y, image(*y.shape, dtype=torch.bool), image(1, 1, 1, 1, dtype=HALF)
    op = Pointwise(builder.expression(last), (1.0,), precision)
    launcher = pointwise.launcher_for(gpu, op, operands, (y,), (True, False, True))
    assert assert_all_compile([launcher], gpu) == {"pointwise_kernel"}


def test_each_upfirdn2d_kernel_compiles(gpu):
    found = []
    for dtype, channels, up, down, taps, separable in [
        (HALF, 1, 1, 1, 4, False),
        (BFLOAT, 3, 2, 1, 4, False),
        (FLOAT, 8, 1, 2, 12, True),
        (HALF, 1, 4, 1, 24, True),
        (DOUBLE, 8, 3, 2, 5, False),
        (BFLOAT, 8, 1, 1, 200, False),
    ]:
        axis = Axis(256, (256 * up - taps) // down + 1, up, down, 0, taps)
        x = image(2, channels, 256, 256, dtype=dtype, channels_last=channels > 1)
        found.append(resample.launch_for(x, separable, Resampling(axis, axis, False, 1.0), True))
    kinds = "streaming", "tiled", "general"
    assert assert_all_compile(found, gpu) == {f"upfirdn2d_{kind}_kernel" for kind in kinds}


@pytest.mark.parametrize(
    "dtype, up, fd, channels_last",
    [(HALF, 2, (12,), False), (BFLOAT, 4, (12, 12), False), (FLOAT, 4, (12,), True)],
)
def test_filtered_lrelu_compiles_forward_and_backward(gpu, dtype, up, fd, channels_last):
    x = image(2, 8, 64, 64, dtype=dtype, channels_last=channels_last)
    tensors = x.empty(), torch.ones(6 * up), torch.ones(fd), None
    problem = check_filtered_lrelu(tensors, (up, 2, 9, 1.0, 0.2, 256, False, "cuda"), cache=False)
    y = image(2, 8, *[problem.down.rows.out] * 2, dtype=dtype, channels_last=channels_last)
    separable, is_hopper = (True, len(fd) == 1), gpu.capability == compiler.HOPPER
    modes = [filtered.WRITES_SLOPES] + [filtered.NO_SLOPES] * is_hopper
    found = [filtered.launch_for(gpu, x, separable, False, problem, mode) for mode in modes]
    backward = y, separable[::-1], False, problem.transposed(), filtered.READS_SLOPES
    found.append(filtered.launch_for(gpu, *backward))
    assert assert_all_compile(found, gpu) == {"filtered_lrelu_kernel"}
    has_tensor_cores = dtype != FLOAT and gpu.capability != compiler.OLDEST
    assert all(("TensorCores" in each.variant.kernel) == has_tensor_cores for each in found)


def test_a_field_in_the_wrong_place_does_not_compile():
    gpu = Gpu(0, compiler.HOPPER, 132)
    launcher = epilogue.forward(gpu, HALF, Extent(64, 8, 1), RELU, (None,) * 4, True)
    (launch,) = launcher.launches
    first, second, third, *others = type(launch.parameters)._fields_
    swapped = type("Swapped", (ctypes.Structure,), {"_fields_": [first, third, second, *others]})
    with pytest.raises(nvrtc.CompileError, match=r"static assertion failed with \"\.count"):
        compiled(launch._replace(parameters=swapped()), gpu)


def test_a_gpu_that_is_newer_than_the_compiler_gets_ptx():
    variant = compiler.Variant("fold.cuh", "fold_weights_kernel")
    assert b".target sm_" in compiler.compile_variant(variant, (99, 0)).image
