"""Checks upfirdn2d's arguments and describes it as a resampling."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedconv.activations import as_number
from fusedconv.backends.problem import Axis, Resampling
from fusedconv.ops.checks import (
    as_int,
    as_pair,
    check_device,
    check_float,
    check_output_size,
    check_tensor,
    checked,
)

# Positions along an axis, and sums of two of them, then fit in the kernels' 32-bit integers.
LARGEST_EXTENT = 2**29


def parse_padding(padding: int | Sequence[int]) -> tuple[int, int, int, int]:
    """An int, (x, y) or (x0, x1, y0, y1), as the last."""
    values = padding if isinstance(padding, (tuple, list)) else (padding, padding)
    if len(values) not in (2, 4):
        raise ValueError(f"padding must be an int, (x, y) or (x0, x1, y0, y1), got {padding!r}")
    pads = [as_int("padding", value) for value in values]
    return (pads[0], pads[0], pads[1], pads[1]) if len(pads) == 2 else tuple(pads)  # type: ignore[return-value]


def _taps(shape: Sequence[int] | None, name: str = "f") -> tuple[int, int]:
    if shape is None:
        return 1, 1
    if len(shape) not in (1, 2) or shape[0] == 0 or shape[-1] == 0:
        raise ValueError(
            f"{name} must be a non-empty (taps,) or (fh, fw), got shape {tuple(shape)}"
        )
    return shape[-1], shape[0]


def filter_size(f: Tensor | None) -> tuple[int, int]:
    """The filter's (width, height)."""
    if f is not None:
        check_tensor("f", f)
    return _taps(None if f is None else f.shape)


def _axis(name: str, size: int, up: int, down: int, before: int, after: int, taps: int) -> Axis:
    if any(
        extent > LARGEST_EXTENT for extent in (size * up + abs(before) + abs(after), taps, down)
    ):
        raise ValueError(
            f"the upsampled {name} plus its padding, the filter and down must each be at most "
            f"2**29, got {name} {size}, up={up}, padding=({before}, {after}), {taps} taps and "
            f"down={down}"
        )
    padded = size * up + before + after
    if padded < taps:
        raise ValueError(
            f"x must cover the filter's {taps} taps once upsampled and padded, got {name} {size}, "
            f"which up={up} and padding=({before}, {after}) make {padded}"
        )
    return Axis(size, (padded - taps) // down + 1, up, down, before, taps)


def check_filter(name: str, f: Any, device: torch.device) -> tuple[int, int]:
    """The width and height of a filter with this shape, dtype and device."""
    if f is not None:
        check_float(name, f[1])
        check_device(name, f[2], device)
    return _taps(None if f is None else f[0], name)


def check_resampling(
    x: Any, f: Any, up: Any, down: Any, padding: Any, flip: Any, gain: Any
) -> Resampling:
    """Each tensor is given as its shape, dtype and device."""
    shape, dtype, device = x
    check_float("x", dtype)
    if len(shape) != 4 or shape[2] == 0 or shape[3] == 0:
        raise ValueError(f"x must be (N, C, H, W) with H and W above 0, got shape {tuple(shape)}")
    width, height = check_filter("f", f, device)
    (up_x, up_y), (down_x, down_y) = as_pair("up", up, 1), as_pair("down", down, 1)
    left, right, top, bottom = parse_padding(padding)
    rows = _axis("height", shape[2], up_y, down_y, top, bottom, height)
    columns = _axis("width", shape[3], up_x, down_x, left, right, width)
    check_output_size((shape[0], shape[1], rows.out, columns.out))
    return Resampling(rows, columns, bool(flip), as_number("gain", gain))


_check_cached = functools.lru_cache(1024, typed=True)(check_resampling)


def check_upfirdn2d(
    x: Tensor, f: Tensor | None, up: Any, down: Any, padding: Any, flip: Any, gain: Any, cache: bool
) -> Resampling:
    """`cache` is for the eager routes, which have already seen that the tensors are ordinary."""
    if not cache or x is None:
        check_tensor("x", x)
        if f is not None:
            check_tensor("f", f)
    specs = (x.shape, x.dtype, x.device), None if f is None else (f.shape, f.dtype, f.device)
    return checked(
        check_resampling, _check_cached if cache else None, *specs, up, down, padding, flip, gain
    )
