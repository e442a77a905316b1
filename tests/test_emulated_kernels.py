"""Each family of kernels on the emulator, against float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fusedconv.activations import parse_activation
from fusedconv.backends.cuda.choice import CLUSTER, HALO, POOL, STEM, WIDE, Choice
from fusedconv.backends.cuda.jit.launch import Launcher
from fusedconv.backends.cuda.kernels import elementwise, images, resample, weights
from fusedconv.backends.cuda.kernels.folder import NativeFolder
from fusedconv.backends.cuda.kernels.hopper.runner import HopperRunner
from fusedconv.backends.folder import FoldJob
from fusedconv.graph import ops
from fusedconv.graph.expression import FORMULAS, OPERAND, Builder, Symbol
from fusedconv.graph.layout import mirrored_spec
from fusedconv.graph.values import describe
from fusedconv.ops.upfirdn2d_checks import check_upfirdn2d
from tests import oracle, test_batch_norm, test_pointwise
from tests.emulator import emulating
from tests.helpers import (
    BFLOAT,
    DOUBLE,
    FLOAT,
    HALF,
    NCHW,
    NHWC,
    assert_close,
    misaligned,
    noise,
    poisoned_outputs,
    run_node,
)
from tests.test_hopper import problem_of, spoil

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")


@pytest.fixture(params=["forward", "reverse"])
def emulation(request):
    with emulating(reverse=request.param == "reverse") as emulation, poisoned_outputs():
        yield emulation
    assert emulation.launched


@pytest.mark.parametrize("dtype", [HALF, FLOAT, DOUBLE])
def test_each_formula(emulation, dtype):
    precision = torch.promote_types(dtype, FLOAT)
    for name in sorted(FORMULAS.keys() - test_pointwise.ROUNDINGS):
        expression, count = test_pointwise.expression_of(name)
        operands = test_pointwise.grid(count, dtype=dtype)
        op = ops.Pointwise(expression, test_pointwise.NUMBERS, precision)
        (y,) = run_node(op, operands, operands[:1])
        test_pointwise.assert_same_as_pytorch(name, y, operands, dtype)


@pytest.mark.parametrize("dtype", [FLOAT, DOUBLE])
def test_the_long_way_to_a_large_numbers_sine(emulation, dtype):
    """It takes a table, local memory and carries, and in float64 a function that is called."""
    builder, x = Builder(), noise(70, dtype=dtype, scale=1e15)
    op = ops.Pointwise(builder.expression(builder("sin", Symbol(OPERAND, 0))), (), dtype)
    assert_close(run_node(op, [x], [x])[0], x.double().sin())


def test_strided_and_broadcast_operands(emulation):
    builder, (a, b, c) = Builder(), (Symbol(OPERAND, i) for i in range(3))
    op = ops.Pointwise(builder.expression(builder("where", a, b, c)), (), FLOAT)
    x, row = noise(3, 5, 7, 18, dtype=BFLOAT)[..., ::2], noise(5, 1, 9, dtype=BFLOAT)
    mask = misaligned(noise(3, 5, 7, 9) > 0)
    assert torch.equal(run_node(op, [mask, x, row], [x.contiguous()])[0], x.where(mask, row))


@pytest.mark.parametrize(
    "capability, dtype, layout, act",
    [
        ((9, 0), HALF, NHWC, "relu"),
        ((7, 5), BFLOAT, NCHW, "leaky_relu"),
        ((8, 6), FLOAT, NCHW, "swish"),
        ((12, 0), DOUBLE, NHWC, "gelu"),
    ],
)
def test_the_epilogue_and_the_activations_gradient(emulation, capability, dtype, layout, act):
    x, dy = noise(4, 24, 9, 7, dtype=dtype, layout=layout).chunk(2)
    bias, activation = noise(24, dtype=dtype), parse_activation(act, None, 1.5, None)
    leaves = [t.to(DOUBLE, copy=True).requires_grad_() for t in (x, bias)]
    expected = oracle.bias_act(*leaves, act=act, gain=1.5)
    y, dx, is_smooth = torch.empty_like(x), torch.empty_like(x), activation.kind.smooth
    slopes = torch.empty(ops.slopes_size(x.numel(), dtype, activation), dtype=torch.uint8)
    with emulating(capability, emulation.reverse) as other:
        elementwise.epilogue(x, y, activation, 1, bias, slopes=None if is_smooth else slopes)
        saved = (x, bias) if is_smooth else (slopes, None)
        db = elementwise.activation_grad(dy, dx, *saved, activation, 1, True)
    emulation.launched += other.launched
    gradients = torch.autograd.grad(expected, leaves, dy.double())
    for ours, right in zip((y, dx, db), (expected, *gradients), strict=True):
        assert_close(ours, right, dtype)


@pytest.mark.parametrize(
    "shape, layout, dtype",
    [((4, 16, 14, 14), NHWC, BFLOAT), ((3, 5, 47, 51), NCHW, FLOAT), ((2, 37, 3, 5), NHWC, HALF)],
)
def test_a_live_norm(emulation, shape, layout, dtype):
    test_batch_norm.test_values_gradients_and_running_statistics(
        "cpu", shape, layout, dtype, "relu"
    )


@pytest.mark.parametrize("dtype, act", [(BFLOAT, "swish"), (HALF, "gelu"), (FLOAT, "hardswish")])
def test_batch_norm_with_a_smooth_activation(emulation, dtype, act):
    test_batch_norm.test_a_smooth_activations_input_follows_from_x("cpu", NHWC, dtype, act)


@pytest.mark.parametrize("dtype", [HALF, FLOAT])
def test_max_pool_and_its_gradient(emulation, dtype):
    x = noise(2, 16, 9, 12, dtype=dtype, layout=NHWC)
    expected = F.max_pool2d(leaf := x.double().requires_grad_(), 3, 2, 1)
    dy = torch.randn_like(expected, dtype=dtype)
    taps = torch.empty_like(dy, dtype=torch.uint8)
    assert torch.equal(images.max_pool(x, ops.STEM_POOL, taps=taps), expected)
    dx = images.max_pool_grad(dy, taps, torch.empty_like(x), ops.STEM_POOL)
    assert_close(dx, *torch.autograd.grad(expected, leaf, dy.double()))


def test_padding_to_four_channels(emulation):
    x = noise(2, 3, 9, 11)
    assert torch.equal(images.pad_channels(x, HALF), F.pad(x, (0, 0, 0, 0, 0, 1)).half())


@pytest.mark.parametrize("dtype", [HALF, BFLOAT, FLOAT])
@pytest.mark.parametrize("layout", [NCHW, NHWC])
@pytest.mark.parametrize("shape", [(8, 3, 19, 11), (8, 13, 1, 3), (8, 2, 5, 5)])
def test_a_bias_for_packs_that_straddle_channels(gpu_like, dtype, layout, shape):
    x = noise(*shape, dtype=dtype, layout=layout, device=gpu_like.device)
    bias, activation = noise(shape[1], device=x.device), parse_activation("leaky_relu", None, 2, 3)
    y, dx = torch.empty_like(x), torch.empty_like(x)
    slopes = x.new_empty(ops.slopes_size(x.numel(), dtype, activation), dtype=torch.uint8)
    elementwise.epilogue(x, y, activation, 1, bias, slopes=slopes)
    assert x.is_cuda or "kBiasAnywhere" in gpu_like.launched[0].variant.kernel
    elementwise.activation_grad(x, dx, slopes, None, activation, 1, False)
    leaf = x.double().requires_grad_()
    expected = oracle.bias_act(leaf, bias.double(), act="leaky_relu", gain=2, clamp=3)
    assert_close(y, expected, dtype)
    assert_close(dx, torch.autograd.grad(expected, leaf, x.double())[0], dtype)


def test_many_weights_are_mirrored_in_few_launches(gpu_like):
    shapes = [(40, 8, 3, 3), (8, 24, 1, 1), (48, 24, 3, 2), (30, 5, 1, 4)] * 5
    groups, device = (1, 1, 2, 3) * 5, gpu_like.device
    given = [noise(*shape, dtype=HALF, device=device, layout=NHWC) for shape in shapes]
    likes = [
        mirrored_spec(describe(w), count).empty() for w, count in zip(given, groups, strict=True)
    ]
    for weight, count, mirror in zip(
        given, groups, run_node(ops.Mirrors(groups), given, likes), strict=True
    ):
        right = torch.cat([part.transpose(0, 1) for part in weight.chunk(count)]).flip(2, 3)
        assert torch.equal(mirror, right)
        assert torch.equal(weights.mirrored(weight.float().contiguous(), HALF, count), right)
    assert device == "cuda" or len(gpu_like.launched) == 2 + len(given)


@pytest.mark.parametrize("count", [1, 2, 7, 9, 16, 17])
def test_each_block_finds_its_copy_among_several(gpu_like, count):
    given = [noise(1 + 3 * (i % 4), 90 * (1 + i % 5), device=gpu_like.device) for i in range(count)]
    operands = [each for weight in given for each in (weight, None, None, None, None)]
    halves = [weight.half() for weight in given]
    assert all(
        map(torch.equal, run_node(ops.Folds((ops.Fold(),) * count), operands, halves), halves)
    )


def test_a_bias_is_folded_with_its_weight_among_other_copies(gpu_like):
    other, weight = noise(2, 5, 6, 3, 3, device=gpu_like.device)
    gamma, beta, mean, variance = noise(4, 5, device=gpu_like.device).abs()
    jobs = [
        (None, mean, gamma, variance, beta),
        (other, None, None, None, None),
        (weight, None, gamma, variance, None),
    ]
    op, likes = ops.Folds((ops.Fold((0.25,)),) * 3), [beta.half(), other.half(), weight.half()]
    shift, cast, folded = run_node(op, [each for job in jobs for each in job], likes)
    scale = gamma.double() / (variance.double() + 0.25).sqrt()
    assert_close(shift, beta - mean * scale)
    assert_close(folded, weight * scale.view(-1, 1, 1, 1))
    assert torch.equal(cast, other.half())
    assert gpu_like.device == "cuda" or len(gpu_like.launched) == 1


def test_weights_are_copied_and_folded(emulation, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    weight, (gamma, variance) = noise(37, 10, 3, 3), noise(2, 37).abs()
    operands, fold = [weight, None, gamma, variance, None], ops.Fold((0.25,))
    scale = (gamma.double() / (variance.double() + 0.25).sqrt()).view(-1, 1, 1, 1)
    folded = torch.empty_like(weight, dtype=HALF, memory_format=NHWC)
    assert_close(run_node(ops.Folds((fold,)), operands, [folded])[0], weight * scale)
    assert torch.equal(weights.mirrored(weight, HALF), weight.transpose(0, 1).flip(2, 3).half())

    folder = NativeFolder([FoldJob(fold, operands, folded)], [weight.view(-1), gamma, variance])
    for force in (True, False):
        weight.neg_()
        folder.update(force)
        assert_close(folded, weight * scale)


@pytest.mark.parametrize("filters", [64, 72], ids=["one block", "several blocks"])
def test_a_change_in_any_eighth_of_a_weight_is_seen(emulation, monkeypatch, filters):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    weight, folded = noise(filters, 1024), torch.empty(8)
    # Only a column is folded, which keeps the emulator's work small.
    column = weight[:: filters // 8, 0]
    job = FoldJob(ops.Fold(), [column, None, None, None, None], folded)
    folder = NativeFolder([job], [weight.view(-1)])
    folder.update(force=True)
    for eighth in weight.chunk(8):
        eighth.neg_()
        folder.update(force=False)
        assert torch.equal(folded, column)
    folded.zero_()
    folder.update(force=False)
    assert not folded.any()


@pytest.mark.parametrize(
    "kind, dtype, shape, layout, taps, up, down",
    [
        ("streaming", HALF, (2, 2, 40, 70), NCHW, (4, 4), 1, 1),
        ("streaming", BFLOAT, (1, 3, 20, 37), NHWC, (4, 4), 2, 1),
        ("streaming", FLOAT, (1, 8, 30, 26), NHWC, (12,), 1, 2),
        ("tiled", DOUBLE, (1, 8, 11, 13), NHWC, (5, 5), 3, 2),
        ("tiled", HALF, (2, 2, 21, 19), NCHW, (7,), 3, 1),
        ("general", BFLOAT, (1, 8, 6, 7), NHWC, (200, 200), 1, 40),
    ],
)
def test_upfirdn2d(emulation, kind, dtype, shape, layout, taps, up, down):
    x, padding = noise(*shape, dtype=dtype, layout=layout), taps[0] // 2
    f = noise(*taps, dtype=torch.promote_types(dtype, FLOAT))
    expected = oracle.upfirdn2d(x, f, up, down, padding, gain=2)
    y = torch.empty_like(expected, dtype=dtype, memory_format=layout)
    resampling = check_upfirdn2d(x, f, up, down, padding, False, 2, cache=False)
    launch = resample.launch_for(describe(x), f.dim() == 1, resampling, True)
    assert launch.variant.header == f"upfirdn2d_{kind}.cuh"
    Launcher(emulation.gpu, [launch]).launch(elementwise.addresses(x, y, f))
    assert_close(y, expected)


def layer(c, k, r, size, dtype, n=2):
    x = noise(n, c, *size, dtype=dtype, layout=NHWC)
    weight = noise(k, c, r, r, dtype=dtype, layout=NHWC, scale=(c * r * r) ** -0.5)
    return x, weight, noise(k, dtype=dtype)


def convolve(kind, tile, problem, *operands, joins=0, **neighbours):
    runner = HopperRunner(
        replace(problem, channels_last=True), Choice(kind, engine=tile, joins=joins), **neighbours
    )
    return runner(*operands)


@pytest.mark.parametrize(
    "kind, tile, dtype, c, r, size, stride, padding",
    [
        (WIDE, 64, HALF, 128, 1, (9, 11), 1, 0),
        (WIDE, 128, BFLOAT, 64, 3, (17, 20), (2, 3), (0, 2)),
        (WIDE, 256, HALF, 64, 3, (9, 11), 1, 1),
        (CLUSTER, 1, BFLOAT, 64, 3, (5, 7), 1, 1),
        (CLUSTER, 8, HALF, 576, 1, (9, 10), 2, 0),
        (HALO, -1, HALF, 64, 3, (17, 33), 1, 1),
        (HALO, -1, BFLOAT, 64, 3, (5, 4), 1, (0, 2)),
    ],
)
def test_a_convolution_with_a_residual(emulation, kind, tile, dtype, c, r, size, stride, padding):
    x, weight, bias = layer(c, 256, r, size, dtype)
    residual = torch.randn_like(oracle.conv_bias_act(x, weight, bias, stride, padding), dtype=dtype)
    problem = problem_of(spoil(x), weight, bias, residual, stride, padding)
    y = convolve(kind, tile, problem, x, weight, bias, None, residual, None)
    assert_close(y, oracle.conv_bias_act(x, weight, bias, stride, padding, residual=residual))


def test_a_gated_convolution_that_stores_late(emulation):
    x, weight, bias = layer(256, 128, 3, (15, 20), BFLOAT)
    gate, problem = (
        noise(2, 128, 15, 20, dtype=BFLOAT, layout=NHWC),
        problem_of(x, weight, bias, None, 1, 1),
    )
    gated = replace(problem, mask=problem.result, mask_gates=True)
    y = convolve(WIDE, 128, gated, x, weight, bias, None, None, gate)
    assert "kLate" in emulation.launched[0].variant.kernel
    assert_close(y, oracle.conv_bias_act(x, weight, bias, 1, 1, mask=gate > 0))


def test_a_convolution_with_a_scale_and_a_mask(emulation):
    x, weight, bias = layer(64, 128, 1, (15, 20), HALF)
    scale, mask = bias.flip(0), noise(2, 128, 15, 20, layout=NHWC) > 0
    problem = replace(problem_of(x, weight, bias), scale=describe(scale), mask=describe(mask))
    y = convolve(WIDE, 128, problem, x, weight, bias, scale, None, mask)
    assert_close(y, oracle.conv_bias_act(x, weight, bias, scale=scale, mask=mask))


def test_a_convolution_that_sums_for_a_norm(emulation):
    x, weight, _ = layer(64, 128, 1, (15, 21), BFLOAT)
    problem = replace(problem_of(x, weight, act="linear"), feeds_norm=True)
    y, moments = convolve(WIDE, 64, problem, x, weight, *[None] * 4)
    assert_close(y, oracle.conv_bias_act(x, weight, act="linear"))
    assert_close(moments.sum(1), torch.stack([y.double(), y.double() ** 2]).sum((1, 3, 4)), FLOAT)


def test_a_convolution_joined_with_its_shortcut_and_the_next_layer(emulation):
    x, weight, bias = layer(64, 256, 1, (9, 11), HALF)
    other, other_weight, _ = layer(128, 256, 1, (17, 21), HALF)
    _, next_weight, next_bias = layer(256, 64, 1, (1, 1), HALF)
    skip = oracle.conv_bias_act(other, other_weight, None, 2, act="linear")
    like = skip.to(HALF, memory_format=NHWC)
    y, next_y = convolve(
        *(WIDE, 128, problem_of(x, weight, bias, like), x, weight, bias, None, None, None),
        *(other, other_weight, next_weight, next_bias),
        shortcut=problem_of(other, other_weight, stride=2, act="linear"),
        follower=problem_of(like, next_weight, next_bias),
    )
    assert_close(y, oracle.conv_bias_act(x, weight, bias, residual=skip))
    assert_close(next_y, oracle.conv_bias_act(y, next_weight, next_bias))


@pytest.mark.parametrize("dtype, joins", [(HALF, 0), (BFLOAT, POOL)])
def test_the_stem(emulation, dtype, joins):
    x, weight, bias = layer(3, 64, 7, (21, 130), dtype)
    problem = problem_of(spoil(x), weight, bias, None, 2, 3)
    y = convolve(STEM, -1, problem, x, weight, bias, None, None, None, joins=joins)
    expected = oracle.conv_bias_act(x, weight, bias, 2, 3)
    assert_close(y, F.max_pool2d(expected, 3, 2, 1) if joins else expected)
