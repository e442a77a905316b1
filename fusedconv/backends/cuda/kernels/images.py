"""Launches the kernels that surround a network's stem: channel padding and max pooling."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, Launcher, ceil_div, gpu_of
from fusedconv.backends.cuda.jit.structs import (
    Divisor,
    Int,
    Long,
    Pointer,
    Struct,
    divisor,
    pointer,
)
from fusedconv.backends.cuda.kernels.elementwise import addresses
from fusedconv.backends.cuda.native import DTYPE_CODES, empty
from fusedconv.graph.layout import dense_strides
from fusedconv.graph.ops import Window
from fusedconv.graph.values import TensorSpec, describe

PADDED_CHANNELS = 4
_THREADS, _PADDED_PIXELS_PER_THREAD = 256, 4


class _PadChannels(Struct):
    x: Pointer
    y: Pointer
    pixels: Long
    channels: Long
    stride_n: Long
    stride_c: Long
    stride_h: Long
    stride_w: Long
    width: Divisor
    height: Divisor


class _Places(Struct):
    count: Long
    per_pixel: Divisor
    per_row: Divisor
    per_image: Divisor


class _MaxPool(Struct):
    x: Pointer
    y: Pointer
    taps: Pointer
    channels: Int
    in_h: Int
    in_w: Int
    out_h: Int
    out_w: Int
    kernel_h: Int
    kernel_w: Int
    stride_h: Int
    stride_w: Int
    pad_h: Int
    pad_w: Int
    places: _Places
    by_stride_h: Divisor
    by_stride_w: Divisor


@functools.lru_cache(256)
def padding_launcher(
    gpu: Gpu, x: TensorSpec, dtype: torch.dtype, channels: int = PADDED_CHANNELS
) -> Launcher:
    n, c, h, w = x.shape
    variant = Variant("pad_channels.cuh", instance("pad_channels_kernel", x.dtype, dtype, channels))
    sizes = n * h * w, c, *x.strides, divisor(w), divisor(h)
    grid = ceil_div(n * h * w, _THREADS * _PADDED_PIXELS_PER_THREAD)
    parameters = _PadChannels(pointer(0), pointer(1), *sizes)
    return Launcher(gpu, [Launch(variant, parameters, (grid,), (_THREADS,), early=False)])


def _pooling_launcher(gpu: Gpu, kernel: str, x: TensorSpec, window: Window, out: Any) -> Launcher:
    """A thread has 16 bytes of an image of the size `out`."""
    (n, c, *size), packs = x.shape, x.shape[1] * x.dtype.itemsize // 16
    places = _Places(n * out[0] * out[1] * packs, *map(divisor, (packs, out[1], out[0])))
    parameters = _MaxPool(
        *(*map(pointer, range(3)), c, *size, *window.output_size(*size)),
        *(*window.kernel, *window.stride, *window.padding, places, *map(divisor, window.stride)),
    )
    variant, grid = Variant("max_pool.cuh", kernel), ceil_div(places.count, _THREADS)
    return Launcher(gpu, [Launch(variant, parameters, (grid,), (_THREADS,), early=False)])


@functools.lru_cache(256)
def pool_launcher(gpu: Gpu, x: TensorSpec, window: Window, keeps_taps: bool) -> Launcher:
    side = window.kernel[0] if window.kernel in ((2, 2), (3, 3)) else 0
    kernel = instance("max_pool_kernel", x.dtype, side, keeps_taps)
    return _pooling_launcher(gpu, kernel, x, window, window.output_size(*x.shape[2:]))


@functools.lru_cache(256)
def pool_gradient_launcher(gpu: Gpu, x: TensorSpec, window: Window) -> Launcher:
    overlaps_once = all(k <= 2 * s for k, s in zip(window.kernel, window.stride, strict=True))
    kernel = instance("max_pool_grad_kernel", x.dtype, 2 if overlaps_once else 0)
    return _pooling_launcher(gpu, kernel, x, window, x.shape[2:])


def _empty_channels_last(shape: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
    return empty(tuple(shape), dense_strides(shape, True), dtype, like.get_device())


def _plain_padding(x: Tensor, dtype: torch.dtype, channels: int = PADDED_CHANNELS) -> Tensor:
    y = _empty_channels_last((len(x), channels, *x.shape[2:]), dtype, x).zero_()
    y[:, : x.shape[1]] = x
    return y


@native.or_else(_plain_padding)
def pad_channels(x: Tensor, dtype: torch.dtype, channels: int = PADDED_CHANNELS) -> Tensor:
    """`x` as a channels-last tensor of `dtype`, with zeros up to four or eight channels."""
    device, (n, _, h, w) = x.get_device(), x.shape
    y = _empty_channels_last((n, channels, h, w), dtype, x)
    padding_launcher(gpu_of(device), describe(x), dtype, channels).launch(addresses(x, y))
    return y


def suits_pool(x: TensorSpec, window: Window) -> bool:
    """Whether the max-pool kernel is made for such an input, if it is aligned."""
    if len(x.shape) != 4 or not x.dtype.is_floating_point or x.dtype not in DTYPE_CODES:
        return False
    _, c, h, w = x.shape
    return (
        min(*window.output_size(h, w), x.count) > 0
        and max(c, h, w) < 2**30
        and x.strides == dense_strides(x.shape, True)
        and c * x.dtype.itemsize % 16 == 0
    )


def max_pool(x: Tensor, window: Window, into: Any = None, taps: Tensor | None = None) -> Tensor:
    """`taps` takes each maximum's place in its window, row by row."""
    n, c, h, w = x.shape
    y = (
        _empty_channels_last((n, c, *window.output_size(h, w)), x.dtype, x)
        if into is None
        else into
    )
    launcher = pool_launcher(gpu_of(x.get_device()), describe(x), window, taps is not None)
    launcher.launch(addresses(x, y, taps))
    return y


def max_pool_grad(dy: Tensor, taps: Tensor, dx: Tensor, window: Window) -> Tensor:
    """All three are dense and channels-last."""
    dy = dy.clone() if dy.data_ptr() % 16 else dy
    launcher = pool_gradient_launcher(gpu_of(dy.get_device()), describe(dx), window)
    launcher.launch(addresses(dy, dx, taps))
    return dx
