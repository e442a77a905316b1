"""Launches of the wide, cluster, halo and stem kernels. The sizes follow their headers."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch

from fusedconv.activations import RELU
from fusedconv.backends.cuda.choice import CLUSTER, HALO, POOL, STEM, WIDE, Choice
from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, ceil_div
from fusedconv.backends.cuda.jit.structs import (
    Bool,
    Divisor,
    FourInts,
    Int,
    IntPair,
    Pointer,
    Struct,
    TensorMap,
    divisor,
    pointer,
)
from fusedconv.backends.cuda.kernels.hopper.tensor_maps import image, matrix, windows
from fusedconv.backends.problem import ConvProblem

DEPTH = 64  # Channels in a step of the sum, and the side of the cluster kernel's tile.
_WARPGROUP = 128
_SHARED_BYTES = {WIDE: 230592, CLUSTER: 101416, HALO: 110624, STEM: 67584}
_WIDE_PIXELS, _WIDE_SLOT_ROWS, _WIDE_WARP_ROWS = 128, 128, 16
_FEWEST_STEPS_TO_STORE_LATE = 32  # Shorter sums lose more than they hide.
_HALO_PIXELS, _HALO_WIDEST_PITCH, _HALO_RESIDENT = 128, 32, 2
_STEM_COLUMNS, _STEM_RESIDENT, _STEM_LONGEST_STRIP = 60, 3, 64
_STEM_STEPS_TO_START = 3  # What starting a strip costs.
(X, WEIGHT, BIAS, SCALE, RESIDUAL, MASK, *_OTHERS) = _POINTERS = tuple(map(pointer, range(13)))
SHORTCUT_X, SHORTCUT_WEIGHT, NEXT_WEIGHT, _, Y, NEXT_Y, _ = _OTHERS


class _Operands(Struct):
    x: Pointer
    weight: Pointer
    bias: Pointer
    scale: Pointer
    residual: Pointer
    mask: Pointer
    shortcut_x: Pointer
    shortcut_weight: Pointer
    next_weight: Pointer
    next_bias: Pointer
    y: Pointer
    next_y: Pointer
    moments: Pointer


class _Source(Struct):
    channels: Int
    size: IntPair
    kernel: IntPair
    stride: IntPair
    padding: IntPair
    dilation: IntPair


class _ImplicitGemm(Struct):
    x: TensorMap
    weight: TensorMap
    source: _Source
    steps: Int
    is_pointwise: Bool
    blocks_per_tap: Divisor
    taps_per_row: Divisor
    out_width: Divisor
    out_height: Divisor


_TwoGemms = Annotated[Sequence[_ImplicitGemm], _ImplicitGemm * 2]  # type: ignore[operator]


class _Wide(Struct):
    gemms: _TwoGemms
    residual: TensorMap
    mask: TensorMap
    y: TensorMap
    next_weight: TensorMap
    next_y: TensorMap
    operands: _Operands
    pixels: Int
    filters: Int
    items: Int
    items_per_row: Divisor
    relu: Bool
    next_relu: Bool
    from_start: Bool
    has_byte_mask: Bool


class _Cluster(Struct):
    gemms: _TwoGemms
    operands: _Operands
    pixels: Int
    residual_pitch: Int
    y_pitch: Int
    relu: Bool


class _Halo(Struct):
    x: TensorMap
    y: TensorMap
    other: TensorMap
    operands: _Operands
    tiles: Int
    height: Int
    pad_top: Int
    pad_left: Int
    pitch: Divisor
    across: Divisor
    down: Divisor
    relu: Bool


class _Stem(Struct):
    source: _Source
    x_strides: FourInts
    y_pitch: Int
    size: IntPair
    relu: Bool
    operands: _Operands
    steps: Int
    strip_steps: Int
    across: Divisor
    strips: Divisor


_OPERANDS = _Operands(*_POINTERS)


def _pixels(p: ConvProblem) -> int:
    return p.out_shape[0] * p.out_shape[2] * p.out_shape[3]


def steps_of(*parts: ConvProblem | None) -> int:
    return sum(math.prod(part.weight.shape[1:]) for part in parts if part) // DEPTH


def is_scaled(p: ConvProblem) -> bool:
    """Whether it has a scale, or a mask that is no gate."""
    return p.scale is not None or not (p.mask is None or p.mask_gates)


def _matrix(data: int, rows: int, columns: int, tile_rows: int, pitch: int = 0) -> TensorMap:
    return matrix(data, rows, columns, pitch or columns, tile_rows, DEPTH)


def _source(p: ConvProblem) -> _Source:
    return _Source(p.x.shape[1], p.x.shape[2:], p.weight.shape[2:], p.stride, p.padding, p.dilation)


def _gemm(p: ConvProblem, x: int, weight: int, pixels: int, filters: int) -> _ImplicitGemm:
    """For tiles of this many pixels and filters."""
    (_, c, h, w), window, size = p.x.shape, p.weight.shape[2:], p.out_shape[2:]
    if is_pointwise := window == p.stride == (1, 1) and (h, w) == size:
        inputs = _matrix(x, _pixels(p), c, pixels, p.x_pitch)
    else:
        inputs = windows(x, p.x.shape, p.x_pitch, p.stride, p.padding, size, pixels, DEPTH)
    weights = _matrix(weight, p.out_shape[1], steps_of(p) * DEPTH, filters)
    divisors = map(divisor, (c // DEPTH, window[1], size[1], size[0]))
    return _ImplicitGemm(inputs, weights, _source(p), steps_of(p), is_pointwise, *divisors)


@functools.cache
def _variant(kind: str, *arguments: Any) -> Variant:
    kernel = instance(f"hopper::{kind}_conv_kernel", *arguments)
    check = f"static_assert(hopper::kSharedBytes == {_SHARED_BYTES[kind]});\n"
    return Variant(f"hopper/{kind}_conv.cuh", kernel, check)


class Convolution(NamedTuple):
    """A problem, with the neighbours that this choice of kernel takes in."""

    gpu: Gpu
    p: ConvProblem
    choice: Choice
    shortcut: ConvProblem | None = None
    follower: ConvProblem | None = None

    @property
    def _columns(self) -> int:
        """The wide kernel's items for each row of tiles."""
        return 1 if self.follower else self.p.out_shape[1] // self.choice.engine

    @property
    def _rows(self) -> int:
        return ceil_div(_pixels(self.p), _WIDE_PIXELS)

    @property
    def moment_rows(self) -> int:
        """0 unless it sums for a norm. Its blocks are then this many whole rows of tiles."""
        if not (self.p.feeds_norm and self.choice.kind == WIDE and not self.follower):
            return 0
        return min(max(self.gpu.multiprocessors // self._columns, 1), self._rows)

    def _wide_form(self) -> str:
        if self.moment_rows:
            return "kSummed"
        if is_scaled(self.p):
            return "kScaled"
        is_long = steps_of(self.p, self.shortcut) >= _FEWEST_STEPS_TO_STORE_LATE
        has_next_tile = self._rows * self._columns > self.gpu.multiprocessors
        may_be_late = not self.follower and self.choice.engine > DEPTH
        return "kLate" if may_be_late and is_long and has_next_tile else "kPlain"

    @property
    def variant(self) -> Variant:
        p, (kind, _, tile, *_) = self.p, self.choice
        if kind == WIDE:
            following = self.follower.out_shape[1] if self.follower else 0
            form = f"fusedconv::hopper::Variant::{self._wide_form()}"
            return _variant(kind, p.dtype, tile, following, form)
        if kind == STEM:
            return _variant(kind, p.dtype, p.x.dtype, bool(self.choice.joins & POOL))
        return _variant(kind, p.dtype, tile) if kind == CLUSTER else _variant(kind, p.dtype)

    def _gemms(self, *tile: int) -> tuple[_ImplicitGemm, ...]:
        main = _gemm(self.p, X, WEIGHT, *tile)
        if self.shortcut:
            return main, _gemm(self.shortcut, SHORTCUT_X, SHORTCUT_WEIGHT, *tile)
        ones = [divisor(1)] * 4
        return main, _ImplicitGemm(TensorMap(), TensorMap(), _Source(), 0, False, *ones)

    def _wide(self) -> tuple[Any, tuple[int, ...]]:
        p, follower, columns = self.p, self.follower, self._columns
        pixels, filters, items = _pixels(p), p.out_shape[1], self._rows * columns
        following = follower.out_shape[1] if follower else 0
        has_bytes = bool(p.mask and not p.mask_gates and p.mask.dtype in (torch.bool, torch.int8))
        parameters = _Wide(
            self._gemms(_WIDE_PIXELS, min(self.choice.engine, _WIDE_SLOT_ROWS)),
            _matrix(RESIDUAL, pixels, filters, _WIDE_PIXELS, p.residual_pitch),
            _matrix(MASK, pixels, filters // 2 if has_bytes else filters, _WIDE_PIXELS),
            _matrix(Y, pixels, filters, _WIDE_WARP_ROWS, p.pitch),
            _matrix(NEXT_WEIGHT, following, filters, min(following, _WIDE_SLOT_ROWS)),
            _matrix(NEXT_Y, pixels, following, _WIDE_WARP_ROWS, follower.pitch if follower else 0),
            *(_OPERANDS, pixels, filters, items, divisor(columns)),
            relu=p.activation == RELU,
            next_relu=follower is not None and follower.activation == RELU,
            # The pass before a layer ends at the last pixel. The one after a gradient starts there.
            from_start=p.is_mirror,
            has_byte_mask=has_bytes,
        )
        return parameters, (self.moment_rows * columns or min(items, self.gpu.multiprocessors),)

    def _cluster(self) -> tuple[Any, tuple[int, ...]]:
        pixels, filters, relu = _pixels(self.p), self.p.out_shape[1], self.p.activation == RELU
        grid = ceil_div(pixels, DEPTH) * self.choice.engine, filters // DEPTH
        pitches = self.p.residual_pitch, self.p.pitch or filters
        return _Cluster(self._gemms(DEPTH, DEPTH), _OPERANDS, pixels, *pitches, relu), grid

    def _halo(self) -> tuple[Any, tuple[int, ...]]:
        p, (n, filters, h, w) = self.p, self.p.out_shape

        def across_and_down(pitch: int) -> tuple[int, int]:
            return ceil_div(w, pitch - 2), ceil_div(h, _HALO_PIXELS // pitch)

        pitch = min(range(_HALO_WIDEST_PITCH, 2, -1), key=lambda p: math.prod(across_and_down(p)))
        height, (across, down) = _HALO_PIXELS // pitch, across_and_down(pitch)
        x = image(X, p.x.shape, p.x_pitch, (DEPTH, pitch, height + 2, 1))
        y, other = (
            image(data, p.out_shape, step or filters, (DEPTH, pitch - 2, height, 1))
            for data, step in ((Y, p.pitch), (RESIDUAL if p.residual else MASK, p.residual_pitch))
        )
        tiles, groups = n * across * down, filters // DEPTH
        parameters = _Halo(
            *(x, y, other, _OPERANDS, tiles, height, *p.padding),
            *(*map(divisor, (pitch, across, down)), p.activation == RELU),
        )
        blocks = min(max(_HALO_RESIDENT * self.gpu.multiprocessors // groups, 1), tiles)
        return parameters, (blocks, groups)

    def _stem(self) -> tuple[Any, tuple[int, ...]]:
        p, (n, filters, h, w) = self.p, self.p.out_shape
        steps, across, groups = ceil_div(h, 2), ceil_div(w, _STEM_COLUMNS), filters // DEPTH

        def cost(length: int) -> int:
            blocks = ceil_div(steps, length) * across * n * groups
            waves = ceil_div(blocks, _STEM_RESIDENT * self.gpu.multiprocessors)
            return waves * (length + _STEM_STEPS_TO_START)

        length = min(range(1, min(steps, _STEM_LONGEST_STRIP) + 1), key=cost)
        strips = ceil_div(steps, length)
        parameters = _Stem(
            *(_source(p), p.x.strides, p.pitch or filters, (h, w), p.activation == RELU),
            *(_OPERANDS, steps, length, divisor(across), divisor(strips)),
        )
        return parameters, (strips * across * n, groups)

    def launch(self) -> Launch:
        """It takes the addresses of `_Operands`."""
        kind = self.choice.kind
        plan = {WIDE: self._wide, CLUSTER: self._cluster, HALO: self._halo, STEM: self._stem}[kind]
        block = 3 * _WARPGROUP if kind == WIDE else _WARPGROUP
        cluster = self.choice.engine if kind == CLUSTER else 1
        return Launch(self.variant, *plan(), (block,), _SHARED_BYTES[kind], cluster)
