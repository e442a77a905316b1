"""The fused operations that a traced forward is rewritten to."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusedconv.activations import IDENTITY, Activation
from fusedconv.backends.dtypes import autocast_dtype, sum_dtype
from fusedconv.backends.problem import ConvProblem
from fusedconv.graph.layout import is_channels_last
from fusedconv.graph.values import TensorSpec
from fusedconv.ops.bias_act import apply_bias_act
from fusedconv.ops.conv_checks import Checked, check_described
from fusedconv.ops.routing import choose_route
from fusedconv.rewrite import layout
from fusedconv.rewrite.layers import NORM_TENSORS


def fits(residual: Any, result: Any) -> bool:
    """Whether adding it leaves the result's shape and dtype as they are. Either may be a spec."""
    if not isinstance(residual, Tensor | TensorSpec):
        return False
    return all(getattr(residual, n) == getattr(result, n) for n in ("shape", "dtype", "device"))


class ConvPattern:
    """A convolution, then a batch norm, a residual and an activation as far as they are there."""

    def __init__(self, conv: nn.Conv2d) -> None:
        self.conv = conv
        self.norm: nn.Module | None = None
        self.eps = 0.0
        # Takes this convolution's result and the residual, as the forward wrote it.
        self.add: Callable[[Any, Any], Any] | None = None
        self.activation: Activation = IDENTITY
        # For `explain`.
        self.last_problem: ConvProblem | None = None

    @property
    def parts(self) -> list["ConvPattern"]:
        return [self]

    @property
    def geometry(self) -> tuple[Any, ...]:
        return self.conv.stride, self.conv.padding, self.conv.dilation, self.conv.groups

    def check(self, like: Tensor, *operands_and_activation: Any) -> Checked:
        """Takes descriptions of x, weight, bias, scale and residual, to run where `like` is."""
        *operands, activation = operands_and_activation
        options = *self.geometry, activation.kind.name, *activation[1:]
        return check_described((*operands, None), options, autocast_dtype(like), cache=True)

    @property
    def pattern(self) -> str:
        parts = {
            "conv": True,
            "bias": self.conv.bias is not None,
            "batch norm": self.norm is not None,
            "add": self.add is not None,
            self.activation.kind.name: self.activation != IDENTITY,
        }
        return " + ".join(name for name, present in parts.items() if present)

    def affine(self) -> tuple[Tensor | None, Tensor | None]:
        """The scale and shift that follow the bare convolution."""
        wide = sum_dtype(self.conv.weight.dtype)
        shift = None if self.conv.bias is None else self.conv.bias.to(wide)
        if self.norm is None:
            return None, shift
        gamma, beta, mean, variance = (getattr(self.norm, name) for name in NORM_TENSORS)
        scale = (1 if gamma is None else gamma.to(wide)) / (variance.to(wide) + self.eps).sqrt()
        shift = ((0 if shift is None else shift) - mean.to(wide)) * scale
        return scale, shift if beta is None else shift + beta.to(wide)

    def working_format(self, x: Tensor) -> tuple[torch.dtype, bool]:
        """The dtype to convolve `x` in, and whether the weight should be channels-last."""
        weight = self.conv.weight
        dtype = weight.dtype if weight.dtype == torch.float64 else autocast_dtype(x) or weight.dtype
        converts = layout.state.in_region and x.dim() == 4
        return dtype, converts or is_channels_last(x) or is_channels_last(weight)

    def finish_unfused(self, y: Any, *residuals: Any) -> Any:
        """The add and the activation as passes of their own."""
        y = y if self.add is None else self.add(y, *residuals)
        if self.activation == IDENTITY:
            return y
        return apply_bias_act(choose_route(y), y, None, 1, self.activation)
