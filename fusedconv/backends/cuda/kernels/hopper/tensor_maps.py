"""Describes tensors of 16 bits to the copy engine. Sizes and strides go from the innermost on."""

import math
from collections.abc import Sequence
from typing import Any

from fusedconv.backends.cuda.jit.structs import TensorMap


def strided(
    data: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    steps: Sequence[int] = (1,) * 5,
    **others: Any,
) -> TensorMap:
    """`strides` are in elements, and leave out the innermost. The box's rows are swizzled whole."""
    in_bytes = tuple(2 * stride for stride in strides)
    return TensorMap(
        data, in_bytes, sizes, box, steps, rank=len(sizes), swizzle=2 * box[0], **others
    )


def matrix(data: int, rows: int, columns: int, pitch: int, tile_rows: int, depth: int) -> TensorMap:
    return strided(data, (columns, rows), (pitch,), (depth, tile_rows))


def image(
    data: int, shape: Sequence[int], pitch: int, box: Sequence[int], *steps: Any, **others: Any
) -> TensorMap:
    n, c, h, w = shape
    strides = [pitch * math.prod((w, h)[:i]) for i in range(3)]
    return strided(data, (c, w, h, n), strides, box, *steps, **others)


def windows(
    data: int,
    shape: Sequence[int],
    pitch: int,
    stride: Sequence[int],
    padding: Sequence[int],
    out_size: Sequence[int],
    pixels: int,
    depth: int,
) -> TensorMap:
    """The pixels that so many consecutive outputs see at one tap of their windows."""
    upper = tuple((out_size[i] - 1) * stride[i] - padding[i] + 1 - shape[2 + i] for i in (1, 0))
    corners = {"lower": (-padding[1], -padding[0]), "upper": upper}
    steps = 1, stride[1], stride[0], 1
    return image(data, shape, pitch, (depth,), steps, window_pixels=pixels, **corners)
