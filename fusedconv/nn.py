"""The operations as modules."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedconv.activations import parse_activation
from fusedconv.ops.bias_act import bias_act
from fusedconv.ops.checks import as_pair
from fusedconv.ops.conv import conv_bias_act
from fusedconv.ops.filters import setup_filter
from fusedconv.ops.upfirdn2d import upfirdn2d
from fusedconv.ops.upfirdn2d_checks import parse_padding

__all__ = ["BiasAct", "ConvBiasAct2d", "UpFirDn2d"]


class ConvBiasAct2d(torch.nn.Conv2d):
    """`nn.Conv2d`, with its arguments and state, and an activation fused to it.

    `act`, `alpha`, `gain` and `clamp` are keywords, and mean what they do in `conv_bias_act`.
    """

    def __init__(
        self,
        *args: Any,
        act: str = "relu",
        alpha: float | None = None,
        gain: float = 1.0,
        clamp: float | None = None,
        **kwargs: Any,
    ) -> None:
        parse_activation(act, alpha, gain, clamp)
        super().__init__(*args, **kwargs)
        self.act, self.alpha, self.gain, self.clamp = act, alpha, gain, clamp

    def forward(
        self, input: Tensor, residual: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = 0
        return conv_bias_act(
            *(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups),
            act=self.act,
            alpha=self.alpha,
            gain=self.gain,
            clamp=self.clamp,
            residual=residual,
            mask=mask,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, act={self.act!r}"


class BiasAct(torch.nn.Module):
    """`bias_act` with a learned `bias` that starts at zero, or none if `num_channels` is None."""

    def __init__(
        self,
        num_channels: int | None = None,
        act: str = "linear",
        alpha: float | None = None,
        gain: float | None = None,
        clamp: float | None = None,
        dim: int = 1,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        parse_activation(act, alpha, gain, clamp)
        super().__init__()
        self.num_channels, self.dim = num_channels, dim
        self.act, self.alpha, self.gain, self.clamp = act, alpha, gain, clamp
        self.bias: torch.nn.Parameter | None
        self.register_parameter("bias", None)
        if num_channels is not None:
            self.bias = torch.nn.Parameter(torch.zeros(num_channels, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return bias_act(x, self.bias, self.dim, self.act, self.alpha, self.gain, self.clamp)

    def extra_repr(self) -> str:
        return f"{self.num_channels}, act={self.act!r}"


class _WithFilter(torch.nn.Module):
    """Has the buffer `kernel`, and remembers its values for after `to_empty`."""

    kernel: Tensor
    _taps: Any = None  # As for a module that an earlier release pickled.

    def _set_filter(self, kernel: Any, normalize: bool, device: torch.device | str | None) -> None:
        is_meta = isinstance(kernel, Tensor) and kernel.is_meta
        taps = setup_filter(kernel, "meta" if is_meta else "cpu", normalize).detach()
        self._taps = None if is_meta else taps.tolist()
        self.register_buffer(
            "kernel", taps.to(torch.get_default_device() if device is None else device)
        )

    def reset_parameters(self) -> None:
        if self._taps is not None:
            self.kernel.copy_(self.kernel.new_tensor(self._taps))


class UpFirDn2d(_WithFilter):
    """`upfirdn2d` with a fixed filter: the buffer `kernel`, made by `setup_filter(kernel)`."""

    def __init__(
        self,
        kernel: Any = (1, 3, 3, 1),
        up: int | Sequence[int] = 1,
        down: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        flip_filter: bool = False,
        gain: float = 1,
        *,
        normalize: bool = True,
        device: torch.device | str | None = None,
    ) -> None:
        as_pair("up", up, 1)
        as_pair("down", down, 1)
        parse_padding(padding)
        super().__init__()
        self.up, self.down, self.padding = up, down, padding
        self.flip_filter, self.gain, self.normalize = flip_filter, gain, normalize
        self._set_filter(kernel, normalize, device)

    def forward(self, x: Tensor) -> Tensor:
        return upfirdn2d(
            x, self.kernel, self.up, self.down, self.padding, self.flip_filter, self.gain
        )

    def extra_repr(self) -> str:
        return f"{tuple(self.kernel.shape)}, up={self.up}, down={self.down}, padding={self.padding}"
