"""Launches squeeze-excite's layers, or a global average pool. See include/fusedconv/squeeze.cuh."""

import ctypes
import functools
import math
from typing import Any

import torch

from fusedconv.backends.cuda.jit.compiler import HOPPER, Variant, instance
from fusedconv.backends.cuda.jit.emitter import emit
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, ceil_div, round_up
from fusedconv.backends.cuda.jit.structs import (
    Double,
    Int,
    Pointer,
    Struct,
    divisor,
    extended,
    make_struct,
    pointer,
)
from fusedconv.backends.cuda.kernels.feature_map import power_of_two_from
from fusedconv.backends.cuda.kernels.fused_expression import DTYPES, LANES, bind
from fusedconv.backends.problem import Fusion
from fusedconv.graph.expression import OPERAND, Symbol
from fusedconv.graph.layout import dense_strides, same_order
from fusedconv.graph.ops import Pointwise
from fusedconv.graph.values import TensorSpec

_HEADER = "squeeze.cuh"
_MEAN_THREADS, _THREADS, _WARP = 256, 512, 32
_ROWS, _IN_FLIGHT, _MOST_BYTES_IN_LOAD, _MOST_BLOCKS = 4, 4, 8, 8
_SHARED_BYTES_ON_ANY_GPU, _SHARED_BYTES_FROM_AMPERE = 64 << 10, 96 << 10
_BYTES_WORTH_A_BLOCK = 16 << 10


class _Sums(Struct):
    moments: Pointer
    inverse_pixels: Double
    images: Int
    parts: Int
    channels: Int
    width_bits: Int


class _Layer(Struct):
    weight: Pointer
    bias: Pointer
    team_bits: Int


class _Geometry(Struct):
    sums: _Sums
    first: _Layer
    second: _Layer
    result: Pointer
    hidden: Int
    hidden_pitch: Int
    slice: Int
    cluster_bits: Int


