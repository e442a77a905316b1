"""The fused operations that a traced forward is rewritten to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedconv.activations import IDENTITY, Activation
from fusedconv.backends.cuda import conv as cuda_conv
from fusedconv.backends.cuda import native
from fusedconv.backends.dtypes import autocast_dtype, sum_dtype
from fusedconv.backends.layout import dense_strides, is_channels_last
from fusedconv.backends.problem import ConvProblem, JointProblem, TensorSpec
from fusedconv.ops.bias_act import apply_bias_act
from fusedconv.ops.conv import conv_bias_act, run_conv
from fusedconv.ops.conv_checks import Checked, check_described, describe
from fusedconv.ops.known_calls import guard_for
from fusedconv.ops.routing import PLAIN, choose_route
from fusedconv.rewrite import layout
from fusedconv.rewrite.layers import NORM_TENSORS

Weights = tuple[Tensor, Tensor | None, Tensor | None]  # The weight, the bias and the scale.
Call = Callable[..., Any]


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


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
        self.last_joint: JointProblem | None = None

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


class FrozenStep:
    """Plans a call once, and repeats it while the inputs look the same."""

    _last: tuple[Any, ...] | None = None

    def forget_weights(self) -> None:
        self._last = None

    def plan(self, *inputs: Any) -> Call | None:
        """For plain tensors without gradients."""
        raise NotImplementedError

    def unplanned(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def __call__(self, *inputs: Any) -> Any:
        if last := self._last:
            is_alike, kind, modes, call = last
            # The guard sees whether autocast is on, and not its dtype.
            if is_alike(*inputs) and modes == (
                torch.get_autocast_dtype(kind),
                layout.state.in_region,
            ):
                return call(*inputs)
        x = inputs[0]
        is_plain = all(type(t) is Tensor and not t.requires_grad for t in inputs)
        if not is_plain or choose_route(*inputs) is PLAIN:
            return self.unplanned(*inputs)
        call = self.plan(*inputs)
        # Weights that were folded under capture hold nothing until the graph runs.
        if not _is_capturing(x) and not x.is_meta:
            modes = torch.get_autocast_dtype(x.device.type), layout.state.in_region
            self._last = guard_for(inputs), x.device.type, modes, call or self.unplanned
        return (call or self.unplanned)(*inputs)


class Bound(NamedTuple):
    problem: ConvProblem
    weights: Weights


class FusedConv(ConvPattern, FrozenStep):
    """A frozen model's convolution, with its batch norm folded in."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv)
        # A shortcut leaves its bias to the convolution that it is added to.
        self.shortcut: FusedConv | None = None
        self.keeps_bias = True
        self._weights: dict[tuple[torch.dtype, bool], Weights] = {}
        self._stale: dict[tuple[torch.dtype, bool], Weights] = {}

    def forget_weights(self) -> None:
        self._stale |= self._weights
        self._weights = {}
        super().forget_weights()

    def _fold(self, dtype: torch.dtype, channels_last: bool) -> Weights:
        source = self.conv.weight.detach()
        scale, bias = self.affine()
        if self.shortcut is not None and (extra := self.shortcut.affine()[1]) is not None:
            bias = extra if bias is None else bias + extra
        bias = bias.to(dtype, copy=True) if bias is not None and self.keeps_bias else None
        strides = dense_strides(source.shape, channels_last)
        weight = source.new_empty_strided(source.shape, strides, dtype=dtype)
        if scale is not None:
            weight.copy_(source * scale.view(-1, 1, 1, 1))
            may_overflow = (
                dtype == torch.float16 and not source.is_meta and not _is_capturing(source)
            )
            if not (may_overflow and weight.isinf().any()):
                return weight, bias, None
        return weight.copy_(source), bias, scale

    def _weights_for(self, x: Tensor) -> Weights:
        source, key = self.conv.weight, self.working_format(x)
        if key in self._weights:
            return self._weights[key]
        with torch.inference_mode(False), torch.no_grad():
            weights = self._fold(*key)
            # Under capture nothing has been computed yet, so there is nothing to keep.
            if _is_capturing(source):
                return weights
            # A CUDA graph of the caller's may still point at the old ones.
            old = self._stale.pop(key, (None,) * 3)
            weights = tuple(map(_refill, old, weights))  # type: ignore[assignment]
        if source.is_cuda:
            torch.cuda.current_stream(source.device).synchronize()  # Other streams will read them.
        self._stale.clear()
        return self._weights.setdefault(key, weights)

    def bind(self, like: Tensor, x: Any, residual: TensorSpec | None) -> Bound | None:
        """For an input described by `x`, unless one problem cannot hold the whole step."""
        weights = self._weights_for(like)
        operands = x, *(None if t is None else describe(t) for t in weights)
        bare = self.check(like, *operands, None, IDENTITY)
        if not bare.is_ready or (residual and not fits(residual, bare.problem.result)):
            return None
        self.last_problem = self.check(like, *operands, residual, self.activation).problem
        return Bound(self.last_problem, weights)

    def plan(self, x: Tensor, *residuals: Tensor) -> Call | None:
        bound = self.bind(x, describe(x), describe(residuals[0]) if residuals else None)
        if bound is None:
            return None
        problem, (weight, bias, scale) = bound
        run = cuda_conv.conv if native.has_cudnn(x) else run_conv
        return lambda x, other=None: run(problem, x, weight, bias, scale, other, None, tune=True)

    def unplanned(self, x: Any, *residuals: Any) -> Any:
        weight, bias, scale = self._weights_for(x)
        keywords = {"act": "linear"} if residuals else self.activation.keywords
        y = conv_bias_act(x, weight, bias, *self.geometry, scale=scale, **keywords)
        return self.finish_unfused(y, *residuals) if residuals else y


def _refill(old: Tensor | None, new: Tensor | None) -> Tensor | None:
    if old is None or new is None or describe(old) != describe(new):
        return new
    return old.copy_(new)
