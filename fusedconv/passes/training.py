"""Turns a graph with gradients into a forward graph, and a backward one for each segment."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from fusedconv.graph import operators
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import dense_spec
from fusedconv.graph.obstacle import Obstacle
from fusedconv.graph.ops import Copy, Draw
from fusedconv.graph.values import Value
from fusedconv.passes import norms, segments, simplify
from fusedconv.passes.backward_fusion import fuse_backward
from fusedconv.passes.boundaries import gather_small_draws, separate_boundaries
from fusedconv.passes.composition import Choose, composable, compose_kernels
from fusedconv.passes.dead_code import remove_dead_code
from fusedconv.passes.derivatives import Derivation, Record
from fusedconv.passes.fusion import MayFold
from fusedconv.passes.pointwise import fuse_pointwise
from fusedconv.passes.slices import write_slices
from fusedconv.passes.statistics import MomentsOf, offer_moments, share_norms_work, withdraw_moments
from fusedconv.passes.sums import join_sums
from fusedconv.passes.weights import gather_mirrors, gather_outputs, gather_weights
from fusedconv.passes.writes import remove_writes


class Backward(NamedTuple):
    """The graph's inputs are the gradients that it is given, then inputs of the forward pass."""

    finish: Callable[[], Graph]  # Chooses the kernels, which have begun to compile. Call it once.
    returned: list[Value]  # Whose gradients its outputs are.
    pending: dict[Value, Value]  # The gradients that it leaves for earlier segments.


class Backend(NamedTuple):
    """`foresee` is shown a graph and what could be joined in it, before any kernel is chosen."""

    record: Record
    choose_parts: Choose
    moments_of: MomentsOf
    mirrors_weight: Callable[[Node], bool]
    foresee: Callable[..., None]


class TrainingGraphs:
    """With `replays`, each graph gets a stretch of nodes whose tensors have fixed addresses.

    `graph` is the forward pass as the derivatives know it. Its last inputs are the results of
    `draws`, so that it gives the same again if it has to be recomputed.
    """

    def __init__(
        self,
        recorded: Graph,
        channels_last: bool,
        may_fold: MayFold,
        backend: Backend,
        replays: bool,
    ) -> None:
        self._promised = [value.spec for value in recorded.outputs]
        self._backend, self.replays = backend, replays
        graph = remove_dead_code(segments.expose_taps(simplify(recorded, channels_last, may_fold)))
        self.draws = [node for node in graph.nodes if type(node.op) is Draw]
        graph.inputs += [node.result for node in self.draws]
        graph.nodes = [node for node in graph.nodes if type(node.op) is not Draw]
        self.graph, self.active = graph, segments.active_values(graph)
        self._read_once = {value for value, users in graph.users().items() if len(users) == 1}
        self._recomputed = norms.recomputable(graph, self.active)
        self.segments = segments.split(graph, self.active, overlaps=replays)

    def backward(self, index: int, given: tuple[int, ...], pending: dict[Value, Value]) -> Backward:
        """That of a segment, when the outputs at the positions `given` have a gradient."""
        segment, derivation = (
            self.segments[index],
            Derivation(self.active, self._read_once, {**pending}, self._backend.record),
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
        graph = remove_dead_code(norms.recompute(graph, self._recomputed))
        foreign_views = self._connect(graph := fuse_backward(remove_writes(graph)))
        draft = self._foreseen(_with_chains(graph))

        def finish() -> Graph:
            graph = _compose(draft, self._backend.choose_parts)
            graph = gather_mirrors(graph, self._backend.mirrors_weight)
            graph.nodes[:0] = map(_view_again, foreign_views)
            graph = separate_boundaries(graph, promised, self.replays)
            pairs = zip(returned, graph.outputs, strict=True)
            return gather_outputs(graph, [dw for w, dw in pairs if self._is_weight(w)])

        return Backward(finish, returned, left)

    def usual_backwards(self) -> dict[int, Backward]:
        """Each segment's from the last, when every output has a gradient.

        All are made before any is finished, so that kernels compile while others are timed.
        """
        backwards, pending = {}, dict[Value, Value]()
        for index, segment in reversed(list(enumerate(self.segments))):
            backwards[index] = self.backward(index, tuple(segment.outputs), pending)
            pending = backwards[index].pending
        return backwards

    def _is_weight(self, value: Value) -> bool:
        return value in self.graph.differentiated and value not in self.graph.inputs

    def _foreseen(self, graph: Graph) -> Graph:
        self._backend.foresee(graph, (), composable(graph, _compose))
        return graph

    def _connect(self, graph: Graph) -> list[Value]:
        """Declares what a backward graph reads of other graphs, and returns the views in that."""
        own, weights = {*graph.inputs, *graph.producers()}, set(self.graph.weights)
        read = (*(value for node in graph.nodes for value in node.inputs), *graph.outputs)
        foreign = [value for value in dict.fromkeys(read) if value and value not in own]
        for root in dict.fromkeys(value.root for value in foreign):
            is_input = root in self.graph.inputs
            (
                graph.weights if root in weights else graph.inputs if is_input else graph.received
            ).append(root)
        graph.kept = [root for root in dict.fromkeys(v.root for v in graph.kept) if root in own]
        return [value for value in foreign if value.base]

    def forward(self, backwards: list[Graph]) -> Graph:
        """The one that keeps what these receive."""
        source, made = self.graph, self.graph.producers()
        nodes = [replace(node) for node in source.nodes]
        graph = Graph([*source.inputs], source.weights, nodes, [*source.outputs], source.literals)
        received = (value for each in backwards for value in each.received)
        graph.kept = [value for value in dict.fromkeys(received) if value in made]
        split = norms.split_norms(graph := gather_weights(remove_dead_code(graph)))
        graph = self._foreseen(offer_moments(_with_chains(graph)))
        graph = withdraw_moments(_compose(graph, self._backend.choose_parts))
        graph = remove_dead_code(norms.rejoin_norms(graph, split))
        graph = share_norms_work(graph, self._backend.moments_of)
        graph = gather_small_draws(graph, self.draws if self.replays else ())
        return separate_boundaries(graph, self._promised, self.replays)


def _with_chains(graph: Graph) -> Graph:
    """A copy into a slice can join the chain that makes its operand."""
    graph = write_slices(fuse_pointwise(graph))
    return fuse_pointwise(graph) if graph.slices else graph


def _compose(graph: Graph, choose: Choose) -> Graph:
    return compose_kernels(join_sums(graph, choose), choose)


def _view_again(view: Value) -> Node:
    root, (shape, strides, dtype, _) = view.root, view.spec
    if dtype != root.spec.dtype:
        raise Obstacle("has a gradient that depends on a view of another dtype")
    op = operators.call_of(operators.as_strided, (root,), shape, strides, view.offset, is_view=True)
    return Node(op, (root,), (view,))
