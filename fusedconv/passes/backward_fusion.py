"""Lets a backward node do the work of the pass after it, where that is its result's only reader."""

from collections.abc import Callable
from typing import Any

from fusedconv.activations import IDENTITY
from fusedconv.graph import operators, ops
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.values import Value


class _Fuser:
    """Each method takes the later node. One that returns a node puts it in the place of both."""

    def __init__(self, graph: Graph) -> None:
        self._users, self._producers = graph.users(), graph.producers()
        self._pinned = graph.pinned()
        self.dropped: set[Node] = set()

    def _maker(self, value: Value, kind: type) -> Any:
        node = self._producers.get(value)
        is_alone = len(self._users[value]) == 1 and value not in self._pinned
        return node if node and is_alone and type(node.op) is kind else None

    def _merged(self, first: Node, second: Node, inputs: tuple[Any, ...]) -> Node | None:
        if any(value and value.root in self._pinned for value in inputs):
            return None
        merged = Node(first.op, inputs, second.results[:1], first.layers)
        self.dropped.add(first)
        self._producers[merged.result] = merged
        return merged

    def add(self, node: Node) -> Node | None:
        """A data gradient adds the gradient that came by another path."""
        op: Any = node.op
        if op.name != "add" or op.kwargs or len(node.inputs) != 2:
            return None
        for own, addend in (node.inputs[::-1], node.inputs):
            maker = self._maker(own, ops.DataGrad)
            if maker and not any(maker.inputs[2:]) and own.spec == addend.spec == node.result.spec:
                return self._merged(maker, node, (*maker.inputs[:2], addend, None))
        return None

    def copy(self, node: Node) -> Node | None:
        """A pointwise operator can write any layout."""
        maker = self._maker(node.inputs[0], ops.Call)
        can_write = (
            maker and operators.is_pointwise(maker.op) and operators.with_out(maker.op.target)
        )
        if can_write and maker.result.spec[2:] == node.result.spec[2:]:
            return self._merged(maker, node, maker.inputs)
        return None

    def epilogue(self, node: Node) -> Node | None:
        """A data gradient applies a ReLU's, and an activation's gradient takes a bias's sum."""
        (dy, gate, mask, scale), (_, dbias, _) = node.inputs, node.results
        maker: Any = self._maker(dy, ops.DataGrad)
        if gate and not (mask or scale or dbias) and maker and not maker.inputs[3]:
            is_alike = gate.spec == dy.spec
            return self._merged(maker, node, (*maker.inputs[:3], gate)) if is_alike else None
        maker = self._producers.get(dy)
        is_sum = not (gate or mask or scale) and len(dbias.spec.shape) == 1
        if is_sum and maker and type(maker.op) is ops.ActivationGrad and not maker.results[1]:
            maker.results = dy, dbias
            self.dropped.add(node)
        return None

    def norm(self, node: Node) -> None:
        """A shortcut's norm borrows the slopes of the norm that added it."""
        op: Any = node.op
        dy, x, statistics, *_ = node.inputs
        main = self._maker(dy, ops.NormGrad)
        if main and main.results[3] is dy and op.activation == IDENTITY:
            theirs, _, _, slopes, _ = main.inputs
            if x.spec == theirs.spec and theirs.root not in self._pinned:
                node.op, node.inputs = main.op, (theirs, x, statistics, slopes, None)
                main.results = *main.results[:3], None
                self._users[theirs].append(node)


_METHODS: dict[type, Callable[[_Fuser, Node], Node | None]] = {
    ops.Call: _Fuser.add,
    ops.Copy: _Fuser.copy,
    ops.EpilogueGrad: _Fuser.epilogue,
    ops.NormGrad: _Fuser.norm,
}


def _narrow_early(graph: Graph) -> Graph:
    """A cast joins the chain that makes its operand only if nothing else reads that chain first."""
    producers, pinned = graph.producers(), graph.pinned()
    positions = {node: i for i, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if type(node.op) is ops.Copy and (maker := producers.get(x := node.inputs[0])):
            narrows = node.result.spec.dtype.itemsize < x.spec.dtype.itemsize
            if narrows and pinned.isdisjoint((x.root, node.result)):
                positions[node] = positions[maker]
    graph.nodes.sort(key=positions.__getitem__)
    return graph


def fuse_backward(graph: Graph) -> Graph:
    fuser, nodes = _Fuser(graph), []
    for node in graph.nodes:
        method = _METHODS.get(type(node.op))
        nodes.append((method and method(fuser, node)) or node)
    graph.nodes = [node for node in nodes if node not in fuser.dropped]
    return _narrow_early(graph)
