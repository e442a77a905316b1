"""Spares a live batch norm the passes and launches that its neighbours can do for it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from fusedconv.activations import IDENTITY
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.moments import is_summable, summing
from fusedconv.graph.ops import Call, Conv, LiveNorm, Moments, NormInputs, Pointwise
from fusedconv.graph.values import TensorSpec, Value

# Takes a convolution that feeds a norm. Returns the partial sums that its kernel gives, if any.
MomentsOf = Callable[[Node], TensorSpec | None]


def statistics_of(norm: Node) -> Value:
    """Gives the node that result, if nothing has needed it yet."""
    y, statistics, slopes = norm.results
    if statistics is None:
        shape, _, dtype, device = norm.inputs[0].spec
        wide = torch.promote_types(dtype, torch.float32)
        statistics = Value(TensorSpec((4, shape[1]), (shape[1], 1), wide, device))
        norm.results = y, statistics, slopes
    return statistics


def _absorb_counters(graph: Graph) -> None:
    """Nothing reads a counter, so any later norm's kernel may as well add to it."""
    waiting: dict[torch.device, list[Node]] = defaultdict(list)
    absorbed = set()
    for node in graph.nodes:
        op = node.op
        if node.has_effect and type(op) is Call and op.name == "add_":
            if op.args[1:] == (1,) and not op.kwargs and node.inputs[0].spec.count == 1:
                waiting[node.inputs[0].spec.device].append(node)
        elif type(op) is LiveNorm and (counters := waiting[node.inputs[0].spec.device]):
            absorbed.add(counter := counters.pop())
            node.inputs = NormInputs(*node.inputs)._replace(batches=counter.inputs[0])
    graph.nodes = [node for node in graph.nodes if node not in absorbed]


def offer_moments(graph: Graph) -> Graph:
    """Spells out the sums of a convolution that may get a prologue. See `withdraw_moments`."""
    producers, nodes = graph.producers(), []
    for node in graph.nodes:
        conv = producers.get(node.inputs[0]) if type(node.op) is LiveNorm else None
        source = producers.get(conv.inputs[0]) if conv and _is_bare(conv) else None
        if source and type(source.op) is Pointwise and is_summable(node.inputs[0]):
            nodes.append(summing(node.inputs[:1], 2, node.layers, over_batch=True))
            node.inputs = NormInputs(*node.inputs)._replace(moments=nodes[-1].result)
        nodes.append(node)
    graph.nodes = nodes
    return graph


def withdraw_moments(graph: Graph) -> Graph:
    """Those that no kernel has taken in."""
    left = {node.result for node in graph.nodes if type(node.op) is Moments}
    for node in graph.nodes:
        if type(node.op) is LiveNorm and (inputs := NormInputs(*node.inputs)).moments in left:
            node.inputs = inputs._replace(moments=None)
    return graph


def _is_bare(conv: Node) -> bool:
    return type(conv.op) is Conv and not any(conv.inputs[3:]) and conv.op.activation == IDENTITY


def _take_moments(conv: Any, moments_of: MomentsOf) -> Value | None:
    if not (conv and _is_bare(conv)):
        return None
    if not conv.op.feeds_norm:
        conv.op = conv.op._replace(feeds_norm=True)
        spec = moments_of(conv)
        conv.results = conv.result, spec and Value(spec)
    return conv.results[1]


def share_norms_work(graph: Graph, moments_of: MomentsOf) -> Graph:
    """A convolution sums for the norm after it, and a norm applies the one whose result it adds."""
    _absorb_counters(graph)
    norms = [node for node in graph.nodes if type(node.op) is LiveNorm]
    if not norms:
        return graph
    users, producers, pinned = graph.users(), graph.producers(), graph.pinned()
    for norm in norms:
        inputs = NormInputs(*norm.inputs)
        if inputs.x not in pinned and not inputs.moments:
            inputs = inputs._replace(moments=_take_moments(producers.get(inputs.x), moments_of))
        shortcut: Any = producers.get(inputs.residual)
        if shortcut and type(shortcut.op) is LiveNorm and users[inputs.residual] == [norm]:
            theirs = NormInputs(*shortcut.inputs)
            is_bare = shortcut.op.activation == IDENTITY and theirs.residual is None
            if is_bare and theirs.x.spec == inputs.x.spec and theirs.x.root not in pinned:
                statistics = statistics_of(shortcut)
                inputs = inputs._replace(residual=theirs.x, residual_statistics=statistics)
                shortcut.results = None, statistics, None
        norm.inputs = inputs
    return graph
