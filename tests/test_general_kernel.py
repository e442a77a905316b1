"""The general tensor-core kernel with each kind of tile, against float64."""

import pytest
import torch
import torch.nn.functional as F

from fusedconv.backends.cuda.choice import GENERAL, PATCH, Choice
from fusedconv.backends.cuda.jit.compiler import HOPPER
from fusedconv.backends.cuda.jit.launch import Gpu
from fusedconv.backends.cuda.kernels.hopper import general
from fusedconv.backends.problem import FusedConv, Fusion, is_stored
from fusedconv.graph.expression import OPERAND, Builder, Symbol
from fusedconv.graph.ops import Pointwise
from fusedconv.graph.values import describe
from tests.feature_maps import (
    Fused,
    NormTerms,
    assert_only_stored,
    feature_map,
    plant_extremes,
    run,
    unwritten,
)
from tests.helpers import BFLOAT, DOUBLE, FLOAT, HALF, assert_close, needs_hopper, noise
from tests.test_compiled_kernels import assert_all_compile

pytestmark = needs_hopper


def tile(kind, filters, products, depth, resident=2, keeps=0):
    return Choice(kind, engine=filters, knobs=tuple(enumerate((products, depth, resident, keeps))))


def norm_and_relu(x, like, is_per_image):
    """A prologue that would turn the padding's zeros into something else."""
    make, (own, scale, shift) = Builder(), (Symbol(OPERAND, i) for i in range(3))
    shape = (len(x) if is_per_image else 1, x.shape[1], *[1] * (x.dim() - 2))
    operands = [noise(*shape, device=x.device) for _ in range(2)]
    expression = make.expression(make("relu", make("add", make("mul", own, scale), shift)))
    fusion = Fusion(
        Pointwise(expression, (), FLOAT), tuple(map(describe, operands)), (describe(like),)
    )
    return fusion, operands, torch.addcmul(operands[1], x, operands[0]).relu().to(like.dtype)


