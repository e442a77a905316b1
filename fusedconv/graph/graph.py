"""Nodes, and the graph that lists them in the order in which they run."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fusedconv.graph.ops import Call, Op
from fusedconv.graph.values import Value


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    inputs: tuple[Any, ...]  # Values, and None for what is absent.
    results: tuple[Any, ...]  # Values, and None for what nothing reads.
    layers: tuple[str, ...] = ()  # The modules that it came from.
    may_narrow: bool = False  # It ran under autocast, and the model did not ask for float32.
    has_effect: bool = False  # It draws random numbers, or updates the graph's state.

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def is_view(self) -> bool:
        return type(self.op) is Call and self.op.is_view

    @property
    def written(self) -> list[Value]:
        """The roots that it writes to in place."""
        return [self.inputs[i].root for i in self.op.written] if type(self.op) is Call else []

    def replace_inputs(self, substitutes: Mapping[Value, Value]) -> None:
        self.inputs = tuple([substitutes.get(value, value) for value in self.inputs])


@dataclass
class Graph:
    """A function of `inputs` and `weights`. No node writes to either, except to the `state`.

    A training step is several graphs that run in turn: its forward pass, and the backward pass of
    each segment. They hand values on as `kept` and `received`.
    """

    inputs: list[Value]
    weights: list[Value]  # Parameters, buffers and any other tensors that outlive a call.
    nodes: list[Node]
    outputs: list[Value]
    literals: set[Value] = field(default_factory=set)  # The weights that can never change.
    state: set[Value] = field(default_factory=set)  # Weights that nodes update, and none reads.
    differentiated: set[Value] = field(default_factory=set)  # Inputs and weights with a gradient.
    # The positions of the outputs that have a gradient, and of those among them that nodes read.
    differentiable: set[int] = field(default_factory=set)
    tapped: set[int] = field(default_factory=set)
    # The passes fill in the rest.
    received: list[Value] = field(default_factory=list)
    kept: list[Value] = field(default_factory=list)
    folds: list[Node] = field(default_factory=list)  # They run only when a weight changes.
    replayed: slice = field(default_factory=lambda: slice(0, 0))  # Nodes with fixed addresses.
    # For a value that is some channels of a concatenation: that one, and its first channel there.
    slices: dict[Value, tuple[Value, int]] = field(default_factory=dict)
    offsets: dict[Value, int] = field(default_factory=dict)  # In the arena, in bytes.
    arena_bytes: int = 0
    loose_bytes: int = 0  # What the replayed nodes need for results that PyTorch allocates.
    frame_offsets: dict[Value, int] = field(default_factory=dict)  # In a training call's memory.

    @property
    def device(self) -> torch.device:
        """The first GPU that it is given a tensor on, or else the CPU."""
        devices = (value.spec.device for value in (*self.inputs, *self.weights, *self.received))
        return next((each for each in devices if each.type == "cuda"), torch.device("cpu"))

    def users(self) -> dict[Value, list[Node | None]]:
        """Who reads each value. None stands for the caller, or a later graph."""
        users: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        for value in (*self.outputs, *self.kept):
            users[value].append(None)
        return users

    def last_uses(self) -> dict[Value, int]:
        """The position of each value's last reader. The caller comes after all nodes."""
        uses = {value: i for i, node in enumerate(self.nodes) for value in node.inputs if value}
        return uses | dict.fromkeys((*self.outputs, *self.kept), len(self.nodes))

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.results if value}

    def pinned(self) -> set[Value]:
        """Roots whose very memory matters: something writes to it, or reads it by its strides."""
        pinned: set[Value] = set()
        for node in self.nodes:
            if type(op := node.op) is Call and (op.written or op.name == "as_strided"):
                pinned.update(node.written or [node.inputs[0].root])
        return pinned

    def tapped_roots(self) -> set[Value]:
        """A node that read another value in place of one of these would miss its gradient."""
        return {self.outputs[position].root for position in self.tapped}

    def copy(self, outputs: list[Value]) -> "Graph":
        """A recorded graph with other outputs, which passes may change without harm to this one."""
        twins: dict[Any, Any] = {value: value for value in (None, *self.inputs, *self.weights)}
        nodes = []
        for node in self.nodes:
            twins |= {v: Value(v.spec, twins[v.base], v.offset) for v in node.results if v}
            inputs, results = (tuple(map(twins.get, vs)) for vs in (node.inputs, node.results))
            nodes.append(replace(node, inputs=inputs, results=results))
        outputs = [twins[value] for value in outputs]
        return Graph([*self.inputs], [*self.weights], nodes, outputs, self.literals, self.state)

    def __str__(self) -> str:
        names: dict[Any, str] = {None: "_"}
        names |= {value: f"x{i}" for i, value in enumerate(self.inputs)}
        names |= {value: f"w{i}" for i, value in enumerate(self.weights)}
        names |= {value: f"r{i}" for i, value in enumerate(self.received)}
        for prefix, nodes in (("f", self.folds), ("v", self.nodes)):
            results = (value for node in nodes for value in node.results if value)
            names |= {value: f"{prefix}{i}" for i, value in enumerate(results)}

        def declared(value: Value) -> str:
            place = f" at {self.offsets[value]}" if value in self.offsets else ""
            if value in self.frame_offsets:
                place = f" at {self.frame_offsets[value]} of the frame"
            alias = f" in {names[value.base]} + {value.offset}" if value.base else ""
            return f"{names[value]}: {value.spec}{alias}{place}"

        lines = [f"input {declared(value)}" for value in self.inputs]
        lines += [f"received {declared(value)}" for value in self.received]
        for node in (*self.folds, *self.nodes):
            results_text = ", ".join(declared(value) for value in node.results if value)
            operands = ", ".join(names[value] for value in node.inputs)
            comment = f"  # {', '.join(filter(None, node.layers))}" if any(node.layers) else ""
            lines.append(f"{results_text} = {node.op}({operands}){comment}")
        lines += [f"keep {', '.join(names[value] for value in self.kept)}"] if self.kept else []
        return "\n".join([*lines, f"return {', '.join(names[value] for value in self.outputs)}"])
