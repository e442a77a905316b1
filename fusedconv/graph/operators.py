"""Families of PyTorch's operators, and their variants."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedconv.activations import SELU_ALPHA, SELU_SCALE, Activation, parse_activation
from fusedconv.graph.ops import Call, Operand
from fusedconv.graph.values import Value
from fusedconv.torch_private import Operator, schema_of

_SELU = (SELU_ALPHA, SELU_SCALE, 1)
# Each operator's default settings, and our name for each setting that our kernels have.
_ACTIVATIONS: dict[str, tuple[tuple[Any, ...], dict[tuple[Any, ...], str]]] = {
    **{name: ((), {(): name}) for name in ("relu", "silu", "tanh", "sigmoid", "hardswish")},
    "leaky_relu": ((0.01,), {}),
    "hardtanh": ((-1, 1), {(0, 6): "relu6"}),
    "elu": ((1, 1, 1), {(1, 1, 1): "elu", _SELU: "selu"}),
    "softplus": ((1, 20), {(1, 20): "softplus"}),
    "gelu": ((), {(): "gelu"}),
}
UPSAMPLINGS = frozenset(
    {"upsample_nearest2d", "_upsample_nearest_exact2d", "upsample_bilinear2d", "upsample_bicubic2d"}
)
# Those on feature maps that a kernel of ours can run between a prologue and an epilogue.
SAMPLINGS = UPSAMPLINGS - {"upsample_bicubic2d"} | {
    "avg_pool2d",
    "pixel_shuffle",
    "constant_pad_nd",
    "upsample_nearest2d_backward",
}
# They take an input in any layout, and their result follows it.
FOLLOWERS = UPSAMPLINGS | {
    *("avg_pool2d", "_adaptive_avg_pool2d", "pixel_shuffle", "pixel_unshuffle"),
    *("constant_pad_nd", "reflection_pad2d", "replication_pad2d"),
    *("avg_pool3d", "max_pool3d_with_indices", "upsample_nearest3d", "upsample_trilinear3d"),
}
BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm")
# Views that keep the order in which the elements are counted.
RESHAPES = frozenset({"view", "_unsafe_view", "alias", "detach", "squeeze", "unsqueeze"})
MATRIX_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
# They take inputs in any layout, and their result has its own.
INDIFFERENT = MATRIX_PRODUCTS | {"mean", "sum", "amax", "native_layer_norm"}
# Their `out` variants take any strides, and keep them.
_WRITE_ANYWHERE = {"cat", "mean", "upsample_nearest2d", "upsample_bilinear2d", *MATRIX_PRODUCTS}
# They read and write only contiguous tensors, and would copy any other input themselves.
CONTIGUOUS = frozenset({"_softmax", "_log_softmax"})


def as_strided(x: Tensor, shape: Any, strides: Any, offset: int) -> Tensor:
    """PyTorch's counts its offset from the start of the storage, which in a plan is the arena's."""
    return x.as_strided(shape, strides, x.storage_offset() + offset)


def call_of(target: Any, inputs: tuple[Value, ...], *args: Any, is_view: bool = False) -> Call:
    """One that takes the inputs, and then `args`."""
    name = target.overloadpacket.__name__ if isinstance(target, Operator) else target.__name__
    operands, strides = map(Operand, range(len(inputs))), [value.spec.strides for value in inputs]
    return Call(target, (*operands, *args), {}, tuple(strides), name, is_view)


def arguments_of(op: Call, operands: Sequence[Any]) -> list[Any]:
    """All of an operator's, in their order and with the defaults filled in."""
    args, kwargs = op.bind(operands)
    left_out = _defaults(op.target)[len(args) :]
    return args + [kwargs.get(name, default) for name, default in left_out]


@functools.cache
def _defaults(target: Operator) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in schema_of(target).arguments]


def is_pointwise(op: Call) -> bool:
    return _is_pointwise(op.target)


@functools.cache
def _is_pointwise(target: Any) -> bool:
    if not isinstance(target, Operator) or target.namespace != "aten":
        return False
    name = target.overloadpacket.__name__
    is_tagged = torch.Tag.pointwise in target.tags and name != "clone"
    return is_tagged or name in _ACTIVATIONS or name in ("hardsigmoid", "mish", "_prelu_kernel")


def is_copy(op: Any, inputs: Sequence[Value], results: Sequence[Value]) -> bool:
    """Whether it only changes a tensor's dtype or layout."""
    is_named = type(op) is Call and op.name in ("_to_copy", "clone")
    is_local = is_named and inputs[0].spec.device == results[0].spec.device
    return is_local and not op.kwargs.get("pin_memory")


def activation_of(op: Any) -> Activation | None:
    if type(op) is not Call or op.name not in _ACTIVATIONS or not is_pointwise(op):
        return None
    defaults, names = _ACTIVATIONS[op.name]
    settings = (*op.args[1:], *defaults[len(op.args) - 1 :])
    if op.kwargs.get("approximate", "none") != "none":
        return None
    if op.name == "leaky_relu":
        return parse_activation(op.name, settings[0], 1.0, None)
    return parse_activation(names[settings], None, 1.0, None) if settings in names else None


def _signature(operator: Operator) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in schema_of(operator).arguments if not a.is_out]


def _variants(name: str, like: Operator) -> list[Operator]:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return [each for each in overloads if _signature(each) == _signature(like)]


@functools.cache
def out_of_place(target: Operator) -> Operator | None:
    """For a pointwise operator that works in place."""
    variants = _variants(target.overloadpacket.__name__.removesuffix("_"), target)
    return next((v for v in variants if not schema_of(v).is_mutable and _is_pointwise(v)), None)


@functools.cache
def with_out(target: Any) -> Operator | None:
    """The variant that writes its one result to `out`, unless it would only copy it there."""
    name = target.overloadpacket.__name__ if isinstance(target, Operator) else None
    if name is None or not (_is_pointwise(target) or name in _WRITE_ANYWHERE | CONTIGUOUS):
        return None
    for variant in _variants(name, target):
        outs = [argument.name for argument in schema_of(variant).arguments if argument.is_out]
        if outs == ["out"] and torch.Tag.generated not in variant.tags:
            return variant
    return None
