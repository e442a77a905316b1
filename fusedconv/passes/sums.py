"""Has the kernel that makes a feature map take its sums too, in training.

Those are a norm's two reductions, a bias's gradient, and a mean or a sum over the pixels. The maker
is elementwise, or a convolution or a data gradient, or both. A sum that no kernel takes in stays.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from fusedconv.activations import IDENTITY
from fusedconv.graph import operators, ops, views
from fusedconv.graph.composite import Group, compose
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.moments import is_summable, summing
from fusedconv.graph.values import Value
from fusedconv.passes import pointwise
from fusedconv.passes.composition import Choose, takes_sums
from fusedconv.passes.norms import with_statistics


class _Spelling(NamedTuple):
    """What a node does: elementwise terms, their moments, and the rest."""

    terms: Node | None
    moments: Node
    rest: Node
    views: tuple[Node, ...] = ()


def _norm_gradient(node: Node, op: ops.NormGrad) -> _Spelling | None:
    (dy, x, statistics, slopes, _), (*results, dresidual) = node.inputs, node.results
    if slopes and slopes.spec.count * 8 != x.spec.count:
        return None
    normalisation = with_statistics(x, statistics, op.activation, None, node.layers)
    g = dy if op.activation == IDENTITY else dresidual or dy.like()
    terms, moments = normalisation.summing(dy, g, slopes)
    if dresidual:  # It is stored in place of dy.
        op, dy, slopes = ops.NormGrad(IDENTITY), g, None
    rest = Node(op, (dy, x, statistics, slopes, moments.result), (*results, None), node.layers)
    return _Spelling(terms, moments, rest, normalisation.views)


def _totals(terms: Node | None, x: Value, y: Value, node: Node, pixels: int = 1) -> _Spelling:
    moments = summing([x], 1, node.layers, over_batch=y.spec.count == x.spec.shape[1])
    return _Spelling(terms, moments, Node(ops.Mean(pixels), moments.results, (y,), node.layers))


def _bias_gradient(node: Node, op: ops.EpilogueGrad | ops.ActivationGrad) -> _Spelling | None:
    (dy, *others), (dx, dbias, *last) = node.inputs, node.results
    if not dbias or any(last):
        return None
    terms = Node(op, node.inputs, (dx or dy.like(),), node.layers) if any(others) else None
    return _totals(terms, terms.result if terms else dy, dbias, node)


def _reduction(node: Node, op: ops.Call) -> _Spelling | None:
    if op.name not in ("sum", "mean") or len(given := operators.arguments_of(op, node.inputs)) != 4:
        return None
    (x, dims, *_), y = given, node.result
    is_by_channel = {dim % 4 for dim in dims or ()} - {0} == {2, 3}
    if not (is_by_channel and y.spec.dtype == x.spec.dtype and views.is_contiguous(y)):
        return None
    return _totals(None, x, y, node, x.spec.count // y.spec.count if op.name == "mean" else 1)


_SPELLINGS: dict[type, Callable[[Node, Any], _Spelling | None]] = {
    ops.NormGrad: _norm_gradient,
    ops.EpilogueGrad: _bias_gradient,
    ops.ActivationGrad: _bias_gradient,
    ops.Call: _reduction,
}


class _Joiner:
    def __init__(self, graph: Graph, choose: Choose) -> None:
        self._users, self._producers, self._pinned = (
            graph.users(),
            graph.producers(),
            graph.pinned(),
        )
        self._positions = {node: i for i, node in enumerate(graph.nodes)}
        self._choose = choose
        self.replaced: dict[Node, list[Node]] = {}

    def _is_free(self, node: Node) -> bool:
        values = filter(None, (*node.inputs, *node.results))
        return node not in self.replaced and self._pinned.isdisjoint(v.root for v in values)

    def _host(self, makers: list[Node], node: Node) -> Node | None:
        """That of the makers in whose place all can run, with the node's terms."""
        nodes, at = [*makers, node], self._positions
        sources = (self._producers.get(value) for each in nodes for value in each.inputs)
        readers = (u for each in makers for v in each.results if v for u in self._users[v])
        after = max((at[each] for each in sources if each and each not in nodes), default=-1)
        before = min(at[each] for each in (node, *readers) if each and each not in makers)
        return next((each for each in makers if after < at[each] < before), None)

    def _join(self, node: Node, spelling: _Spelling, conv: Node | None, chain: list[Node]) -> bool:
        terms, moments, rest, rows = spelling
        makers = [conv, *chain] if conv else chain
        chain = [*chain, terms] if terms else chain
        if not ((host := self._host(makers, node)) and pointwise.fits(chain)):
            return False

        def is_read(value: Value) -> bool:
            others = (user for user in self._users[value] if user not in (*makers, node))
            return value in rest.inputs or bool(list(others))

        def stored(group: Group) -> list[Value]:
            return [v for each in group.nodes for v in each.results if v and is_read(v)]

        made = (value for each in chain for value in each.results if value)
        results = [value for value in made if value in moments.inputs or is_read(value)]
        merged = pointwise.fused(chain, results) if chain else None
        group = Group(None, conv, merged, moments) if conv else Group(merged, moments, None, None)
        choice, taken = self._choose(group, stored)
        if taken != group:
            return False
        self.replaced |= {each: [] for each in makers} | {node: [rest]}
        self.replaced[host] = [*rows, compose(group.nodes, stored(group), choice)]
        self._positions |= dict.fromkeys(makers, self._positions[host])
        for value in node.inputs:
            self._users[value].append(host)
        return True

    def add(self, node: Node) -> None:
        x = node.inputs[0]
        maker = self._producers.get(x)
        if not (maker and self._is_free(maker) and is_summable(x)):
            return
        spelling = _SPELLINGS[type(node.op)](node, node.op)
        if not spelling or (spelling.terms and not self._is_free(spelling.terms)):
            return
        chain = [maker] if pointwise.is_elementwise(maker, self._pinned) else []
        sources = map(self._producers.get, maker.inputs) if chain else [maker]
        convs = [
            each
            for each in sources
            if each and takes_sums(each) and self._is_free(each)
            if each.result.spec.shape == x.spec.shape
        ]
        convs.sort(key=self._positions.__getitem__)
        if not (convs and self._join(node, spelling, convs[-1], chain)) and chain:
            self._join(node, spelling, None, chain)


def join_sums(graph: Graph, choose: Choose) -> Graph:
    joiner = _Joiner(graph, choose)
    for node in graph.nodes:
        if type(node.op) in _SPELLINGS and node.inputs and node.inputs[0]:
            joiner.add(node)
    graph.nodes = [new for node in graph.nodes for new in joiner.replaced.get(node, [node])]
    return graph
