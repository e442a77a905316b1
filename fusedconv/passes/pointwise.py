"""Makes each chain of elementwise nodes one `Pointwise` node, which never writes what lies between.

A chain runs where its last node did, so it ends as soon as anything else reads one of its results.
"""

from dataclasses import dataclass

import torch

from fusedconv.graph import ops
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import ALIGNED_CHANNELS, is_dense, pitch_of, same_order
from fusedconv.graph.values import TensorSpec, Value
from fusedconv.passes.lowering import FLOATS, Lowering, Unsupported
from fusedconv.torch_private import Operator

_MOST_NODES, _MOST_OPERANDS = 24, 8  # Beyond these, a thread runs out of registers.
_READABLE = (*FLOATS, torch.bool, torch.uint8)
_OURS = (ops.Copy, ops.Epilogue, ops.ActivationGrad, ops.EpilogueGrad, ops.Pointwise)


@dataclass(eq=False)
class _Chain:
    nodes: list[Node]
    like: TensorSpec  # All its results have this shape and order.
    is_open: bool = True


def _lies_like(spec: TensorSpec, other: TensorSpec) -> bool:
    """A slice lies like any channels-last map."""
    return spec.shape == other.shape and (
        same_order(spec.shape, spec.strides, other.strides)
        or all(pitch_of(*each[:2]) for each in (spec, other))
    )


def _is_slice(spec: TensorSpec) -> bool:
    pitch, channels = pitch_of(*spec[:2]), spec.shape[1:2]
    return bool(pitch and pitch > channels[0] and not (pitch | channels[0]) % ALIGNED_CHANNELS)


def _lowered(nodes: list[Node], stored: list[Value]) -> Lowering | None:
    lowering = Lowering(stored)
    try:
        for node in nodes:
            lowering.add(node)
    except Unsupported:
        return None
    return lowering


def is_elementwise(node: Node, pinned: set[Value]) -> bool:
    op = node.op
    is_call = type(op) is ops.Call and not (op.is_view or op.written or node.has_effect)
    if is_call:
        if not (isinstance(op.target, Operator) and op.target.namespace == "aten"):  # type: ignore[union-attr]
            return False
    elif type(op) not in _OURS:
        return False
    inputs, results = (list(filter(None, each)) for each in (node.inputs, node.results))
    if not (inputs and results) or any(value.root in pinned for value in (*inputs, *results)):
        return False
    x, y = inputs[0].spec, results[0].spec
    # A copy that only moves values gains nothing, and may have to take any strides.
    if type(op) is ops.Copy and not (_lies_like(x, y) and (x.dtype != y.dtype or _is_slice(x))):
        return False
    return (
        y.count > 0
        and (is_dense(y.shape, y.strides) or _is_slice(y))
        and all(v.spec.dtype in _READABLE and v.spec.device == y.device for v in inputs)
        and all(v.spec.dtype in (*FLOATS, torch.bool) and _lies_like(v.spec, y) for v in results)
        and _lowered([node], []) is not None
    )


def fits(nodes: list[Node]) -> bool:
    lowering = _lowered(nodes, []) if len(nodes) <= _MOST_NODES else None
    return lowering is not None and len(lowering.operands) <= _MOST_OPERANDS


def _chains(graph: Graph) -> list[_Chain]:
    pinned, positions = graph.pinned(), {node: i for i, node in enumerate(graph.nodes)}
    chain_of: dict[Value, _Chain] = {}
    for node in graph.nodes:
        sources = list(dict.fromkeys(chain_of[v] for v in node.inputs if v in chain_of))
        if is_elementwise(node, pinned):
            own = _Chain([node], next(filter(None, node.results)).spec)
            for source in sources:
                nodes = sorted(source.nodes + own.nodes, key=positions.__getitem__)
                if source.is_open and _lies_like(source.like, own.like) and fits(nodes):
                    own.nodes = nodes
            chain_of |= {value: own for each in own.nodes for value in each.results if value}
        for source in sources:
            source.is_open = False
    return list(dict.fromkeys(chain_of.values()))


def _word(node: Node) -> str:
    return node.op.name if type(node.op) is ops.Call else str(node.op)


def fused(nodes: list[Node], results: list[Value]) -> Node:
    lowering = _lowered(nodes, results)
    assert lowering is not None
    layers = [layer for node in nodes for layer in node.layers]
    return lowering.node(results, list(map(_word, nodes)), layers)


def _is_worth_it(nodes: list[Node], results: list[Value]) -> bool:
    """By itself, a node of our own has a kernel already. But that one can join no other."""
    op, y = nodes[0].op, nodes[0].result
    if len(nodes) > 1 or type(op) is ops.Call:
        return True
    if type(op) is ops.Pointwise:
        return len(results) < len(nodes[0].results)
    return type(op) in (ops.Epilogue, ops.ActivationGrad) and pitch_of(*y.spec[:2]) is not None


def fuse_pointwise(graph: Graph) -> Graph:
    users, replaced = graph.users(), dict[Node, Node | None]()
    for chain in _chains(graph):
        nodes = chain.nodes
        made = (value for node in nodes for value in node.results if value)
        results = [value for value in made if any(user not in nodes for user in users[value])]
        if results and _is_worth_it(nodes, results):
            replaced |= dict.fromkeys(nodes) | {nodes[-1]: fused(nodes, results)}
    graph.nodes = [new for node in graph.nodes if (new := replaced.get(node, node))]
    return graph
