"""Turns a graph with gradients into a forward graph, and a backward one for each segment."""

from dataclasses import replace
from typing import NamedTuple

from fusedconv.graph import operators
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import dense_spec
from fusedconv.graph.obstacle import Obstacle
from fusedconv.graph.ops import Copy, Draw, Fold
from fusedconv.graph.values import Value
from fusedconv.passes import segments, simplify
from fusedconv.passes.backward_fusion import fuse_backward
from fusedconv.passes.boundaries import separate_boundaries
from fusedconv.passes.dead_code import remove_dead_code
from fusedconv.passes.derivatives import Derivation, Record
from fusedconv.passes.fusion import MayFold
from fusedconv.passes.pointwise import fuse_pointwise
from fusedconv.passes.statistics import MomentsOf, share_norms_work
from fusedconv.passes.weights import gather_gradients, gather_weights
from fusedconv.passes.writes import remove_writes


class Backward(NamedTuple):
    """The graph's inputs are the gradients that it is given, then inputs of the forward pass."""

    graph: Graph
    returned: list[Value]  # Whose gradients its outputs are.
    pending: dict[Value, Value]  # The gradients that it leaves for earlier segments.


class TrainingGraphs:
    """With `replays`, each graph gets a stretch of nodes whose tensors have fixed addresses.

    `graph` is the forward pass as the derivatives know it. Its last inputs are the results of
    `draws`, so that it gives the same again if it has to be recomputed.
    """

    def __init__(
        self, recorded: Graph, channels_last: bool, may_fold: MayFold, record: Record, replays: bool
    ) -> None:
        self._promised = [value.spec for value in recorded.outputs]
        self._record, self.replays = record, replays
        graph = remove_dead_code(segments.expose_taps(simplify(recorded, channels_last, may_fold)))
        self.draws = [node for node in graph.nodes if type(node.op) is Draw]
        graph.inputs += [node.result for node in self.draws]
        graph.nodes = [node for node in graph.nodes if type(node.op) is not Draw]
        self.graph, self.active = graph, segments.active_values(graph)
        self._read_once = {value for value, users in graph.users().items() if len(users) == 1}
        self.segments = segments.split(graph, self.active, overlaps=replays)

    def backward(self, index: int, given: tuple[int, ...], pending: dict[Value, Value]) -> Backward:
        """That of a segment, when the outputs at the positions `given` have a gradient."""
        segment, derivation = (
            self.segments[index],
            Derivation(self.active, self._read_once, {**pending}, self._record),
        )
        inputs = []
        for value in (self.graph.outputs[position] for position in given):
            inputs.append(dy := Value(dense_spec(value.spec)))
            derivation.add(value, derivation.emit(Copy(), (dy,), dy.like()) if self.replays else dy)
        for node in reversed(segment.nodes):
            derivation.differentiate(node)
        left = derivation.gradients
        returned = [value for value in segment.sources if value in left]
        promised = [dense_spec(value.spec) for value in returned]
        outputs = list(map(derivation.conformed, map(left.pop, returned), promised))
        graph = Graph(inputs, [], derivation.nodes, outputs, self.graph.literals)
        graph.kept = list(left.values())
        graph = fuse_backward(remove_writes(remove_dead_code(graph)))
        graph = _outputs_last(fuse_pointwise(graph))
        graph = separate_boundaries(self._connected(graph), promised, self.replays)
        pairs = zip(returned, graph.outputs, strict=True)
        graph = gather_gradients(graph, [dw for w, dw in pairs if self._is_weight(w)])
        return Backward(graph, returned, left)

    def _is_weight(self, value: Value) -> bool:
        return value in self.graph.differentiated and value not in self.graph.inputs

    def _connected(self, graph: Graph) -> Graph:
        """Declares what a backward graph reads of other graphs. Views are made anew."""
        own, weights = {*graph.inputs, *graph.producers()}, set(self.graph.weights)
        read = (*(value for node in graph.nodes for value in node.inputs), *graph.outputs)
        foreign = [value for value in dict.fromkeys(read) if value and value not in own]
        for root in dict.fromkeys(value.root for value in foreign):
            is_input = root in self.graph.inputs
            (
                graph.weights if root in weights else graph.inputs if is_input else graph.received
            ).append(root)
        graph.nodes[:0] = [_view_again(value) for value in foreign if value.base]
        graph.kept = [root for root in dict.fromkeys(v.root for v in graph.kept) if root in own]
        return graph

    def forward(self, backwards: list[Graph], moments_of: MomentsOf) -> Graph:
        """The one that keeps what these receive."""
        source, made = self.graph, self.graph.producers()
        nodes = [replace(node) for node in source.nodes]
        graph = Graph([*source.inputs], source.weights, nodes, [*source.outputs], source.literals)
        received = (value for each in backwards for value in each.received)
        graph.kept = [value for value in dict.fromkeys(received) if value in made]
        graph = gather_weights(share_norms_work(remove_dead_code(graph), moments_of))
        return separate_boundaries(fuse_pointwise(graph), self._promised, self.replays)


def _view_again(view: Value) -> Node:
    root, (shape, strides, dtype, _) = view.root, view.spec
    if dtype != root.spec.dtype:
        raise Obstacle("has a gradient that depends on a view of another dtype")
    op = operators.call_of(operators.as_strided, (root,), shape, strides, view.offset, is_view=True)
    return Node(op, (root,), (view,))


def _outputs_last(graph: Graph) -> Graph:
    """Moves the copies that only make an output to the end, where they can write straight to it."""
    users, pinned, outputs = graph.users(), graph.pinned(), set(graph.outputs)

    def is_final(node: Node) -> bool:
        is_copy = type(node.op) in (Copy, Fold) and node.result in outputs
        return is_copy and not any(users[node.result]) and node.inputs[0].root not in pinned

    graph.nodes.sort(key=is_final)
    return graph
