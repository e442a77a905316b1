"""The kernel that casts, reorders and scales weights."""

import itertools

import pytest
import torch

from fusedconv.backends.cuda.weights import Copies
from fusedconv.ops.conv_checks import describe
from tests.helpers import BFLOAT, FLOAT, HALF, NHWC, assert_close, noise

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poison")]
shapes = pytest.mark.parametrize(
    "shape", [(64, 3, 7, 7), (37, 300, 1, 1), (5, 1, 3, 2), (1, 67, 1, 5), (9, 1, 1, 1)]
)
ORDERS = [(0, 1, 2, 3), (0, 2, 3, 1), (1, 0, 2, 3), (3, 2, 1, 0)]


def in_order(shape, order, dtype):
    like = torch.empty_permuted(shape, order, dtype=dtype, device="cuda")
    return like.copy_(noise(*shape, device="cuda"))


@shapes
@pytest.mark.parametrize("is_scaled", [False, True])
def test_many_copies_between_any_orders_and_dtypes(shape, is_scaled):
    copies, jobs = Copies(0), []
    scale = noise(shape[0], device="cuda") if is_scaled else None
    for dtypes in itertools.product((HALF, BFLOAT, FLOAT), repeat=2):
        for orders in itertools.product(ORDERS, repeat=2):
            weight, like = (in_order(shape, *pair) for pair in zip(orders, dtypes, strict=True))
            jobs.append((weight, like, copies.scaled(weight, describe(like), scale)))
    copies.launch()
    for weight, like, result in jobs:
        like.copy_(weight * scale.view(-1, 1, 1, 1) if is_scaled else weight)
        assert result.stride() == like.stride() and torch.equal(result, like)


@shapes
def test_a_view_folded_and_mirrored(shape):
    weight = noise(*(2 * size for size in shape), device="cuda")[::2, ::2, ::2, 1::2]
    gamma, beta, mean, deviation = noise(4, shape[0], device="cuda")
    norm, copies = (gamma, beta, mean, deviation**2), Copies(0)
    to = describe(torch.empty_like(weight, dtype=HALF, memory_format=NHWC))
    folded, scale, shift = copies.folded(weight, to, norm, 0.25)
    mirrored = copies.mirrored(weight, HALF)
    copies.launch()
    right = gamma.double() / (norm[3].double() + 0.25).sqrt()
    assert_close(scale, right)
    assert_close(shift, beta - mean * right)
    assert_close(folded, weight * right.view(-1, 1, 1, 1))
    assert torch.equal(mirrored, weight.transpose(0, 1).flip(2, 3).half())
