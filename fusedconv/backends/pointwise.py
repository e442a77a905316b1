"""Evaluates an expression with PyTorch's operators."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedconv.backends import reference, slopes
from fusedconv.graph.expression import NUMBER, OPERAND, TERM, Expression, Symbol
from fusedconv.graph.ops import Pointwise

aten = torch.ops.aten


def _where(mask: Tensor, *sides: Any) -> Tensor:
    then, otherwise = (x if torch.is_tensor(x) else mask.new_full((), x) for x in sides)
    return torch.where(mask != 0, then, otherwise)


# Where `aten` has no such name, takes no number in first place, or has further arguments.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow")},
    "rounded_mul": operator.mul,
    "div": operator.truediv,
    "where": _where,
    "as_float16": Tensor.half,
    "as_bfloat16": Tensor.bfloat16,
    "as_float32": Tensor.float,
    "leaky_relu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda dy, x, slope: torch.where(x > 0, dy, dy * slope),
    "gelu_tanh": functools.partial(aten.gelu, approximate="tanh"),
    "gelu_tanh_backward": functools.partial(aten.gelu_backward, approximate="tanh"),
    "elu_backward": lambda dy, *rest: aten.elu_backward(dy, *rest[:3], False, rest[3]),
}


def evaluate(
    expression: Expression, operands: Sequence[Tensor], numbers: Sequence[float], dtype: torch.dtype
) -> list[Tensor]:
    """All arithmetic is in `dtype`."""
    known: dict[str, Any] = {OPERAND: [x.to(dtype) for x in operands], NUMBER: numbers, TERM: []}

    def value(argument: Symbol | float) -> Any:
        return known[argument.kind][argument.position] if type(argument) is Symbol else argument

    for name, arguments in expression.terms:
        function = _FUNCTIONS.get(name) or getattr(aten, name)
        known[TERM].append(function(*map(value, arguments)).to(dtype))
    return list(map(value, expression.results))


def run(op: Pointwise, operands: list[Any], places: list[Any]) -> list[Any]:
    given = list(operands)
    for i in op.per_channel:
        given[i] = reference.along(given[i], 1, places[0].dim())
    for i in op.bits:
        given[i] = slopes.blocked(given[i], places[0].shape)
    results = evaluate(op.expression, given, op.numbers, op.precision)
    # The first place may be an operand's, which another result may be.
    for place, result in reversed(list(zip(places, results, strict=True))):
        place.copy_(result)
    return places
