"""bias_act and upfirdn2d without the kernels, in slabs whose temporaries stay in a CPU's cache."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusedconv.activations import Activation
from fusedconv.backends import reference
from fusedconv.backends.problem import Resampling
from fusedconv.graph.layout import dense_strides, is_channels_last

SLAB_ELEMENTS = 2**18
_FEWEST_CHANNELS = 16  # A CPU's depthwise convolution is vectorised across them.


def _slabs(dim: int | None, dense: Tensor, *others: Tensor | None) -> Iterator[tuple[Any, ...]]:
    """Matching pieces of the tensors, cut along the outermost dimension other than `dim`."""
    axes = [axis for axis, size in enumerate(dense.shape) if axis != dim and size > 1]
    if not dense.is_cpu or not axes or dense.numel() <= SLAB_ELEMENTS:
        yield dense, *others
        return
    axis = max(axes, key=dense.stride)
    size = dense.shape[axis]
    step = max(SLAB_ELEMENTS * size // dense.numel(), 1)
    for start in range(0, size, step):
        length = min(step, size - start)
        pieces = (t if t is None else t.narrow(axis, start, length) for t in (dense, *others))
        yield from _slabs(dim, *pieces)  # type: ignore[arg-type]


def bias_act(x: Tensor, b: Tensor | None, dim: int, activation: Activation) -> Tensor:
    y = torch.empty_like(x)
    for result, piece in _slabs(None if b is None else dim, y, x):
        z = reference.add_bias(piece, b, dim, in_place=True)
        result.copy_(reference.activate(z, activation, in_place=True))
    return y


def activation_grad(
    dy: Tensor,
    dx: Tensor,
    x: Tensor | None,
    b: Tensor | None,
    activation: Activation,
    dim: int,
    sum_bias: bool,
) -> Tensor | None:
    """Fills `dx` and returns the bias gradient if asked, as the kernel of this name does."""
    db = None
    for result, grad, piece in _slabs(dim if sum_bias or b is not None else None, dx, dy, x):
        grad = reference.bias_act_grad(grad, piece, b, dim, activation)
        result.copy_(grad)
        if sum_bias:
            part = reference.sum_except(grad, dim)
            db = part if db is None else db.add_(part)
    return db


def upfirdn2d(x: Tensor, f: Tensor | None, resampling: Resampling) -> Tensor:
    (n, c, h, w), rows, columns = x.shape, resampling.rows, resampling.columns
    plane = h * rows.up * w * columns.up
    if not x.is_cpu or n * c * plane <= 2 * SLAB_ELEMENTS:
        # Detached, since autograd forbids modifying in place a view that a Function returned.
        return reference.upfirdn2d(x, f, resampling).detach()
    shape = n, c, rows.out, columns.out
    y = x.new_empty_strided(shape, dense_strides(shape, is_channels_last(x)))
    channels = max(SLAB_ELEMENTS // plane, _FEWEST_CHANNELS)
    images = max(SLAB_ELEMENTS // (plane * c), 1)
    for image, channel in itertools.product(range(0, n, images), range(0, c, channels)):
        slab = slice(image, image + images), slice(channel, channel + channels)
        y[slab] = reference.upfirdn2d(x[slab], f, resampling)
    return y
