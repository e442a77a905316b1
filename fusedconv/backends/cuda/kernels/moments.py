"""Launches the pass that sums an expression by channel. See include/fusedconv/moments.cuh."""

import math

from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, ceil_div
from fusedconv.backends.cuda.jit.structs import (
    Divisor,
    Int,
    Long,
    Pointer,
    Struct,
    divisor,
    extended,
    pointer,
)
from fusedconv.backends.cuda.kernels import fused_expression
from fusedconv.backends.cuda.kernels.feature_map import is_readable
from fusedconv.backends.cuda.kernels.fused_expression import LANES, PER_PIXEL
from fusedconv.backends.problem import Fusion
from fusedconv.graph.layout import pitch_of
from fusedconv.graph.moments import block_channels
from fusedconv.graph.values import TensorSpec

_THREADS = 256


class _Geometry(Struct):
    x: Pointer
    moments: Pointer
    power_stride: Long
    pitch: Int
    channels: Int
    pixels: Int
    part_pixels: Int
    rows: Int
    runs: Int
    packs: Divisor
    width: Divisor
    blocks_across: Divisor
    parts: Divisor
    image_pixels: Divisor


def suits(x: TensorSpec) -> bool:
    return 3 <= len(x.shape) <= 5 and is_readable(x)


def _occupancy(x: TensorSpec, terms: Fusion) -> tuple[int, int]:
    """The pixels that a thread has in flight, and the blocks on a multiprocessor."""
    if not (terms.operands or terms.op.expression.terms):
        return 4, 4 if x.dtype.itemsize == 2 else 3
    maps = sum(each.extent == PER_PIXEL for each in fused_expression.accesses(terms))
    load = (1 + maps) * x.dtype.itemsize + len(terms.operands) - maps
    return 4 if load <= 8 else 2, 2 if load <= 12 else 1


def launch(gpu: Gpu, x: TensorSpec, terms: Fusion, moments: TensorSpec) -> Launch:
    """Takes x, the operands of the terms, their results, and the moments in any number of parts."""
    powers, images, parts, channels = moments.shape
    pixels, width = x.count // (images * channels), block_channels(channels)
    packs, across = width // LANES, ceil_div(channels, width)
    _, bound = fused_expression.bind(None, terms, 1)
    geometry = _Geometry(
        *(pointer(0), pointer(bound.end), moments.count // powers, pitch_of(x.shape, x.strides)),
        *(channels, pixels, ceil_div(pixels, parts), _THREADS // packs, _THREADS // width),
        *map(divisor, (packs, width, across, parts, math.prod(x.shape[2:]))),
    )
    kernel = instance("moments::moments_kernel", x.dtype, powers, *_occupancy(x, terms), bound.type)
    return Launch(
        Variant("moments.cuh", kernel, bound.emitted),
        extended(geometry, expression=bound.parameters),
        *((images * parts * across,), (_THREADS,)),
    )
