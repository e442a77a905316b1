"""Joins a convolution with its projection shortcut, the 1x1 convolution after it, or its max pool.

The pass finds what could be joined, and the backend says what should be.
"""

from collections.abc import Callable
from typing import Any

from fusedconv.activations import IDENTITY, RELU
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.ops import STEM_POOL, Conv, Joined, MaxPool

# Takes a convolution, and its shortcut, follower and pool or None for each. Returns how to run
# them, and those three again, with None for each that is to run apart.
Choose = Callable[[Node, Any, Any, Any], tuple[Any, Any, Any, Any]]


def _joined(main: Node, choice: Any, shortcut: Any, follower: Any, pool: Any) -> Node:
    x, weight, bias, _, residual, _ = main.inputs
    inputs = (
        *(x, weight, bias),
        *(shortcut.inputs[:2] if shortcut else (residual, None)),
        *(follower.inputs[1:3] if follower else (None, None)),
    )
    neighbours = shortcut and shortcut.op, follower and follower.op, pool and pool.op.window
    op = Joined(main.op, *neighbours, main.result.spec.shape[2:], choice)  # type: ignore[arg-type]
    results = (pool or main).results + (follower.results if follower else ())
    parts = filter(None, (shortcut, main, follower, pool))
    return Node(op, inputs, results, tuple(dict.fromkeys(n for p in parts for n in p.layers)))


def joinable(graph: Graph) -> list[tuple[Node, Any, Any, Any]]:
    """Each convolution that has a shortcut, a follower or a pool, with those."""
    users, producers, pinned = graph.users(), graph.producers(), graph.pinned()

    def is_simple(node: Node | None) -> bool:
        """It may also move, as nothing writes to what it reads and its weights are there."""
        return bool(
            node
            and type(node.op) is Conv
            and len(node.op.stride) == 2
            and not node.op.is_transposed
            and node.op.activation in (IDENTITY, RELU)
            and not (node.inputs[3] or node.inputs[5])
            and not any(value in producers for value in node.inputs[1:3])
            and not any(value and value.root in pinned for value in (*node.inputs, node.result))
            and (node.inputs[4] is None or node.inputs[4].spec[::2] == node.result.spec[::2])
        )

    def is_pointwise(node: Any) -> bool:
        return node.inputs[1].spec.shape[2:] == node.op.stride == (1, 1)

    def shortcut_of(node: Node) -> Node | None:
        found: Any = producers.get(node.inputs[4])
        is_bare = is_simple(found) and not any(found.inputs[2:]) and found.op.activation == IDENTITY
        return found if is_bare and len(users[found.result]) == 1 else None

    convs = list(filter(is_simple, graph.nodes))
    shortcuts = {node: shortcut_of(node) for node in convs}
    taken = set(shortcuts.values())
    groups = []
    for node in convs:
        readers = [u for u in users[node.result] if u and u.inputs[0] is node.result]
        follower = pool = None
        if node.inputs[4] and is_pointwise(node):
            free = (u for u in readers if u not in taken and is_simple(u) and not u.inputs[4])
            follower = next(filter(is_pointwise, free), None)
            taken.add(follower)
        elif not node.inputs[4] and node not in taken and users[node.result] == readers[:1]:
            pool = next((u for u in readers if type(u.op) is MaxPool), None)
            pool = pool if pool and pool.op == (STEM_POOL,) and pool.result not in pinned else None
        if shortcuts[node] or follower or pool:
            groups.append((node, shortcuts[node], follower, pool))
    return groups


def join_neighbours(
    graph: Graph, groups: list[tuple[Node, Any, Any, Any]], choose: Choose
) -> Graph:
    replaced: dict[Node, Node | None] = {}
    for group in groups:
        choice, *neighbours = choose(*group)
        if any(neighbours):
            replaced |= dict.fromkeys(filter(None, neighbours))
            replaced[group[0]] = _joined(group[0], choice, *neighbours)
    graph.nodes = [new for node in graph.nodes if (new := replaced.get(node, node))]
    return graph
