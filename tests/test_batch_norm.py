"""The internal op for batch norm with live statistics."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

from fusedconv.activations import parse_activation
from fusedconv.backends.problem import NormSavings, RunningStatistics
from fusedconv.ops.batch_norm import backward, batch_norm_act, forward
from tests import oracle
from tests.helpers import (
    DOUBLE,
    DTYPES,
    FLOAT,
    LAYOUTS,
    assert_close,
    assert_same_gradients,
    noise,
    relative_error,
)

UNTRACKED = RunningStatistics(None, None, None, 0.0, 1e-5)
shapes = pytest.mark.parametrize(
    "shape", [(4, 16, 14, 14), (3, 5, 47, 51), (9, 300, 1, 1), (2, 37, 3, 5)]
)


def activation(name):
    return parse_activation(name, None, 1, None)


@pytest.mark.parametrize("act", ["linear", "relu", "leaky_relu", "swish"])
@pytest.mark.parametrize("affine", [True, False])
def test_gradcheck_to_the_second_order(device, act, affine):
    like = {"device": device, "dtype": DOUBLE, "grad": True}
    x, residual = noise(2, 3, 2, 2, **like), noise(2, 3, 2, 2, **like)
    inputs = (x, noise(3, **like), noise(3, **like), residual) if affine else (x, None, None, None)

    def function(*tensors):
        return batch_norm_act(*tensors, UNTRACKED, activation(act))

    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@shapes
def test_values_gradients_and_running_statistics(device, shape, layout, dtype):
    wide = {"device": device, "dtype": DOUBLE if dtype == DOUBLE else FLOAT}
    x = noise(*shape, device=device, dtype=dtype, layout=layout, grad=True)
    residual = noise(*shape, device=device, dtype=dtype, grad=True)
    weight, bias = noise(shape[1], **wide, grad=True), noise(shape[1], **wide, grad=True)
    running = RunningStatistics(
        noise(shape[1], **wide), noise(shape[1], **wide).abs(), None, 0.3, 1e-3
    )
    mean, variance = running.mean.to(DOUBLE, copy=True), running.variance.to(DOUBLE, copy=True)

    y = batch_norm_act(x, weight, bias, residual, running, activation("relu"))
    z = F.batch_norm(x.double(), mean, variance, weight.double(), bias.double(), True, 0.3, 1e-3)
    right = oracle.activate(z + residual.double(), "relu", None, 1, None)
    assert y.is_contiguous(memory_format=layout)
    assert_close(y, right)
    assert_close(running.mean, mean)
    assert_close(running.variance, variance)
    assert_same_gradients(y, right, [x, weight, bias, residual])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_variance_is_accurate_when_the_mean_is_100_deviations(layout):
    x = noise(16, 8, 56, 56, device="cuda", layout=layout) + 100
    x[:, :, 0] = 99
    running = RunningStatistics(x.new_zeros(8), x.new_zeros(8), None, 1.0, 1e-5)
    batch_norm_act(x, None, None, None, running, activation("linear"))
    assert_close(running.variance, x.double().var((0, 2, 3)))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradients_are_as_accurate_as_pytorchs_when_the_mean_is_100_deviations(layout):
    x = (noise(16, 8, 28, 28, device="cuda", layout=layout) + 100).requires_grad_()
    dy = torch.randn_like(x) + (x.detach() - 100)
    exact, theirs, ours = (
        torch.autograd.grad(y, x, dy.to(y.dtype))[0]
        for y in (
            F.batch_norm(x.double(), None, None, training=True),
            F.batch_norm(x, None, None, training=True),
            batch_norm_act(x, None, None, None, UNTRACKED, activation("linear")),
        )
    )
    assert relative_error(ours, exact.double()) <= 3 * relative_error(theirs, exact.double())


def operands(shape, layout, dtype):
    wide = {"device": "cuda", "dtype": DOUBLE if dtype == DOUBLE else FLOAT}
    x = noise(*shape, device="cuda", dtype=dtype, layout=layout)
    return x, noise(shape[1], **wide), noise(shape[1], **wide)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@shapes
def test_a_relus_slopes_follow_from_x_exactly(shape, layout, dtype):
    x, weight, bias = operands(shape, layout, dtype)
    x[:, 0], weight[1], bias[:2], x[0, 2, 0, 0] = 0.3, 0, 0, torch.nan  # Two kinks, and a NaN.
    dy, relu, grads = torch.randn_like(x), activation("relu"), []
    for skips in (False, True):
        _, *saved = forward(x, weight, bias, None, UNTRACKED, relu, NormSavings(skips))
        assert (saved[1] is None) == skips
        grads.append(backward(dy, weight, saved, x.stride(), relu, 1e-5, True, True))
    torch.testing.assert_close(*grads, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@shapes
def test_a_residual_normalised_by_the_norm_that_adds_it(shape, layout, dtype):
    main, shortcut = (operands(shape, layout, dtype) for _ in range(2))
    raw, *_, statistics = forward(
        *shortcut, None, UNTRACKED, activation("linear"), NormSavings(is_deferred=True)
    )
    savings = NormSavings(residual_statistics=statistics)
    y = forward(*main, raw, UNTRACKED, activation("relu"), savings)[0]
    right = sum(
        F.batch_norm(x.double(), None, None, weight.double(), bias.double(), True)
        for x, weight, bias in (main, shortcut)
    )
    assert raw is shortcut[0]
    assert_close(y, right.relu())
