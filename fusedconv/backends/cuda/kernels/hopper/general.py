"""The general kernel: its tiles for a problem, what each should cost, and its launch.

The sizes here follow include/fusedconv/hopper/general_conv.cuh.
"""

import ctypes
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import torch

from fusedconv.backends.cuda.choice import GENERAL, PATCH, Choice
from fusedconv.backends.cuda.jit.compiler import HOPPER, Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, ceil_div, round_up
from fusedconv.backends.cuda.jit.structs import (
    Bool,
    Divisor,
    Float,
    Int,
    Pointer,
    Struct,
    TensorMap,
    divisor,
    extended,
    pointer,
)
from fusedconv.backends.cuda.kernels import fused_expression
from fusedconv.backends.cuda.kernels.fused_expression import LANES, PER_PIXEL
from fusedconv.backends.cuda.kernels.hopper.tensor_maps import matrix, strided, windows
from fusedconv.backends.problem import FusedConv
from fusedconv.graph.layout import pitch_of

_THREADS, _WARPS, _PRODUCT_PIXELS, _WIDTH = 128, 4, 64, 8
_MOST_FILTERS, _MOST_SUMS = 128, 128  # The latter are a thread's.
_SHARED_BYTES, _SWIZZLE_SPAN, _RESERVED_BYTES = 228 * 1024, 1024, 1024
_FEWEST_STAGES, _MOST_STAGES = 3, 12
_MOST_BYTES_OF_A_WHOLE_WINDOW = 10 * 1024  # With more weights than this, a step takes one row.
_MOST_PATCH_TAPS = 49
_MOST_CHOICES, _MOST_COST_RATIO = 3, 1.6
# Estimates for an H100, in clocks of one multiprocessor.
_L2_BYTES_PER_CLOCK, _SHARED_BYTES_PER_CLOCK, _CLOCKS_PER_LOADED_ROW = 40, 128, 2
_CLOCKS_PER_STEP, _CLOCKS_PER_ROUND, _LOAD_LATENCY = 40, 100, 1000

_Triple = Annotated[Sequence[int], ctypes.c_int32 * 3]


class _Geometry(Struct):
    x: TensorMap
    weight: TensorMap
    moments: Pointer
    normalised: Pointer
    pitch: Int
    eps: Float
    tiles: Int
    steps: Int
    channels: Int
    filters: Int
    pixels: Int
    summed_images: Int
    size: _Triple
    out_size: _Triple
    stride: _Triple
    padding: _Triple
    dilation: _Triple
    loads: _Triple
    is_matrix: Bool
    from_end: Bool
    filter_tiles: Divisor
    per_group: Divisor
    across: Divisor
    down: Divisor
    slices: Divisor
    per_image: Divisor
    tiles_per_sum: Divisor


def _triple(sides: Sequence[int], slices: int = 1) -> tuple[int, ...]:
    return (slices, *sides)[-3:]


def _is_matrix(p: FusedConv) -> bool:
    return {*p.weight.shape[2:], *p.stride} == {1} and p.x.shape[2:] == p.out_shape[2:]


def _has_patches(p: FusedConv) -> bool:
    return p.stride[-2:] == (1, 1) and math.prod(p.weight.shape[-2:]) <= _MOST_PATCH_TAPS


