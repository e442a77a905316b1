"""Argument checks that the operations share."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
MOST_ELEMENTS = 2**40  # No memory holds more, and offsets in bytes stay far from overflowing.
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def checked(check: Callable[..., T], cached: Callable[..., T] | None, *arguments: Any) -> T:
    """`check(*arguments)`, from its cached twin if one is given and the arguments have a hash."""
    if cached is not None:
        try:
            return cached(*arguments)
        except TypeError:
            pass  # If it was a fault in the arguments, it is raised again below.
    return check(*arguments)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        layout = "a nested one" if value.is_nested else value.layout
        raise TypeError(f"{name} must be an ordinary strided tensor, got {layout}")


def check_float(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype}")


def check_device(name: str, device: torch.device, expected: torch.device) -> None:
    if device != expected:
        raise ValueError(f"{name} must be on x's device, {expected}, got {device}")


def check_output_size(shape: Sequence[int]) -> None:
    count = 1
    for size in shape:
        count *= size
    if count > MOST_ELEMENTS:
        raise ValueError(f"the output may have at most 2**40 elements, got shape {tuple(shape)}")


def check_impl(impl: str) -> None:
    if impl not in ("cuda", "ref"):
        raise ValueError(f"impl must be 'cuda' or 'ref', got {impl!r}")


def as_int(name: str, value: Any) -> int:
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    # Not a tensor: the caches would know it by its identity, and its value may change.
    if not isinstance(value, Integral):
        raise TypeError(f"{name} takes integers, got {type(value).__name__} {value!r}")
    return int(value)


def as_pair(name: str, value: int | Sequence[int], least: int) -> tuple[int, int]:
    values = value if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, 2):
        raise ValueError(f"{name} must be an int or a pair of ints, got {value!r}")
    pair = as_int(name, values[0]), as_int(name, values[-1])
    if not (least <= pair[0] < 2**31 and least <= pair[1] < 2**31):
        raise ValueError(f"{name} must be at least {least} and below 2**31, got {value!r}")
    return pair
