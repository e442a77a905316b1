"""The one table of activations."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_aten = torch.ops.aten
_SQRT2 = math.sqrt(2)
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


class Kind(NamedTuple):
    """A nonlinearity. `function` takes (x, alpha) and `backward` (dy, x, alpha)."""

    name: str
    function: Callable[[Tensor, float], Tensor]
    backward: Callable[[Tensor, Tensor, float], Tensor]
    default_gain: float = 1.0
    default_alpha: float = 0.0
    smooth: bool = True
    in_cudnn: bool = True
    in_place: Callable[[Tensor, float], Tensor] | None = None


def _hardswish(x: Tensor, _: float) -> Tensor:
    # On CUDA, PyTorch multiplies even float64 by a float32 sixth.
    return x * F.relu6(x + 3) / 6 if x.is_cuda and x.dtype == torch.float64 else F.hardswish(x)


# Numbered as in csrc/types.h.
KINDS = (
    Kind("linear", lambda x, _: x, lambda dy, x, _: dy, smooth=False),
    Kind(
        "relu",
        lambda x, _: torch.relu(x),
        lambda dy, x, _: _aten.threshold_backward(dy, x, 0),
        default_gain=_SQRT2,
        smooth=False,
        in_place=lambda x, _: x.relu_(),
    ),
    Kind(
        "leaky_relu",
        lambda x, alpha: F.leaky_relu(x, alpha),
        lambda dy, x, alpha: _aten.leaky_relu_backward(dy, x, alpha, False),
        default_gain=_SQRT2,
        default_alpha=0.2,
        smooth=False,
        in_place=F.leaky_relu_,
    ),
    Kind(
        "relu6",
        lambda x, _: F.relu6(x),
        lambda dy, x, _: _aten.hardtanh_backward(dy, x, 0, 6),
        smooth=False,
        in_cudnn=False,
    ),
    Kind(
        "swish",
        lambda x, _: F.silu(x),
        lambda dy, x, _: _aten.silu_backward(dy, x),
        default_gain=_SQRT2,
    ),
    Kind("tanh", lambda x, _: x.tanh(), lambda dy, x, _: _aten.tanh_backward(dy, x.tanh())),
    Kind(
        "sigmoid",
        lambda x, _: x.sigmoid(),
        lambda dy, x, _: _aten.sigmoid_backward(dy, x.sigmoid()),
    ),
    Kind("elu", lambda x, _: F.elu(x), lambda dy, x, _: _aten.elu_backward(dy, 1, 1, 1, False, x)),
    Kind(
        "selu",
        lambda x, _: F.selu(x),
        lambda dy, x, _: _aten.elu_backward(dy, SELU_ALPHA, SELU_SCALE, 1, False, x),
        in_cudnn=False,
    ),
    Kind(
        "softplus",
        lambda x, _: F.softplus(x),
        lambda dy, x, _: _aten.softplus_backward(dy, x, 1, 20),
    ),
    Kind("gelu", lambda x, _: F.gelu(x), lambda dy, x, _: _aten.gelu_backward(dy, x)),
    Kind(
        "hardswish",
        _hardswish,
        lambda dy, x, _: _aten.hardswish_backward(dy, x),
        in_cudnn=False,
    ),
)

CODES = {kind.name: code for code, kind in enumerate(KINDS)}
CODES |= {"silu": CODES["swish"], "lrelu": CODES["leaky_relu"], "leakyrelu": CODES["leaky_relu"]}


class Activation(NamedTuple):
    """clamp(gain * act(x)), with every default filled in."""

    code: int
    alpha: float
    gain: float
    clamp: float | None

    @property
    def kind(self) -> Kind:
        """The compiler of PyTorch 2.8 cannot trace this, so traced code looks in `KINDS`."""
        return KINDS[self.code]

    def keywords(self) -> dict[str, Any]:
        """The same, as the public functions' arguments."""
        name = KINDS[self.code].name
        return {"act": name, "alpha": self.alpha, "gain": self.gain, "clamp": self.clamp}


IDENTITY = Activation(CODES["linear"], 0.0, 1.0, None)
RELU = Activation(CODES["relu"], 0.0, 1.0, None)


def _clamp_passes_gradient_at_limit() -> bool:
    with torch.inference_mode(False), torch.enable_grad():
        one = torch.ones((), device="cpu", requires_grad=True)
        # The node alone: autograd's engine would start threads and look for GPUs.
        node: Any = one.clamp(-1, 1).grad_fn
        return bool(node(one.detach()))


# PyTorch 2.11 passes it and 2.14 does not. Every route follows the one that is installed.
GRADIENT_PASSES_AT_LIMIT = _clamp_passes_gradient_at_limit()


def as_number(name: str, value: object) -> float:
    if isinstance(value, float):
        return value
    if isinstance(value, (int, Real)):
        return float(value)
    raise TypeError(f"{name} must be a number, got {type(value).__name__}")


def parse_activation(
    act: str, alpha: float | None, gain: float | None, clamp: float | None
) -> Activation:
    """Checks the four arguments. `None` selects the activation's default alpha or gain."""
    if not isinstance(act, str) or act not in CODES:
        raise ValueError(f"act must be one of {', '.join(sorted(CODES))}; got {act!r}")
    kind = KINDS[CODES[act]]
    alpha = kind.default_alpha if alpha is None else as_number("alpha", alpha)
    gain = kind.default_gain if gain is None else as_number("gain", gain)
    if clamp is not None:
        clamp = as_number("clamp", clamp)
        if not clamp >= 0:
            raise ValueError(f"clamp must be None or at least 0, got {clamp}")
    return Activation(CODES[act], alpha if kind.name == "leaky_relu" else 0.0, gain, clamp)
