"""Writes what comes before or after a kernel's own work as one `Fusion`."""

from collections.abc import Sequence
from typing import Any

import torch

from fusedconv.activations import Activation
from fusedconv.backends.problem import Fusion
from fusedconv.graph.composite import Group
from fusedconv.graph.expression import NUMBER, OPERAND, TERM, Builder, Symbol
from fusedconv.graph.graph import Node
from fusedconv.graph.ops import Pointwise
from fusedconv.graph.values import Value


class FusionBuilder(Builder):
    """`own` is the kernel's value. A reader of a `stored` value sees it rounded, as others do."""

    def __init__(self, own: Value, stored: Sequence[Value] = ()) -> None:
        super().__init__()
        self._own, self._stored = own, stored
        self._made = {own: Symbol(OPERAND, 0)}
        self._operands: dict[tuple[Value, bool], Symbol] = {}
        self._numbers: list[float] = []
        self._is_double = own.spec.dtype == torch.float64

    @property
    def operands(self) -> list[Value]:
        """Those after the kernel's own value."""
        return [value for value, _ in self._operands]

    def _read(self, value: Value, is_per_channel: bool = False) -> Symbol:
        if value not in self._made or is_per_channel:
            fresh = Symbol(OPERAND, 1 + len(self._operands))
            return self._operands.setdefault((value, is_per_channel), fresh)
        if value in self._stored and value.spec.dtype.itemsize == 2:
            return self(f"as_{str(value.spec.dtype).removeprefix('torch.')}", self._made[value])
        return self._made[value]

    def _number(self, number: float) -> Symbol:
        self._numbers.append(number)
        return Symbol(NUMBER, len(self._numbers) - 1)

    def add_epilogue(self, activation: Activation, others: Sequence[Any], gates: bool) -> None:
        """That of a convolution, whose `others` are its bias, scale, residual and mask."""
        (bias, scale, residual, mask), z = others, self._made[self._own]
        z = self("mul", z, self._read(scale, True)) if scale else z
        z = self("add", z, self._read(bias, True)) if bias else z
        z = self("add", z, self._read(residual)) if residual else z
        if mask and gates:
            z = self("threshold_backward", z, self._read(mask), 0.0)
        elif mask:
            z = self("mul", z, self._read(mask))
        kind, (_, alpha, gain, limit) = activation.kind, activation
        z = self.activation(kind, z, self._number(alpha) if kind.name == "leaky_relu" else None)
        z = z if gain == 1 else self("mul", z, self._number(gain))
        if limit is not None:
            z = self("hardtanh", z, self._number(-limit), self._number(limit))
        self._made[self._own] = z

    def add_pointwise(self, node: Node) -> None:
        op = node.op
        assert type(op) is Pointwise
        known: dict[str, list[Symbol]] = {
            OPERAND: [self._read(v, i in op.per_channel) for i, v in enumerate(node.inputs)],
            NUMBER: list(map(self._number, op.numbers)),
            TERM: [],
        }

        def renamed(argument: Any) -> Any:
            return known[argument.kind][argument.position] if type(argument) is Symbol else argument

        for operator, arguments in op.expression.terms:
            known[TERM].append(self(operator, *map(renamed, arguments)))
        self._made |= zip(node.results, map(renamed, op.expression.results), strict=True)
        self._is_double |= op.precision == torch.float64

    def fusion(self, results: Sequence[Value]) -> Fusion:
        op = Pointwise(
            self.expression(*(self._made[value] for value in results)),
            tuple(self._numbers),
            torch.float64 if self._is_double else torch.float32,
            frozenset(s.position for (_, is_vector), s in self._operands.items() if is_vector),
        )
        return Fusion(op, *(tuple(v.spec for v in values) for values in (self.operands, results)))


def prologue_of(group: Group) -> tuple[Fusion | None, list[Value]]:
    """An elementwise one, with its operands after the group's `x`."""
    if group.prologue is None:
        return None, []
    builder = FusionBuilder(group.x)
    builder.add_pointwise(group.prologue)
    return builder.fusion(group.prologue.results), builder.operands
