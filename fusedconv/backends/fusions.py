"""Writes what comes before or after a kernel's own work as one `Fusion`."""

from collections.abc import Sequence
from typing import Any

import torch

from fusedconv.activations import IDENTITY, Activation
from fusedconv.backends.problem import Fusion, unstored
from fusedconv.graph.composite import Group
from fusedconv.graph.expression import NUMBER, OPERAND, Builder, Symbol
from fusedconv.graph.graph import Node
from fusedconv.graph.ops import LayerNorm, Pointwise
from fusedconv.graph.values import Value


class FusionBuilder(Builder):
    """`own` is the kernel's value. A reader of a `stored` value sees it rounded, as others do."""

    def __init__(self, own: Value, stored: Sequence[Value] = ()) -> None:
        super().__init__()
        self._own, self._stored = own, stored
        self._made = {own: Symbol(OPERAND, 0)}
        self._operands: dict[tuple[Value, bool], Symbol] = {}
        self._bits: set[int] = set()
        self._numbers: list[float] = []
        self._dtype, self._is_double = own.spec.dtype, own.spec.dtype == torch.float64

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

    def add_affine(self, layer_norm: Node) -> None:
        _, gamma, beta = layer_norm.inputs
        self.add_epilogue(IDENTITY, (beta, gamma, None, None), False)

    def add_pointwise(self, node: Node) -> None:
        op = node.op
        assert type(op) is Pointwise
        operands = [self._read(v, i in op.per_channel) for i, v in enumerate(node.inputs)]
        results = self.inline(op.expression, operands, list(map(self._number, op.numbers)))
        self._made |= zip(node.results, results, strict=True)
        self._bits.update(operands[i].position for i in op.bits)
        self._is_double |= op.precision == torch.float64

    def fusion(self, results: Sequence[Value], summed: Sequence[Value] = ()) -> Fusion:
        """The `summed` values come first, and are stored only if they are among the `results`."""
        others = [value for value in results if value not in summed[:1]]
        specs = [
            v.spec if i == 0 and v in results else unstored(v.spec._replace(dtype=self._dtype))
            for i, v in enumerate(summed)
        ]
        symbols = [self._made.get(value) or self._read(value) for value in (*summed, *others)]
        op = Pointwise(
            self.expression(*symbols),
            tuple(self._numbers),
            torch.float64 if self._is_double else torch.float32,
            frozenset(s.position for (_, is_vector), s in self._operands.items() if is_vector),
            bits=frozenset(self._bits),
        )
        operands = tuple(value.spec for value in self.operands)
        return Fusion(op, operands, (*specs, *(value.spec for value in others)))


def in_order(results: Sequence[Value], moments: Node | None) -> list[Value]:
    """As a kernel takes their addresses: what is summed first, and the sums last."""
    if moments is None:
        return [*results]
    return sorted(results, key=lambda v: (v is moments.result) - (v is moments.inputs[0]))


def prologue_of(group: Group) -> tuple[Fusion | None, list[Value]]:
    """Its elementwise part, with the operands that come after the group's `x`."""
    if group.prologue is None:
        return None, []
    builder = FusionBuilder(group.x)
    if type(group.prologue.op) is LayerNorm:
        builder.add_affine(group.prologue)
        return builder.fusion([group.x]), builder.operands
    builder.add_pointwise(group.prologue)
    return builder.fusion(group.prologue.results), builder.operands
