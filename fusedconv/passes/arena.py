"""Places the values in one block of memory, where those that are never alive together overlap.

The outputs are left out, and so are the results of PyTorch's operators that cannot write to a given
place, unless they enter or leave the replayed nodes.
"""

from dataclasses import dataclass

from fusedconv.graph import operators
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import covers
from fusedconv.graph.ops import Call, Epilogue, Joined
from fusedconv.graph.values import Value

_ALIGNMENT = 256


@dataclass(eq=False, slots=True)
class _Buffer:
    size: int
    first: int  # The positions of the first and the last node that use it.
    last: int
    offset: int = 0


def _overwritable(node: Node) -> tuple[Value | None, ...]:
    """The inputs of which each element is read just before the result's is written."""
    op = node.op
    if type(op) is Epilogue:
        return node.inputs[:1]
    if type(op) is Joined:
        # With its follower this kernel keeps two results alive, so it is where the peak lies.
        return node.inputs[3:4] if op.follower and not op.shortcut else ()
    is_pointwise = type(op) is Call and operators.is_pointwise(op)
    return node.inputs if is_pointwise and len(node.results) == 1 else ()


def _pack(buffers: list[_Buffer]) -> int:
    """Largest first, each at the lowest offset that is free throughout its life."""
    placed: list[_Buffer] = []
    for buffer in sorted(buffers, key=lambda each: -each.size):
        rivals = [b for b in placed if b.first <= buffer.last and buffer.first <= b.last]
        for rival in sorted(rivals, key=lambda each: each.offset):
            if buffer.offset + buffer.size <= rival.offset:
                break
            buffer.offset = max(buffer.offset, rival.offset + rival.size)
        placed.append(buffer)
    return max((buffer.offset + buffer.size for buffer in buffers), default=0)


def _spent_buffer(node: Node, position: int, buffers: dict[Value, _Buffer]) -> _Buffer | None:
    """That of an input which the node's first result may overwrite."""
    for value in filter(None, _overwritable(node)):
        buffer = buffers.get(value.root)
        if buffer and buffer.last == position and value.spec == node.result.spec and covers(value):
            sharers = [other for other in node.inputs if other and other.root is value.root]
            if set(sharers) == {value} and (len(sharers) == 1 or type(node.op) is Call):
                return buffer
    return None


def place_in_arena(graph: Graph) -> Graph:
    last: dict[Value, int] = {}
    for value, position in graph.last_uses().items():
        last[value.root] = max(position, last.get(value.root, 0))
    start, end, device = graph.replayed.start, graph.replayed.stop, graph.device
    buffers: dict[Value, _Buffer] = {}
    loose = []
    for position, node in enumerate(graph.nodes):
        can_write = type(node.op) is not Call or operators.with_out(node.op.target) is not None
        for value in filter(None, node.results):
            spec, until = value.spec, last.get(value, position)
            if value.base or value in graph.outputs or spec.device != device or not spec.count:
                continue
            size = -(-spec.span * spec.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
            crosses = start < end and (position < start <= until or position < end <= until)
            if not (can_write or crosses):
                loose += [_Buffer(size, position, until)] if start <= position < end else []
            elif value is node.result and (spent := _spent_buffer(node, position, buffers)):
                buffers[value], spent.last = spent, until
            else:
                buffers[value] = _Buffer(size, position, until)
    graph.arena_bytes, graph.loose_bytes = (
        _pack(list(dict.fromkeys(buffers.values()))),
        _pack(loose),
    )
    graph.offsets = {value: buffer.offset for value, buffer in buffers.items()}
    return graph
