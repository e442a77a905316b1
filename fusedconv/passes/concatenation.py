"""Moves a norm, and the activation after it, from a concatenation of convolutions into each one."""

from dataclasses import replace
from typing import Any

import torch

from fusedconv.graph import operators
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.ops import Call, Conv, LiveNorm, Norm, Operand
from fusedconv.graph.values import Value


def _slice(vector: Value, start: int, count: int) -> Node:
    shape, strides = vector.spec[:2]
    dim = shape.index(vector.spec.count)
    args = Operand(0), dim, start, start + count
    op = Call(torch.ops.aten.slice.Tensor, args, {}, (strides,), "slice", is_view=True)
    spec = vector.spec._replace(shape=(*shape[:dim], count, *shape[dim + 1 :]))
    return Node(op, (vector,), (Value(spec, vector.root, vector.offset + start * strides[dim]),))


def _distributed(cat: Node, norm: Node, activation: Node | None) -> list[Node]:
    nodes, parts, start = [], [], 0
    for part in cat.inputs:
        count = part.spec.shape[1]
        slices = [vector and _slice(vector, start, count) for vector in norm.inputs[1:]]
        vectors = [node and node.result for node in slices]
        own = replace(norm, inputs=(part, *vectors), results=(part.like(), *norm.results[1:]))
        nodes += [*filter(None, slices), own]
        if activation:
            op = activation.op._replace(strides=(part.spec.strides,))  # type: ignore[call-arg]
            nodes.append(Node(op, (nodes[-1].result,), (part.like(),), activation.layers))
        parts.append(nodes[-1].result)
        start += count
    return [*nodes, Node(cat.op, tuple(parts), ((activation or norm).result,), cat.layers)]


def distribute_norms(graph: Graph) -> Graph:
    cats = [node for node in graph.nodes if type(node.op) is Call and node.op.name == "cat"]
    if not cats:
        return graph
    users, producers, pinned = graph.users(), graph.producers(), graph.pinned()

    def sole_user(value: Value) -> Any:
        user = users[value][0] if len(users[value]) == 1 else None
        return (
            user
            if user and user.results and user.result and user.result.spec == value.spec
            else None
        )

    def joins_convolutions(node: Any) -> bool:
        return node.op.args[1:] in ((1,), (-3,)) and all(
            value in producers
            and type(producers[value].op) is Conv
            and len(users[value]) == 1
            and value.spec.dtype == node.result.spec.dtype
            for value in node.inputs
        )

    replaced: dict[Node, list[Node]] = {}
    for cat in filter(joins_convolutions, cats):
        norm = sole_user(cat.result)
        if norm and type(norm.op) in (Norm, LiveNorm) and norm.result not in pinned:
            after = sole_user(norm.result)
            activation = after if after and operators.activation_of(after.op) else None
            replaced |= {cat: _distributed(cat, norm, activation), norm: [], activation or norm: []}
    # The slices come first, since a norm will move up to its convolution.
    slices = dict.fromkeys(node for nodes in replaced.values() for node in nodes if node.is_view)
    nodes = (new for node in graph.nodes for new in replaced.get(node, [node]))
    graph.nodes = [*slices, *(node for node in nodes if node not in slices)]
    return graph
