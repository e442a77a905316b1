"""Places the values in one block of memory, where those that are never alive together overlap.

The outputs are left out, and so are the results of PyTorch's operators that cannot write to a given
place, unless they enter or leave the replayed nodes.
"""

from dataclasses import dataclass

from fusedconv.graph import operators
from fusedconv.graph.graph import Graph, Node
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


def place_in_arena(graph: Graph) -> Graph:
    last: dict[Value, int] = {}
    for value, position in graph.last_uses().items():
        last[value.root] = max(position, last.get(value.root, 0))
    start, end, device = graph.replayed.start, graph.replayed.stop, graph.device
    buffers: dict[Value, _Buffer] = {}
    for position, node in enumerate(graph.nodes):
        can_write = type(node.op) is not Call or operators.with_out(node.op.target) is not None
        for value in node.results:
            if value is None or value.base or value in graph.outputs or value.spec.device != device:
                continue
            until = last.get(value, position)
            crosses = start < end and (position < start <= until or position < end <= until)
            if not (can_write or crosses) or value.spec.count == 0:
                continue
            for other in _overwritable(node) if value is node.result else ():
                sharers = {v for v in node.inputs if v and v.root is other}
                is_spent = other in buffers and buffers[other].last == position
                is_once = type(node.op) is Call or node.inputs.count(other) == 1
                if (
                    other
                    and is_spent
                    and is_once
                    and sharers == {other}
                    and other.spec == value.spec
                ):
                    buffers[value], buffers[other].last = buffers[other], until
                    break
            else:
                size = -(-value.spec.span * value.spec.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
                buffers[value] = _Buffer(size, position, until)
    graph.arena_bytes = _pack(list(dict.fromkeys(buffers.values())))
    graph.offsets = {value: buffer.offset for value, buffer in buffers.items()}
    return graph