class Layer:
    def __init__(self, device, shape, filters, window, dtype=HALF, *, margin=0, **options):
        sides, self.groups = len(window), options.get("groups", 1)
        stride, dilation = (options.get(name, (1,) * sides) for name in ("stride", "dilation"))
        before = options.get("padding", tuple(size // 2 for size in window))
        self.x = feature_map(shape, dtype, device, margin).add_(options.get("mean", 0))
        self.weight = feature_map((filters, shape[1] // self.groups, *window), dtype, device)
        self.weight *= self.weight[0].numel() ** -0.5
        if options.get("is_spoilt"):
            plant_extremes(self.x)
        prologue, self.vectors, x = None, [], self.x
        if eps := options.get("eps"):
            x = F.layer_norm(x.double().movedim(1, -1), shape[1:2], eps=eps).movedim(-1, 1)
        if "per_image" in options:
            prologue, self.vectors, x = norm_and_relu(x, self.x, options["per_image"])
        self.after_prologue = x
        pairs = list(zip(before, options.get("after", before), strict=True))[::-1]
        padded = F.pad(x.double().cpu(), [amount for pair in pairs for amount in pair])
        convolve = F.conv2d if sides == 2 else F.conv3d
        self.sums = convolve(
            padded, self.weight.double().cpu(), None, stride, 0, dilation, self.groups
        ).to(device)
        self.fused = Fused(self.sums.shape, dtype, device, options.get("is_busy", False), margin)
        self.problem = FusedConv(
            *(describe(self.x), describe(self.weight), stride, before, dilation, self.groups),
            *(prologue, self.fused.fusion, options.get("powers", 0), "sums_batch" in options, eps),
        )

    def check(self, gpu_like, choice):
        p, gpu, moments = self.problem, gpu_like.gpu, None
        assert general.can_run(gpu, p, choice)
        if p.powers:
            images = 1 if p.sums_batch else len(self.x)
            shape = p.powers, images, general.moment_parts(gpu, p, choice), len(self.weight)
            moments = unwritten(*shape, dtype=DOUBLE, device=gpu_like.device)
        tensors = self.x, self.weight, *self.vectors, *self.fused.operands, *self.fused.results
        run(gpu_like, general.launch(gpu, p, choice), *tensors, moments)
        if p.powers:
            y = self.fused.results[0].double().flatten(2)
            y = y.transpose(0, 1).flatten(1)[None] if p.sums_batch else y
            mean, *square = moments.sum(2) / y.shape[2]
            assert_close(mean, y.mean(2), FLOAT)
            for each in square:
                assert_close(each - mean * mean, y.var(2, correction=0), FLOAT)
        self.fused.assert_stored(self.sums)


@pytest.mark.parametrize(
    "choice, channels, filters, dtype",
    [
        (tile(PATCH, 32, 4, 32, 3), 96, 32, HALF),
        (tile(PATCH, 16, 2, 16, 4), 16, 16, BFLOAT),
        (tile(PATCH, 64, 1, 64), 72, 80, HALF),
        (tile(PATCH, 8, 1, 32), 40, 3, HALF),
        (tile(GENERAL, 128, 2, 64), 136, 139, BFLOAT),
        (tile(GENERAL, 24, 4, 16), 8, 24, HALF),
    ],
)
def test_edge_tiles_tails_and_slices(gpu_like, choice, channels, filters, dtype):
    arguments = gpu_like.device, (3, channels, 35, 19), filters, (3, 3), dtype
    Layer(*arguments, is_busy=True, margin=8).check(gpu_like, choice)
    backwards = Layer(*arguments, is_busy=True, margin=8, is_spoilt=True)
    backwards.problem = backwards.problem._replace(from_end=True)
    backwards.check(gpu_like, choice)


@pytest.mark.parametrize("from_end", [False, True])
@pytest.mark.parametrize(
    "window, options, choice",
    [
        ((3, 3), {}, tile(PATCH, 32, 2, 32, keeps=1)),
        ((3, 3), {"groups": 3, "powers": 1}, tile(PATCH, 24, 1, 32, keeps=1)),
        ((3, 3), {"stride": (2, 2)}, tile(GENERAL, 32, 1, 16, keeps=1)),
        ((1, 1), {"per_image": True}, tile(GENERAL, 64, 1, 64, keeps=1)),
        ((1, 1), {"per_image": False, "eps": 1e-2}, tile(GENERAL, 32, 2, 16, keeps=1)),
    ],
)
def test_a_block_keeps_its_weights_for_several_tiles(gpu_like, window, options, choice, from_end):
    gpu_like.gpu = gpu_like.gpu._replace(multiprocessors=4)
    layer = Layer(gpu_like.device, (3, 72, 35, 19), 72, window, is_spoilt=True, **options)
    layer.problem = layer.problem._replace(from_end=from_end)
    launch = general.launch(gpu_like.gpu, layer.problem, choice)
    assert launch.parameters.fixed.tiles > 2 * launch.grid[0]
    layer.check(gpu_like, choice)


@pytest.mark.parametrize("kind", [GENERAL, PATCH])
@pytest.mark.parametrize(
    "window, options",
    [
        ((1, 1), {}),
        ((1, 1), {"stride": (2, 2)}),
        ((3, 3), {"stride": (2, 2), "padding": (0, 0), "after": (1, 1)}),
        ((2, 5), {"dilation": (3, 2), "padding": (4, 1), "after": (0, 6)}),
        ((3, 2), {"stride": (3, 1), "dilation": (1, 2)}),
    ],
)
def test_any_window(gpu_like, kind, window, options):
    layer = Layer(gpu_like.device, (2, 48, 18, 22), 40, window, is_spoilt=True, **options)
    layer.check(gpu_like, tile(kind, 32, 2, 32))


@pytest.mark.parametrize("width, stride, depth", [(24, 1, 32), (8, 2, 16), (56, 1, 16)])
def test_a_nan_stays_in_its_group(gpu_like, width, stride, depth):
    options = {"groups": 3, "stride": (stride, stride), "is_spoilt": True, "margin": 8}
    layer = Layer(gpu_like.device, (2, 3 * width, 15, 14), 3 * width, (3, 3), **options)
    layer.check(gpu_like, tile(PATCH, min(width, 32), 2, depth))


@pytest.mark.parametrize("options", [{"per_image": True}, {"stride": (2, 2, 2)}])
def test_volumes(gpu_like, options):
    layer = Layer(gpu_like.device, (2, 32, 5, 9, 11), 32, (3, 3, 3), margin=8, **options)
    layer.check(gpu_like, tile(PATCH, 32, 1, 32))


@pytest.mark.parametrize("per_image", [False, True])
@pytest.mark.parametrize(
    "side, choice",
    [(1, tile(GENERAL, 64, 2, 64)), (3, tile(PATCH, 64, 2, 32)), (3, tile(PATCH, 64, 1, 16))],
)
def test_a_prologue_leaves_the_padding_zero(gpu_like, side, choice, per_image):
    options = {"per_image": per_image, "margin": 8, "is_spoilt": True}
    Layer(gpu_like.device, (5, 104, 9, 13), 64, (side, side), **options).check(gpu_like, choice)


@pytest.mark.parametrize(
    "channels, choice", [(96, tile(GENERAL, 128, 2, 32)), (8, tile(GENERAL, 32, 1, 16))]
)
def test_a_layer_norm_before_a_1x1_layer(gpu_like, channels, choice):
    options = {"per_image": False, "eps": 1e-2, "mean": 300, "margin": 8, "is_spoilt": True}
    Layer(gpu_like.device, (3, channels, 17, 23), 136, (1, 1), **options).check(gpu_like, choice)


@pytest.mark.parametrize("powers", [1, 2])
@pytest.mark.parametrize("shape", [(1, 16, 70, 45), (7, 16, 5, 11)])
def test_moments_of_a_result_whose_mean_is_large(gpu_like, shape, powers):
    layer = Layer(gpu_like.device, shape, 72, (1, 1), powers=powers, mean=500)
    layer.check(gpu_like, tile(PATCH, 64, 2, 16))


@pytest.mark.parametrize("kind", [GENERAL, PATCH])
def test_moments_of_a_whole_batch(gpu_like, kind):
    layer = Layer(gpu_like.device, (9, 16, 13, 11), 72, (1, 1), powers=2, sums_batch=True, mean=500)
    layer.check(gpu_like, tile(kind, 64, 1, 16))


@pytest.mark.parametrize(
    "side, groups, choice",
    [
        (1, 1, tile(GENERAL, 32, 2, 64)),
        (3, 1, tile(PATCH, 32, 2, 32)),
        (5, 1, tile(PATCH, 64, 1, 16)),
        (3, 3, tile(PATCH, 16, 2, 16)),
    ],
)
def test_a_prologues_result_is_stored_for_the_backward_pass(gpu_like, side, groups, choice):
    options = {"per_image": False, "groups": groups, "margin": 8, "is_spoilt": True}
    layer = Layer(gpu_like.device, (3, 72, 19, 21), 72, (side, side), **options)
    kept = feature_map(layer.x.shape, HALF, gpu_like.device, 16)
    prologue = layer.problem.prologue._replace(results=(describe(kept),))
    p = layer.problem._replace(prologue=prologue, stores_prologue=True)
    assert general.can_run(gpu_like.gpu, p, choice)
    tensors = layer.x, layer.weight, *layer.vectors, kept, *layer.fused.results
    run(gpu_like, general.launch(gpu_like.gpu, p, choice), *tensors)
    assert_only_stored(kept, layer.after_prologue.double())
    layer.fused.assert_stored(layer.sums)


@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize(
    "side, sums_batch, choice",
    [(1, True, tile(GENERAL, 64, 2, 16)), (3, False, tile(PATCH, 32, 2, 16))],
)
def test_the_sums_of_a_norms_gradient(gpu_like, side, sums_batch, choice, stores):
    layer, gpu = Layer(gpu_like.device, (3, 16, 23, 19), 72, (side, side)), gpu_like.gpu
    terms = NormTerms(layer.sums.shape, HALF, gpu_like.device, stores, margin=8)
    p = layer.problem._replace(epilogue=terms.fusion, powers=2, sums_batch=sums_batch)
    assert general.can_run(gpu, p, choice)
    shape = 2, 1 if sums_batch else 3, general.moment_parts(gpu, p, choice), 72
    moments = unwritten(*shape, dtype=DOUBLE, device=gpu_like.device)
    tensors = layer.x, layer.weight, *terms.operands, *terms.results, moments
    run(gpu_like, general.launch(gpu, p, choice), *tensors)
    terms.assert_summed(layer.sums, moments)


@pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")
@pytest.mark.parametrize(
    "shape, filters, side, options",
    [
        ((1, 160, 256, 256), 32, 3, {}),
        ((16, 64, 64, 64), 64, 3, {"is_busy": True}),
        ((8, 416, 56, 56), 128, 1, {"per_image": False}),
        ((64, 96, 56, 56), 384, 1, {"per_image": False, "eps": 1e-6}),
        ((1, 128, 256, 256), 128, 3, {"per_image": True, "powers": 2}),
        ((32, 64, 56, 56), 64, 3, {"powers": 2, "sums_batch": True, "has_pair": True}),
    ],
)
def test_the_tiles_for_large_layers_do_not_spill(shape, filters, side, options):
    gpu, small = Gpu(0, HOPPER, 132), (shape[0], shape[1], 2, 2)
    p = Layer("cpu", small, filters, (side, side), **options).problem
    if options.get("has_pair"):
        p = p._replace(epilogue=NormTerms(p.out_shape, HALF).fusion)

    def enlarged(spec):
        if not is_stored(spec):
            return spec._replace(shape=(*spec.shape[:2], *shape[2:]))
        is_map = spec.shape[2:] == (2, 2)
        like = torch.empty(shape[0], *shape[2:], spec.shape[1], device="meta") if is_map else None
        return describe(like.movedim(-1, 1))._replace(dtype=spec.dtype) if is_map else spec

    epilogue = Fusion(p.epilogue.op, *(tuple(map(enlarged, specs)) for specs in p.epilogue[1:]))
    p = p._replace(x=enlarged(p.x), epilogue=epilogue)
    launches = [general.launch(gpu, p, choice) for choice in general.choices(gpu, p)]
    assert assert_all_compile(launches, gpu) == {"general_conv_kernel"}
