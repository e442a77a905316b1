"""The weight gradient of groups and narrow layers. See include/fusedconv/grouped_gradient.cuh.

The addresses are x, the incoming gradient, the result and the scratch. The first three are dense
and channels-last, in the problem's dtype.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fusedconv.backends.cuda.choice import GROUPED, Choice
from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, ceil_div
from fusedconv.backends.cuda.jit.structs import Divisor, Int, Pointer, Struct, divisor, pointer
from fusedconv.backends.cuda.kernels import depthwise
from fusedconv.backends.cuda.kernels.depthwise import CHUNK_BYTES, COLUMNS, OCTET, Axis
from fusedconv.backends.cuda.kernels.occupancy import SCHEDULERS, WARP, evenly, resident_blocks
from fusedconv.backends.problem import WEIGHT_GRAD, ConvProblem

_HEADER = "grouped_gradient.cuh"
_MOST_CHANNELS, _MOST_PAIRS = 128, 64 * 64  # Of a group's channels or filters, and of both.
_MOST_SCRATCH_BYTES = 6 * 2**20
_MOST_REGISTERS, _MOST_WARPS, _MOST_CHOICES = 248, 12, 3
_SUM_THREADS, _PARTS_A_THREAD, _MOST_SUM_ROWS = 256, 8, 128
# In cycles of an H100's multiprocessor: a product on one scheduler, and the second kernel's start.
_PRODUCT, _SECOND_LAUNCH = 3.3, 3000


class _Map(Struct):
    x: Pointer
    pitch: Int
    images: Int
    rows: Axis
    columns: Axis


class _Parameters(Struct):
    x: _Map
    dy: _Map
    result: Pointer
    parts: Pointer
    tiles: Int


class _SumParameters(Struct):
    parts: Pointer
    result: Pointer
    count: Int
    quads: Int
    taps: Int
    filters: Divisor


class Tile(NamedTuple):
    """A choice's knobs, in their order. Inputs and outputs are a group's octets of x and of dy."""

    groups: int
    inputs: int
    outputs: int
    warps_inputs: int
    warps_outputs: int
    rows: int
    panels: int
    stages: int

    @classmethod
    def of(cls, choice: Choice) -> "Tile":
        return cls(*(value for _, value in choice.knobs))

    @property
    def choice(self) -> Choice:
        return Choice(GROUPED, engine=0, knobs=tuple(enumerate(self)))

    @property
    def warps(self) -> int:
        return self.groups * self.inputs // self.warps_inputs * self.outputs // self.warps_outputs


def _octets_in_group(p: ConvProblem) -> tuple[int, int]:
    """Of x and of dy."""
    return ceil_div(p.out_shape[1], OCTET), ceil_div(p.out_shape[0] // p.groups, OCTET)


class _Plan:
    """How the blocks share a problem's channels and tiles."""

    def __init__(self, gpu: Gpu, p: ConvProblem, tile: Tile) -> None:
        self._gpu, self._p, self._tile = gpu, p, tile
        filters, _, height, width = p.out_shape
        self._lengths = tile.rows, COLUMNS // tile.panels
        self._rows = (tile.rows - 1) * p.stride[0] + height
        columns = tile.panels * ((self._lengths[1] - 1) * p.stride[1] + width)
        # The cells and the octets in each, of x and of dy.
        self._fetched = (
            (self._rows * columns, tile.groups * tile.inputs),
            (tile.rows * COLUMNS, tile.groups * tile.outputs),
        )
        chunks = sum(cells * (octets | 1) for cells, octets in self._fetched)
        self._shared_bytes = tile.stages * chunks * CHUNK_BYTES
        pairs, odd = divmod(width * tile.warps_inputs, 2)
        self._lefts, self._row_loads = height * pairs + odd * ceil_div(height, 2), pairs + odd
        registers = 56 + 4 * self._row_loads + tile.warps_outputs * (4 * self._lefts + 2 * height)
        fitting = resident_blocks(gpu, tile.warps, registers, self._shared_bytes)
        self.resident = fitting if registers <= _MOST_REGISTERS else 0

        inputs, outputs = _octets_in_group(p)
        cuts = ceil_div(inputs, tile.inputs) * ceil_div(outputs, tile.outputs)
        self._slabs = ceil_div(filters, OCTET * outputs * tile.groups) * cuts
        pieces = map(depthwise.pieces_of, p.weight.shape[2:], p.dilation, self._lengths)
        self._tiles = ceil_div(p.x.shape[0] * math.prod(pieces), tile.panels)
        self._part_bytes = 4 * math.prod(p.out_shape)

    def _busy_cycles(self, blocks: int) -> float:
        """Of a multiprocessor's units, while that many blocks each take a tile."""
        p, tile = self._p, self._tile
        rights = tile.rows * tile.warps_outputs
        products, left_loads = rights * self._lefts, self._rows * self._row_loads
        others = 130 + 6 * (self._rows + tile.rows) + left_loads + rights
        warps = ceil_div(blocks * tile.warps, SCHEDULERS)
        # Only another warp can fill the waits between a warp's other instructions.
        a_scheduler = math.hypot(warps * max(_PRODUCT * products, products + others), 3 * others)
        loaded = tile.warps * (4 * left_loads + 2 * rights)
        copied = sum(cells * octets for cells, octets in self._fetched) / 8
        # A cycle for each request of up to 128 bytes, and for each sector.
        fetched = sum(
            n * (ceil_div(octets, 8) + octets / 2 + octets % 2) for n, octets in self._fetched
        )
        moved = 2 * (p.x.count + p.weight.count) / (self._slabs * self._tiles)
        units = loaded + copied, fetched, moved / depthwise.BYTES_A_CYCLE
        # They overlap, but never fully.
        return math.pow(a_scheduler**3 + sum((blocks * each) ** 3 for each in units), 1 / 3)

    def _cycles(self, walkers: int) -> float:
        multiprocessors, latency = self._gpu.multiprocessors, depthwise.LATENCY
        blocks = ceil_div(self._slabs * walkers, multiprocessors)
        together = min(blocks, self.resident)
        waiting = (latency + self._busy_cycles(1)) / (self._tile.stages - 1)
        a_tile = math.hypot(self._busy_cycles(together), waiting)
        walking = ceil_div(blocks, together) * (latency + ceil_div(self._tiles, walkers) * a_tile)
        summing = 2 * walkers * self._part_bytes / (multiprocessors * depthwise.BYTES_A_CYCLE)
        return walking + (_SECOND_LAUNCH + summing if walkers > 1 else 0)

    def _counts_of_walkers(self) -> list[int]:
        slots = (self._gpu.multiprocessors * blocks for blocks in range(self.resident + 1))
        most = _MOST_SCRATCH_BYTES // self._part_bytes
        return sorted({evenly(self._tiles, min(each // self._slabs, most)) for each in slots})

    @property
    def cycles(self) -> float:
        return min(map(self._cycles, self._counts_of_walkers()))

    def _map(self, position: int, shape: tuple[int, ...], padding: tuple[int, ...]) -> _Map:
        sizes = shape[2:], self._p.weight.shape[2:], padding, self._p.dilation, self._lengths
        return _Map(pointer(position), shape[1] // OCTET, shape[0], *map(depthwise.axis, *sizes))

    def _summing(self, parts: int) -> Launch:
        filters, group_size, height, width = self._p.out_shape
        quads = self._part_bytes // CHUNK_BYTES
        rows = min(2 ** (ceil_div(parts, _PARTS_A_THREAD) - 1).bit_length(), _MOST_SUM_ROWS)
        columns = _SUM_THREADS // rows
        kernel = instance("grouped::sum_parts_kernel", self._p.dtype, group_size)
        counts = parts, quads, height * width, divisor(filters)
        parameters = _SumParameters(pointer(3), pointer(2), *counts)
        grid = (ceil_div(quads, columns),)
        return Launch(Variant(_HEADER, kernel), parameters, grid, (columns, rows))

    def launches(self) -> tuple[list[Launch], int]:
        p, (*shape, stages) = self._p, self._tile
        walkers = min(self._counts_of_walkers(), key=self._cycles)
        window = depthwise.window_of(p.out_shape, p.stride)
        tile = instance("fusedconv::grouped::Tile", p.dtype, window, _octets_in_group(p)[1], *shape)
        kernel = instance("grouped::grouped_gradient_kernel", tile, stages, self.resident)
        maps = self._map(0, p.x.shape, p.padding), self._map(1, p.weight.shape, (0, 0))
        parameters = _Parameters(*maps, pointer(2), pointer(3) if walkers > 1 else 0, self._tiles)
        grid, block = (self._slabs, walkers), (WARP * self._tile.warps,)
        first = Launch(Variant(_HEADER, kernel), parameters, grid, block, self._shared_bytes)
        if walkers == 1:
            return [first], 0
        return [first, self._summing(walkers)], walkers * self._part_bytes


def _has_small_groups(p: ConvProblem) -> bool:
    """cuDNN is at its floor for a 1x1 layer that is not square."""
    filters, channels = p.out_shape[0] // p.groups, p.out_shape[1]
    if filters % OCTET or channels % OCTET:
        return filters == channels and OCTET % channels == 0
    is_small = max(filters, channels) <= _MOST_CHANNELS and filters * channels <= _MOST_PAIRS
    return is_small and (filters == channels or math.prod(p.out_shape[2:]) > 1)


def _takes(gpu: Gpu, p: ConvProblem) -> bool:
    if p.direction != WEIGHT_GRAD or len(p.out_shape) != 4:
        return False
    filters, _, *window = p.out_shape
    sides = *p.x.shape[1:], *p.weight.shape[2:], *p.padding, *p.dilation
    return (
        depthwise.has_tensor_cores(gpu, p.dtype)
        and p.channels_last
        and not p.has_epilogue
        and all(0 < count < 2**31 for count in p.element_counts)
        and filters % OCTET == 0
        and _has_small_groups(p)
        and depthwise.is_within_limits(window, p.stride, sides)
    )


def _shares(in_group: int, in_warp: tuple[int, ...]) -> list[tuple[int, int]]:
    """A block's and a warp's octets of one group. At most one lies past its end."""
    return [
        (block, warp)
        for warp in in_warp
        for block in range(warp, in_group + 2, warp)
        if block == in_group or (min(block, in_group) > 1 and -in_group % block <= in_group % 2)
    ]


def _tiles(p: ConvProblem) -> Iterator[Tile]:
    """A block has several groups only if they are whole."""
    inputs, outputs = _octets_in_group(p)
    all_groups = p.out_shape[0] // (OCTET * outputs)
    counts = {n for n in (1, 2, 3, 4, 6, 8) if n < all_groups} | {min(all_groups, 9)}
    shares = _shares(inputs, (1, 2)), _shares(outputs, (1, 2, 3, 4))
    for groups, x, dy in itertools.product(sorted(counts), *shares):
        shape = groups, x[0], dy[0], x[1], dy[1]
        is_whole = x[0] >= inputs and dy[0] >= outputs
        if (groups == 1 or is_whole) and Tile(*shape, 0, 0, 0).warps <= _MOST_WARPS:
            for walk in itertools.product((2, 4, 7, 8, 14), (1, 2), (2, 3)):
                yield Tile(*shape, *walk)


def choices(gpu: Gpu, p: ConvProblem) -> list[Choice]:
    """Two that differ only in their panels or stages would tell the tuner little."""
    if not _takes(gpu, p):
        return []
    plans = {tile: plan for tile in _tiles(p) if (plan := _Plan(gpu, p, tile)).resident}
    distinct: dict[tuple[int, ...], Choice] = {}
    for tile in sorted(plans, key=lambda tile: plans[tile].cycles):
        distinct.setdefault(tile[:-2], tile.choice)
    return list(distinct.values())[:_MOST_CHOICES]


def can_run(gpu: Gpu, p: ConvProblem, choice: Choice) -> bool:
    """Also for a choice that was made for another size."""
    if choice.kind != GROUPED or len(choice.knobs) != len(Tile._fields) or not _takes(gpu, p):
        return False
    tile = Tile.of(choice)
    return tile in _tiles(p) and _Plan(gpu, p, tile).resident > 0


def launches(gpu: Gpu, p: ConvProblem, choice: Choice) -> tuple[list[Launch], int]:
    """Also the scratch's bytes. If those are 0, nothing reads its address."""
    return _Plan(gpu, p, Tile.of(choice)).launches()
