"""A convolution of the caller's own image. See include/fusedconv/first_layer.cuh."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fusedconv.backends.cuda.choice import IMAGE, Choice
from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, ceil_div
from fusedconv.backends.cuda.jit.structs import (
    Divisor,
    Int,
    Long,
    Pointer,
    Struct,
    Unsigned,
    divisor,
    extended,
    pointer,
)
from fusedconv.backends.cuda.kernels import fused_expression
from fusedconv.backends.cuda.kernels.occupancy import WARP, evenly, registers_for, resident_blocks
from fusedconv.backends.problem import FusedConv

_OLDEST = 8, 0
_COLUMNS, _PAIR_BYTES, _LOADS_IN_FLIGHT = 32, 4, 40
_MOST_CHANNELS, _MOST_TEAMS, _MOST_SIDE = 8, 4, 2**19
_MOST_REGISTERS, _MOST_BATCHES, _MOST_CHOICES = 255, 2, 3
_LATENCY = 2000  # Cycles for which a block waits for each batch of loads.


class _Fixed(Struct):
    x: Pointer
    weight: Pointer
    stride_n: Long
    stride_c: Long
    stride_h: Unsigned
    stride_w: Unsigned
    in_h: Int
    in_w: Int
    out_h: Int
    out_w: Int
    pad_h: Int
    pad_w: Int
    filters: Int
    tiles: Int
    tiles_down: Divisor
    tiles_across: Divisor


class _Tile(NamedTuple):
    """A choice's knobs, in their order."""

    rows: int
    filters: int  # Of a team of warps.
    teams: int
    team_size: int


def _tile_of(choice: Choice) -> _Tile:
    return _Tile(*(value for _, value in choice.knobs))


def _pairs(p: FusedConv) -> int:
    return ceil_div(p.x.shape[1], 2)


def _steps(p: FusedConv) -> int:
    return ceil_div(_pairs(p) * math.prod(p.weight.shape[2:]), 4)


class _Plan:
    def __init__(self, gpu: Gpu, p: FusedConv, tile: _Tile) -> None:
        self._gpu, self._p, self._tile = gpu, p, tile
        axes = zip((tile.rows, _COLUMNS), p.weight.shape[2:], p.stride, p.dilation, strict=True)
        rows, columns = ((n - 1) * stride + (k - 1) * step + 1 for n, k, stride, step in axes)
        self._pixels, self.warps = rows * columns, tile.teams * tile.team_size
        self.shared_bytes = _pairs(p) * rows * (columns + 8 * (p.stride[1] == 1)) * _PAIR_BYTES
        self._batches = ceil_div(self._pixels * p.x.shape[1], WARP * self.warps * _LOADS_IN_FLIGHT)
        registers = 80 + _steps(p) * (tile.filters // 8 + 1) + registers_for(p.epilogue)
        self.resident = 0
        if registers <= _MOST_REGISTERS and self._batches <= _MOST_BATCHES:
            self.resident = resident_blocks(gpu, self.warps, registers, self.shared_bytes)
        images, filters, height, width = p.out_shape
        self.down, self.across = ceil_div(height, tile.rows), ceil_div(width, _COLUMNS)
        self.tiles = images * self.down * self.across
        slabs = ceil_div(filters, tile.teams * tile.filters)
        self.grid = evenly(self.tiles, self.resident * gpu.multiprocessors // slabs), slabs

    @property
    def cycles(self) -> float:
        """From the warps' instructions, and the waits that other blocks fill."""
        p, tile = self._p, self._tile
        products = _steps(p) * (3 + tile.filters // 8)
        a_patch = 30 + products + (160 if tile.filters == 16 else 260)
        loading = self._pixels / WARP * (8 + 4 * p.x.shape[1])
        instructions = loading + 40 * self.warps + 2 * tile.rows * tile.teams * a_patch
        alone = self._batches * _LATENCY + 2 * instructions / self.warps
        together = ceil_div(math.prod(self.grid), self._gpu.multiprocessors) * instructions / 4
        return ceil_div(self.tiles, self.grid[0]) * math.hypot(alone, together)


def _takes(gpu: Gpu, p: FusedConv) -> bool:
    if gpu.capability < _OLDEST or p.prologue or p.powers or len(p.x.shape) != 4:
        return False
    image = p.x._replace(shape=p.x.shape[1:], strides=p.x.strides[1:])
    sides = *p.x.shape[2:], *p.out_shape[1:], *map(abs, p.padding)
    return (
        p.weight.dtype in (torch.float16, torch.bfloat16)
        and p.x.dtype in (p.weight.dtype, torch.float32)
        and p.groups == 1
        and p.x.count > 0
        and p.x.shape[1] <= _MOST_CHANNELS
        and image.span < 2**31
        and max(sides) <= _MOST_SIDE
        and fused_expression.is_supported(p.epilogue)
        and math.prod(p.out_shape) // p.out_shape[1] < 2**30
    )


def _tiles(p: FusedConv) -> Iterator[_Tile]:
    for filters in (16, 32):
        needed = ceil_div(p.out_shape[1], filters)
        teams = evenly(needed, _MOST_TEAMS)
        for rows in (2, 4, 8, 16):
            yield _Tile(rows, filters, teams, 4 if teams == 1 else 2)


def choices(gpu: Gpu, p: FusedConv) -> Iterator[Choice]:
    if not _takes(gpu, p):
        return
    plans = {tile: _Plan(gpu, p, tile) for tile in _tiles(p)}
    fitting = [tile for tile, plan in plans.items() if plan.resident]
    for tile in sorted(fitting, key=lambda tile: plans[tile].cycles)[:_MOST_CHOICES]:
        yield Choice(IMAGE, engine=0, knobs=tuple(enumerate(tile)))


def can_run(gpu: Gpu, p: FusedConv, choice: Choice) -> bool:
    """Also for a choice that was made for another size."""
    return _takes(gpu, p) and _Plan(gpu, p, _tile_of(choice)).resident > 0


def launch(gpu: Gpu, p: FusedConv, choice: Choice) -> Launch:
    tile = _tile_of(choice)
    plan, (_, epilogue) = _Plan(gpu, p, tile), fused_expression.bind(None, p.epilogue, 2)
    axes = (
        instance("fusedconv::first_layer::Axis", *each)
        for each in zip(p.weight.shape[2:], p.stride, p.dilation, strict=True)
    )
    described = p.x.dtype, p.weight.dtype, p.x.shape[1], *axes, *tile
    arguments = instance("fusedconv::first_layer::Tile", *described), plan.resident, epilogue.type
    kernel = instance("first_layer::first_layer_kernel", *arguments)
    fixed = _Fixed(
        *(pointer(0), pointer(1), *p.x.strides, *p.x.shape[2:], *p.out_shape[2:], *p.padding),
        *(p.out_shape[1], plan.tiles, divisor(plan.down), divisor(plan.across)),
    )
    return Launch(
        Variant("first_layer.cuh", kernel, epilogue.emitted),
        extended(fixed, epilogue=epilogue.parameters),
        plan.grid,
        (WARP * plan.warps,),
        plan.shared_bytes,
    )
