"""Places the values in one block of memory, where those that are never alive together overlap.

The slices of a concatenation share its place, which is taken from the first of them to the last.
The outputs are left out, and so are the results of PyTorch's operators that cannot write to a given
place, unless they enter or leave the replayed nodes.

What one graph of a training step leaves for another goes to a second block, the frame, which
belongs to that call alone. Other values use the frame's gaps where they fit.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from fusedconv.graph import operators
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import covers
from fusedconv.graph.ops import (
    ActivationGrad,
    Call,
    Epilogue,
    EpilogueGrad,
    Joined,
    LiveNorm,
    NormGrad,
    Pointwise,
)
from fusedconv.graph.values import Value

_ALIGNMENT = 256


@dataclass(eq=False, slots=True)
class _Buffer:
    size: int
    first: int  # The positions of the first and the last node that use it.
    last: int
    offset: int = 0
    has_slices: bool = False


def _overwritable(node: Node) -> tuple[Value | None, ...]:
    """The inputs of which each element is read just before the result's is written."""
    op = node.op
    if type(op) in (Epilogue, LiveNorm, EpilogueGrad, ActivationGrad, NormGrad):
        return node.inputs[:1]
    if type(op) is Pointwise:
        return tuple(v for i, v in enumerate(node.inputs) if i not in op.per_channel)
    if type(op) is Joined:
        # With its follower this kernel keeps two results alive, so it is where the peak lies.
        return node.inputs[3:4] if op.follower and not op.shortcut else ()
    is_pointwise = type(op) is Call and operators.is_pointwise(op)
    return node.inputs if is_pointwise and len(node.results) == 1 else ()


def _lowest_offset(buffer: _Buffer, placed: list[_Buffer]) -> int:
    """That is free throughout its life."""
    offset = 0
    rivals = [b for b in placed if b.first <= buffer.last and buffer.first <= b.last]
    for rival in sorted(rivals, key=lambda each: each.offset):
        if offset + buffer.size <= rival.offset:
            break
        offset = max(offset, rival.offset + rival.size)
    return offset


def _pack(buffers: Iterable[_Buffer], placed: list[_Buffer], limit: float = math.inf) -> int:
    """Adds those that fit to `placed`, the largest first. Returns the size of the block."""
    for buffer in sorted(buffers, key=lambda each: -each.size):
        if (offset := _lowest_offset(buffer, placed)) + buffer.size <= limit:
            buffer.offset = offset
            placed.append(buffer)
    return max((buffer.offset + buffer.size for buffer in placed), default=0)


def _spent_buffer(node: Node, position: int, buffers: dict[Value, _Buffer]) -> _Buffer | None:
    """That of an input which the node's first result may overwrite."""
    for value in filter(None, _overwritable(node)):
        buffer = buffers.get(value.root)
        buffer = None if buffer and buffer.has_slices else buffer
        if buffer and buffer.last == position and value.spec == node.result.spec and covers(value):
            sharers = [other for other in node.inputs if other and other.root is value.root]
            if set(sharers) == {value} and (len(sharers) == 1 or type(node.op) is Call):
                return buffer
    return None


def _allot(
    graph: Graph, origin: int, last: dict[Value, int], buffers: dict[Value, _Buffer]
) -> None:
    """Gives buffers to the results of a graph whose first node runs at the position `origin`."""
    start, end = origin + graph.replayed.start, origin + graph.replayed.stop
    device, outputs, kept, loose = graph.device, set(graph.outputs), set(graph.kept), []
    for position, node in enumerate(graph.nodes, origin):
        can_write = type(node.op) is not Call or operators.with_out(node.op.target) is not None
        for value in filter(None, node.results):
            spec, until = value.spec, last.get(value, position)
            if value.base or value in outputs or spec.device != device or not spec.count:
                continue
            whole = graph.slices[value][0] if value in graph.slices else value
            size = -(-whole.spec.span * spec.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
            crosses = start < end and (position < start <= until or position < end <= until)
            if value in graph.slices:
                shared = buffers.setdefault(whole, _Buffer(size, position, until, has_slices=True))
                buffers[value], shared.last = shared, max(shared.last, until)
            elif not (can_write or crosses or value in kept):
                loose += [_Buffer(size, position, until)] if start <= position < end else []
            elif value is node.result and (spent := _spent_buffer(node, position, buffers)):
                buffers[value], spent.last = spent, until
            else:
                buffers[value] = _Buffer(size, position, until)
    graph.loose_bytes = _pack(loose, [])


def place(graphs: list[Graph]) -> int:
    """For graphs that run in this order. Returns the size of their frame."""
    origins, last = [0], dict[Value, int]()
    for graph in graphs:
        uses = sorted(graph.last_uses().items(), key=lambda each: each[1])
        last |= {value.root: origins[-1] + position for value, position in uses}
        origins.append(origins[-1] + len(graph.nodes) + 1)
    buffers: dict[Value, _Buffer] = {}
    for graph, origin in zip(graphs, origins, strict=False):
        _allot(graph, origin, last, buffers)

    kept = dict.fromkeys(buffers[v] for graph in graphs for v in graph.kept if v in buffers)
    others = [buffer for buffer in dict.fromkeys(buffers.values()) if buffer not in kept]
    placed: list[_Buffer] = []
    frame_bytes = _pack(kept, placed)
    _pack(others if kept else (), placed, frame_bytes)
    in_frame = set(placed)
    arena_bytes = _pack([buffer for buffer in others if buffer not in in_frame], [])
    for graph in graphs:
        graph.arena_bytes = arena_bytes
        for value in (*graph.received, *graph.producers()):
            if buffer := buffers.get(value):
                offsets = graph.frame_offsets if buffer in in_frame else graph.offsets
                channel = graph.slices[value][1] if value in graph.slices else 0
                offsets[value] = buffer.offset + channel * value.spec.dtype.itemsize
    return frame_bytes
