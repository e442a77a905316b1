"""Depthwise convolutions, and groups of up to 32 channels. See include/fusedconv/depthwise.cuh."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fusedconv.backends.cuda.choice import DEPTHWISE, Choice
from fusedconv.backends.cuda.jit.compiler import OLDEST, Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, ceil_div
from fusedconv.backends.cuda.jit.structs import (
    Divisor,
    Int,
    Pointer,
    Struct,
    divisor,
    extended,
    pointer,
)
from fusedconv.backends.cuda.kernels import fused_expression
from fusedconv.backends.cuda.kernels.occupancy import (
    SCHEDULERS,
    WARP,
    evenly,
    registers_for,
    resident_blocks,
)
from fusedconv.backends.problem import FusedConv
from fusedconv.graph.layout import pitch_of
from fusedconv.graph.values import TensorSpec

OCTET, CHUNK_BYTES, COLUMNS = 8, 16, 16
_MOST_TAPS, _MOST_STRIDE, _MOST_SIDE = 81, 4, 2**20
_MOST_CHOICES = 3
_WIDE_GROUPS, _MOST_WIDE_TAPS = (16, 24, 32), 9  # A thread holds each tap of each octet.
_TENSOR_CORES = {torch.float16: OLDEST, torch.bfloat16: (8, 0)}
_MOMENTS_REGISTERS = 0, 8, 28  # By the number of powers.
# Of an H100's multiprocessor. A block waits the latency, in cycles, for each tile.
LATENCY, BYTES_A_CYCLE = 1500, 13


class Axis(Struct):
    size: Int
    out: Int
    pad: Int
    dilation: Int
    length: Int
    phases: Divisor
    pieces: Divisor


def pieces_of(out: int, dilation: int, length: int) -> int:
    return min(dilation, out) * ceil_div(out, dilation * length)


def axis(size: int, out: int, pad: int, dilation: int, length: int) -> Axis:
    phases, pieces = min(dilation, out), pieces_of(out, dilation, length)
    return Axis(size, out, pad, dilation, length, divisor(phases), divisor(pieces))


class _Fixed(Struct):
    x: Pointer
    weight: Pointer
    moments: Pointer
    pitch: Int
    octets: Int
    images: Int
    strips: Int
    rows: Axis
    columns: Axis
    parts: Int


class Tile(NamedTuple):
    """A choice's knobs, in their order."""

    octets: int
    rows: int
    panels: int

    @classmethod
    def of(cls, choice: Choice) -> "Tile":
        return cls(*(value for _, value in choice.knobs))

    def input_size(self, p: FusedConv) -> tuple[int, int]:
        height, width = p.weight.shape[2:]
        columns = (COLUMNS // self.panels - 1) * p.stride[1] + width
        return (self.rows - 1) * p.stride[0] + height, self.panels * columns


class Demands(NamedTuple):
    """Of a block, for each tile."""

    shared_bytes: int
    registers: int
    cycles: float  # A rough sum over the multiprocessor's units.


def demands(p: FusedConv, tile: Tile, input_size: tuple[int, int] | None = None) -> Demands:
    """`input_size` is for a tile whose input is spread out."""
    rows, columns = input_size or tile.input_size(p)
    _, group_size, height, width = p.weight.shape
    cells, pixels = rows * columns, tile.rows * COLUMNS
    sums = 2 * (tile.octets * (pixels + 8) + 4)
    terms, is_wide = width * ceil_div(group_size, OCTET), group_size > OCTET
    weights = 0 if is_wide else tile.octets * height * width * group_size
    chunks = cells * (tile.octets | 1) + sums + weights
    held = 40 + height * terms + registers_for(p.epilogue) + _MOMENTS_REGISTERS[p.powers]
    products = tile.rows * height * ceil_div(terms, 2)
    a_warp = 40 + products + 2 * rows * terms + cells / 2 + 40 * ceil_div(tile.rows, 2)
    requests = (cells + pixels) * ceil_div(tile.octets, 8)  # Each for up to 128 bytes.
    multiplying = 4 * (height + 1) + (2 if is_wide else 4) * terms
    registers = held + max(multiplying, registers_for(p.epilogue) + 16)
    return Demands(chunks * CHUNK_BYTES, registers, tile.octets * a_warp + 3 * requests)


class Walk:
    """How the blocks share a problem's tiles. They read `x`, from which its input may be made."""

    def __init__(self, gpu: Gpu, x: TensorSpec, p: FusedConv, tile: Tile, needs: Demands) -> None:
        self._gpu, self._x, self._p, self._tile, self._needs = gpu, x, p, tile, needs
        self.is_wide = p.weight.shape[1] > OCTET
        self.resident = resident_blocks(gpu, tile.octets, needs.registers, needs.shared_bytes)
        self._slabs = ceil_div(p.out_shape[1], OCTET * tile.octets)
        self._most_walkers = max(self.resident * gpu.multiprocessors // self._slabs, 1)
        bands = ceil_div(p.out_shape[2], p.dilation[0] * tile.rows)
        # Longer strips have fewer moments, and shorter ones share the work more evenly.
        lengths = sorted({ceil_div(bands, cuts) for cuts in range(1, min(bands, 256) + 1)})
        least = min(map(self._tiles_a_block, lengths))
        self._bands = max(n for n in lengths if self._tiles_a_block(n) <= 1.1 * least)

    def _lengths(self, bands: int) -> tuple[int, int]:
        return bands * self._tile.rows, COLUMNS // self._tile.panels

    def _pieces(self, bands: int) -> list[int]:
        return list(map(pieces_of, self._p.out_shape[2:], self._p.dilation, self._lengths(bands)))

    def _strips(self, bands: int) -> int:
        return ceil_div(self._p.out_shape[0] * math.prod(self._pieces(bands)), self._tile.panels)

    def _tiles_a_block(self, bands: int) -> int:
        return bands * ceil_div(self._strips(bands), self._most_walkers)

    @property
    def parts(self) -> int:
        return self.grid[1] if self._p.sums_batch else math.prod(self._pieces(self._bands))

    @property
    def _all_parts(self) -> int:
        return self.parts * (1 if self._p.sums_batch else self._p.out_shape[0])

    @property
    def grid(self) -> tuple[int, int]:
        return self._slabs, evenly(self._strips(self._bands), self._most_walkers)

    @property
    def cycles(self) -> float:
        """A block waits and works in turn, so only several together keep all units busy."""
        p, tiles = self._p, self._slabs * self._strips(self._bands) * self._bands
        blocks = ceil_div(math.prod(self.grid), self._gpu.multiprocessors)
        moments = p.powers * self._all_parts * p.out_shape[1]  # Written, and read again.
        moved = 2 * (self._x.count + math.prod(p.out_shape)) + 16 * moments
        memory = moved / tiles / BYTES_A_CYCLE
        alone = LATENCY + memory + self._needs.cycles * max(SCHEDULERS / self._tile.octets, 1)
        together = blocks * math.hypot(memory, self._needs.cycles / 2)
        summing = 2 * p.powers * self.parts  # By whatever reads the moments.
        return self._tiles_a_block(self._bands) * math.hypot(alone, together) + summing

    def fixed(self, weight: int, moments: int) -> _Fixed:
        """Both are positions among the addresses."""
        p, bands, pitch = self._p, self._bands, pitch_of(*self._x[:2]) or 0
        sizes = p.x.shape[2:], p.out_shape[2:], p.padding, p.dilation, self._lengths(bands)
        pointers = pointer(0), pointer(weight), pointer(moments) if p.powers else 0
        counts = pitch // OCTET, p.out_shape[1] // OCTET, p.out_shape[0], self._strips(bands)
        return _Fixed(*pointers, *counts, *map(axis, *sizes), self._all_parts)

    def template_arguments(self, window: str) -> tuple[str, int, str]:
        tile = instance("fusedconv::depthwise::Tile", self._p.x.dtype, window, *self._tile)
        powers, sums_batch = self._p.powers, self._p.sums_batch
        return tile, self.resident, instance("fusedconv::depthwise::Moments", powers, sums_batch)

    def launch(self, variant: Variant, parameters: Any) -> Launch:
        block = (WARP * self._tile.octets,)
        return Launch(variant, parameters, self.grid, block, self._needs.shared_bytes)


def window_of(filter_shape: tuple[int, ...], stride: tuple[int, ...]) -> str:
    _, group_size, *size = filter_shape
    return instance("fusedconv::depthwise::Window", *size, *stride, group_size)


def has_whole_octets(p: FusedConv) -> bool:
    """Whether x is 2-D, of the weight's half dtype, and can be read 16 bytes at a time."""
    if len(p.x.shape) != 4 or len(p.weight.shape) != 4 or p.x.dtype != p.weight.dtype:
        return False
    pitch = pitch_of(*p.x[:2])
    return (
        p.x.dtype in (torch.float16, torch.bfloat16)
        and p.x.count > 0
        and pitch is not None
        and pitch < 2**31
        and pitch % OCTET == p.x.shape[1] % OCTET == 0
    )


def is_within_limits(window: Sequence[int], stride: Sequence[int], sides: Sequence[int]) -> bool:
    return (
        math.prod(window) <= _MOST_TAPS
        and max(stride) <= _MOST_STRIDE
        and max(map(abs, sides)) <= _MOST_SIDE
    )


def has_tensor_cores(gpu: Gpu, dtype: torch.dtype) -> bool:
    return dtype in _TENSOR_CORES and gpu.capability >= _TENSOR_CORES[dtype]


def takes(gpu: Gpu, p: FusedConv) -> bool:
    if gpu.capability < OLDEST or p.prologue or not has_whole_octets(p):
        return False
    filters, group_size, *window = p.weight.shape
    sides = *p.x.shape[1:], *p.out_shape[2:], *p.padding, *p.dilation
    is_wide = group_size in _WIDE_GROUPS and math.prod(window) <= _MOST_WIDE_TAPS
    return (
        filters == p.x.shape[1] == group_size * p.groups
        and (OCTET % group_size == 0 or (is_wide and has_tensor_cores(gpu, p.x.dtype)))
        and is_within_limits(window, p.stride, sides)
        and fused_expression.is_supported(p.epilogue)
    )


def tiles(p: FusedConv) -> Iterator[Tile]:
    """An odd number of octets splits 32-byte sectors, so only whole groups may call for one."""
    octets, in_group = p.out_shape[1] // OCTET, ceil_div(p.weight.shape[1], OCTET)
    fitting = range(2, 9, 2) if in_group == 1 else range(in_group, 10, in_group)
    widths = {n for n in fitting if n < octets} | ({octets} if octets <= 9 else set())
    # The moments cross shared memory in the place of two rows of sums for each power.
    heights = [rows for rows in (2, 4, 7, 8, 14) if rows >= 2 * p.powers]
    return itertools.starmap(Tile, itertools.product(sorted(widths), heights, (1, 2)))


def best_choices(walks: dict[Tile, Walk]) -> Iterator[Choice]:
    """Two that differ only in their panels would tell the tuner little, or for wide groups rows."""
    fitting = [tile for tile, walk in walks.items() if walk.resident]
    distinct: dict[tuple[int, int], Tile] = {}
    for tile in sorted(fitting, key=lambda tile: walks[tile].cycles):
        distinct.setdefault((tile.octets, 0 if walks[tile].is_wide else tile.rows), tile)
    for tile in itertools.islice(distinct.values(), _MOST_CHOICES):
        yield Choice(DEPTHWISE, engine=0, knobs=tuple(enumerate(tile)))


def _walk(gpu: Gpu, p: FusedConv, tile: Tile) -> Walk:
    return Walk(gpu, p.x, p, tile, demands(p, tile))


def choices(gpu: Gpu, p: FusedConv) -> Iterator[Choice]:
    if takes(gpu, p):
        yield from best_choices({tile: _walk(gpu, p, tile) for tile in tiles(p)})


def can_run(gpu: Gpu, p: FusedConv, choice: Choice) -> bool:
    """Also for a choice that was made for another size."""
    tile = Tile.of(choice)
    return takes(gpu, p) and tile in tiles(p) and _walk(gpu, p, tile).resident > 0


def moment_parts(gpu: Gpu, p: FusedConv, choice: Choice) -> int:
    return _walk(gpu, p, Tile.of(choice)).parts


def launch(gpu: Gpu, p: FusedConv, choice: Choice) -> Launch:
    return launch_of(_walk(gpu, p, Tile.of(choice)), window_of(p.weight.shape, p.stride), p)


def launch_of(walk: Walk, window: str, p: FusedConv) -> Launch:
    _, epilogue = fused_expression.bind(None, p.epilogue, 2)
    arguments = walk.template_arguments(window)
    kernel = instance("depthwise::depthwise_kernel", *arguments, epilogue.type)
    parameters = extended(walk.fixed(weight=1, moments=epilogue.end), epilogue=epilogue.parameters)
    return walk.launch(Variant("depthwise.cuh", kernel, epilogue.emitted), parameters)
