"""What the dispatcher's schemas and tags say about an operator."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedconv import torch_private
from fusedconv.graph.obstacle import Obstacle
from fusedconv.torch_private import Operator

aten, Tag = torch.ops.aten, torch.Tag
# Views that do not say that they are, or that repeat their input's strides in their arguments.
_PLAIN_VIEWS = {
    aten._unsafe_view.default: aten.view.default,
    aten._reshape_alias.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}

# For each operator that makes random numbers: one that makes the same tensor without them, and the
# method that then draws the same numbers.
RANDOM_FACTORIES = {
    aten.rand.default: (aten.zeros.default, "uniform_"),
    aten.randn.default: (aten.zeros.default, "normal_"),
    aten.rand_like.default: (aten.zeros_like.default, "uniform_"),
    aten.randn_like.default: (aten.zeros_like.default, "normal_"),
}
RANDOM_FILLS = (aten.bernoulli_.float, aten.uniform_.default, aten.normal_.default)


class Facts(NamedTuple):
    name: str
    target: Operator  # What a plan calls in its place.
    argument_names: tuple[str, ...]
    written: tuple[str, ...]
    is_composite: bool
    is_random: bool
    reshapes_in_place: bool
    checks_values: bool  # It may fail on the device for some values of a float tensor.
    reads_values: bool  # The host gets one, or the result's shape depends on one.


@functools.cache
def facts_of(operator: Operator) -> Facts:
    schema, tags = torch_private.schema_of(operator), operator.tags
    namespace, name = schema.name.split("::")
    target: Any = _PLAIN_VIEWS.get(operator, operator)
    is_composite = torch_private.is_composite(operator)
    if not is_composite and namespace not in ("aten", "fusedconv"):
        raise Obstacle(f"calls the operator {schema.name}")
    written = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    if any(argument.is_out for argument in schema.arguments):  # It may resize that tensor.
        raise Obstacle(f"gives {name} an `out` tensor")
    if reshapes_in_place := Tag.inplace_view in tags:
        name, written = name.removesuffix("_"), ()
        target = getattr(getattr(aten, name, None), schema.overload_name or "default", None)
        if target is None or not target.is_view:
            raise Obstacle(f"uses {name}_")
    return Facts(
        name,
        target,
        tuple(argument.name for argument in schema.arguments),
        written,
        is_composite,
        Tag.nondeterministic_seeded in tags,
        reshapes_in_place,
        name == "binary_cross_entropy",
        Tag.data_dependent_output in tags or Tag.dynamic_output_shape in tags,
    )


def _named(facts: Facts, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip(facts.argument_names, args, strict=False)) | kwargs


def check(facts: Facts, args: Any, kwargs: Any) -> None:
    """Raises if a replay of this call could differ from the plain model's."""
    if facts.is_random or facts.reads_values:
        named = _named(facts, args, kwargs)
        has_dropout = "dropout_p" in facts.argument_names
        if facts.is_random and (named.get("dropout_p") or not has_dropout):
            raise Obstacle(f"draws random numbers with {facts.name}")
        if facts.reads_values and not (facts.name == "index" and _are_integers(named["indices"])):
            raise Obstacle("reads a tensor's value")


def updated_statistics(facts: Facts, args: Any, kwargs: Any) -> list[Tensor]:
    """Those that a batch norm writes to, which its schema does not say."""
    named = _named(facts, args, kwargs) if "batch_norm" in facts.name else {}
    found = (named.get("running_mean"), named.get("running_var")) if named.get("training") else ()
    return [tensor for tensor in found if tensor is not None]


def _are_integers(indices: list[Tensor | None]) -> bool:
    return all(i is None or i.dtype not in (torch.bool, torch.uint8) for i in indices)


def empty_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> Any:
    """Zeros like the result of `aten.convolution`. None where that might raise, or differ."""
    strides, paddings, dilations, transposed, extras, groups = others
    is_alike = all(
        (t.dtype, t.device) == (x.dtype, x.device) for t in (weight, bias) if t is not None
    )
    if x.dim() not in (4, 5) or not (is_alike and x.is_floating_point() and x.numel()):
        return None
    try:
        layout, is_cudnn = torch_private.convolution_layout(x, weight, bias, *others)
    except RuntimeError:
        return None
    if (transposed or x.dim() == 5) and not is_cudnn:  # The others have checks of their own.
        return None
    shape = [x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    per_side = strides, paddings, dilations, extras
    for i, (side, taps) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        stride, padding, dilation, extra = (each[i % len(each)] for each in per_side)
        lost = dilation * (taps - 1) + 1 - 2 * padding
        shape += [(side - 1) * stride + lost + extra if transposed else (side - lost) // stride + 1]
    if min(shape) < 1:
        return None
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout).zero_()
