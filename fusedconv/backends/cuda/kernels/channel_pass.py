"""Plans the passes of channel_pass.cuh, which may sum by channel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, ceil_div
from fusedconv.backends.cuda.jit.structs import (
    Bool,
    Divisor,
    Int,
    Long,
    Pointer,
    Struct,
    divisor,
    joined,
)
from fusedconv.backends.dtypes import sum_dtype

_THREADS, _TOTALS_THREADS, _WARP, _PACKS_PER_THREAD = 256, 512, 32, 8
_SHORTEST_RUN = 128
_WIDEST_BLOCK = 32  # Packs. Narrow, tall blocks leave few partial sums.


class Extent(NamedTuple):
    """A dense tensor seen as (outer, channels, inner), whatever its rank and layout."""

    elements: int
    channels: int
    inner: int


def extent_from(shape: Sequence[int], strides: Sequence[int], dim: int | None) -> Extent:
    count, channels = math.prod(shape), 1 if dim is None else shape[dim]
    return Extent(count, channels, count if channels == 1 else strides[dim or 0])


def lanes_of(dtype: torch.dtype) -> int:
    return 8 if dtype.itemsize == 2 else 4


class ExtentField(Struct):
    count: Long
    channels: Long
    inner: Long


class Operand(Struct):
    data: Pointer
    dtype: Int


class ChannelIndex(Struct):
    inner: Divisor
    channels: Divisor


def channel_index(extent: Extent) -> ChannelIndex:
    return ChannelIndex(divisor(extent.inner), divisor(extent.channels))


class Functor(NamedTuple):
    """A kernel's template argument, and its fields."""

    header: str
    name: str
    fields: Any
    emitted: str = ""


class _Runs(Struct):
    partials: Pointer
    run: Long
    items: Long
    chunks: Divisor


class _Columns(Struct):
    partials: Pointer
    count: Long
    row_length: Long
    rows: Long
    across: Divisor
    down: Long
    sweeps: Bool
    from_end: Bool


class _Totals(Struct):
    partials: Pointer
    extent: ExtentField
    inner: Divisor
    width: Int


class Pass(NamedTuple):
    """Over one tensor. `resident` is how many of its blocks a multiprocessor should hold."""

    gpu: Gpu
    dtype: torch.dtype
    extent: Extent
    is_aligned: bool
    resident: int
    from_end: bool = False

    def _runs(self, op: Functor, partials: int) -> tuple[Launch, Extent]:
        (count, channels, run), lanes = self.extent, lanes_of(self.dtype)
        # A run that starts inside a pack reaches a little further from that pack's start.
        reach = run if run % lanes == 0 else run + lanes - 1
        chunks = ceil_div(reach, _WARP * _PACKS_PER_THREAD * lanes)
        items = count // run * chunks
        kernel = instance("channel_pass::runs_kernel", self.dtype, op.name)
        parameters = joined("op", op.fields, _Runs(partials, run, items, divisor(chunks)))
        grid = ceil_div(items, _THREADS // _WARP)
        launch = Launch(Variant(op.header, kernel, op.emitted), parameters, (grid,), (_THREADS,))
        return launch, Extent(items, channels, chunks)

    def _columns(self, op: Functor, partials: int) -> tuple[Launch, Extent]:
        (count, channels, inner), lanes = self.extent, lanes_of(self.dtype)
        row_length = math.lcm(channels * inner, lanes)
        across, rows = ceil_div(row_length // lanes, _WIDEST_BLOCK), ceil_div(count, row_length)
        width = ceil_div(row_length // lanes, across)
        down = ceil_div(rows, _THREADS // width * _PACKS_PER_THREAD)
        if partials:  # A summing pass is one wave of blocks.
            down = min(max(self.resident * self.gpu.multiprocessors // across, 1), down)
        is_whole = self.dtype.itemsize == 2 and self.is_aligned and count % row_length == 0
        resident = self.resident if is_whole or self.dtype.itemsize == 4 else 2
        kernel = instance("channel_pass::columns_kernel", self.dtype, op.name, is_whole, resident)
        directions = bool(partials), self.from_end
        plan = _Columns(partials, count, row_length, rows, divisor(across), down, *directions)
        variant, block = Variant(op.header, kernel, op.emitted), (width, _THREADS // width)
        launch = Launch(variant, joined("op", op.fields, plan), (across * down,), block)
        return launch, Extent(down * row_length, channels, inner)

    def plan(self, op: Functor, partials: int = 0) -> tuple[Launch, Extent]:
        """The launch, and the extent of each sum's partials. Without those it sums nothing."""
        return (self._columns if self.extent.inner < _SHORTEST_RUN else self._runs)(op, partials)

    def with_totals(
        self, op: Functor, partials: int, sums: int, done: Functor
    ) -> tuple[list[Launch], int]:
        """Both launches, and how many values `partials` must have room for."""
        first, extent = self.plan(op, partials)
        last = totals(done, partials, extent, sums, sum_dtype(self.dtype))
        return [first, last], sums * extent.elements


def totals(done: Functor, partials: int, extent: Extent, sums: int, dtype: torch.dtype) -> Launch:
    width = 8 if extent.inner == 1 else 1
    variant = Variant(done.header, instance("channel_pass::totals_kernel", dtype, sums, done.name))
    plan = _Totals(partials, ExtentField(*extent), divisor(extent.inner), width)
    grid = ceil_div(extent.channels, width)
    return Launch(variant, joined("done", done.fields, plan), (grid,), (_TOTALS_THREADS,))
