"""Launches a `Pointwise` node: any expression, over operands that may be strided or broadcast."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.emitter import emit
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, Launcher, ceil_div
from fusedconv.backends.cuda.jit.structs import (
    Divisor,
    Number,
    PointerField,
    divisor,
    make_struct,
    number,
    pointer,
)
from fusedconv.backends.cuda.kernels.elementwise import addresses
from fusedconv.graph.ops import Pointwise
from fusedconv.graph.values import TensorSpec

_THREADS, _PACKS_PER_THREAD = 256, 2
_MOST_ELEMENTS_FOR_INT = 2**31 - 2**13  # The last block's indices reach beyond the tensor.
Dimension = tuple[int, tuple[int, ...]]  # Its size, and the stride of each operand and result.


@functools.cache
def _parameters(rank: int, operands: int, results: int, numbers: int) -> Any:
    fields = {
        "operands": PointerField * operands,
        "results": PointerField * results,
        "count": ctypes.c_int64,
        "strides": ctypes.c_int64 * rank * (operands + results),
        "sizes": Divisor * rank,  # type: ignore[operator]
        "numbers": Number * numbers,  # type: ignore[operator]
    }
    return make_struct("Parameters", fields)


def dimensions(
    op: Pointwise, operands: Sequence[TensorSpec], results: Sequence[TensorSpec]
) -> list[Dimension]:
    """Innermost first, and merged where every tensor allows it."""
    y = results[0]
    strides = [op.broadcast(i, spec, len(y.shape)) for i, spec in enumerate(operands)]
    strides += [spec.strides for spec in results]
    merged: list[Dimension] = []
    for dim in sorted((d for d, n in enumerate(y.shape) if n > 1), key=y.strides.__getitem__):
        own = tuple(each[dim] for each in strides)
        if merged and own == tuple(merged[-1][0] * stride for stride in merged[-1][1]):
            merged[-1] = merged[-1][0] * y.shape[dim], merged[-1][1]
        else:
            merged.append((y.shape[dim], own))
    return merged or [(1, (0,) * len(operands) + (1,) * len(results))]


def _access(dims: list[Dimension], operand: int, lanes: int, is_aligned: bool) -> str:
    """As in pointwise.cuh."""
    extent, is_dense = 1, True
    for size, strides in dims:
        is_dense, extent = is_dense and strides[operand] == extent, extent * size
    if is_dense and is_aligned:
        return "kDense"
    inner, *outer = (strides[operand] for _, strides in dims)
    if outer and dims[0][0] % lanes:
        return "kScattered" if inner or any(outer) else "kRepeated"
    if inner == 1 and is_aligned and all(stride % lanes == 0 for stride in outer):
        return "kRow"
    return "kStrided" if inner else "kRepeated"


def _listed(tensors: Sequence[tuple[torch.dtype, str]]) -> str:
    space = "fusedconv::pointwise::"
    each = (instance(f"{space}Tensor", dtype, f"{space}Access::{how}") for dtype, how in tensors)
    return instance("fusedconv::List", *each)


@functools.lru_cache(1024)
def launcher_for(
    gpu: Gpu,
    op: Pointwise,
    operands: tuple[TensorSpec, ...],
    results: tuple[TensorSpec, ...],
    aligned: tuple[bool, ...],
) -> Launcher:
    """Takes the operands, of which those that are `aligned` are so to 16 bytes, and the results."""
    dims, count = dimensions(op, operands, results), results[0].count
    whole = [spec for spec in (*operands, *results) if spec.count == count]
    lanes = 8 if all(spec.dtype.itemsize <= 2 for spec in whole) else 4
    is_small = max(spec.span for spec in (*operands, *results)) < _MOST_ELEMENTS_FOR_INT
    numbers = tuple(map(number, op.numbers or (0.0,)))
    stores = [
        (y.dtype, _access(dims, i, lanes, True)) for i, y in enumerate(results, len(operands))
    ]
    assert all(how in ("kDense", "kRow") for _, how in stores), "a result is dense, or a slice"
    kernel = instance(
        "pointwise::pointwise_kernel",
        *("fusedconv::Function", op.precision, lanes, "int" if is_small else "long long"),
        _listed([(x.dtype, _access(dims, i, lanes, aligned[i])) for i, x in enumerate(operands)]),
        _listed(stores),
        *(len(dims), len(numbers)),
    )
    is_rough = op.precision == torch.float32 and all(y.dtype.itemsize == 2 for y in results)
    pointers = tuple(map(pointer, range(len(operands) + len(results))))
    parameters = _parameters(len(dims), len(operands), len(results), len(numbers))(
        *(pointers[: len(operands)], pointers[len(operands) :], count),
        tuple(zip(*(strides for _, strides in dims), strict=True)),
        *(tuple(divisor(size) for size, _ in dims), numbers),
    )
    variant = Variant("pointwise.cuh", kernel, emit("Function", op.expression, is_rough))
    grid = ceil_div(count, _THREADS * _PACKS_PER_THREAD * lanes)
    return Launcher(gpu, [Launch(variant, parameters, (grid,), (_THREADS,))])


class PointwiseRunner:
    def __init__(
        self,
        gpu: Gpu,
        op: Pointwise,
        operands: tuple[TensorSpec, ...],
        results: tuple[TensorSpec, ...],
    ) -> None:
        self.operand_count = len(operands)
        self.launcher = functools.cache(functools.partial(launcher_for, gpu, op, operands, results))

    def __call__(self, operands: list[Any], places: list[Any]) -> list[Any]:
        given = addresses(*operands, *places)
        self.launcher(tuple([address % 16 == 0 for address in given[: self.operand_count]])).launch(
            given
        )
        return places
