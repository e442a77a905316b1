"""The nodes for batch norm with live statistics, and for its gradient."""

import pytest
import torch
import torch.nn.functional as F

from fusedconv.activations import IDENTITY, RELU, parse_activation
from fusedconv.graph.ops import LiveNorm, NormGrad, NormInputs, slopes_size
from tests import oracle
from tests.helpers import (
    DOUBLE,
    DTYPES,
    FLOAT,
    LAYOUTS,
    assert_close,
    noise,
    relative_error,
    run_node,
)

shapes = pytest.mark.parametrize(
    "shape", [(4, 16, 14, 14), (3, 5, 47, 51), (9, 300, 1, 1), (2, 37, 3, 5)]
)
layouts = pytest.mark.parametrize("layout", LAYOUTS)
dtypes = pytest.mark.parametrize("dtype", DTYPES)


def operands(device, shape, layout, dtype):
    wide = {"device": device, "dtype": DOUBLE if dtype == DOUBLE else FLOAT}
    x = noise(*shape, device=device, dtype=dtype, layout=layout)
    return NormInputs(x, noise(shape[1], **wide), noise(shape[1], **wide), None, None)


def forward(given, activation, momentum=0.0, keeps_slopes=False, is_deferred=False):
    x = given.x
    statistics = x.new_empty(4, x.shape[1], dtype=torch.promote_types(x.dtype, FLOAT))
    slopes = x.new_empty(slopes_size(x.numel(), x.dtype, activation), dtype=torch.uint8)
    likes = None if is_deferred else x, statistics, slopes if keeps_slopes else None
    return run_node(LiveNorm(momentum, 1e-5, activation), given, likes)


def backward(dy, x, statistics, slopes, activation):
    likes = x, statistics[0], statistics[0], x
    return run_node(NormGrad(activation), (dy, x, statistics, slopes, None), likes)


@pytest.mark.parametrize("act", ["relu", "leaky_relu", "relu6"])
@dtypes
@layouts
@shapes
def test_values_gradients_and_running_statistics(device, shape, layout, dtype, act):
    x, gamma, beta, *_ = operands(device, shape, layout, dtype)
    residual, dy, running = torch.randn_like(x), torch.randn_like(x), (-beta, gamma.abs())
    leaves = [t.to(DOUBLE, copy=True).requires_grad_() for t in (x, gamma, beta, residual)]
    mean, variance = (t.to(DOUBLE, copy=True) for t in running)
    z = F.batch_norm(leaves[0], mean, variance, *leaves[1:3], True, 0.3)
    right = oracle.activate(z + leaves[3], act, None, 1, None)

    activation, batches = parse_activation(act, None, 1, None), torch.tensor(7, device=device)
    given = NormInputs(x, gamma, beta, *running, batches, residual=residual)
    y, *saved = forward(given, activation, 0.3, keeps_slopes=True)
    assert batches == 8
    for ours, theirs in zip((y, *running), (right, mean, variance), strict=True):
        assert_close(ours, theirs)
    expected = torch.autograd.grad(right, leaves, dy.double())
    for ours, theirs in zip(backward(dy, x, *saved, activation), expected, strict=True):
        assert_close(ours, theirs, dtype)


@pytest.mark.parametrize("act", ["swish", "gelu", "hardswish"])
@dtypes
@layouts
def test_a_smooth_activations_input_follows_from_x(device, layout, dtype, act):
    given = operands(device, (4, 24, 9, 7), layout, dtype)
    x = given.x
    leaves, dy = [t.to(DOUBLE, copy=True).requires_grad_() for t in given[:3]], torch.randn_like(x)
    z = F.batch_norm(leaves[0], None, None, *leaves[1:], True)
    right, activation = oracle.activate(z, act, None, 1, None), parse_activation(act, None, 1, None)
    y, *saved = forward(given, activation)
    assert_close(y, right)
    expected = torch.autograd.grad(right, leaves, dy.double())
    for ours, theirs in zip(backward(dy, x, *saved, activation), expected, strict=False):
        assert_close(ours, theirs, dtype)


@pytest.mark.gpu
@layouts
def test_the_variance_is_accurate_when_the_mean_is_100_deviations(layout):
    x = noise(16, 8, 56, 56, device="cuda", layout=layout) + 100
    x[:, :, 0] = 99
    given = NormInputs(x, None, None, x.new_zeros(8), x.new_zeros(8))
    forward(given, IDENTITY, 1.0)
    assert_close(given.running_variance, x.double().var((0, 2, 3)))


@pytest.mark.gpu
@layouts
def test_the_gradients_are_as_accurate_as_pytorchs_when_the_mean_is_100_deviations(layout):
    x = (noise(16, 8, 28, 28, device="cuda", layout=layout) + 100).requires_grad_()
    dy = torch.randn_like(x) + (x.detach() - 100)
    exact, theirs = (
        torch.autograd.grad(F.batch_norm(x.to(dtype), None, None, training=True), x, dy.to(dtype))[
            0
        ]
        for dtype in (DOUBLE, FLOAT)
    )
    _, *saved = forward(NormInputs(x.detach(), None, None, None, None), IDENTITY)
    ours = backward(dy, x.detach(), *saved, IDENTITY)[0]
    assert relative_error(ours, exact.double()) <= 3 * relative_error(theirs, exact.double())


@dtypes
@layouts
@shapes
def test_a_relus_slopes_follow_from_x_exactly(device, shape, layout, dtype):
    x, gamma, beta, *_ = given = operands(device, shape, layout, dtype)
    x[:, 0], gamma[1], beta[:2], x[0, 2, 0, 0] = 0.3, 0, 0, torch.nan  # Two kinks, and a NaN.
    dy, grads = torch.randn_like(x), []
    for keeps in (False, True):
        _, *saved = forward(given, RELU, keeps_slopes=keeps)
        grads.append(backward(dy, x, *saved, RELU))
    torch.testing.assert_close(*grads, rtol=0, atol=0, equal_nan=True)


@dtypes
@layouts
@shapes
def test_a_residual_normalised_by_the_norm_that_adds_it(device, shape, layout, dtype):
    main, shortcut = (operands(device, shape, layout, dtype) for _ in range(2))
    _, statistics, _ = forward(shortcut, IDENTITY, is_deferred=True)
    y = forward(main._replace(residual=shortcut.x, residual_statistics=statistics), RELU)[0]
    right = sum(
        F.batch_norm(x.double(), None, None, gamma.double(), beta.double(), True)
        for x, gamma, beta, *_ in (main, shortcut)
    )
    assert_close(y, right.relu())
