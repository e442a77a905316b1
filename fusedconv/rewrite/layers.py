"""The layers and functions that a trace understands. Classes match exactly, never by subclass."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedconv.activations import Activation, parse_activation
from fusedconv.graph.ops import Window
from fusedconv.nn import ConvBiasAct2d
from fusedconv.ops.checks import as_pair
from fusedconv.rewrite.guards import Guards

NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")

# These packages may not be installed, so their classes go by name.
TIMM_NORM_ACT = "timm.layers.norm_act.BatchNormAct2d"
_FROZEN_NORMS = (
    "torchvision.ops.misc.FrozenBatchNorm2d",
    "detectron2.layers.batch_norm.FrozenBatchNorm2d",
)
_FROZEN_NORMS_WITHOUT_EPS = tuple(
    f"transformers.models.{model}.modeling_{model}.{prefix}FrozenBatchNorm2d"
    for model, prefix in (
        ("detr", "Detr"),
        ("conditional_detr", "ConditionalDetr"),
        ("deformable_detr", "DeformableDetr"),
        ("rt_detr", "RTDetr"),
        ("table_transformer", "TableTransformer"),
    )
)
_THEIR_EPS = 1e-5

# Each activation's name, and the settings under which it is ours.
_ACTIVATION_LAYERS: dict[type, tuple[str, dict[str, Any]]] = {
    nn.ReLU: ("relu", {}),
    nn.LeakyReLU: ("leaky_relu", {}),
    nn.ReLU6: ("relu6", {"min_val": 0, "max_val": 6}),
    nn.SiLU: ("swish", {}),
    nn.Tanh: ("tanh", {}),
    nn.Sigmoid: ("sigmoid", {}),
    nn.ELU: ("elu", {"alpha": 1}),
    nn.SELU: ("selu", {}),
    nn.Softplus: ("softplus", {"beta": 1, "threshold": 20}),
    nn.GELU: ("gelu", {"approximate": "none"}),
    nn.Hardswish: ("hardswish", {}),
}

# Each takes one tensor, returns one, and modifies its input only if it has `inplace` set.
DROPOUTS = (nn.Dropout, nn.Dropout2d)
SIMPLE_LAYERS = frozenset(
    {*_ACTIVATION_LAYERS, *DROPOUTS, nn.Hardsigmoid, nn.PReLU, nn.Mish, nn.Softmax, nn.LogSoftmax}
    | {nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Upsample, nn.PixelShuffle, nn.Flatten, nn.Linear}
    | {nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm, nn.InstanceNorm2d, nn.LayerNorm}
    | {nn.ZeroPad2d, nn.ReflectionPad2d, nn.Conv2d, nn.ConvTranspose2d}
)


class Method:
    """A call of a method, looked up on whatever object comes."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, receiver: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(receiver, self.name)(*args, **kwargs)


METHODS = {
    name: Method(name)
    for name in (
        *("relu", "relu_", "sigmoid", "tanh", "add", "add_", "mul", "mean", "sum", "softmax"),
        *("view", "reshape", "flatten", "squeeze", "unsqueeze", "expand_as", "contiguous", "size"),
    )
}
_ACTIVATION_FUNCTIONS: dict[Any, str] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, METHODS["relu"], METHODS["relu_"]), "relu"),
    **dict.fromkeys((F.tanh, torch.tanh, METHODS["tanh"]), "tanh"),
    **dict.fromkeys((F.sigmoid, torch.sigmoid, METHODS["sigmoid"]), "sigmoid"),
    **{getattr(F, name): name for name in ("leaky_relu", "relu6", "silu", "elu", "selu")},
    **{getattr(F, name): name for name in ("softplus", "gelu", "hardswish")},
}
ADDITIONS = (operator.add, operator.iadd, torch.add, METHODS["add"], METHODS["add_"])
_ALWAYS_IN_PLACE = (
    *(torch.relu_, METHODS["relu_"], METHODS["add_"]),
    *(operator.iadd, operator.isub, operator.imul, operator.itruediv),
)
_INPLACE_POSITION: dict[Any, int] = {
    **dict.fromkeys((F.relu, F.relu6, F.silu, F.selu, F.hardswish), 1),
    **dict.fromkeys((F.leaky_relu, F.elu), 2),
    F.dropout: 3,
}
FUNCTIONS: tuple[Callable[..., Any], ...] = (
    *(function for function in _ACTIVATION_FUNCTIONS if not isinstance(function, Method)),
    *(torch.add, torch.mul, torch.cat, torch.concat, torch.flatten, torch.mean, torch.unsqueeze),
    *(F.avg_pool2d, F.adaptive_avg_pool2d, F.max_pool2d, F.interpolate, F.pad, F.dropout),
    *(F.softmax, F.log_softmax),
)


