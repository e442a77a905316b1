"""Elementwise arithmetic as plain data: what a kernel computes from one element of each operand."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedconv.activations import SELU_ALPHA, SELU_SCALE, Kind

# Every operator that an expression may have, named and with its arguments as in PyTorch's `aten`.
# The notation is C++, where F is the type of the arithmetic and a truth value is 0 or 1.
FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "rounded_mul": "rounded_product({0}, {1})",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "sign": "({0} > 0) - ({0} < 0)",
    "reciprocal": "1 / {0}",
    "pow": "pow({0}, {1})",
    "round": "rint({0})",
    **{name: name + "({0})" for name in ("sqrt", "rsqrt", "exp", "expm1", "log", "log1p")},
    **{name: name + "({0})" for name in ("sin", "cos", "tanh", "erf", "floor", "ceil")},
    "clamp_min": "maximum({0}, {1})",
    "clamp_max": "minimum({0}, {1})",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "logical_and": "{0} != 0 && {1} != 0",
    "logical_or": "{0} != 0 || {1} != 0",
    "logical_not": "{0} == 0",
    "where": "{0} != 0 ? {1} : {2}",
    "as_float16": "float(Half({0}))",
    "as_bfloat16": "float(BFloat16({0}))",
    "as_float32": "float({0})",
    "relu": "maximum({0}, F(0))",
    "leaky_relu": "{0} > 0 ? {0} : {0} * {1}",
    "hardtanh": "minimum(maximum({0}, {1}), {2})",
    "threshold": "{0} <= {1} ? {2} : {0}",
    "sigmoid": "logistic<kRough>({0})",
    "silu": "{0} * logistic<kRough>({0})",
    "mish": "{0} * tanh(log1p(exp({0})))",
    "elu": "{2} * ({0} > 0 ? {0} : {1} * expm1({0} * {3}))",
    "softplus": "{0} * {1} > {2} ? {0} : log1p(exp({0} * {1})) / {1}",
    "gelu": "{0} * normal_cdf<kRough>({0})",
    "gelu_tanh": "{0} * gelu_gate<kRough>({0})",
    "hardsigmoid": "minimum(maximum({0} + 3, F(0)), F(6)) * F(1.0 / 6)",
    "hardswish": "{0} * fmin(fmax({0} + 3, F(0)), F(6)) * F(1.0 / 6)",
    # The first argument is the incoming gradient.
    "threshold_backward": "{1} <= {2} ? 0 : {0}",
    "leaky_relu_backward": "{1} > 0 ? {0} : {0} * {2}",
    "hardtanh_backward": "{1} <= {2} || {1} >= {3} ? 0 : {0}",
    "sigmoid_backward": "{0} * {1} * (1 - {1})",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "silu_backward": "{0} * logistic<kRough>({1}) * (1 + {1} * (1 - logistic<kRough>({1})))",
    "mish_backward": (
        "{0} * (tanh(log1p(exp({1})))"
        " + {1} * logistic<kRough>({1}) * (1 - square(tanh(log1p(exp({1}))))))"
    ),
    "elu_backward": "{2} * ({4} <= 0 ? {0} * {1} * {3} * exp({4} * {3}) : {0})",
    "softplus_backward": "{1} * {2} > {3} ? {0} : {0} * logistic<kRough>({1} * {2})",
    "gelu_backward": (
        "{0} * (normal_cdf<kRough>({1}) + {1} * F(0.3989422804014327) * exp(F(-0.5) * {1} * {1}))"
    ),
    "gelu_tanh_backward": (
        "{0} * gelu_gate<kRough>({1}) * (1 + {1} * (1 - gelu_gate<kRough>({1}))"
        " * F(1.5957691216057308) * (1 + F(0.134145) * {1} * {1}))"
    ),
    # PyTorch's sixth is a float32 here, whatever the dtype.
    "hardsigmoid_backward": "{1} > -3 && {1} < 3 ? {0} * F(1.0f / 6) : 0",
    "hardswish_backward": "{1} <= -3 ? 0 : {1} < 3 ? {0} * ({1} * F(1.0 / 3) + F(0.5)) : {0}",
}

OPERAND, NUMBER, TERM = "x", "n", "t"


class Symbol(NamedTuple):
    """An operand, a number that is given at the launch, or an earlier term."""

    kind: str
    position: int


class Term(NamedTuple):
    operator: str
    arguments: tuple[Symbol | float, ...]


class Expression(NamedTuple):
    terms: tuple[Term, ...]
    results: tuple[Symbol, ...]


class Builder:
    """Calling it adds a term, unless that one is there already."""

    def __init__(self) -> None:
        self._terms: dict[Term, int] = {}

    def __call__(self, operator: str, *arguments: Symbol | float) -> Symbol:
        return Symbol(TERM, self._terms.setdefault(Term(operator, arguments), len(self._terms)))

    def expression(self, *results: Symbol) -> Expression:
        return Expression(tuple(self._terms), results)

    def inline(
        self, expression: Expression, operands: Sequence[Symbol], numbers: Sequence[Symbol]
    ) -> tuple[Symbol, ...]:
        """Adds another expression's terms, and returns its results."""
        terms: list[Symbol] = []
        known = {OPERAND: operands, NUMBER: numbers, TERM: terms}

        def renamed(argument: Any) -> Any:
            return known[argument.kind][argument.position] if type(argument) is Symbol else argument

        for operator, arguments in expression.terms:
            terms.append(self(operator, *map(renamed, arguments)))
        return tuple(map(renamed, expression.results))

    def activation(self, kind: Kind, x: Symbol, alpha: Symbol | None) -> Symbol:
        """Only a leaky ReLU needs `alpha`."""
        if kind.name == "linear":
            return x
        operator, *settings = _SETTINGS.get(kind.name, (kind.name,))
        return self(operator, x, *((alpha,) if operator == "leaky_relu" else settings))  # type: ignore[arg-type]

    def activation_gradient(
        self, kind: Kind, dy: Symbol, x: Symbol, alpha: Symbol | None
    ) -> Symbol:
        if kind.name == "linear":
            return dy
        operator, *settings = _SETTINGS.get(kind.name, (kind.name,))
        if operator == "relu":
            return self("threshold_backward", dy, x, 0.0)
        if operator == "elu":
            return self("elu_backward", dy, *settings, x)
        saved = self(operator, x) if operator in ("tanh", "sigmoid") else x
        settings = [alpha] if operator == "leaky_relu" else settings
        return self(f"{operator}_backward", dy, saved, *settings)


_SETTINGS: dict[str, tuple] = {
    "relu6": ("hardtanh", 0.0, 6.0),
    "swish": ("silu",),
    "elu": ("elu", 1.0, 1.0, 1.0),
    "selu": ("elu", SELU_ALPHA, SELU_SCALE, 1.0),
    "softplus": ("softplus", 1.0, 20.0),
}
