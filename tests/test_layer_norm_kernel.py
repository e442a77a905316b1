"""A layer norm over each pixel's channels, and its gradient, against float64."""

import pytest
import torch
import torch.nn.functional as F

from fusedconv.backends.cuda.kernels import layer_norm
from fusedconv.backends.problem import Fusion
from fusedconv.graph.expression import OPERAND, Builder, Symbol
from fusedconv.graph.ops import Pointwise
from fusedconv.graph.values import describe
from tests.feature_maps import (
    Fused,
    assert_compile_without_spills,
    feature_map,
    plant_extremes,
    run,
    unwritten,
)
from tests.helpers import BFLOAT, DOUBLE, FLOAT, HALF, assert_close, noise

EPS = 1e-2


def check(gpu_like, x, **options):
    after = Fused(x.shape, x.dtype, x.device, **options)
    assert layer_norm.suits(describe(x))
    launch = layer_norm.launch(gpu_like.gpu, describe(x), EPS, after.fusion)
    run(gpu_like, launch, x, *after.operands, *after.results)
    normalised = F.layer_norm(x.double().movedim(1, -1), x.shape[1:2], eps=EPS)
    after.assert_stored(normalised.movedim(-1, 1))


@pytest.mark.parametrize(
    "dtype, shape, is_busy",
    [
        (HALF, (2, 8, 9, 11), False),
        (BFLOAT, (70, 40), True),
        (HALF, (3, 96, 5, 7), True),
        (FLOAT, (2, 200, 2, 3, 3), True),
        (BFLOAT, (2, 768, 5), False),
        (FLOAT, (1, 1032, 7, 1), False),
        (HALF, (5, 4096), False),
    ],
)
def test_each_size_of_team_on_slices(gpu_like, dtype, shape, is_busy):
    x = plant_extremes(feature_map(shape, dtype, gpu_like.device, 8))
    check(gpu_like, x, is_busy=is_busy, margin=16)


def test_a_large_mean_does_not_spoil_the_variance(gpu_like):
    check(gpu_like, feature_map((2, 96, 3, 3), HALF, gpu_like.device).add_(1000), is_busy=True)


def gradient_launch(gpu, dy, x, gamma, sums):
    make = Builder()
    expression = make.expression(make("mul", Symbol(OPERAND, 0), Symbol(OPERAND, 1)))
    op = Pointwise(expression, (), FLOAT, frozenset({1}))
    scaling = Fusion(op, (describe(gamma),), (describe(dy),))
    return layer_norm.gradient_launch(gpu, describe(dy), describe(x), EPS, scaling, describe(sums))


@pytest.mark.parametrize("is_spoilt", [False, True])
@pytest.mark.parametrize(
    "dtype, shape, parts, mean",
    [
        (HALF, (2, 8, 19, 11), 2, 0),
        (BFLOAT, (3, 96, 5, 7), 3, 0),
        (HALF, (2, 96, 3, 3), 1, 1000),
        (FLOAT, (2, 200, 3, 3), 7, 0),
        (BFLOAT, (1, 1032, 7, 1), 2, 0),
        (FLOAT, (1, 3072, 1, 5), 2, 0),
    ],
)
def test_the_gradient_of_slices(gpu_like, dtype, shape, parts, mean, is_spoilt):
    device, channels = gpu_like.device, shape[1]
    dy, x, dx = (feature_map(shape, dtype, device, margin) for margin in (8, 16, 0))
    x += mean
    if is_spoilt:
        plant_extremes(dy)
    gamma = noise(channels, device=device)
    sums = unwritten(1, 2, parts, channels, dtype=DOUBLE, device=device)
    assert layer_norm.suits_gradient(*map(describe, (dy, x, dx)))
    run(gpu_like, gradient_launch(gpu_like.gpu, dy, x, gamma, sums), dy, x, gamma, dx, sums)

    leaves = [each.double().requires_grad_() for each in (x, gamma, gamma)]
    y = F.layer_norm(leaves[0].movedim(1, -1), (channels,), *leaves[1:], EPS).movedim(-1, 1)
    right, *vectors = torch.autograd.grad(y, leaves, dy.double())
    # Whether an Inf's neighbours become Inf or NaN depends on the order of the terms.
    assert_close(*(each.where(each.isfinite(), torch.nan) for each in (dx, right)))
    assert_close(sums[0].sum(1), torch.stack(vectors), FLOAT)


def test_what_the_kernel_cannot_read_is_refused():
    x = feature_map((2, 16, 3, 3), HALF)
    for other in (x.contiguous(), x[:, :12], x.double(), feature_map((2, 4104), HALF)):
        assert not layer_norm.suits(describe(other))


def test_it_compiles():
    def launches_on(gpu):
        for dtype, shape in ((BFLOAT, (2, 96, 3)), (FLOAT, (2, 4096, 3))):
            fusion = Fused(shape, dtype, is_busy=True).fusion
            yield layer_norm.launch(gpu, fusion.results[0], EPS, fusion)
            x, sums = feature_map((2, min(shape[1], 3072), 3), dtype), noise(1, 2, 1, 1)
            yield gradient_launch(gpu, x, x, noise(x.shape[1]), sums)

    assert_compile_without_spills(launches_on)
