"""Launches the kernels that surround a network's stem: channel padding and max pooling."""

from typing import Any

import torch
from torch import Tensor

from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.native import DTYPE_CODES, current_stream, empty
from fusedconv.graph.layout import dense_strides
from fusedconv.graph.ops import Window

PADDED_CHANNELS = 4


def _empty_channels_last(shape: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
    return empty(tuple(shape), dense_strides(shape, True), dtype, like.get_device())


def pad_channels(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as a channels-last tensor of `dtype`, with zeros up to four channels."""
    device, (n, _, h, w) = x.get_device(), x.shape
    y = _empty_channels_last((n, PADDED_CHANNELS, h, w), dtype, x)
    native.kernels[device].pad_channels(
        device,
        current_stream(device),
        DTYPE_CODES[x.dtype],
        DTYPE_CODES[dtype],
        x.data_ptr(),
        y.data_ptr(),
        x.shape,
        x.stride(),
    )
    return y


def can_pool(x: Tensor, window: Window) -> bool:
    """Whether the max-pool kernel is made for this input."""
    if x.dim() != 4 or not x.is_floating_point() or x.dtype not in DTYPE_CODES:
        return False
    _, c, h, w = x.shape
    return (
        min(window.output_size(h, w)) > 0
        and max(c, h, w) < 2**30
        and x.stride() == dense_strides(x.shape, True)
        and native.has_kernels(x)
        and (c * x.element_size() | x.data_ptr()) % 16 == 0
    )


def _launch(
    kernel: Any, x: Tensor, y: Tensor, taps: Tensor | None, shape: Any, window: Window
) -> None:
    device, (n, c, h, w) = x.get_device(), shape
    kernel(
        *(device, current_stream(device), DTYPE_CODES[x.dtype], x.data_ptr(), y.data_ptr()),
        *(0 if taps is None else taps.data_ptr(), n, c, (h, w), window.output_size(h, w)),
        *window[:3],
    )


def max_pool(x: Tensor, window: Window, into: Any = None, taps: Tensor | None = None) -> Tensor:
    """`taps` takes each maximum's place in its window, row by row."""
    n, c, h, w = x.shape
    y = (
        _empty_channels_last((n, c, *window.output_size(h, w)), x.dtype, x)
        if into is None
        else into
    )
    _launch(native.kernels[x.get_device()].max_pool, x, y, taps, x.shape, window)
    return y


def max_pool_grad(dy: Tensor, taps: Tensor, dx: Tensor, window: Window) -> Tensor:
    """All three are dense and channels-last."""
    dy = dy.clone() if dy.data_ptr() % 16 else dy
    _launch(native.kernels[dy.get_device()].max_pool_grad, dy, dx, taps, dx.shape, window)
    return dx
