"""A kernel's parameters as a ctypes structure, with the fields of its struct in include/.

The tests compile a check of each field's name, place and size.
"""

import ctypes
import functools
import math
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any


class PointerField(ctypes.c_uint64):
    """Holds what `pointer` returns, or 0 for null."""


Bool = Annotated[bool, ctypes.c_bool]
Int = Annotated[int, ctypes.c_int32]
Unsigned = Annotated[int, ctypes.c_uint32]
Long = Annotated[int, ctypes.c_int64]
Float = Annotated[float, ctypes.c_float]
Double = Annotated[float, ctypes.c_double]
Pointer = Annotated[int, PointerField]
IntPair = Annotated[Sequence[int], ctypes.c_int32 * 2]
FourInts = Annotated[Sequence[int], ctypes.c_int32 * 4]
FiveInts = Annotated[Sequence[int], ctypes.c_int32 * 5]
FourLongs = Annotated[Sequence[int], ctypes.c_int64 * 4]


def pointer(position: int, offset: int = 0) -> int:
    """Stands for this one of the addresses that a launcher is called with, plus some bytes."""
    return (position + 1) << 56 | offset


def _alignment(kind: Any) -> int:
    if issubclass(kind, ctypes.Array):
        return _alignment(kind._type_)
    return getattr(kind, "alignment", None) or ctypes.alignment(kind)


def make_struct(name: str, fields: Mapping[str, Any], alignment: int | None = None) -> Any:
    """ctypes cannot align a tensor map, so those must come first, and the end is padded here."""
    listed = [(field, (typing.get_args(kind) or (kind,))[-1]) for field, kind in fields.items()]
    alignment = alignment or max(_alignment(kind) for _, kind in listed)
    unpadded = type(name, (ctypes.Structure,), {"_fields_": listed})
    if padding := -ctypes.sizeof(unpadded) % alignment:
        listed = [*listed, ("_padding", ctypes.c_byte * padding)]
    return type(name, (ctypes.Structure,), {"alignment": alignment, "_fields_": listed})


class _Declaration(type):
    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
        declared = super().__new__(cls, name, bases, members)
        if not bases:
            return declared
        fields = typing.get_type_hints(declared, include_extras=True)
        return make_struct(name, fields, members.get("alignment"))


class Struct(metaclass=_Declaration):
    """A subclass becomes the structure of its annotations. A field without a value is zero."""

    def __init__(self, *values: Any, **named: Any) -> None: ...


@functools.cache
def _struct_of(*fields: tuple[str, Any]) -> Any:
    return make_struct("Parameters", dict(fields))


def joined(first: str, value: Any, others: Any) -> Any:
    """For a template whose first field has any type: that one, and then the fields of `others`."""
    names = [name for name, _ in others._fields_]
    kind: Any = type(value)
    return _struct_of((first, kind), *others._fields_)(
        value, *(getattr(others, name) for name in names)
    )


def extended(fixed: Any, **others: Any) -> Any:
    """For a template whose last fields have any types: those follow the field `fixed`."""
    fields = {"fixed": fixed, **others}
    kinds: Any = [(name, type(value)) for name, value in fields.items()]
    return _struct_of(*kinds)(*fields.values())


class TensorMap(Struct):
    """A `TensorMapRecipe` of csrc/launch.h, which becomes the map at the launch."""

    alignment = 64
    data: Pointer
    strides: FourLongs
    sizes: FiveInts
    box: FiveInts
    steps: FiveInts
    lower: IntPair
    upper: IntPair
    rank: Int
    window_pixels: Int
    swizzle: Int


def leaves(kind: Any, path: str = "", start: int = 0) -> Iterator[tuple[str, int, Any]]:
    """The path, offset and type of each number, pointer and tensor map in a structure."""
    if issubclass(kind, ctypes.Array):
        for i in range(kind._length_):
            yield from leaves(kind._type_, f"{path}[{i}]", start + i * ctypes.sizeof(kind._type_))
    elif issubclass(kind, ctypes.Structure) and kind is not TensorMap:
        for name, inner, *_ in kind._fields_:
            if name != "_padding":
                yield from leaves(inner, f"{path}.{name}", start + getattr(kind, name).offset)
    else:
        yield path, start, kind


@functools.cache
def offsets_of(kind: Any, wanted: Any) -> list[int]:
    return [offset for _, offset, found in leaves(kind) if found is wanted]


class Divisor(Struct):
    value: Long
    magic: Unsigned
    shift: Unsigned


@functools.lru_cache(1024)
def divisor(value: int) -> Divisor:
    if value >= 2**31:
        return Divisor(value, 0, 0)
    shift = (value - 1).bit_length()
    return Divisor(value, ((2**shift - value) << 32) // value + 1, shift)


class Number(Struct):
    wide: Double
    narrow: Float


def number(value: float) -> Number:
    return Number(value, value)


def just_below(limit: float) -> Number:
    """In each precision, the largest number below a `limit` that is not negative."""
    bits = ctypes.c_uint32.from_buffer(narrow := ctypes.c_float(limit))
    bits.value = bits.value - 1 if narrow.value else 0x80000001
    return Number(math.nextafter(limit, -1), narrow.value)