def class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def is_convolution(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.conv._ConvNd)


def _is_ordinary(tensor: Any) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_floating_point()


def conv_obstacle(module: nn.Module, guards: Guards) -> str | None:
    """Why this convolution cannot run on our op, if it cannot."""
    if type(module) not in (nn.Conv2d, ConvBiasAct2d):
        return f"it is a {type(module).__name__}, not a plain Conv2d"
    for name in ("stride", "padding", "dilation", "groups"):
        guards.attribute(module, name)
    if (mode := guards.attribute(module, "padding_mode")) != "zeros":
        return f"its padding_mode is {mode!r}"
    if "weight" not in module._parameters or "bias" not in module._parameters:
        return "its weight is computed on each call"
    weight, bias = guards.tensor(module, "weight"), guards.tensor(module, "bias")
    if not _is_ordinary(weight) or not (bias is None or _is_ordinary(bias)):
        return "its weight is not an ordinary floating tensor"
    return None


def own_activation(conv: nn.Module, guards: Guards) -> Activation | None:
    if type(conv) is not ConvBiasAct2d:
        return None
    act, alpha, gain, clamp = (guards.attribute(conv, n) for n in ("act", "alpha", "gain", "clamp"))
    return parse_activation(act, alpha, 1.0 if gain is None else gain, clamp)


def is_live_norm(module: nn.Module) -> bool:
    """Whether this batch norm takes its statistics from the batch."""
    return isinstance(module, nn.BatchNorm2d) and (module.training or module.running_mean is None)


def live_norm_eps(module: nn.Module, guards: Guards) -> float | None:
    """The epsilon of a batch norm that `fuse` handles in either mode. None for any other layer."""
    if type(module) is not nn.BatchNorm2d and class_name(module) != TIMM_NORM_ACT:
        return None
    return guards.attribute(module, "eps")


def norm_eps(module: nn.Module, training: bool, guards: Guards) -> float | None:
    """The epsilon of a batch norm that uses its running statistics. None for any other layer."""
    name = class_name(module)
    is_live = type(module) in (nn.BatchNorm2d, nn.SyncBatchNorm) or name == TIMM_NORM_ACT
    if not (is_live and not training) and name not in (*_FROZEN_NORMS, *_FROZEN_NORMS_WITHOUT_EPS):
        return None
    if any(key not in module._parameters and key not in module._buffers for key in NORM_TENSORS):
        return None
    weight, bias, mean, variance = (guards.tensor(module, key) for key in NORM_TENSORS)
    if not all(
        _is_ordinary(t) for t in (mean, variance, *(t for t in (weight, bias) if t is not None))
    ):
        return None
    return _THEIR_EPS if name in _FROZEN_NORMS_WITHOUT_EPS else guards.attribute(module, "eps")


def layer_activation(module: nn.Module, guards: Guards) -> Activation | None:
    name, settings = _ACTIVATION_LAYERS.get(type(module), (None, {}))
    if name is None or any(guards.attribute(module, key) != want for key, want in settings.items()):
        return None
    alpha = guards.attribute(module, "negative_slope") if name == "leaky_relu" else None
    return parse_activation(name, alpha, 1.0, None)


def function_activation(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Activation | None:
    name = _ACTIVATION_FUNCTIONS.get(function)
    if name is None or not args:
        return None
    settings = [*args[1 : _INPLACE_POSITION.get(function)]]
    settings += [value for key, value in kwargs.items() if key != "inplace"]
    if name == "leaky_relu":
        slope = settings[0] if settings else 0.01
        return parse_activation(name, slope, 1.0, None) if isinstance(slope, int | float) else None
    return None if settings else parse_activation(name, None, 1.0, None)


def modifies_an_argument(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    flag = args[_INPLACE_POSITION.get(function, len(args)) :][:1]
    return (
        function in _ALWAYS_IN_PLACE
        or "out" in kwargs
        or any(value is not False for value in (*flag, kwargs.get("inplace", False)))
    )


def max_pool_window(module: nn.Module, guards: Guards) -> Window | None:
    """The window of a max pool that our kernel can do. None for any other layer."""
    if type(module) is not nn.MaxPool2d:
        return None
    names = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
    kernel, stride, padding, dilation, ceil_mode, indices = (
        guards.attribute(module, n) for n in names
    )
    try:
        kernel, stride = as_pair("kernel_size", kernel, 1), as_pair("stride", stride or kernel, 1)
        padding, dilation = as_pair("padding", padding, 0), as_pair("dilation", dilation, 1)
    except (TypeError, ValueError):
        return None
    fits = all(2 * pad <= size < 2**15 for pad, size in zip(padding, kernel, strict=True))
    return (
        Window(kernel, stride, padding, bool(ceil_mode))
        if fits and not indices and dilation == (1, 1)
        else None
    )
