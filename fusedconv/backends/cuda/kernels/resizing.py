"""Launches a pool, upsampling, pixel shuffle or padding. See include/fusedconv/resizing.cuh."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, ceil_div
from fusedconv.backends.cuda.jit.structs import (
    Divisor,
    Float,
    Int,
    Pointer,
    Struct,
    divisor,
    extended,
    pointer,
)
from fusedconv.backends.cuda.kernels.feature_map import is_readable
from fusedconv.backends.cuda.kernels.fused_expression import LANES, bind
from fusedconv.backends.problem import Fusion
from fusedconv.graph.layout import pitch_of
from fusedconv.graph.operators import arguments_of
from fusedconv.graph.ops import Call, MaxPool, Op, Pair, Window
from fusedconv.graph.values import TensorSpec

MAXIMUM, AVERAGE, NEAREST, BILINEAR = "Maximum", "Average", "Nearest", "Bilinear"
SHUFFLE, PADDING = "Shuffle", "Padding"
_SPACE = "fusedconv::resizing::"
_THREADS = 256
_LONGEST_UNROLLED_WINDOW, _LARGEST_SHUFFLE = 5, 4
_LONGEST_SIDE = 2**20  # A float32 then still resolves a fraction of a pixel.


class Side(NamedTuple):
    """The rows or the columns, as `Axis` in the header."""

    size: int
    out: int
    lead: int = 0
    window: int = 1
    stride: int = 1
    padding: int = 0
    counted_padding: int = 0
    scale: float = 1.0
    centre: float = 0.0


class Sampling(NamedTuple):
    kind: str
    rows: Side
    columns: Side
    channels: int  # Of the result.
    is_paired: bool = False  # Each 2 x 2 outputs of an upsampling have the same inputs.
    number: float = 0.0  # The padding's value, or an average's factor if that is fixed.


class _Axis(Struct):
    size: Int
    out: Int
    lead: Int
    window: Int
    stride: Int
    padding: Int
    counted_padding: Int
    scale: Float
    centre: Float


class _Geometry(Struct):
    x: Pointer
    pitch: Int
    channels: Int
    out_channels: Int
    threads: Int
    rows: _Axis
    columns: _Axis
    number: Float
    packs: Divisor
    tiles_across: Divisor
    tiles_down: Divisor


def _pair(values: int | Sequence[int]) -> Pair:
    return (values, values) if isinstance(values, int) else (values[0], values[-1])


def _pool(kind: str, x: TensorSpec, window: Window, counts_padding: bool = False) -> Sampling:
    sizes = x.shape[2:]
    rows, columns = (
        Side(size, out, 0, taps, stride, padding, padding * counts_padding)
        for size, out, taps, stride, padding in zip(
            sizes, window.output_size(*sizes), *window[:3], strict=True
        )
    )
    return Sampling(kind, rows, columns, x.shape[1])


def _average_pool(x: TensorSpec, *arguments: Any) -> Sampling:
    kernel, stride, padding, ceil_mode, counts_padding, fixed_divisor = arguments
    window = Window(_pair(kernel), _pair(stride or kernel), _pair(padding), ceil_mode)
    sampling = _pool(AVERAGE, x, window, counts_padding)
    return sampling._replace(number=1 / fixed_divisor if fixed_divisor else 0.0)


def _scaled(x: TensorSpec, sizes: Any, factors: Any, centre: float) -> list[Side]:
    if len(factors) == 1:  # The `vec` overloads take either the sizes or a list of factors.
        factors = factors[0] or (None, None)
        sizes = sizes or [int(n * factor) for n, factor in zip(x.shape[2:], factors, strict=True)]
    return [
        Side(size, out, scale=1 / factor if factor and factor > 0 else size / out, centre=centre)
        for size, out, factor in zip(x.shape[2:], _pair(sizes), factors, strict=True)
    ]


def _is_ambiguous(side: Side, *factors: int) -> bool:
    """At these ratios of the sizes, only some of PyTorch's kernels heed a scale that differs."""
    return any(side.out == n * side.size and side.scale != 1 / n for n in factors)


def _grows_by_power_of_two(side: Side) -> bool:
    return side.scale < 1 and math.frexp(side.scale)[0] == 0.5


def _nearest(x: TensorSpec, sizes: Any, *factors: Any, centre: float = 0.0) -> Sampling | None:
    rows, columns = sides = _scaled(x, sizes, factors, centre)
    if any(_is_ambiguous(side, 1, 2) for side in sides):
        return None
    return Sampling(NEAREST, rows, columns, x.shape[1], all(map(_grows_by_power_of_two, sides)))


def _nearest_exact(x: TensorSpec, *arguments: Any) -> Sampling | None:
    return _nearest(x, *arguments, centre=0.5)


def _bilinear(x: TensorSpec, sizes: Any, aligns_corners: bool, *factors: Any) -> Sampling | None:
    sides = _scaled(x, sizes, factors, 0.5)
    if all(side.size == side.out for side in sides):  # PyTorch copies, so an Inf does not spread.
        return _nearest(x, x.shape[2:], None)
    if aligns_corners:
        is_paired = all(side.out == 2 * side.size for side in sides)
        sides = [
            Side(n, out, int(is_paired), scale=(n - 1) / max(out - 1, 1)) for n, out, *_ in sides
        ]
    elif any(_is_ambiguous(side, 1) for side in sides):
        return None
    elif is_paired := all(map(_grows_by_power_of_two, sides)):
        sides = [side._replace(lead=int(side.scale == 0.5)) for side in sides]
    return Sampling(BILINEAR, sides[0], sides[1], x.shape[1], is_paired)


