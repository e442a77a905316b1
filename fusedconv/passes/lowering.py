"""Spells an elementwise node in the operators of an expression."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusedconv.activations import Activation
from fusedconv.graph import operators, ops
from fusedconv.graph.expression import FORMULAS, NUMBER, OPERAND, Builder, Symbol
from fusedconv.graph.graph import Node
from fusedconv.graph.values import Value

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_TESTS = _COMPARISONS | {"logical_and", "logical_or", "logical_not"}
# A hair's difference in an argument can change their result, so they see it as PyTorch would.
_JUMPING = _TESTS | {"floor", "ceil", "round", "sign", "threshold", "where"}
_SYNONYMS = {
    **{f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "not")},
    **{"maximum": "clamp_min", "minimum": "clamp_max", "sgn": "sign"},
    "_prelu_kernel": "leaky_relu",
}


class Operand(NamedTuple):
    value: Value
    is_per_channel: bool = False  # It has one number for each channel, in whatever shape.


class Unsupported(Exception):
    """No expression means the same as this node."""


class Lowering(Builder):
    """Takes nodes in their order. Those that read `stored` values see them as they are stored."""

    def __init__(self, stored: Sequence[Value] = ()) -> None:
        super().__init__()
        self._stored = set(stored)
        self.operands: dict[Operand, Symbol] = {}
        self.numbers: list[float] = []
        self.made: dict[Value, Symbol] = {}
        self.bits: set[Value] = set()  # The operands that are slopes.

    def number(self, value: Any) -> Symbol:
        if type(value) not in (bool, int, float):
            raise Unsupported
        self.numbers.append(float(value))
        return Symbol(NUMBER, len(self.numbers) - 1)

    def _rounded(self, symbol: Symbol, dtype: torch.dtype) -> Symbol:
        name = f"as_{str(dtype).removeprefix('torch.')}"
        return self(name, symbol) if name in FORMULAS else symbol

    def read(self, argument: Any, exactly: bool = False, is_per_channel: bool = False) -> Symbol:
        if type(argument) is Symbol:
            return argument
        if type(argument) is not Value:
            return self.number(argument)
        if argument not in self.made:
            fresh = Symbol(OPERAND, len(self.operands))
            return self.operands.setdefault(Operand(argument, is_per_channel), fresh)
        if is_per_channel:
            raise Unsupported
        symbol, is_rounded = self.made[argument], exactly or argument in self._stored
        return self._rounded(symbol, argument.spec.dtype) if is_rounded else symbol

    def apply(self, operator: str, *arguments: Any) -> Symbol:
        return self(operator, *(self.read(each, operator in _JUMPING) for each in arguments))

    def scaled(self, value: Any, factor: Any) -> Any:
        if factor == 1:
            return value
        return (
            self.apply("mul", value, factor) if type(value) in (Value, Symbol) else value * factor
        )

    def power(self, x: Any, exponent: Any) -> Symbol:
        if type(exponent) is Value or type(x) is not Value:
            return self.apply("pow", x, exponent)
        if name := {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent):
            return self.apply(name, x)
        if exponent not in (1, 2, 3):
            return self.apply("pow", x, exponent)
        product = self.read(x)
        for _ in range(int(exponent) - 1):
            product = self.apply("mul", product, x)
        return product

    def clamp(self, x: Any, low: Any, high: Any) -> Symbol:
        x = x if low is None else self.apply("clamp_min", x, low)
        return x if high is None else self.apply("clamp_max", x, high)

    def _compare(self, name: str, x: Value, other: Any) -> Symbol:
        dtypes = {each.spec.dtype for each in (x, other) if type(each) is Value}
        if len(dtypes) > 1 or x.spec.dtype not in FLOATS:
            raise Unsupported
        if type(other) is not Value:  # PyTorch rounds it to the tensor's dtype.
            other = torch.tensor(other, dtype=torch.float64, device="cpu").to(x.spec.dtype).item()
        return self.apply(name, x, other)

    def _call(self, node: Node, op: ops.Call) -> Symbol | tuple[Symbol, ...]:
        name, args = _SYNONYMS.get(op.name, op.name), operators.arguments_of(op, node.inputs)
        is_test = node.results[0] is not None and node.result.spec.dtype == torch.bool
        if is_test != (name in _TESTS):
            raise Unsupported
        if name in _COMPARISONS:
            return self._compare(name, *args)
        if rule := _RULES.get(name):
            return rule(self, *args)
        if name not in FORMULAS or f"{{{len(args) - 1}}}" not in FORMULAS[name]:
            raise Unsupported  # Or it has an argument that the formula lacks.
        return self.apply(name, *args)

    def alpha(self, activation: Activation) -> Symbol | None:
        if (activation.gain, activation.clamp) != (1, None):
            raise Unsupported
        return self.number(activation.alpha) if activation.kind.name == "leaky_relu" else None

    def _epilogue(self, op: ops.Epilogue, x: Value, bias: Any, scale: Any, residual: Any) -> Symbol:
        z = self.read(x)
        z = self("mul", z, self.read(scale, is_per_channel=True)) if scale else z
        z = self("add", z, self.read(bias, is_per_channel=True)) if bias else z
        z = self.apply("add", z, residual) if residual else z
        return self.activation(op.activation.kind, z, self.alpha(op.activation))

    def _pointwise(self, op: ops.Pointwise, inputs: Sequence[Value]) -> tuple[Symbol, ...]:
        jumps = any(term.operator in _JUMPING for term in op.expression.terms)
        operands = [self.read(v, jumps, i in op.per_channel) for i, v in enumerate(inputs)]
        self.bits.update(inputs[i] for i in op.bits)
        return self.inline(op.expression, operands, list(map(self.number, op.numbers)))

    def _node(self, node: Node) -> Symbol | tuple[Symbol, ...]:
        op, inputs = node.op, node.inputs
        if type(op) is ops.Call:
            return self._call(node, op)
        if type(op) is ops.Pointwise:
            return self._pointwise(op, inputs)
        if any(node.results[1:]) or node.result.spec.dtype not in FLOATS:
            raise Unsupported
        if type(op) is ops.Copy:
            return self._rounded(self.read(inputs[0]), node.result.spec.dtype)
        if type(op) is ops.Epilogue:
            return self._epilogue(op, *inputs)
        if type(op) is ops.ActivationGrad and op.activation.kind.smooth:
            dy, x = map(self.read, inputs)
            return self.activation_gradient(op.activation.kind, dy, x, self.alpha(op.activation))
        if type(op) is ops.EpilogueGrad and inputs[1] and not any(inputs[2:]):
            return self("threshold_backward", self.read(inputs[0]), self.read(inputs[1]), 0.0)
        raise Unsupported

    def add(self, node: Node) -> None:
        found: Any = self._node(node)
        symbols = (found,) if type(found) is Symbol else found
        self.made |= {v: symbol for v, symbol in zip(node.results, symbols, strict=False) if v}

    def node(self, results: Sequence[Value], words: Sequence[str], layers: Sequence[str]) -> Node:
        """The `Pointwise` node that stores these of the values that it has made."""
        inputs = tuple(each.value for each in self.operands)
        is_double = any(value.spec.dtype == torch.float64 for value in (*inputs, *self.made))
        op = ops.Pointwise(
            self.expression(*(self.made[value] for value in results)),
            tuple(self.numbers),
            torch.float64 if is_double else torch.float32,
            frozenset(i for i, each in enumerate(self.operands) if each.is_per_channel),
            tuple(words),
            frozenset(i for i, value in enumerate(inputs) if value in self.bits),
        )
        return Node(op, inputs, tuple(results), tuple(dict.fromkeys(layers)))


def _divide(to: Lowering, a: Any, b: Any, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode:
        raise Unsupported
    # By a number, PyTorch's own GPU kernel multiplies too.
    is_number = type(b) in (int, float) and 1e-30 < abs(b) < 1e30
    return to.apply("mul", a, 1 / b) if is_number else to.apply("div", a, b)


def _gelu(name: str) -> Callable[..., Symbol]:
    names = {"none": name, "tanh": name.replace("gelu", "gelu_tanh")}
    return lambda to, *args: to.apply(names[args[-1]], *args[:-1])


def _elu_backward(to: Lowering, dy: Any, *others: Any) -> Symbol:
    alpha, scale, input_scale, is_result, x = others
    if not is_result:
        return to.apply("elu_backward", dy, alpha, scale, input_scale, x)
    below = to.apply("mul", to.apply("add", x, alpha * scale), to.scaled(dy, input_scale))
    return to("where", to("le", to.read(x), 0.0), below, to.read(to.scaled(dy, scale)))


# For the operators whose arguments are not those of a formula. Each takes the lowering, and then
# all of the operator's arguments in their order.
_RULES: dict[str, Callable[..., Any]] = {
    "add": lambda to, a, b, alpha: to.apply("add", a, to.scaled(b, alpha)),
    "sub": lambda to, a, b, alpha: to.apply("sub", a, to.scaled(b, alpha)),
    "rsub": lambda to, a, b, alpha: to.apply("sub", b, to.scaled(a, alpha)),
    "div": _divide,
    "addcmul": lambda to, x, a, b, k: to.apply("add", x, to.scaled(to.apply("mul", a, b), k)),
    "addcdiv": lambda to, x, a, b, k: to.apply("add", x, to.scaled(to.apply("div", a, b), k)),
    "pow": Lowering.power,
    "clamp": Lowering.clamp,
    "masked_fill": lambda to, x, mask, value: to.apply("where", mask, value, x),
    "celu": lambda to, x, alpha: to.apply("elu", x, alpha, 1, 1 / alpha),
    "gelu": _gelu("gelu"),
    "gelu_backward": _gelu("gelu_backward"),
    "elu_backward": _elu_backward,
    "leaky_relu_backward": lambda to, *args: to.apply("leaky_relu_backward", *args[:3]),
    "native_dropout_backward": lambda to, dy, mask, k: to.apply(
        "mul", to.apply("mul", dy, mask), k
    ),
    "_prelu_kernel_backward": lambda to, dy, x, slope: (
        to.apply("leaky_relu_backward", dy, x, slope),
        to("where", to("gt", to.read(x), 0.0), 0.0, to.apply("mul", x, dy)),
    ),
}
