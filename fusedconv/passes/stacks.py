"""Turns `torch.stack(parts).sum(0)` into additions, so that the stack is never written."""

from collections.abc import Iterator

import torch

from fusedconv.graph import operators
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import is_dense
from fusedconv.graph.ops import Call, Copy
from fusedconv.graph.values import Value

_MOST_PARTS = 8  # One pointwise kernel reads that many, and adds them in float32 as `sum` does.


def _calls(node: Node | None, target: object) -> bool:
    return node is not None and type(node.op) is Call and node.op.target is target


def _adds_up_the_parts(total: Node, stack: Node) -> bool:
    parts, stacked = stack.inputs, stack.result.spec
    along = operators.arguments_of(stack.op, parts)[1]  # type: ignore[arg-type]
    _, dims, keeps, _ = operators.arguments_of(total.op, total.inputs)  # type: ignore[arg-type]
    part, rank = parts[0].spec, len(stacked.shape)
    return (
        [dim % rank for dim in dims or ()] == [along % rank]
        and not keeps
        and 1 < len(parts) <= _MOST_PARTS
        and all(value.spec == part for value in parts)
        and part.count > 1
        and is_dense(part.shape, part.strides)
        and part.dtype.is_floating_point
        and total.result.spec.dtype == torch.promote_types(part.dtype, total.result.spec.dtype)
    )


def _additions(total: Node, parts: tuple[Value, ...]) -> Iterator[Node]:
    dtype, so_far = total.result.spec.dtype, parts[0]
    if so_far.spec.dtype != dtype:
        so_far = so_far.like(dtype=dtype)
        yield Node(Copy(), parts[:1], (so_far,), total.layers, total.may_narrow)
    for part in parts[1:]:
        inputs, so_far = (so_far, part), so_far.like(dtype=dtype)
        add = operators.call_of(torch.ops.aten.add.Tensor, inputs)
        yield Node(add, inputs, (so_far,), total.layers, total.may_narrow)
    yield Node(Copy(), (so_far,), total.results, total.layers, total.may_narrow)


def add_stacked_parts(graph: Graph) -> Graph:
    totals = [node for node in graph.nodes if _calls(node, torch.ops.aten.sum.dim_IntList)]
    if not totals or graph.differentiated:
        return graph
    producers, pinned = graph.producers(), graph.pinned()
    replaced: dict[Node, list[Node]] = {}
    for total in totals:
        stack = producers.get(total.inputs[0])
        if stack and _calls(stack, torch.ops.aten.stack.default) and total.result:
            is_free = pinned.isdisjoint(value.root for value in (stack.result, *stack.inputs))
            if is_free and _adds_up_the_parts(total, stack):
                replaced[total] = list(_additions(total, stack.inputs))
    graph.nodes = [new for node in graph.nodes for new in replaced.get(node, [node])]
    return graph
