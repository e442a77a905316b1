"""Stands in for the StyleGAN operations of `mmcv.ops`."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, conv_transpose2d

from fusedconv.compat.stylegan.filtered_lrelu import filtered_lrelu as _filtered_lrelu
from fusedconv.ops import filters
from fusedconv.ops.bias_act import bias_act as _bias_act
from fusedconv.ops.upfirdn2d import upfirdn2d as _upfirdn2d

__all__ = [
    "FusedBiasLeakyReLU",
    "bias_act",
    "bias_leakyrelu_ref",
    "conv2d",
    "conv_transpose2d",
    "downsample2d",
    "filter2d",
    "filtered_lrelu",
    "fused_bias_leakyrelu",
    "upfirdn2d",
    "upsample2d",
]

Size = int | Sequence[int]
_SQRT2 = math.sqrt(2)


def _impl(use_custom_op: bool) -> str:
    return "cuda" if use_custom_op else "ref"


def fused_bias_leakyrelu(
    input: Tensor, bias: Tensor | None, negative_slope: float = 0.2, scale: float = _SQRT2
) -> Tensor:
    return _bias_act(input, bias, 1, "leaky_relu", negative_slope, scale)


def bias_leakyrelu_ref(
    x: Tensor, bias: Tensor | None, negative_slope: float = 0.2, scale: float = _SQRT2
) -> Tensor:
    return _bias_act(x, bias, 1, "leaky_relu", negative_slope, scale, impl="ref")


class FusedBiasLeakyReLU(nn.Module):
    def __init__(
        self, num_channels: int, negative_slope: float = 0.2, scale: float = _SQRT2
    ) -> None:
        super().__init__()
        self.num_channels, self.negative_slope, self.scale = num_channels, negative_slope, scale
        self.bias = nn.Parameter(torch.zeros(num_channels))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return fused_bias_leakyrelu(input, self.bias, self.negative_slope, self.scale)


def bias_act(
    input: Tensor,
    bias: Tensor | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
    use_custom_op: bool = True,
) -> Tensor:
    return _bias_act(input, bias, dim, act, alpha, gain, clamp, _impl(use_custom_op))


@functools.cache
def _warn_of_ambiguous_padding() -> None:
    warnings.warn(
        "upfirdn2d reads a positional pair as (x, y), as mmcv 2 does; mmcv 1 read it as "
        "(before, after). Write padding= for the first or pad= for the second.",
        stacklevel=3,
    )


def upfirdn2d(*args: Any, **kwargs: Any) -> Tensor:
    """`upfirdn2d(input, filter, up=1, down=1, padding=0, flip_filter=False, gain=1,
    use_custom_op=True)`, or mmcv 1's `kernel=` and `pad=`, whose pair is (before, after).
    """
    for old, new, position in (("kernel", "filter", 1), ("pad", "padding", 4)):
        if old in kwargs:
            if new in kwargs or len(args) > position:
                raise TypeError(f"upfirdn2d takes {new} or its old name {old}, got both")
            value = kwargs.pop(old)
            kwargs[new] = (*value, *value) if old == "pad" and _is_pair(value) else value
    if len(args) > 4 and _is_pair(args[4]) and args[4][0] != args[4][1]:
        _warn_of_ambiguous_padding()
    return _upfirdn2d_of_mmcv2(*args, **kwargs)


def _is_pair(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2


def _upfirdn2d_of_mmcv2(
    input: Tensor,
    filter: Tensor | None,
    up: Size = 1,
    down: Size = 1,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    return _upfirdn2d(input, filter, up, down, padding, flip_filter, gain, _impl(use_custom_op))


def filter2d(
    input: Tensor,
    filter: Tensor | None,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    return filters.filter2d(input, filter, padding, flip_filter, gain, _impl(use_custom_op))


def upsample2d(
    input: Tensor,
    filter: Tensor | None,
    up: Size = 2,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    return filters.upsample2d(input, filter, up, padding, flip_filter, gain, _impl(use_custom_op))


def downsample2d(
    input: Tensor,
    filter: Tensor | None,
    down: Size = 2,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    return filters.downsample2d(
        input, filter, down, padding, flip_filter, gain, _impl(use_custom_op)
    )


def filtered_lrelu(
    input: Tensor,
    filter_up: Tensor | None = None,
    filter_down: Tensor | None = None,
    bias: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: Size = 0,
    gain: float = _SQRT2,
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    use_custom_op: bool = True,
) -> Tensor:
    options = up, down, padding, gain, slope, clamp, flip_filter
    return _filtered_lrelu(input, filter_up, filter_down, bias, *options, _impl(use_custom_op))
