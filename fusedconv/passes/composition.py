"""Gives a convolution, a pool or a resizing the elementwise nodes around it, and the moments after.

The pass finds what one kernel could run, and the backend says what it should.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from fusedconv.graph import operators, ops
from fusedconv.graph.composite import Group, compose, maps_read_by
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import pitch_of
from fusedconv.graph.moments import pixels_of
from fusedconv.graph.values import Value

# Gives those values of a group that anything else reads.
Stored = Callable[[Group], list[Value]]
# Returns how to run a group, and the group again with None for each neighbour that is to run apart.
Choose = Callable[[Group, Stored], tuple[Any, Group]]
_MOST_RESULTS = 2  # Of an epilogue, beside the kernel's own.


def _is_half_map(y: Value, op: ops.Conv) -> bool:
    return y.spec.dtype.itemsize == 2 and op.channels_last and pixels_of(y) > 1


def _takes_prologue(node: Node) -> bool:
    op = node.op
    if type(op) is ops.Conv:
        return _is_half_map(node.result, op) and not (op.is_transposed or node.inputs[5])
    if type(op) is ops.Call:
        return op.name in operators.SAMPLINGS and len(node.result.spec.shape) == 4
    return type(op) is ops.MaxPool and not any(node.results[1:])


def takes_sums(node: Node) -> bool:
    """Whether it is a convolution or a data gradient, of a kind that our kernels may run."""
    if type(op := node.op) is ops.DataGrad:
        return _is_half_map(node.result, op.conv)
    return type(op) is ops.Conv and _takes_prologue(node)


def _takes_epilogue(node: Node) -> bool:
    if type(node.op) is ops.Mean:  # A bias's gradient may have any shape.
        is_core = node.result.spec.shape[:2] == node.inputs[0].spec.shape[1::2]
    else:
        is_core = type(node.op) is ops.LayerNorm or takes_sums(node) or _takes_prologue(node)
    return is_core and pitch_of(*node.result.spec[:2]) is not None


class _Composer:
    def __init__(self, graph: Graph) -> None:
        self._nodes, self._users, self._producers = graph.nodes, graph.users(), graph.producers()
        self._positions = {node: i for i, node in enumerate(graph.nodes)}
        self._pinned, self._taken, self._kept = graph.pinned(), set[Node](), set(graph.kept)

    def _is_free(self, node: Node | None, kind: Any) -> bool:
        if node is None or node in self._taken or not isinstance(node.op, kind):
            return False
        return not any(v and v.root in self._pinned for v in (*node.inputs, *node.results))

    def _is_prologue(self, node: Any) -> bool:
        if not self._is_free(node, ops.Pointwise) or len(node.results) > 1:
            return False
        reader, *others = self._users[node.result]
        if not (reader and reader.inputs[0] is node.result and len(maps_read_by(node)) == 1):
            return False
        if node.result in self._kept:  # A convolution can store it for the backward pass.
            return type(reader.op) is ops.Conv and takes_sums(reader) and reader not in others
        return not others and _takes_prologue(reader)

    def _is_layer_norm(self, node: Any) -> bool:
        """One that only a 1x1 convolution reads."""
        reader, *others = self._users[node.result] if self._is_free(node, ops.LayerNorm) else [None]
        if others or not reader or type(reader.op) is not ops.Conv or not _takes_prologue(reader):
            return False
        return reader.inputs[0] is node.result and reader.inputs[1].spec.shape[2:] == (1, 1)

    def _is_expansion(self, node: Any, core: Node) -> bool:
        """A 1x1 convolution that only a depthwise one reads."""
        if not (self._is_free(node, ops.Conv) and type(core.op) is ops.Conv and core.op.groups > 1):
            return False
        is_plain = node.inputs[1].spec.shape[2:] == (1, 1) and not node.inputs[4]
        is_depthwise = core.inputs[1].spec.shape[1] == 1
        return (
            is_plain
            and is_depthwise
            and _takes_prologue(node)
            and self._users[node.result] == [core]
        )

    def _epilogues(self, y: Value) -> Iterator[Node]:
        readers: Any = self._users[y]
        for node in readers:
            is_whole = self._is_free(node, ops.Pointwise) and y in maps_read_by(node)
            fits = is_whole and readers.count(node) == 1 and len(node.results) <= _MOST_RESULTS
            # If y must be stored anyway, a prologue saves more than a second result does.
            saves_more = self._is_prologue(node) and node.result not in self._kept
            if fits and (len(readers) == 1 or not saves_more):
                yield node

    def _position(self, group: Group) -> int | None:
        """Where it can run: after all that it reads, and before all that reads it."""
        nodes, at = group.nodes, self._positions
        makers = (self._producers.get(value) for node in nodes for value in node.inputs)
        readers = (u for node in nodes for v in node.results if v for u in self._users[v])
        after = max((at[node] for node in makers if node and node not in nodes), default=-1)
        before = min((at[n] for n in readers if n and n not in nodes), default=len(self._nodes))
        hosts = group[:2] if type(group.core.op) is ops.Moments else group[1:3]
        return next((at[n] for n in hosts if n and after < at[n] < before), None)

    def _group(self, core: Node) -> Group:
        if type(core.op) is ops.Moments:
            terms: Any = self._producers.get(core.inputs[-1])
            reads_map = self._is_free(terms, ops.Pointwise) and maps_read_by(terms)
            return Group(terms if reads_map else None, core, None, None)
        source: Any = self._producers.get(core.inputs[0])
        is_joinable = self._is_prologue(source) or self._is_layer_norm(source)
        is_joinable = is_joinable and self._users[source.result][0] is core
        group = Group(
            source if is_joinable or self._is_expansion(source, core) else None, core, None, None
        )
        longer = (group._replace(epilogue=node) for node in self._epilogues(core.result))
        group = next((each for each in longer if self._position(each) is not None), group)
        maps = [value for node in group[1:3] if node for value in node.results]
        for node in (user for value in maps for user in self._users[value]):
            if group.is_convolution and self._is_free(node, ops.Moments):
                whole = group._replace(moments=node)
                # Without a prologue, a convolution sums for a batch norm by itself.
                is_needless = whole.sums_batch and not group.prologue
                if node.inputs[-1] in maps and not is_needless:  # type: ignore[union-attr]
                    return whole
        return group

    def stored(self, group: Group) -> list[Value]:
        made, nodes = (v for node in group.nodes for v in node.results if v), group.nodes
        return [value for value in made if any(user not in nodes for user in self._users[value])]

    def composites(self, choose: Choose) -> Iterator[tuple[Group, Any, int]]:
        """Each group that is to be one node, with how it runs and where."""
        for core in self._nodes:
            is_core = type(core.op) is ops.Moments or _takes_epilogue(core)
            if not (is_core and self._is_free(core, object)):
                continue
            if len((group := self._group(core)).nodes) == 1:
                continue
            choice, group = choose(group, self.stored)
            if len(group.nodes) > 1 and (position := self._position(group)) is not None:
                self._taken.update(group.nodes)
                self._positions |= dict.fromkeys(group.nodes, position)
                yield group, choice, position


def _has_neighbours(graph: Graph) -> bool:
    return any(
        type(op) in (ops.Pointwise, ops.Moments, ops.LayerNorm)
        or (type(op) is ops.Conv and op.groups > 1)
        for op in (node.op for node in graph.nodes)
    )


def compose_kernels(graph: Graph, choose: Choose) -> Graph:
    if not _has_neighbours(graph):
        return graph
    composer, replaced = _Composer(graph), dict[Node, Node | None]()
    for group, choice, position in composer.composites(choose):
        replaced |= dict.fromkeys(group.nodes)
        replaced[graph.nodes[position]] = compose(group.nodes, composer.stored(group), choice)
    graph.nodes = [new for node in graph.nodes if (new := replaced.get(node, node))]
    return graph


def composable(
    graph: Graph, composing: Callable[[Graph, Choose], Graph] = compose_kernels
) -> Iterator[tuple[Group, list[Value]]]:
    """The groups, if each were taken whole, with the values that they store.

    It looks for them only when it is read, which must be before the graph changes.
    """
    found = []

    def take(group: Group, stored: Stored) -> tuple[None, Group]:
        found.append((group, stored(group)))
        return None, group

    composing(replace(graph), take)
    yield from found
