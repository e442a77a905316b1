"""Stands in for `imaginaire.third_party.bias_act` and `imaginaire.third_party.upfirdn2d`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedconv.activations import parse_activation
from fusedconv.compat.stylegan.bias_act import activation_funcs
from fusedconv.nn import _WithFilter
from fusedconv.ops.bias_act import bias_act as _bias_act
from fusedconv.ops.checks import check_impl
from fusedconv.ops.filters import downsample2d, upsample2d
from fusedconv.ops.upfirdn2d import upfirdn2d
from fusedconv.ops.upfirdn2d_checks import filter_size, parse_padding

__all__ = [
    "Blur",
    "BlurDownsample",
    "BlurUpsample",
    "FusedNonlinearity",
    "_bias_act",
    "_bias_act_ref",
    "activation_funcs",
]

_bias_act_ref = functools.partial(_bias_act, impl="ref")
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class FusedNonlinearity(nn.Module):
    def __init__(
        self,
        nonlinearity: str,
        num_channels: int | None = None,
        lr_mul: float = 1.0,
        alpha: float | None = None,
        impl: str = "cuda",
        gain: float | None = None,
    ) -> None:
        parse_activation(nonlinearity, alpha, gain, None)
        check_impl(impl)
        super().__init__()
        self.nonlinearity, self.num_channels, self.lr_mul = nonlinearity, num_channels, lr_mul
        self.alpha, self.impl, self.gain = alpha, impl, gain
        self.bias = None if num_channels is None else nn.Parameter(torch.zeros(num_channels))

    def reset_parameters(self) -> None:
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        bias = self.bias if self.bias is None or self.lr_mul == 1 else self.bias * self.lr_mul
        return _bias_act(x, bias, 1, self.nonlinearity, self.alpha, self.gain, None, self.impl)


class _Filter(_WithFilter):
    def __init__(self, kernel: Any, padding_mode: str) -> None:
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {_PADDING_MODES}, got {padding_mode!r}")
        super().__init__()
        self.padding_mode = padding_mode
        self._set_filter(kernel, normalize=True, device=None)

    def _extend(self, x: Tensor, margins: Sequence[int]) -> tuple[Tensor, list[int]]:
        """`x` with margins in the padding mode, and those margins. Zeros need none."""
        if self.padding_mode == "zeros":
            return x, [0] * 4
        margins = [max(margin, 0) for margin in margins]
        return F.pad(x, margins, self.padding_mode), margins


class Blur(_Filter):
    """A `pad` of two is (x, y) with zeros, and (before, after) in the other modes."""

    def __init__(
        self, kernel: Any = (1, 3, 3, 1), pad: int | Sequence[int] = 0, padding_mode: str = "zeros"
    ) -> None:
        super().__init__(kernel, padding_mode)
        self.pad = pad

    def forward(self, x: Tensor) -> Tensor:
        pad = self.pad
        if self.padding_mode != "zeros" and isinstance(pad, (tuple, list)) and len(pad) == 2:
            pad = (*pad, *pad)
        pads = parse_padding(pad)
        x, margins = self._extend(x, pads)
        return upfirdn2d(
            x, self.kernel, padding=[p - m for p, m in zip(pads, margins, strict=True)]
        )


class _Resampler(_Filter):
    def __init__(
        self, kernel: Any = (1, 3, 3, 1), factor: int = 2, padding_mode: str = "zeros"
    ) -> None:
        super().__init__(kernel, padding_mode)
        self.factor = factor


class BlurUpsample(_Resampler):
    def forward(self, x: Tensor) -> Tensor:
        up = self.factor
        # The input pixels that the filter reaches before the first one and after the last.
        reach = [
            pixels
            for taps in filter_size(self.kernel)
            for pixels in ((taps + up - 1) // 2 // up, -((up - taps) // 2 // up))
        ]
        x, margins = self._extend(x, reach)
        return upsample2d(x, self.kernel, up, [-margin * up for margin in margins])


class BlurDownsample(_Resampler):
    def forward(self, x: Tensor) -> Tensor:
        down = self.factor
        reach = [(taps - down + odd) // 2 for taps in filter_size(self.kernel) for odd in (1, 0)]
        x, margins = self._extend(x, reach)
        return downsample2d(x, self.kernel, down, [-margin for margin in margins])
