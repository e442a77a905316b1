"""Stands in for the `op` package of rosinality's stylegan2-pytorch.

Results are contiguous, because its callers `.view` them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedconv.compat.rosinality import conv2d_gradfix
from fusedconv.ops.bias_act import bias_act
from fusedconv.ops.upfirdn2d import upfirdn2d as _upfirdn2d

__all__ = ["FusedLeakyReLU", "conv2d_gradfix", "fused_leaky_relu", "upfirdn2d", "upfirdn2d_native"]

_SQRT2 = math.sqrt(2)


def fused_leaky_relu(
    input: Tensor, bias: Tensor | None = None, negative_slope: float = 0.2, scale: float = _SQRT2
) -> Tensor:
    return bias_act(input, bias, 1, "leaky_relu", negative_slope, scale).contiguous()


class FusedLeakyReLU(nn.Module):
    """`FusedLeakyReLU(channel, bias=True, negative_slope=0.2, scale=sqrt(2))`.

    A float in second place selects the older `FusedLeakyReLU(channel, negative_slope, scale)`.
    """

    def __init__(self, channel: int, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        if args and isinstance(args[0], float):
            args = (kwargs.pop("bias", True), *args)
        self._set_up(channel, *args, **kwargs)

    def _set_up(
        self, channel: int, bias: bool = True, negative_slope: float = 0.2, scale: float = _SQRT2
    ) -> None:
        self.channel, self.negative_slope, self.scale = channel, negative_slope, scale
        self.bias = nn.Parameter(torch.zeros(channel)) if bias else None

    def reset_parameters(self) -> None:
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return fused_leaky_relu(input, self.bias, self.negative_slope, self.scale)


def upfirdn2d(
    input: Tensor,
    kernel: Tensor,
    up: int | Sequence[int] = 1,
    down: int | Sequence[int] = 1,
    pad: Sequence[int] = (0, 0),
) -> Tensor:
    """A `pad` of two is (before, after) on both axes, and one of four is (x0, x1, y0, y1)."""
    if isinstance(pad, (tuple, list)) and len(pad) == 2:
        pad = (*pad, *pad)
    return _upfirdn2d(input, kernel, up, down, pad).contiguous()


def upfirdn2d_native(
    input: Tensor,
    kernel: Tensor,
    up_x: int,
    up_y: int,
    down_x: int,
    down_y: int,
    pad_x0: int,
    pad_x1: int,
    pad_y0: int,
    pad_y1: int,
) -> Tensor:
    padding = pad_x0, pad_x1, pad_y0, pad_y1
    return _upfirdn2d(
        input, kernel, (up_x, up_y), (down_x, down_y), padding, impl="ref"
    ).contiguous()
