"""Spells what a norm does to each element in training, so that other kernels can do that for it.

Its statistics are small tables, and all the rest is elementwise, forward and backward.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fusedconv.activations import IDENTITY, Activation
from fusedconv.graph import ops, views
from fusedconv.graph.expression import Symbol
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.moments import image_table, is_summable, pixels_of, summing, table
from fusedconv.graph.values import Value
from fusedconv.passes.lowering import Lowering
from fusedconv.passes.statistics import statistics_of

_MEAN_ROW, _SCALE_ROW, _SHIFT_ROW = 0, 2, 3
# Of these, only a product's gradient reads its operands.
_SAVE_FOR_PRODUCTS = ("mul", "add", "mean")
_NORMS_FOR_EACH_REPEAT = 12  # Among these, one more pass is a small part of a step.


class Normalisation(NamedTuple):
    """activation(x * scale + shift + residual). `views` make the tables, if those are rows."""

    x: Value
    scale: Value
    shift: Value
    mean: Value
    activation: Activation
    residual: Value | None
    layers: tuple[str, ...]
    views: tuple[Node, ...] = ()

    def _table(self, to: Lowering, value: Value) -> Symbol:
        return to.read(value, is_per_channel=bool(self.views))

    def _before_activation(self, to: Lowering) -> Symbol:
        z = to("rounded_mul", to.read(self.x), self._table(to, self.scale))
        z = to("add", z, self._table(to, self.shift))
        return to("add", z, to.read(self.residual)) if self.residual else z

    def applying(self, y: Value, words: tuple[str, ...]) -> Node:
        to, activation = Lowering(), self.activation
        z = self._before_activation(to)
        to.made[y] = to.activation(activation.kind, z, to.alpha(activation))
        return to.node([y], words, self.layers)

    def _gradient(self, to: Lowering, dy: Value, slopes: Value | None = None) -> Symbol:
        """That before the activation."""
        g, activation = to.read(dy), self.activation
        if slopes:
            to.bits.add(slopes)
            return to("where", to.read(slopes), 0.0, g)
        if activation == IDENTITY:
            return g
        z = self._before_activation(to)
        return to.activation_gradient(activation.kind, g, z, to.alpha(activation))

    def summing(self, dy: Value, g: Value, slopes: Value | None = None) -> tuple[Node, Node]:
        """The nodes that make g and g * (x - mean), and sum them. g is dy without an activation."""
        to, product = Lowering(), g.like(dtype=self.mean.spec.dtype, strides=self.x.spec.strides)
        gradient = self._gradient(to, dy, slopes)
        centred = to("sub", to.read(self.x), self._table(to, self.mean))
        to.made |= {g: gradient, product: to("mul", gradient, centred)}
        terms = to.node([product] if g is dy else [g, product], ("norm terms",), self.layers)
        return terms, summing([g, product], 2, self.layers, over_batch=bool(self.views))

    def input_gradient(self, dy: Value, factor: Value, constant: Value) -> Node:
        to, dx = Lowering(), self.x.like()
        scaled = to("mul", self._gradient(to, dy), to.read(self.scale))
        to.made[dx] = to(
            "add", scaled, to("add", to.apply("mul", self.x, factor), to.read(constant))
        )
        return to.node([dx], ("norm gradient",), self.layers)


def with_statistics(
    x: Value, statistics: Value, activation: Activation, residual: Any, layers: tuple[str, ...]
) -> Normalisation:
    """That of a batch norm."""
    rows = tuple(views.row(statistics, index) for index in (_SCALE_ROW, _SHIFT_ROW, _MEAN_ROW))
    scale, shift, mean = (row.result for row in rows)
    return Normalisation(x, scale, shift, mean, activation, residual, layers, rows)


def _tables_of(norm: Node) -> tuple[Value, ...]:
    """Gives a `GroupNorm` those results, if nothing has needed them yet."""
    known = norm.results[1:] or (None,) * 4
    norm.results = norm.result, *(each or image_table(norm.inputs[0]) for each in known)
    return norm.results[1:]


def _normalisation(norm: Node) -> Normalisation:
    op: Any = norm.op
    if type(op) is ops.GroupNorm:
        (x, _, _, residual), (scale, shift, mean, _) = norm.inputs, _tables_of(norm)
        return Normalisation(x, scale, shift, mean, op.activation, residual, norm.layers)
    given = ops.NormInputs(*norm.inputs)
    return with_statistics(given.x, statistics_of(norm), op.activation, given.residual, norm.layers)


def group_norm_gradient(norm: Node, dy: Value) -> tuple[list[Node], tuple[Value, ...]]:
    """The nodes, and the gradient of each input."""
    op: Any = norm.op
    n, (x, gamma, _, residual), layers = _normalisation(norm), norm.inputs, norm.layers
    images, channels = x.spec.shape[:2]
    g = dy if op.activation == IDENTITY else x.like()
    terms, moments = n.summing(dy, g)
    sums = Node(ops.Mean(1), moments.results, (table((2 * images, channels), x),), layers)
    tables = image_table(x), image_table(x), table((channels,), x), table((channels,), x)
    operands = sums.result, *_tables_of(norm)[2:], gamma
    factors = Node(ops.GradientFactors(pixels_of(x), op.groups), operands, tables, layers)
    if residual:  # Then g is stored anyway.
        n, dy = n._replace(activation=IDENTITY), g
    dx = n.input_gradient(dy, *tables[:2])
    return [terms, moments, sums, factors, dx], (dx.result, *tables[2:], g)


def _group_norm(norm: Node, op: ops.GroupNorm) -> list[Node]:
    (x, gamma, beta, _), tables = norm.inputs, _tables_of(norm)
    moments, factors = summing([x], 2, norm.layers), ops.NormFactors(pixels_of(x), *op[:2])
    return [
        moments,
        Node(factors, (moments.result, gamma, beta), tables, norm.layers),
        _normalisation(norm).applying(norm.result, op.absorbed),
    ]


def _is_free(norm: Node, pinned: set[Value]) -> bool:
    values = norm.inputs[0], norm.result, ops.NormInputs(*norm.inputs).residual
    is_pinned = any(value and value.root in pinned for value in values)
    return norm.result is not None and is_summable(norm.result) and not is_pinned


def split_norms(graph: Graph) -> dict[Node, tuple[Node, Value | None]]:
    """Leaves a norm only its statistics.

    For each node that now applies a batch norm, returns that norm and the residual that it had.
    """
    pinned, nodes, norms = graph.pinned(), [], {}
    for node in graph.nodes:
        op = node.op
        if type(op) is ops.GroupNorm:
            nodes += _group_norm(node, op)
        elif type(op) is ops.LiveNorm and node.results[2] is None and _is_free(node, pinned):
            normalisation = _normalisation(node)
            applying = normalisation.applying(node.result, op.absorbed)
            node.inputs = ops.NormInputs(*node.inputs)._replace(residual=None)
            node.results, norms[applying] = (
                (None, *node.results[1:]),
                (node, normalisation.residual),
            )
            nodes += node, *normalisation.views, applying
        else:
            nodes.append(node)
    graph.nodes = nodes
    return norms


def rejoin_norms(graph: Graph, norms: Mapping[Node, tuple[Node, Value | None]]) -> Graph:
    """A batch norm that no other kernel has taken in is best applied by its own."""
    alone = {
        node
        for node in graph.nodes
        if node in norms
        and not any(v and v.root in graph.slices for v in (node.result, norms[node][1]))
    }
    for node in alone:
        norm, residual = norms[node]
        norm.inputs = ops.NormInputs(*norm.inputs)._replace(residual=residual)
        norm.results = node.result, *norm.results[1:]
    graph.nodes = [node for node in graph.nodes if node not in alone]
    return graph


def recomputable(graph: Graph, active: set[Value]) -> dict[Value, Node]:
    """Results that follow from what is saved anyway, and that are not worth saving too.

    Those are the ones that only a product reads, and those of a deep network's first norms and
    activations, which are the largest and wait longest. These make room for the weights' gradients,
    which PyTorch puts into the memory of spent activations, and which cannot lie in a frame.
    """
    users, pinned, found = graph.users(), graph.pinned(), {}
    depth = sum(type(node.op) in (ops.LiveNorm, ops.LayerNorm) for node in graph.nodes)
    repeats = depth // _NORMS_FOR_EACH_REPEAT
    owed_bytes = sum(value.spec.nbytes for value in graph.weights if value in active)
    for node in graph.nodes:
        op = node.op
        if type(op) is ops.LiveNorm:
            is_cheap = not ops.NormInputs(*node.inputs).residual and _is_free(node, pinned)
        elif type(op) is ops.GroupNorm:
            is_cheap = not node.inputs[3] and node.result not in pinned
        elif type(op) is ops.Epilogue:
            is_bare = op.activation.kind.smooth and not any(node.inputs[1:])
            is_cheap = is_bare and pinned.isdisjoint((node.inputs[0].root, node.result))
        else:
            continue
        readers = [user and user.op for user in users[node.result]]
        if not (is_cheap and node.result in active):
            continue
        feeds_conv = type(op) is not ops.GroupNorm and list(map(type, readers)) == [ops.Conv]
        if all(getattr(each, "name", None) in _SAVE_FOR_PRODUCTS for each in readers):
            found[node.result] = node
        elif feeds_conv and repeats and owed_bytes > 0:
            found[node.result] = node
            repeats, owed_bytes = repeats - 1, owed_bytes - node.result.spec.nbytes
    return found


def _made_again(maker: Node, y: Value) -> Iterator[Node]:
    op: Any = maker.op
    if type(op) is ops.Epilogue:
        yield Node(op, maker.inputs, (y,), maker.layers)
    else:
        yield from (normalisation := _normalisation(maker)).views
        yield normalisation.applying(y, op.absorbed)


def recompute(graph: Graph, makers: Mapping[Value, Node]) -> Graph:
    """Each reader in a backward graph gets its own, which then joins its kernel."""
    nodes: list[Node] = []
    for node in graph.nodes:
        twins = {value: value.like() for value in node.inputs if value in makers}
        nodes += (new for value, y in twins.items() for new in _made_again(makers[value], y))
        if twins:
            node.replace_inputs(twins)
        nodes.append(node)
    graph.nodes = nodes
    return graph