def _takes(gpu: Gpu, p: FusedConv) -> bool:
    """The window's limits are those of the copy engine."""
    pitch, rank, (filters, channels, *window) = pitch_of(*p.x[:2]), len(p.x.shape), p.weight.shape
    spans = [(size - 1) * step for size, step in zip(window, p.dilation, strict=True)]
    return (
        gpu.capability == HOPPER
        and p.x.dtype == p.weight.dtype in (torch.float16, torch.bfloat16)
        and pitch is not None
        and pitch % LANES == channels % LANES == 0
        and (rank == 4 or (rank == 5 and p.groups == 1))
        and (p.groups == 1 or filters // p.groups % LANES == 0)
        and max(p.stride) <= 8
        and max(*p.padding, *spans) < 112
        and max(p.x.span, p.weight.count) < 2**31
        and p.x.count > 0
        and all(map(fused_expression.is_supported, (p.prologue, p.epilogue)))
        and not (p.stores_prologue and (rank == 5 or p.x.shape[2:] != p.out_shape[2:]))
        and not (
            p.prologue and any(a.extent == PER_PIXEL for a in fused_expression.accesses(p.prologue))
        )
    )


class _Memory(NamedTuple):
    """The first three are bytes of shared memory."""

    patch: int
    weights: int
    statistics: int
    steps_per_patch: int
    kept_steps: int

    def before_weights(self, stages: int) -> int:
        patches = 1 + ceil_div(stages - 1, self.steps_per_patch)
        return round_up(patches * self.patch + 8 * stages + self.statistics, _SWIZZLE_SPAN)

    def total(self, stages: int) -> int:
        weights = (self.kept_steps or stages) * self.weights
        return self.before_weights(stages) + weights + _SWIZZLE_SPAN


@functools.cache
def _most_stages(memory: _Memory, resident: int) -> int:
    room = _SHARED_BYTES // resident - _RESERVED_BYTES
    return next((n for n in range(_MOST_STAGES, 0, -1) if memory.total(n) <= room), 0)


class _Tiling(NamedTuple):
    p: FusedConv
    is_rectangle: bool
    filters: int
    products: int
    depth: int
    resident: int  # Blocks on a multiprocessor.
    keeps: bool = False  # A block loads its weights only once.

    @property
    def choice(self) -> Choice:
        knobs = tuple(enumerate(map(int, self[3:])))
        return Choice(PATCH if self.is_rectangle else GENERAL, engine=self.filters, knobs=knobs)

    @property
    def window(self) -> tuple[int, ...]:
        """The arguments of the template of that name."""
        if not (self.is_rectangle and _has_patches(self.p)):
            return 1, 1, 1, 1, 1
        rows, columns = self.p.weight.shape[-2:]
        is_small = rows * columns * self.filters * self.depth * 2 <= _MOST_BYTES_OF_A_WHOLE_WINDOW
        return rows, columns, *self.p.dilation[-2:], rows if is_small or self.keeps else 1

    @property
    def height(self) -> int:
        return self.products * _PRODUCT_PIXELS // _WIDTH

    @property
    def patch(self) -> tuple[int, int]:
        rows, columns, row_dilation, column_dilation, _ = self.window
        return self.height + (rows - 1) * row_dilation, _WIDTH + (columns - 1) * column_dilation

    @property
    def loads(self) -> tuple[int, ...]:
        slices, rows, columns = _triple(self.p.weight.shape[2:])
        return slices, rows // self.window[0], columns // self.window[1]

    @property
    def patch_count(self) -> int:
        return math.prod(self.loads) * ceil_div(self.p.weight.shape[1], self.depth)

    @property
    def steps_per_patch(self) -> int:
        return self.window[0] // self.window[4]

    @property
    def step_taps(self) -> int:
        return self.window[1] * self.window[4]

    @property
    def per_group(self) -> int:
        return ceil_div(self.p.weight.shape[0] // self.p.groups, self.filters)

    @property
    def grid_of_image(self) -> tuple[int, ...]:
        """In rectangles, or else in pixels."""
        slices, rows, columns = _triple(self.p.out_shape[2:])
        if self.is_rectangle:
            return slices, ceil_div(rows, self.height), ceil_div(columns, _WIDTH)
        return slices, rows, columns

    @property
    def pixel_tiles(self) -> int:
        count = self.p.out_shape[0] * math.prod(self.grid_of_image)
        return count if self.is_rectangle else ceil_div(count, self.products * _PRODUCT_PIXELS)

    @property
    def tiles_per_sum(self) -> int:
        return self.pixel_tiles if self.p.sums_batch else math.prod(self.grid_of_image)

    @property
    def filter_tiles(self) -> int:
        return self.per_group * self.p.groups

    @property
    def memory(self) -> _Memory:
        patch, weights = (
            round_up(rows * self.depth * 2, _SWIZZLE_SPAN)
            for rows in (math.prod(self.patch), self.step_taps * self.filters)
        )
        statistics = 8 * self.products * _PRODUCT_PIXELS * (self.p.eps is not None)
        kept_steps = self.patch_count * self.keeps
        return _Memory(patch, weights, statistics, self.steps_per_patch, kept_steps)

    @property
    def stages(self) -> int:
        return _most_stages(self.memory, self.resident)

    @property
    def is_valid(self) -> bool:
        p = self.p
        if self.is_rectangle:
            suits = max(self.patch) <= 256 and (not p.prologue or _has_patches(p))
            suits = suits and p.eps is None
        else:
            is_plain = len(p.x.shape) == 4 and not p.prologue
            suits = p.groups == 1 and (p.sums_batch or not p.powers) and (_is_matrix(p) or is_plain)
        # Four products of many filters leave a pair's terms too few registers.
        is_crowded = p.epilogue.has_pair and self.products > 2 and self.filters > 32
        return (
            suits
            and not is_crowded
            and not (p.powers and self.filters <= 2 * LANES)
            and self.products * self.filters // 2 <= _MOST_SUMS
            and self.stages >= _FEWEST_STAGES
            and self.pixel_tiles * self.filter_tiles < 2**30
            and math.prod(p.out_shape) // p.out_shape[1] < 2**30
        )

    def blocks(self, gpu: Gpu) -> int:
        most = self.resident * gpu.multiprocessors
        if self.p.powers or self.keeps:
            most = max(most // self.filter_tiles, 1) * self.filter_tiles
        return min(most, self.pixel_tiles * self.filter_tiles)

    def cost(self, gpu: Gpu) -> float:
        """In clocks. Device memory is left out, since it costs every tiling the same."""
        steps, patch = self.patch_count * self.steps_per_patch, math.prod(self.patch)
        products = steps * self.step_taps * self.depth // 16 * self.products
        turns = ceil_div(self.pixel_tiles * self.filter_tiles, gpu.multiprocessors)
        uses = ceil_div(turns, self.resident) if self.keeps else 1
        rows = self.patch_count * patch + steps * self.step_taps * self.filters / uses
        shared = products * (_PRODUCT_PIXELS + self.filters) * 32 + rows * self.depth * 2
        shared += 2 * self.patch_count * patch * self.depth * 2 * bool(self.p.prologue)
        busiest = max(
            products * self.filters / 2,
            shared / _SHARED_BYTES_PER_CLOCK,
            rows * max(self.depth * 2 / _L2_BYTES_PER_CLOCK, _CLOCKS_PER_LOADED_ROW),
        )
        width = self.filters if self.filters <= 2 * LANES else round_up(self.filters, 32)
        others = steps * _CLOCKS_PER_STEP + self.products * width / 16 * _CLOCKS_PER_ROUND
        alone = max(busiest, steps * _LOAD_LATENCY / self.stages) + 2 * others
        return max(turns * (busiest + others / 2), ceil_div(turns, self.resident) * alone)


def _tiling(p: FusedConv, choice: Choice) -> _Tiling:
    products, depth, resident, *keeps = (value for _, value in choice.knobs)
    return _Tiling(p, choice.kind == PATCH, choice.engine, products, depth, resident, any(keeps))


def _tilings(gpu: Gpu, p: FusedConv) -> Iterator[_Tiling]:
    filters, channels = p.weight.shape[0] // p.groups, p.weight.shape[1]
    fewest = ceil_div(filters, _MOST_FILTERS)
    widths = {round_up(ceil_div(filters, fewest * n), 32) for n in (1, 2, 4)}
    widths = {min(width, round_up(filters, LANES)) for width in widths}
    depths = [depth for depth in (64, 32, 16) if depth < 2 * channels or depth == 16]
    for width, products, depth in itertools.product(sorted(widths), (1, 2, 4), depths):
        runs, rectangles = (_Tiling(p, form, width, products, depth, 2) for form in (False, True))
        # Without a border to share, rectangles only waste their edges.
        is_needless = runs.is_valid and rectangles.window[:2] == (1, 1)
        for tiling in (runs,) if is_needless else (runs, rectangles):
            # Few tiles gain more by deep rings, and many sums need the registers.
            sums = products * width // 2 + 32 * bool(p.powers or p.prologue)
            is_few = tiling.pixel_tiles * tiling.filter_tiles <= 2 * gpu.multiprocessors
            most = 2 if is_few or sums > 64 else 3 if sums > 16 else 4
            for keeps in (False,) if is_few else (True, False):
                found = (tiling._replace(resident=n, keeps=keeps) for n in range(most, 1, -1))
                yield from itertools.islice((each for each in found if each.is_valid), 1)


def choices(gpu: Gpu, p: FusedConv) -> list[Choice]:
    """The few that should be fastest."""
    costs = {tiling: tiling.cost(gpu) for tiling in _tilings(gpu, p)} if _takes(gpu, p) else {}
    best: dict[tuple[bool, int, int], _Tiling] = {}
    ranked = sorted(costs, key=costs.__getitem__)
    for tiling in ranked:
        if costs[tiling] <= _MOST_COST_RATIO * costs[ranked[0]]:
            best.setdefault((tiling.is_rectangle, tiling.filters, tiling.products), tiling)
    found = list(best.values())[:_MOST_CHOICES]
    if all(tiling.keeps for tiling in found):  # The model underrates what that takes from the ring.
        found[_MOST_CHOICES - 1 :] = [tiling for tiling in ranked if not tiling.keeps][:1]
    return [tiling.choice for tiling in found]


def can_run(gpu: Gpu, p: FusedConv, choice: Choice) -> bool:
    """Also for a choice that was made for another size."""
    return _takes(gpu, p) and _tiling(p, choice).is_valid


def moment_parts(gpu: Gpu, p: FusedConv, choice: Choice) -> int:
    t = _tiling(p, choice)
    return _WARPS * min(t.blocks(gpu) // t.filter_tiles, t.tiles_per_sum)


@functools.cache
def _product(dtype: torch.dtype, filters: int) -> str:
    """Assembly cannot be written for any number of registers, so this writes it for one."""
    count, kind = filters // 2, "f16" if dtype == torch.float16 else "bf16"
    sums = ",".join(f"%{i}" for i in range(count))
    bound = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    return (
        "struct Product {\n"
        "  static __device__ __forceinline__ void add(float* sums, uint64_t a, uint64_t b) {\n"
        f'    asm volatile("wgmma.mma_async.sync.aligned.m64n{filters}k16.f32.{kind}.{kind} "\n'
        f'                 "{{{sums}}}, %{count}, %{count + 1}, 1, 1, 1, 0, 0;"\n'
        f'                 : {bound} : "l"(a), "l"(b));\n'
        "  }\n"
        "};\n"
    )


def _input_map(t: _Tiling) -> TensorMap:
    p, x, pixels = t.p, pointer(0), t.products * _PRODUCT_PIXELS
    pitch, channels = pitch_of(*p.x[:2]) or 0, p.weight.shape[1]
    if not t.is_rectangle:
        if _is_matrix(p):
            return matrix(x, p.x.count // channels, channels, pitch, pixels, t.depth)
        geometry = p.stride, p.padding, p.out_shape[2:]
        return windows(x, p.x.shape, pitch, *geometry, pixels, t.depth)
    (slices, rows, columns), (down, right) = _triple(p.x.shape[2:]), p.stride[-2:]
    plane = rows * columns * pitch
    # A group is a dimension too, so that the channels after its last read as zeros.
    sizes = channels, columns, rows, slices * p.groups, p.x.shape[0]
    strides = pitch, columns * pitch, channels if p.groups > 1 else plane, slices * plane
    box = t.depth, t.patch[1] * right, t.patch[0] * down, 1, 1
    return strided(x, sizes, strides, box, (1, right, down, 1, 1))


def launch(gpu: Gpu, p: FusedConv, choice: Choice) -> Launch:
    t, (filters, channels, *window) = _tiling(p, choice), p.weight.shape
    prologue, epilogue = fused_expression.bind(p.prologue, p.epilogue, 2, p.stores_prologue)
    taps, images, per_image = math.prod(window), p.out_shape[0], math.prod(p.out_shape[2:])
    sizes, box = (channels, filters, taps), (t.depth, t.filters, t.step_taps)
    geometry = _Geometry(
        *(_input_map(t), strided(pointer(1), sizes, (taps * channels, channels), box)),
        pointer(epilogue.end) if p.powers else 0,
        *(pointer(0), pitch_of(*p.x[:2]), p.eps or 0.0),
        *(t.pixel_tiles * t.filter_tiles, t.patch_count * t.steps_per_patch),
        *(channels, filters // p.groups, images * per_image, 1 if p.sums_batch else images),
        *map(_triple, (p.x.shape[2:], p.out_shape[2:], p.stride)),
        *(_triple(p.padding, 0), _triple(p.dilation), t.loads),
        *(_is_matrix(p), p.from_end and not p.powers),
        *map(divisor, (t.filter_tiles, t.per_group, *t.grid_of_image[::-1], per_image)),
        divisor(t.tiles_per_sum),
    )
    shape = t.is_rectangle, p.eps is not None, t.keeps, t.products, t.filters, t.depth, t.stages
    space = "fusedconv::hopper::"
    tile = instance(f"{space}Tile", *shape, instance(f"{space}Window", *t.window))
    kernel = instance(
        "hopper::general_conv_kernel",
        *(p.x.dtype, tile, "fusedconv::Product", t.resident, p.powers),
        *(prologue.type, epilogue.type),
    )
    shared_bytes = t.memory.total(t.stages)
    emitted = prologue.emitted + epilogue.emitted + _product(p.x.dtype, t.filters)
    emitted += f"static_assert({tile}::kWeightsAt == {t.memory.before_weights(t.stages)});\n"
    return Launch(
        Variant("hopper/general_conv.cuh", kernel, emitted),
        extended(geometry, prologue=prologue.parameters, epilogue=epilogue.parameters),
        *((t.blocks(gpu),), (_THREADS,), shared_bytes),
    )
