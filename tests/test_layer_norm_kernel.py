"""A layer norm over each pixel's channels, against float64."""

import pytest
import torch.nn.functional as F

from fusedconv.backends.cuda.kernels import layer_norm
from fusedconv.graph.values import describe
from tests.feature_maps import (
    Fused,
    assert_compile_without_spills,
    feature_map,
    plant_extremes,
    run,
)
from tests.helpers import BFLOAT, FLOAT, HALF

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


def test_what_the_kernel_cannot_read_is_refused():
    x = feature_map((2, 16, 3, 3), HALF)
    for other in (x.contiguous(), x[:, :12], x.double(), feature_map((2, 4104), HALF)):
        assert not layer_norm.suits(describe(other))


def test_it_compiles():
    def launches_on(gpu):
        for dtype, shape in ((BFLOAT, (2, 96, 3)), (FLOAT, (2, 4096, 3))):
            fusion = Fused(shape, dtype, is_busy=True).fusion
            yield layer_norm.launch(gpu, fusion.results[0], EPS, fusion)

    assert_compile_without_spills(launches_on)
