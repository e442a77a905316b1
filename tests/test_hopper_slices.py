"""The wide, cluster, halo and stem kernels, reading and writing slices."""

import pytest
import torch
import torch.nn.functional as F

from fusedconv.activations import RELU
from fusedconv.backends.cuda.choice import CLUSTER, FOLLOWER, HALO, POOL, STEM, WIDE, Choice
from fusedconv.backends.cuda.kernels.hopper.runner import HopperRunner
from fusedconv.backends.cuda.problems import forward_problem
from fusedconv.graph.ops import Conv
from fusedconv.graph.values import describe
from tests.feature_maps import Fused, feature_map, plant_extremes
from tests.helpers import HALF, needs_hopper

pytestmark = needs_hopper


def layer(x, filters, side, stride=1, residual=None):
    """Its problem, its operands, the place for its result, and that result in float64."""
    weight = feature_map((filters, x.shape[1], side, side), HALF, x.device)
    weight *= weight[0].numel() ** -0.5
    sums = F.conv2d(x.double().cpu(), weight.double().cpu(), None, stride, side // 2).to(x.device)
    right = torch.relu(sums if residual is None else sums + residual)
    place, operands = (
        Fused(right.shape, HALF, x.device, margin=24),
        (x, weight, None, None, residual, None),
    )
    op = Conv((stride,) * 2, (side // 2,) * 2, (1, 1), 1, None, RELU, channels_last=True)
    specs = [None if each is None else describe(each) for each in operands]
    return forward_problem(op, specs, describe(place.results[0])), operands, place, right


@pytest.mark.parametrize(
    "kind, engine, side",
    [(WIDE, 128, 1), (WIDE, 64, 3), (CLUSTER, 1, 1), (CLUSTER, 4, 3), (HALO, -1, 3)],
)
def test_x_the_residual_and_the_result(gpu_like, kind, engine, side):
    x = plant_extremes(feature_map((2, 64, 13, 17), HALF, gpu_like.device, 8))
    residual = feature_map((2, 128, 13, 17), HALF, gpu_like.device, 16)
    problem, operands, place, right = layer(x, 128, side, 1, residual)
    assert (problem.x_pitch, problem.residual_pitch, problem.pitch) == (80, 160, 176)
    HopperRunner(problem, Choice(kind, engine=engine))(*operands, into=place.results[0])
    place.assert_stored(right)


def test_both_results_of_a_joined_kernel(gpu_like):
    x = feature_map((2, 64, 13, 17), HALF, gpu_like.device, 8)
    main, operands, place, right = layer(x, 128, 1)
    follower, (_, weight, *_), next_place, next_right = layer(right.half(), 64, 1)
    runner = HopperRunner(main, Choice(WIDE, engine=128, joins=FOLLOWER), None, follower)
    places = {"into": place.results[0], "next_into": next_place.results[0]}
    runner(*operands, None, None, weight, None, **places)
    place.assert_stored(right)
    next_place.assert_stored(next_right)


@pytest.mark.parametrize("joins", [0, POOL])
def test_the_stem(gpu_like, joins):
    problem, operands, place, right = layer(
        feature_map((2, 3, 30, 38), HALF, gpu_like.device), 64, 7, 2
    )
    if joins:
        right = F.max_pool2d(right, 3, 2, 1)
        place = Fused(right.shape, HALF, gpu_like.device, margin=24)
    HopperRunner(problem, Choice(STEM, joins=joins))(*operands, into=place.results[0])
    place.assert_stored(right)
