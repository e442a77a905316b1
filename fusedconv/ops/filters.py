"""Filters, and the uses of upfirdn2d that keep, multiply or divide an image's size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedconv.activations import as_number
from fusedconv.ops.checks import as_pair
from fusedconv.ops.upfirdn2d import upfirdn2d
from fusedconv.ops.upfirdn2d_checks import filter_size, parse_padding

Size = int | Sequence[int]
_FEWEST_SEPARABLE_TAPS = 8


def setup_filter(
    f: Any,
    device: torch.device | str = "cpu",
    normalize: bool = True,
    flip_filter: bool = False,
    gain: float = 1,
    separable: bool | None = None,
) -> Tensor:
    """Makes a new float32 filter for `upfirdn2d` from a list, array, tensor, scalar or None.

    A 1-D filter of fewer than 8 taps becomes its outer product, unless `separable` says otherwise.
    It is divided by its sum, flipped if asked, and scaled so that applying it multiplies by `gain`.
    """
    if hasattr(f, "__array_interface__"):
        f = f.tolist()  # PyTorch refuses an array with negative strides, such as taps[::-1].
    try:
        # Not on the default device, which may be one that keeps no values.
        place = f.device if isinstance(f, Tensor) else "cpu"
        taps = torch.atleast_1d(
            torch.as_tensor(1 if f is None else f, dtype=torch.float32, device=place)
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"f must be numbers in one or two dimensions, got {f!r}") from error
    filter_size(taps)
    if separable and taps.dim() != 1:
        raise ValueError(f"f must be 1-D for separable=True, got shape {tuple(taps.shape)}")
    if taps.dim() == 1 and not (
        len(taps) >= _FEWEST_SEPARABLE_TAPS if separable is None else separable
    ):
        taps = torch.outer(taps, taps)
    if normalize:
        if not taps.is_meta and taps.sum() == 0:
            raise ValueError("f must not sum to 0 if it is to be normalised; pass normalize=False")
        taps = taps / taps.sum()
    if flip_filter:
        taps = taps.flip(list(range(taps.dim())))
    gain = as_number("gain", gain)
    if gain < 0 and taps.dim() == 1:
        raise ValueError(f"gain must be at least 0 for a separable filter, got {gain}")
    return (taps * gain ** (taps.dim() / 2)).to(device)


def _pad_more(padding: Size, *extra: int) -> tuple[int, ...]:
    left, right, top, bottom = parse_padding(padding)
    return left + extra[0], right + extra[1], top + extra[2], bottom + extra[3]


def filter2d(
    x: Tensor,
    f: Tensor | None,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """Filters `x`, keeping its size. `padding` is added to what that takes."""
    w, h = filter_size(f)
    padding = _pad_more(padding, w // 2, (w - 1) // 2, h // 2, (h - 1) // 2)
    return upfirdn2d(x, f, 1, 1, padding, flip_filter, gain, impl)


def upsample2d(
    x: Tensor,
    f: Tensor | None,
    up: Size = 2,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """Multiplies the size of `x` by `up`, keeping its brightness. `padding` is in output pixels."""
    (w, h), (ux, uy) = filter_size(f), as_pair("up", up, 1)
    padding = _pad_more(padding, (w + ux - 1) // 2, (w - ux) // 2, (h + uy - 1) // 2, (h - uy) // 2)
    return upfirdn2d(
        x, f, (ux, uy), 1, padding, flip_filter, as_number("gain", gain) * ux * uy, impl
    )


def downsample2d(
    x: Tensor,
    f: Tensor | None,
    down: Size = 2,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """Divides the size of `x` by `down`. `padding` is in input pixels."""
    (w, h), (dx, dy) = filter_size(f), as_pair("down", down, 1)
    padding = _pad_more(padding, (w - dx + 1) // 2, (w - dx) // 2, (h - dy + 1) // 2, (h - dy) // 2)
    return upfirdn2d(x, f, 1, (dx, dy), padding, flip_filter, gain, impl)
