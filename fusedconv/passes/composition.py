"""Gives a convolution, a pool or a resizing the elementwise nodes around it, and the moments after.

The pass finds what one kernel could run, and the backend says what it should.
"""

from collections.abc import Callable, Iterator
from typing import Any

from fusedconv.graph import operators, ops
from fusedconv.graph.composite import Group, compose, maps_read_by
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import pitch_of
from fusedconv.graph.values import Value

# Gives those values of a group that anything else reads.
Stored = Callable[[Group], list[Value]]
# Returns how to run a group, and the group again with None for each neighbour that is to run apart.
Choose = Callable[[Group, Stored], tuple[Any, Group]]
_MOST_RESULTS = 2  # Of an epilogue, beside the kernel's own.


def _takes_prologue(node: Node) -> bool:
    op = node.op
    if type(op) is ops.Conv:
        is_half = node.result.spec.dtype.itemsize == 2
        return is_half and op.channels_last and not (op.is_transposed or node.inputs[5])
    if type(op) is ops.Call:
        return op.name in operators.SAMPLINGS and len(node.result.spec.shape) == 4
    return type(op) is ops.MaxPool


class _Composer:
    def __init__(self, graph: Graph) -> None:
        self._nodes, self._users, self._producers = graph.nodes, graph.users(), graph.producers()
        self._positions = {node: i for i, node in enumerate(graph.nodes)}
        self._pinned, self._taken = graph.pinned(), set[Node]()

    def _is_free(self, node: Node | None, kind: Any) -> bool:
        if node is None or node in self._taken or not isinstance(node.op, kind):
            return False
        return not any(v and v.root in self._pinned for v in (*node.inputs, *node.results))

    def _is_prologue(self, node: Any) -> bool:
        if not self._is_free(node, ops.Pointwise) or len(node.results) > 1:
            return False
        reader, *others = self._users[node.result]
        is_read_once = reader and not others and reader.inputs[0] is node.result
        return bool(is_read_once and len(maps_read_by(node)) == 1 and _takes_prologue(reader))  # type: ignore[arg-type]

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
            if fits and (len(readers) == 1 or not self._is_prologue(node)):
                yield node

    def _position(self, group: Group) -> int | None:
        """Where it can run: after all that it reads, and before all that reads it."""
        nodes, at = group.nodes, self._positions
        makers = (self._producers.get(value) for node in nodes for value in node.inputs)
        readers = (u for node in nodes for value in node.results for u in self._users[value])
        after = max((at[node] for node in makers if node and node not in nodes), default=-1)
        before = min((at[n] for n in readers if n and n not in nodes), default=len(self._nodes))
        return next((at[n] for n in group[1:3] if n and after < at[n] < before), None)

    def _group(self, core: Node) -> Group:
        source = self._producers.get(core.inputs[0])
        is_joinable = self._is_prologue(source) or self._is_expansion(source, core)
        group = Group(source if is_joinable else None, core, None, None)
        longer = (group._replace(epilogue=node) for node in self._epilogues(core.result))
        group = next((each for each in longer if self._position(each) is not None), group)
        if type(core.op) is ops.Conv:
            maps = (value for node in group[1:3] if node for value in node.results)
            found = (u for v in maps for u in self._users[v] if self._is_free(u, ops.Moments))
            group = group._replace(moments=next(found, None))
        return group

    def stored(self, group: Group) -> list[Value]:
        """A kernel sums only what it stores."""
        made = (value for node in group.nodes for value in node.results)
        inner = [node for node in group[:3] if node]
        return [value for value in made if any(user not in inner for user in self._users[value])]

    def composites(self, choose: Choose) -> Iterator[tuple[Group, Any, int]]:
        """Each group that is to be one node, with how it runs and where."""
        for core in self._nodes:
            is_core = isinstance(core.op, ops.Mean | ops.LayerNorm) or _takes_prologue(core)
            if not (is_core and self._is_free(core, object) and pitch_of(*core.result.spec[:2])):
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
        type(op) in (ops.Pointwise, ops.Moments) or (type(op) is ops.Conv and op.groups > 1)
        for op in (node.op for node in graph.nodes)
    )


def composable(graph: Graph) -> list[tuple[Group, list[Value]]]:
    """The groups, if each were taken whole, with the values that they store."""
    if not _has_neighbours(graph):
        return []
    composer = _Composer(graph)
    groups = [group for group, *_ in composer.composites(lambda group, _: (None, group))]
    return [(group, composer.stored(group)) for group in groups]


def compose_kernels(graph: Graph, choose: Choose) -> Graph:
    if not _has_neighbours(graph):
        return graph
    composer, replaced = _Composer(graph), dict[Node, Node | None]()
    for group, choice, position in composer.composites(choose):
        replaced |= dict.fromkeys(group.nodes)
        replaced[graph.nodes[position]] = compose(group.nodes, composer.stored(group), choice)
    graph.nodes = [new for node in graph.nodes if (new := replaced.get(node, node))]
    return graph