def _nearest_gradient(dy: TensorSpec, _: Any, shape: Any, *factors: Any) -> Sampling | None:
    """For a whole factor it is a pool that sums."""
    height, width = dy.shape[2:]
    window = height // shape[2], width // shape[3]
    is_whole = (window[0] * shape[2], window[1] * shape[3]) == (height, width)
    # With other factors, PyTorch's rounding of the scale decides where a window ends.
    is_exact = set(window) <= {2, 4} and all(
        f in (None, n) for f, n in zip(factors, window, strict=True)
    )
    return _average_pool(dy, window, window, 0, False, False, 1) if is_whole and is_exact else None


def _shuffle(x: TensorSpec, factor: int) -> Sampling | None:
    rows, columns = (Side(size, size * factor) for size in x.shape[2:])
    is_small = factor <= _LARGEST_SHUFFLE
    return Sampling(SHUFFLE, rows, columns, x.shape[1] // factor**2) if is_small else None


def _padding(x: TensorSpec, amounts: Sequence[int], value: float) -> Sampling | None:
    left, right, top, bottom, *others = *amounts, 0, 0, 0, 0
    _, channels, height, width = x.shape
    rows = Side(height, top + height + bottom, padding=top)
    columns = Side(width, left + width + right, padding=left)
    return None if any(others) else Sampling(PADDING, rows, columns, channels, number=float(value))


_CALLS: dict[str, Callable[..., Sampling | None]] = {
    "avg_pool2d": _average_pool,
    "upsample_nearest2d": _nearest,
    "_upsample_nearest_exact2d": _nearest_exact,
    "upsample_bilinear2d": _bilinear,
    "upsample_nearest2d_backward": _nearest_gradient,
    "pixel_shuffle": _shuffle,
    "constant_pad_nd": _padding,
}


def sampling_of(op: Op, x: TensorSpec) -> Sampling | None:
    """None unless the kernel can run this op on such an input."""
    found = None
    if len(x.shape) != 4 or not is_readable(x):
        return None
    if type(op) is MaxPool:
        found = _pool(MAXIMUM, x, op.window)
    elif type(op) is Call and op.name in _CALLS and len(op.strides) == 1:
        is_aten = getattr(op.target, "namespace", None) == "aten"
        found = _CALLS[op.name](*arguments_of(op, [x])) if is_aten else None
    if found is None:
        return None
    rows, columns = found.rows, found.columns
    fits = (
        min(rows.out, columns.out) > 0
        and max(map(abs, (*rows, *columns))) <= _LONGEST_SIDE
        and x.shape[0] * found.channels * rows.out * columns.out < 2**31
    )
    return found if fits else None


def takes_prologue(sampling: Sampling) -> bool:
    """Whether each input is read about once. With any other a prologue is right, but repeated."""
    sides = sampling.rows, sampling.columns
    if sampling.kind == NEAREST:
        return all(side.scale >= (0.5 if sampling.is_paired else 1) for side in sides)
    if sampling.kind == BILINEAR:
        return all(side.scale >= 2 for side in sides)
    if sampling.kind == SHUFFLE:  # A larger tile leaves no registers for one.
        return sampling.rows.out <= 2 * sampling.rows.size
    return all(side.window <= side.stride for side in sides)


def _method(sampling: Sampling) -> tuple[str, Pair]:
    """Its type in the header, and its tile."""
    kind, rows, columns, _, is_paired, _ = sampling
    name = _SPACE + kind
    if kind == PADDING:
        return name, (4, 1)
    if kind == SHUFFLE:
        factor = rows.out // rows.size
        return instance(name, factor), (factor, factor)
    if kind in (NEAREST, BILINEAR):
        alone = (4, 1) if kind == NEAREST else (1, 1)
        return instance(name, is_paired), (2, 2) if is_paired else alone
    if max(rows.window, columns.window) > _LONGEST_UNROLLED_WINDOW:
        return instance(f"{_SPACE}AnyPool", name), (1, 1)
    stacked = 1 if rows.window <= rows.stride else 4 if rows.stride == 1 else 2
    window = rows.window, columns.window, rows.stride
    return instance(f"{_SPACE}SmallPool", name, *window, stacked), (stacked, 1)


def launch(
    gpu: Gpu, sampling: Sampling, x: TensorSpec, prologue: Fusion | None, epilogue: Fusion
) -> Launch:
    """Takes x, the prologue's operands, the epilogue's, and its results."""
    method, tile = _method(sampling)
    before, after = bind(prologue, epilogue, 1)
    sides = sampling.rows, sampling.columns
    down, across = (ceil_div(side.lead + side.out, n) for side, n in zip(sides, tile, strict=True))
    packs = ceil_div(sampling.channels, LANES)
    threads = x.shape[0] * down * across * packs
    geometry = _Geometry(
        *(pointer(0), pitch_of(x.shape, x.strides), x.shape[1], sampling.channels, threads),
        *(_Axis(*side) for side in sides),
        *(sampling.number, *map(divisor, (packs, across, down))),
    )
    kernel = instance("resizing::resize_kernel", x.dtype, method, before.type, after.type)
    return Launch(
        Variant("resizing.cuh", kernel, before.emitted + after.emitted),
        extended(geometry, prologue=before.parameters, epilogue=after.parameters),
        (ceil_div(threads, _THREADS),),
        (_THREADS,),
    )
