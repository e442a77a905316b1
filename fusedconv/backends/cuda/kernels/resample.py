"""Launches the upfirdn2d kernels."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fusedconv.backends import slabs
from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Launch, Launcher, ceil_div, gpu_of
from fusedconv.backends.cuda.jit.structs import (
    Bool,
    Divisor,
    Double,
    Int,
    Long,
    Pointer,
    Struct,
    divisor,
    pointer,
)
from fusedconv.backends.cuda.native import KernelFailure, empty
from fusedconv.backends.dtypes import sum_dtype
from fusedconv.backends.problem import Resampling
from fusedconv.graph.layout import dense_strides, suggests_channels_last
from fusedconv.graph.values import TensorSpec

Shape = tuple[int, ...]
_STREAMING_THREADS, _THREADS = 128, 256
_ENOUGH_THREADS = 128 * 1024
_PLANES, _MOST_GROUPS, _SHARED_BYTES = 4, 4, 47 * 1024  # Of the tiled kernel.


class AxisFields(Struct):
    size: Int
    out: Int
    up: Int
    down: Int
    pad: Int
    taps: Int


class StrideFields(Struct):
    n: Long
    c: Long
    h: Long
    w: Long


class _Problem(Struct):
    x: Pointer
    y: Pointer
    filter: Pointer
    batch: Long
    channels: Long
    rows: AxisFields
    columns: AxisFields
    x_strides: StrideFields
    y_strides: StrideFields
    separable: Bool
    correlate: Bool
    gain: Double


class _Strips(Struct):
    depths: Divisor
    across: Divisor
    down: Divisor
    channels: Divisor
    threads: Long
    x_span: Long
    top: Int
    left: Int
    height: Int
    steps: Int
    aligned_rows: Bool


class _Streaming(Struct):
    problem: _Problem
    strips: _Strips


class _Tile(Struct):
    groups: Int
    out_h: Int
    out_w: Int
    in_h: Int
    in_w: Int


class _Indexing(Struct):
    groups: Divisor
    in_w: Divisor
    out_w: Divisor
    plane_sets: Divisor
    across: Divisor
    down: Divisor
    channels: Divisor


class _Tiled(Struct):
    problem: _Problem
    tile: _Tile
    by: _Indexing


def output_layout(shape: Shape, strides: Shape, resampling: Resampling) -> tuple[Shape, Shape]:
    out = (shape[0], shape[1], resampling.rows.out, resampling.columns.out)
    return out, dense_strides(out, suggests_channels_last(shape, strides))


def _depth(p: _Problem, is_aligned: bool) -> int:
    """How many channels a streaming thread can take, or 0 if the strides suit no way of reading."""
    x, y = p.x_strides, p.y_strides
    if x.w == 1 and y.w == 1:
        return 1
    if x.c != 1 or y.w != p.channels:
        return 0
    if p.channels == 3 and x.w == 3:
        return 3
    return 4 if is_aligned and (p.channels | x.n | x.h | x.w) % 4 == 0 else 0


def _streaming(p: _Problem, x: TensorSpec, is_aligned: bool) -> Launch | None:
    rows, columns, wide = p.rows, p.columns, 16 // x.dtype.itemsize
    up, down, taps = factors = rows.up, rows.down, rows.taps
    # For each filter that it is made for, a thread's columns at each depth.
    widths = {
        (1, 1, 4, False): {1: wide, 3: 4, 4: 2},
        (2, 1, 4, False): {1: wide, 3: 4, 4: 2},
        (1, 2, 4, False): {1: wide // 2, 3: 2, 4: 1},
        (2, 1, 12, True): {1: wide, 3: 2, 4: 2},
        (1, 2, 12, True): {1: 4, 3: 2, 4: 2},
        (4, 1, 24, True): {1: 4},
        (1, 4, 24, True): {1: 2},
    }
    width = widths.get((*factors, p.separable), {}).get(depth := _depth(p, is_aligned))
    if not width or x.dtype.itemsize > 4 or (columns.up, columns.down, columns.taps) != factors:
        return None
    top, left = -(-rows.pad % up), -(-columns.pad % up)
    across = ceil_div(columns.out - left, width)
    per_strip = p.batch * p.channels // depth * across
    # Tall strips share fewer rows, which counts with long filters. Short ones fill the GPU.
    height = (64 if p.separable else 32 if up * down == 1 else 16) * up
    while height > 4 * up and per_strip * ceil_div(rows.out, height) < _ENOUGH_THREADS:
        height //= 2
    height = ceil_div(ceil_div(rows.out - top, ceil_div(rows.out - top, height)), up) * up
    count = ceil_div(rows.out - top, height)
    strips = _Strips(
        *map(divisor, (ceil_div(p.channels, 4), across, count, p.channels)),
        *(per_strip * count, x.span, top, left, height, ceil_div(height + taps // down - 1, up)),
        left == 0 and columns.out % width == 0,
    )
    shape = instance("fusedconv::Shape", *factors, p.separable, depth, width)
    kernel = instance("upfirdn2d_streaming_kernel", x.dtype, shape)
    grid, block = (ceil_div(strips.threads, _STREAMING_THREADS),), (_STREAMING_THREADS,)
    variant = Variant("upfirdn2d_streaming.cuh", kernel)
    return Launch(variant, _Streaming(p, strips), grid, block, early=False)


def _tiled(p: _Problem, dtype: torch.dtype) -> Launch | None:
    rows, columns = p.rows, p.columns
    is_interleaved = p.y_strides.c == 1 and p.channels > _PLANES
    groups, out = _MOST_GROUPS if is_interleaved else 1, [min(rows.out, 32), min(columns.out, 32)]
    taps = columns.taps if p.separable else rows.taps * columns.taps
    while True:
        in_h, in_w = (
            ceil_div((side - 1) * axis.down + axis.taps, axis.up)
            for side, axis in zip(out, (rows, columns), strict=True)
        )
        pixels = in_h * (in_w + (out[1] if p.separable else 0)) * groups
        if (shared := (pixels * _PLANES + taps) * sum_dtype(dtype).itemsize) <= _SHARED_BYTES:
            break
        if groups > 1 and out[0] * out[1] <= 64:
            groups //= 2
        elif out[0] * out[1] <= 16:
            return None
        else:
            out[out[0] < out[1]] = ceil_div(max(out), 2)
    across, down = ceil_div(columns.out, out[1]), ceil_div(rows.out, out[0])
    sets = ceil_div(p.batch * p.channels, groups * _PLANES)
    abreast = ceil_div(p.channels, groups * _PLANES) if is_interleaved else 1
    by = _Indexing(*map(divisor, (groups, in_w, out[1], abreast, across, down, p.channels)))
    variant = Variant("upfirdn2d_tiled.cuh", instance("upfirdn2d_tiled_kernel", dtype))
    parameters = _Tiled(p, _Tile(groups, out[0], out[1], in_h, in_w), by)
    grid = ceil_div(sets, abreast) * abreast * across * down
    return Launch(variant, parameters, (grid,), (_THREADS,), shared, early=False)


def _general(p: _Problem, dtype: torch.dtype) -> Launch:
    variant = Variant("upfirdn2d_general.cuh", instance("upfirdn2d_general_kernel", dtype))
    grid = ceil_div(p.batch * p.y_strides.n, _THREADS)
    return Launch(variant, p, (grid,), (_THREADS,), early=False)


def launch_for(x: TensorSpec, separable: bool, r: Resampling, is_aligned: bool) -> Launch:
    """That of the fastest kernel that applies. `is_aligned` is to four elements."""
    strides = x.strides, output_layout(x.shape, x.strides, r)[1]
    p = _Problem(
        *(*map(pointer, range(3)), *x.shape[:2], AxisFields(*r.rows), AxisFields(*r.columns)),
        *(*(StrideFields(*each) for each in strides), separable, r.correlate, r.gain),
    )
    return _streaming(p, x, is_aligned) or _tiled(p, x.dtype) or _general(p, x.dtype)


@functools.lru_cache(1024)
def _runner(
    device: int, dtype: torch.dtype, shape: Shape, strides: Shape, separable: bool, r: Resampling
) -> Callable[[Tensor, Tensor | None], Tensor]:
    spec = TensorSpec(tuple(shape), strides, dtype, torch.device("cuda", device))
    wide, granule = sum_dtype(dtype), 4 * dtype.itemsize
    result = *output_layout(spec.shape, spec.strides, r), spec.dtype, device
    aligned, misaligned = (
        Launcher(gpu_of(device), [launch_for(spec, separable, r, each)]) for each in (True, False)
    )

    def run(x: Tensor, f: Tensor | None) -> Tensor:
        taps = x.new_ones(1, dtype=wide) if f is None else f
        if taps.dtype is not wide or not taps.is_contiguous():
            taps = taps.to(wide).contiguous()
        y, start = empty(*result), x.data_ptr()
        try:
            (misaligned if start % granule else aligned).launch(
                (start, y.data_ptr(), taps.data_ptr())
            )
        except KernelFailure:
            return slabs.upfirdn2d(x, f, r)
        return y

    return run


def prepare(
    x: Tensor, f: Tensor | None, resampling: Resampling
) -> Callable[[Tensor, Tensor | None], Tensor]:
    """The operation for tensors like these."""
    separable = f is not None and f.dim() == 1
    return _runner(x.get_device(), x.dtype, x.shape, x.stride(), separable, resampling)