def _bits(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


def _sums(moments: TensorSpec, pixels: int, width: int) -> _Sums:
    return _Sums(pointer(0), 1 / pixels, *moments.shape[1:], _bits(width))


def mean_launch(gpu: Gpu, moments: TensorSpec, pixels: int, epilogue: Fusion) -> Launch:
    """Takes the moments, the epilogue's operands, and its results."""
    powers, images, parts, channels = moments.shape
    moments = moments._replace(shape=(1, powers * images, parts, channels))
    depth = power_of_two_from(ceil_div(parts, _IN_FLIGHT))
    width = max(min(_MEAN_THREADS // depth, power_of_two_from(channels)), LANES)
    across, (_, after) = ceil_div(channels, width), bind(None, epilogue, 1)
    parameters = extended(
        _sums(moments, pixels, width), blocks_across=divisor(across), epilogue=after.parameters
    )
    variant = Variant(_HEADER, instance("squeeze::mean_kernel", after.type), after.emitted)
    return Launch(variant, parameters, (powers * images * across,), (_MEAN_THREADS,))


def _padded(count: int) -> int:
    return round_up(count, 4)


def _shared_bytes(images: int, channels: int, hidden: int) -> int:
    return 4 * images * (_padded(channels) + 2 * _padded(hidden) + _THREADS)


def _is_unary(op: Pointwise) -> bool:
    terms, results = op.expression
    symbols = [*results, *(each for term in terms for each in term.arguments)]
    reads_others = any(type(s) is Symbol and s.kind == OPERAND and s.position for s in symbols)
    return op.precision == torch.float32 and len(results) == 1 and not reads_others


def _is_table(spec: TensorSpec, *shape: int) -> bool:
    """Whether it is dense and has this shape, apart from dimensions of size 1."""
    return (
        spec.dtype in DTYPES
        and [n for n in spec.shape if n != 1] == [n for n in shape if n != 1]
        and same_order(spec.shape, spec.strides, dense_strides(spec.shape, False))
    )


def suits(
    first_weight: TensorSpec,
    first_bias: TensorSpec | None,
    inner: Pointwise,
    second_weight: TensorSpec,
    second_bias: TensorSpec | None,
    outer: Pointwise,
    result: TensorSpec,
) -> bool:
    (images, channels), hidden = result.shape[:2], first_weight.shape[0]
    return (
        min(images, channels, hidden) > 0
        and result.count < 2**31
        and _shared_bytes(1, channels, hidden) <= _SHARED_BYTES_ON_ANY_GPU
        and first_weight.dtype == second_weight.dtype == result.dtype
        and _is_table(first_weight, hidden, channels)
        and _is_table(second_weight, channels, hidden)
        and _is_table(result, images, channels)
        and (first_bias is None or _is_table(first_bias, hidden))
        and (second_bias is None or _is_table(second_bias, channels))
        and all(map(_is_unary, (inner, outer)))
    )


def _layer(position: int, bias: TensorSpec | None, rows: int, loads_per_row: int) -> _Layer:
    """A team takes its rows in one round of loads if it can, and is larger if threads are idle."""
    at_once = power_of_two_from(ceil_div(loads_per_row, _IN_FLIGHT))
    spare = _THREADS // power_of_two_from(ceil_div(rows, _ROWS))
    team = min(max(at_once, spare), power_of_two_from(loads_per_row), _WARP)
    return _Layer(pointer(position), pointer(position + 1) if bias else 0, _bits(team))


def _cluster_size(gpu: Gpu, clusters: int, bytes_read: int) -> int:
    if gpu.capability < HOPPER:
        return 1
    # A cluster must lie within one group of multiprocessors, so clusters cannot fill them all.
    usable = gpu.multiprocessors * 3 // 4
    most = min(usable // clusters, bytes_read // _BYTES_WORTH_A_BLOCK, _MOST_BLOCKS)
    return 1 << _bits(max(most, 1))


@functools.cache
def _numbers(count: int) -> Any:
    return make_struct("Activation", {"numbers": ctypes.c_float * count})


def _activation(name: str, op: Pointwise, is_rough: bool) -> tuple[str, str, Any]:
    """Its type, its code and its parameters."""
    numbers = op.numbers or (0.0,)
    kind = instance("fusedconv::squeeze::Activation", f"fusedconv::{name}", len(numbers))
    return kind, emit(name, op.expression, is_rough), _numbers(len(numbers))(numbers)


def launch(
    gpu: Gpu,
    moments: TensorSpec,
    pixels: int,
    first_weight: TensorSpec,
    first_bias: TensorSpec | None,
    inner: Pointwise,
    second_weight: TensorSpec,
    second_bias: TensorSpec | None,
    outer: Pointwise,
    result: TensorSpec,
) -> Launch:
    """Takes the moments, each layer's weight and bias, and the result."""
    (_, images, parts, channels), hidden, dtype = moments.shape, first_weight.shape[0], result.dtype
    room = _SHARED_BYTES_FROM_AMPERE if gpu.capability >= (8, 0) else _SHARED_BYTES_ON_ANY_GPU
    together = next(n for n in (4, 2, 1) if _shared_bytes(n, channels, hidden) <= room)
    clusters = ceil_div(images, together)
    bytes_read = channels * (2 * hidden * dtype.itemsize + 8 * parts * min(together, images))
    blocks = _cluster_size(gpu, clusters, bytes_read)
    own = _padded(ceil_div(channels, blocks))
    widest = _MOST_BYTES_IN_LOAD // dtype.itemsize
    first_width, second_width = (math.gcd(n, widest) for n in (channels, hidden))
    geometry = _Geometry(
        _sums(moments, pixels, min(max(power_of_two_from(own), LANES), _THREADS)),
        _layer(1, first_bias, hidden, ceil_div(own, first_width)),
        _layer(3, second_bias, own, hidden // second_width),
        *(pointer(5), hidden, _padded(hidden), own, _bits(blocks)),
    )
    kinds, code, numbers = zip(
        _activation("InnerFunction", inner, dtype.itemsize == 2),
        _activation("OuterFunction", outer, dtype.itemsize == 2),
        strict=True,
    )
    biases = (bias.dtype if bias else dtype for bias in (first_bias, second_bias))
    form = dtype, *biases, together, first_width, second_width, *kinds
    return Launch(
        Variant(_HEADER, instance("squeeze::excite_kernel", *form), "".join(code)),
        extended(geometry, inner=numbers[0], outer=numbers[1]),
        (clusters * blocks,),
        (_THREADS,),
        _shared_bytes(together, own, hidden),
        blocks,
    )
