"""Copies that change the innermost dimension. See include/fusedconv/transpose.cuh."""

import ctypes
import math
from collections.abc import Sequence
from typing import Annotated

from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Launch, ceil_div
from fusedconv.backends.cuda.jit.structs import (
    Divisor,
    Int,
    Long,
    Pointer,
    Struct,
    divisor,
    pointer,
)
from fusedconv.backends.cuda.kernels.pointwise import dimensions
from fusedconv.graph.ops import copying
from fusedconv.graph.values import TensorSpec

_THREADS, _TILE_ELEMENTS, _OUTER_DIMENSIONS = 256, 4096, 3
_TILE_ROWS = 64, 128, 32, 256, 16
_SHORTEST_SIDE = 8  # Below this most of a tile would be empty.


class _Params(Struct):
    x: Pointer
    y: Pointer
    rows: Int
    columns: Int
    x_row_stride: Long
    y_column_stride: Long
    x_strides: Annotated[Sequence[int], ctypes.c_int64 * _OUTER_DIMENSIONS]
    y_strides: Annotated[Sequence[int], ctypes.c_int64 * _OUTER_DIMENSIONS]
    tiles_across: Divisor
    tiles_down: Divisor
    sizes: Annotated[Sequence[Divisor], Divisor * _OUTER_DIMENSIONS]  # type: ignore[operator]


def launch(x: TensorSpec, y: TensorSpec) -> Launch | None:
    """For two tensors of one shape, at any addresses. None if this is no transposition."""
    (rows, (x_row_stride, y_step)), *outer = dimensions(copying(y.dtype), (x,), (y,))
    inner = next((dimension for dimension in outer if dimension[1][0] == 1), None)
    if inner is None or y_step != 1 or x_row_stride == 1:
        return None
    outer.remove(inner)
    columns, (_, y_column_stride) = inner
    if min(rows, columns) < _SHORTEST_SIDE or len(outer) > _OUTER_DIMENSIONS or y.count >= 2**31:
        return None

    def tiles(tile_rows: int) -> tuple[int, int]:
        return ceil_div(columns, _TILE_ELEMENTS // tile_rows), ceil_div(rows, tile_rows)

    tile_rows = min(_TILE_ROWS, key=lambda each: math.prod(tiles(each)))
    sizes, strides = zip(*outer, *[(1, (0, 0))] * (_OUTER_DIMENSIONS - len(outer)), strict=True)
    parameters = _Params(
        *(pointer(0), pointer(1), rows, columns, x_row_stride, y_column_stride),
        *zip(*strides, strict=True),
        *map(divisor, tiles(tile_rows)),
        tuple(map(divisor, sizes)),
    )
    kernel = instance("transpose::transpose_kernel", x.dtype, y.dtype, tile_rows)
    blocks = math.prod((*tiles(tile_rows), *sizes))
    return Launch(Variant("transpose.cuh", kernel), parameters, (blocks,), (_THREADS,))
