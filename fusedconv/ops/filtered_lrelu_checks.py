"""Checks filtered_lrelu's arguments and describes it as two resamplings around an activation."""

import functools
from typing import Any

from torch import Tensor

from fusedconv.activations import as_number
from fusedconv.backends.filtered import FilteredProblem
from fusedconv.backends.problem import Axis, Resampling
from fusedconv.ops.bias_act import check_bias_act
from fusedconv.ops.checks import as_int, check_tensor, checked
from fusedconv.ops.upfirdn2d_checks import check_filter, check_resampling


def _trimmed(up: Axis, down: Axis) -> tuple[Axis, Axis]:
    """Without the last upsampled values, if no output reads them."""
    read = (down.out - 1) * down.down + down.taps
    return (
        Axis(up.size, read, up.up, up.down, up.pad, up.taps),
        Axis(read, down.out, down.up, down.down, down.pad, down.taps),
    )


def _check(x: Any, fu: Any, fd: Any, b: Any, *options: Any) -> FilteredProblem:
    up, down, padding, gain, slope, clamp, flip, impl = options
    shape, dtype, device = x
    check_filter("fu", fu, device)
    width, height = check_filter("fd", fd, device)
    first = check_resampling(x, fu, up, 1, padding, flip, as_int("up", up) ** 2)
    if first.rows.out < height or first.columns.out < width:
        raise ValueError(
            f"x must cover fd's {height}x{width} taps once it is upsampled and filtered, got shape "
            f"{tuple(shape)}, which up={up}, padding={padding} and fu make "
            f"{first.rows.out}x{first.columns.out}"
        )
    upsampled = (shape[0], shape[1], first.rows.out, first.columns.out), dtype, device
    second = check_resampling(upsampled, fd, 1, down, 0, flip, 1)
    slope = None if slope is None else as_number("slope", slope)
    _, activation = check_bias_act(x, b, 1, impl, "leaky_relu", slope, gain, clamp)
    rows, columns = _trimmed(first.rows, second.rows), _trimmed(first.columns, second.columns)
    return FilteredProblem(
        Resampling(rows[0], columns[0], first.correlate, first.gain),
        Resampling(rows[1], columns[1], second.correlate, second.gain),
        activation,
    )


_check_cached = functools.lru_cache(1024, typed=True)(_check)


def check_filtered_lrelu(
    tensors: tuple[Tensor | None, ...], options: tuple[Any, ...], cache: bool
) -> FilteredProblem:
    """`cache` is for the eager routes, which have already seen that the tensors are ordinary."""
    for name, tensor in zip(("x", "fu", "fd", "b"), tensors, strict=True):
        if name == "x" if tensor is None else not cache:
            check_tensor(name, tensor)
    specs = [None if t is None else (t.shape, t.dtype, t.device) for t in tensors]
    return checked(_check, _check_cached if cache else None, *specs, *options)
