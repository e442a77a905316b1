"""A prologue or an epilogue for another kernel. See include/fusedconv/fused_expression.cuh."""

import ctypes
import functools
import itertools
from typing import Any, NamedTuple

import torch

from fusedconv.backends.cuda.jit.compiler import instance
from fusedconv.backends.cuda.jit.emitter import emit
from fusedconv.backends.cuda.jit.structs import Int, PointerField, Struct, make_struct, pointer
from fusedconv.backends.problem import Fusion, is_stored
from fusedconv.graph.layout import pitch_of
from fusedconv.graph.values import TensorSpec

LANES = 8
PER_TENSOR, PER_CHANNEL, PER_IMAGE, PER_PIXEL = "kTensor", "kChannel", "kImage", "kPixel"
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_READABLE = *DTYPES, torch.bool
_SPACE = "fusedconv::fused::"


class Access(NamedTuple):
    dtype: torch.dtype | str
    extent: str
    pitch: int  # From one image or pixel to the next.
    is_whole: bool


_UNSTORED = Access(torch.float32, PER_PIXEL, 0, False)


class _Nothing(Struct):
    unused: Int


def _access(dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Access | None:
    moves = [size > 1 and stride != 0 for size, stride in zip(shape, strides, strict=True)]
    pitch: int | None = 0
    if not any(moves):
        return Access(dtype, PER_TENSOR, 0, False) if dtype in _READABLE else None
    if any(moves[2:]):
        extent, pitch = PER_PIXEL, pitch_of(shape, strides)
    elif moves[0]:
        extent, pitch = PER_IMAGE, strides[0]
    else:
        extent = PER_CHANNEL
    is_adjacent = shape[1] == 1 or strides[1] == 1
    if pitch is None or pitch >= 2**31 or dtype not in _READABLE or not is_adjacent:
        return None
    return Access(dtype, extent, pitch, shape[1] % LANES == pitch % LANES == 0)


def _result(spec: TensorSpec) -> Access | None:
    if not is_stored(spec):
        return _UNSTORED if spec.dtype in DTYPES else None
    pitch = pitch_of(*spec[:2])
    if pitch is None or pitch >= 2**31 or spec.dtype not in DTYPES:
        return None
    return Access(spec.dtype, PER_PIXEL, pitch, spec.shape[1] % LANES == pitch % LANES == 0)


@functools.lru_cache(1024)
def accesses(fusion: Fusion) -> tuple[Any, ...]:
    """For each operand. None for one that no kernel can read."""
    op, shape = fusion.op, fusion.results[0].shape
    bits = Access(f"{_SPACE}Bit", PER_PIXEL, shape[1] // LANES, True)
    return tuple(
        bits if i in op.bits else _access(spec.dtype, shape, op.broadcast(i, spec, len(shape)))
        for i, spec in enumerate(fusion.operands, 1)
    )


def is_supported(fusion: Fusion | None) -> bool:
    if fusion is None:
        return True
    y = fusion.results[0]
    return (
        fusion.op.precision == torch.float32
        and 0 < y.count < 2**31
        and all(accesses(fusion))
        and all(map(_result, fusion.results))
    )


@functools.cache
def _parameters(operands: int, results: int, numbers: int) -> Any:
    fields = {
        "operands": PointerField * operands,
        "results": PointerField * results,
        "operand_pitches": ctypes.c_int32 * operands,
        "result_pitches": ctypes.c_int32 * results,
        "numbers": ctypes.c_float * numbers,
    }
    return make_struct("Expression", fields)


def _type(access: Access) -> str:
    if access is _UNSTORED:
        return f"{_SPACE}Unstored"
    dtype, extent, _, is_whole = access
    return instance(f"{_SPACE}Operand", dtype, f"{_SPACE}Per::{extent}", is_whole)


class Bound(NamedTuple):
    """What a kernel's variant and parameters need of a prologue or an epilogue."""

    type: str
    emitted: str
    parameters: Any
    end: int  # The position after its last result's address.


def _bind(name: str, fusion: Fusion, first: int, first_result: int | None) -> Bound:
    """Without a position for its results it has none."""
    operands, numbers = accesses(fusion), fusion.op.numbers or (0.0,)
    results: Any = () if first_result is None else tuple(map(_result, fusion.results))
    positions = itertools.count(first_result or 0)
    parameters = _parameters(len(operands) or 1, len(results) or 1, len(numbers))(
        tuple(map(pointer, range(first, first + len(operands)))),
        tuple(0 if each is _UNSTORED else pointer(next(positions)) for each in results),
        *(tuple(each.pitch for each in tensors) for tensors in (operands, results)),
        numbers,
    )
    lists = (instance("fusedconv::List", *map(_type, each)) for each in (operands, results))
    kind = instance(f"{_SPACE}Expression", f"fusedconv::{name}", *lists, len(numbers))
    is_rough = all(spec.dtype.itemsize == 2 for spec in fusion.results)
    return Bound(kind, emit(name, fusion.op.expression, is_rough), parameters, next(positions))


def bind_prologue(prologue: Fusion | None, first: int, result: int | None = None) -> Bound:
    """Its operands' addresses come from `first` on. It stores at `result`, if that is given."""
    if prologue is None:
        return Bound(f"{_SPACE}Nothing", "", _Nothing(), first)
    return _bind("PrologueFunction", prologue, first, result)


def bind(
    prologue: Fusion | None, epilogue: Fusion, first: int, stores_prologue: bool = False
) -> tuple[Bound, Bound]:
    """From `first` on, the addresses are the prologue's operands, the epilogue's, the results."""
    middle = first + (len(prologue.operands) if prologue else 0)
    results = middle + len(epilogue.operands)
    before = bind_prologue(prologue, first, results if stores_prologue else None)
    return before, _bind("EpilogueFunction", epilogue, middle, results + stores_prologue)
