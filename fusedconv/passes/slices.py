"""Has the parts of a concatenation of channels written where they belong, so that it costs nothing.

Such a part is a slice: its pixels lie as far apart as those of the whole. A concatenation may be a
part of another, or the first channels of one. A part that cannot lie in its place is copied there.
What one graph of a training step keeps for another stays dense.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fusedconv.graph import operators, ops
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import ALIGNED_CHANNELS, pitch_of, pitched_strides, same_order
from fusedconv.graph.values import Value
from fusedconv.passes.lowering import FLOATS

_CHANNEL_VIEWS = {"split", "split_with_sizes", "slice", "alias", "detach"}
_TAKE_SLICES = (ops.Pointwise, ops.Copy, ops.MaxPool, ops.Moments, ops.LayerNorm, ops.Concatenation)
Location = tuple[Value, int]  # The widest concatenation, and a channel of it.


def _channels(value: Value) -> int:
    return value.spec.shape[1]


def _is_dense_map(value: Value) -> bool:
    return pitch_of(*value.spec[:2]) == _channels(value)


def _has_taps(node: Node) -> bool:
    return type(node.op) is ops.MaxPool and any(node.results[1:])


def _is_channel_view(value: Value) -> bool:
    """Whether it is some channels of its root, or all of them."""
    own, root = value.spec, value.root.spec
    is_alike = (own.shape[:1], own.shape[2:], own.dtype) == (
        root.shape[:1],
        root.shape[2:],
        root.dtype,
    )
    return (
        is_alike
        and len(own.shape) > 2
        and same_order(own.shape, own.strides, root.strides)
        and root.strides[1] == 1
        and value.offset + own.shape[1] <= root.shape[1]
    )


def _whole_values(parts: Sequence[Value]) -> Iterator[Value]:
    """Puts together again what was split just before."""
    position = 0
    while position < len(parts):
        root, covered, end = parts[position].root, 0, position
        while end < len(parts) and parts[end].base is root and parts[end].offset == covered:
            if not _is_channel_view(parts[end]):
                break
            covered, end = covered + _channels(parts[end]), end + 1
        is_whole = end > position and covered == _channels(root)
        yield root if is_whole else parts[position]
        position = end if is_whole else position + 1


class _Slicer:
    def __init__(self, graph: Graph) -> None:
        self._users, self._producers = graph.users(), graph.producers()
        self._pinned, self._slices = graph.pinned(), graph.slices
        self._device, self._outputs, self._kept = graph.device, set(graph.outputs), set(graph.kept)
        self.before: dict[Node, list[Node]] = defaultdict(list)
        self.after: dict[Node, list[Node]] = defaultdict(list)

    def suits(self, cat: Node) -> bool:
        y, (_, dim) = cat.result, operators.arguments_of(cat.op, cat.inputs)  # type: ignore[arg-type]
        rank = len(y.spec.shape)
        return (
            rank > 2
            and dim % rank == 1
            and y.spec.dtype in FLOATS
            and y.spec.device == self._device
            and _is_dense_map(y)
            and y not in self._outputs
            and all(v.root not in self._pinned and v.spec.count for v in (*cat.inputs, y))
            and all(v.spec[2:] == y.spec[2:] for v in cat.inputs)
            and all(_channels(v) % ALIGNED_CHANNELS == 0 for v in cat.inputs)
        )

    def _views(self, value: Value) -> list[Value]:
        found = (v for user in self._users[value] if user and user.is_view for v in user.results)
        return [each for view in found if view for each in (view, *self._views(view))]

    def _takes_slice(self, reader: Node | None, value: Value) -> bool:
        op: Any = reader and reader.op
        if reader is None or isinstance(op, _TAKE_SLICES):
            return reader is not None and not _has_taps(reader)
        if type(op) is ops.Conv:
            others = reader.inputs[1:4]
            return op.channels_last and value not in others and not reader.inputs[5]
        if type(op) is not ops.Call:
            return False
        if op.is_view:
            return op.name in _CHANNEL_VIEWS and all(
                map(_is_channel_view, filter(None, reader.results))
            )
        return op.name == "cat" or op.name in operators.FOLLOWERS | operators.INDIFFERENT

    def _may_be_slice(self, value: Value) -> bool:
        node: Any = self._producers.get(value)
        if node is None or value.base or value in self._slices or not _is_dense_map(value):
            return False
        op = node.op
        if type(op) is ops.Conv:
            can_write = op.channels_last and not node.inputs[5]
        elif type(op) is ops.Call:
            can_write = op.name == "cat" or op.name in operators.SAMPLINGS
        else:
            can_write = type(op) in (ops.Pointwise, ops.Copy, ops.MaxPool, ops.LayerNorm)
            can_write = can_write and not _has_taps(node)
        values = value, *self._views(value)
        return can_write and all(self._takes_slice(u, v) for v in values for u in self._users[v])

    def _put(self, value: Value, location: Location) -> None:
        self._slices[value] = location
        strides = pitched_strides(value.spec.shape, _channels(location[0]))
        for each in (value, *self._views(value)):
            each.spec = each.spec._replace(strides=strides)

    def _location(self, value: Value) -> Location | None:
        found = self._slices.get(value.root)
        return (found[0], found[1] + value.offset) if found and _is_channel_view(value) else None

    def _copy(self, part: Value, cat: Node, whole: Value) -> Value:
        """By a pointwise node, which the kernel that makes the part can take in."""
        copy = Node(ops.copying(part.spec.dtype), (part,), (part.like(),), cat.layers)
        maker = self._producers.get(part) if whole in self._kept else None
        (self.after[maker] if maker else self.before[cat]).append(copy)
        return copy.result

    def add(self, cat: Node) -> None:
        y, parts = cat.result, list(_whole_values(cat.inputs))
        starts = [sum(map(_channels, parts[:i])) for i in range(len(parts))]

        def are_at(whole: Value, first: int) -> list[bool]:
            return [
                self._location(p) == (whole, first + s) for p, s in zip(parts, starts, strict=True)
            ]

        first = self._location(parts[0])
        if first and all(are_at(*first)) and self._may_be_slice(y):
            self._put(y, first)
        elif y not in self._slices and any(map(self._may_be_slice, parts)):
            self._slices[y] = y, 0
        if y not in self._slices:
            return
        whole, channel = self._slices[y]
        for i, is_there in enumerate(are_at(whole, channel)):
            if not is_there:
                if not self._may_be_slice(parts[i]):
                    parts[i] = self._copy(parts[i], cat, whole)
                self._put(parts[i], (whole, channel + starts[i]))
        cat.op, cat.inputs = ops.Concatenation(), tuple(parts)


def write_slices(graph: Graph) -> Graph:
    cats = [node for node in graph.nodes if type(node.op) is ops.Call and node.op.name == "cat"]
    if not cats:
        return graph
    slicer = _Slicer(graph)
    for cat in sorted(filter(slicer.suits, cats[::-1]), key=lambda node: -_channels(node.result)):
        slicer.add(cat)
    graph.nodes = [new for n in graph.nodes for new in (*slicer.before[n], n, *slicer.after[n])]
    return graph
