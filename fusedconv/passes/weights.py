"""Keeps the casts, folds and mirrors of weights from costing a launch each.

For inference they leave the call, to be redone only when a weight changes. In training the weights
change all the time, so they are gathered into one node.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from fusedconv.graph.composite import compose, parts_of
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import dense_strides, mirrored_spec, same_order
from fusedconv.graph.ops import FOLD_TERM, Composite, Copy, DataGrad, Fold, Folds, Mirrors
from fusedconv.graph.values import Value

MOST_DIMENSIONS = 5
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _is_fold(node: Node, device: torch.device) -> bool:
    def suits(value: Value) -> bool:
        shape, _, dtype, place = value.spec
        is_float = dtype in _FLOATS and dtype == value.root.spec.dtype
        return is_float and place == device and len(shape) <= MOST_DIMENSIONS and 0 not in shape

    return type(node.op) in (Copy, Fold) and all(suits(v) for v in (*node.inputs, node.result) if v)


def _as_fold(node: Node) -> Node:
    if type(node.op) is Copy:
        return Node(Fold(), (node.inputs[0], *[None] * (FOLD_TERM - 1)), node.results, node.layers)
    return node


def _take_folds(graph: Graph, of_views: bool) -> list[Node]:
    pinned, device, weights = graph.pinned(), graph.device, set(graph.weights)
    taken = dict.fromkeys(
        node
        for node in graph.nodes
        if _is_fold(node, device)
        and node.result not in pinned
        and all((value.root if of_views else value) in weights for value in node.inputs if value)
    )
    graph.nodes = [node for node in graph.nodes if node not in taken]
    return list(map(_as_fold, taken))


def _gathered(folds: list[Node]) -> list[Node]:
    jobs: Any = tuple(node.op for node in folds)
    inputs = tuple(value for node in folds for value in node.inputs)
    return [Node(Folds(jobs), inputs, tuple(node.result for node in folds))] if folds else []


def hoist_folds(graph: Graph) -> Graph:
    """A layer that is called several times gets one folded weight."""
    distinct, twins = dict[Any, Node](), dict[Any, Value]()
    for node in _take_folds(graph, of_views=True):
        sources = (value and (value.root, value.offset, value.spec) for value in node.inputs)
        first = distinct.setdefault((node.op, node.result.spec, *sources), node)
        twins[node.result] = first.result
    for node in graph.nodes:
        node.replace_inputs(twins)
        for value in filter(None, node.results):
            value.base = twins.get(value.base, value.base)
    graph.outputs = [twins.get(value, value) for value in graph.outputs]
    graph.folds += distinct.values()
    return graph


def gather_weights(graph: Graph) -> Graph:
    folds = _take_folds(graph, of_views=False)
    graph.nodes[:0] = _gathered(folds)
    return graph


def gather_inputs(graph: Graph, inputs: Iterable[Value]) -> Graph:
    """Copies these in one node, so that what reads them can be replayed. Views stay as they are."""
    fixed = {value.base for value in graph.producers()} | graph.pinned() | set(graph.outputs)
    copies = [Node(Copy(), (value,), (value.like(),)) for value in inputs if value not in fixed]
    copies = [node for node in copies if _is_fold(node, graph.device)]
    if len(copies) > 1:
        twins = {node.inputs[0]: node.result for node in copies}
        for node in graph.nodes:
            node.replace_inputs(twins)
        graph.nodes[:0] = _gathered(list(map(_as_fold, copies)))
    return graph


def gather_outputs(graph: Graph, outputs: Iterable[Value], fewest: int = 1) -> Graph:
    """Of the nodes after the replayed ones, the casts and copies that make these `outputs`."""
    users, device, end = graph.users(), graph.device, graph.replayed.stop
    final = {value for value in outputs if not any(users[value])}
    last = graph.nodes[end:]
    taken = dict.fromkeys(node for node in last if _is_fold(node, device) and node.result in final)
    if len(taken) >= fewest:
        others = [node for node in last if node not in taken]
        graph.nodes[end:] = others + _gathered(list(map(_as_fold, taken)))
    return graph


def _data_gradient(node: Node) -> tuple[list[Node], Node | None]:
    """The node's parts, and that among them."""
    parts = parts_of(node) if type(node.op) is Composite else [replace(node)]
    return parts, next((part for part in parts if type(part.op) is DataGrad), None)


def gather_mirrors(graph: Graph, mirrors_weight: Callable[[Node], bool]) -> Graph:
    """Those that data gradients would make one by one, of the weights that the graph receives."""
    made, pinned = graph.producers(), graph.pinned()
    mirrors: dict[torch.dtype, dict[tuple[Value, int], Value]] = defaultdict(dict)
    for position, node in enumerate(graph.nodes):
        parts, core = _data_gradient(node)
        if core is None or type(op := core.op) is not DataGrad:
            continue
        (dy, weight, *others), groups = core.inputs, op.conv.groups
        shape, strides, dtype, _ = weight.spec
        is_ready = dtype == dy.spec.dtype and same_order(shape, strides, dense_strides(shape, True))
        if is_ready and weight not in made and weight.root not in pinned and mirrors_weight(node):
            mirror = Value(mirrored_spec(weight.spec, groups))
            core.inputs = dy, mirrors[dtype].setdefault((weight, groups), mirror), *others
            core.op = op._replace(unmirrored=weight.spec)
            is_whole = type(node.op) is Composite
            whole = compose(parts, node.results, node.op.choice) if is_whole else core  # type: ignore[union-attr]
            graph.nodes[position] = replace(whole, layers=node.layers)
    for each in mirrors.values():
        weights, counts = zip(*each, strict=True)
        graph.nodes.insert(0, Node(Mirrors(counts), weights, tuple(each.values())))
    return graph
