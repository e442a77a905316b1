"""The kernel that casts, reorders and scales weights."""

import itertools

import pytest
import torch

from fusedconv.backends.cuda.kernels.weights import mirrored
from fusedconv.graph.ops import Fold, Folds
from tests.helpers import BFLOAT, FLOAT, HALF, NHWC, assert_close, kernels_run_by, noise, run_node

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
    scale, operands, likes = noise(shape[0], device="cuda") if is_scaled else None, [], []
    for dtypes in itertools.product((HALF, BFLOAT, FLOAT), repeat=2):
        for orders in itertools.product(ORDERS, repeat=2):
            weight, like = (in_order(shape, *pair) for pair in zip(orders, dtypes, strict=True))
            operands += weight, None, scale, None, None
            likes.append(like.copy_(weight * scale.view(-1, 1, 1, 1) if is_scaled else weight))
    results = run_node(Folds((Fold(),) * len(likes)), operands, likes)
    assert all(map(torch.equal, results, likes))


@pytest.mark.parametrize(
    "shape", [(1,), (5,), (3000,), (1, 1), (70, 33), (4, 5, 6), (2, 3, 4, 5, 6), ()]
)
def test_copies_of_other_ranks(shape):
    source = noise(*shape, device="cuda")
    (result,) = run_node(Folds((Fold(),)), (source, None, None, None, None), [source.half()])
    assert torch.equal(result, source.half())


@shapes
def test_a_view_folded_in_one_launch_and_mirrored(shape):
    weight = noise(*(2 * size for size in shape), device="cuda")[::2, ::2, ::2, 1::2]
    gamma, beta, mean, variance = noise(4, shape[0], device="cuda")
    operands = weight, None, gamma, variance.abs_(), None, None, mean, gamma, variance, beta
    likes = torch.empty_like(weight, dtype=HALF, memory_format=NHWC), beta.half()
    op = Folds((Fold((0.25,)),) * 2)
    folded, shift = run_node(op, operands, likes)
    scale = gamma.double() / (variance.double() + 0.25).sqrt()
    assert_close(shift, beta - mean * scale)
    assert_close(folded, weight * scale.view(-1, 1, 1, 1))
    names = kernels_run_by(lambda: run_node(op, operands, likes))
    assert sum("Fill" not in name for name in names) == 1
    assert torch.equal(mirrored(weight, HALF), weight.transpose(0, 1).flip(2, 3).half())
