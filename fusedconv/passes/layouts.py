"""Chooses each value's strides, and adds the copies that this takes.

Convolutions work channels-last, and the operators that take any layout follow them. Any other
operator gets its inputs as they were in the plain model, and so does a view that would fail.
"""

from typing import Any

import torch

from fusedconv.graph import operators
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import (
    ALIGNED_CHANNELS,
    dense_like,
    dense_strides,
    is_dense,
    pitch_of,
    same_order,
    suggests_channels_last,
    transposed_strides,
)
from fusedconv.graph.ops import (
    Call,
    Conv,
    Copy,
    Epilogue,
    Fold,
    GroupNorm,
    LayerNorm,
    LiveNorm,
    MaxPool,
    NormInputs,
)
from fusedconv.graph.values import Value

_MOST_IMAGE_CHANNELS = 4  # A first layer's kernels read so few in any dtype and layout.


def _is_channels_last(value: Value) -> bool:
    return 3 <= len(value.spec.shape) <= 5 and suggests_channels_last(*value.spec[:2])


def _has(value: Value, strides: tuple[int, ...]) -> bool:
    own = value.spec.strides
    return own == strides or same_order(value.spec.shape, own, strides)


def _start(value: Value) -> int:
    return value.offset * value.spec.dtype.itemsize


def converts(graph: Graph, channels_last: bool) -> bool:
    """One convolution alone would not repay two changes of layout."""
    return channels_last and sum(type(node.op) is Conv for node in graph.nodes) > 1


class _Layouts:
    def __init__(self, graph: Graph, channels_last: bool) -> None:
        self._pinned, self._inputs = graph.pinned(), set(graph.inputs)
        self._trains = bool(graph.differentiated)
        self._converts = converts(graph, channels_last)
        self._producers: dict[Value, Node] = {}  # Of the copies and folds that can be redone.
        self._copies: dict[tuple[Value, tuple[int, ...]], Value] = {}
        # In bytes, from the start of the value that each is a view of.
        self._shifts = {
            view: _start(view) - _start(node.inputs[0])
            for node in graph.nodes
            for view in (node.results if node.is_view else ())
            if view
        }
        self.renamed: dict[Any, Value] = {}
        self.nodes: list[Node] = []

    def _with_strides(self, value: Value, strides: tuple[int, ...]) -> Value:
        if _has(value, strides):
            return value
        if (value, strides) not in self._copies or value.root in self._pinned:
            result = self._copies[value, strides] = value.like(strides=strides)
            # A cast or a fold can make the other layout as cheaply as its own.
            maker = self._producers.get(value)
            op, inputs = (maker.op, maker.inputs) if maker else (Copy(), (value,))
            self._emit(Node(op, inputs, (result,), maker.layers if maker else ()))
        return self._copies[value, strides]

    def _image(self, value: Value, channels_last: bool) -> Value:
        return self._with_strides(value, dense_strides(value.spec.shape, channels_last))

    def _operand(self, value: Value, channels_last: bool) -> Value:
        """For a convolution, which in inference can read some channels of a wider map."""
        pitch = pitch_of(*value.spec[:2]) if channels_last and not self._trains else None
        sizes = pitch, value.spec.shape[1], value.offset
        is_aligned = pitch and all(size % ALIGNED_CHANNELS == 0 for size in sizes)  # type: ignore[operator]
        return value if is_aligned else self._image(value, channels_last)

    def _as_recorded(self, value: Value, strides: tuple[int, ...]) -> Value:
        if _has(value, strides):
            return value
        return self._with_strides(value, dense_like(value.spec.shape, strides))

    def _emit(self, node: Node, strides: tuple[int, ...] | None = None) -> None:
        """Gives the node's result these strides, or copies it if it must keep its own."""
        self.nodes.append(node)
        if strides is not None and not _has(result := node.result, strides):
            if result in self._pinned:
                node.results = result.like(strides=strides), *node.results[1:]
                self.nodes.append(Node(Copy(), (node.result,), (result,), node.layers))
            else:
                result.spec = result.spec._replace(strides=strides)
        if type(node.op) in (Copy, Fold) and not any(
            value and value.root in self._pinned for value in (*node.inputs, node.result)
        ):
            self._producers[node.result] = node

    def _wants_channels_last(self, *values: Value) -> bool:
        spec = values[0].spec
        if spec.dtype == torch.float64 and spec.device.type == "cuda":
            return False
        return self._converts or any(map(_is_channels_last, values))

    def _conv(self, node: Node, op: Conv) -> None:
        x, weight, bias, scale, residual, mask = node.inputs
        channels_last, shape = self._wants_channels_last(x, weight), node.result.spec.shape
        cast = self._producers.get(x)
        source = cast.inputs[0] if cast and type(cast.op) is Copy else x
        is_image = source.root in self._inputs and x.spec.shape[1] <= _MOST_IMAGE_CHANNELS
        is_image = is_image and len(shape) == 4 and not op.is_transposed
        is_castable = source.spec.dtype in (x.spec.dtype, torch.float32)
        # A weight's gradient would read the image again, and has no such kernels.
        x = (
            source
            if is_image and is_castable and not self._trains
            else self._operand(x, channels_last)
        )
        if residual and residual.spec.shape == shape:
            residual = self._operand(residual, channels_last)
        node.op = op._replace(channels_last=channels_last)
        if op.is_transposed:
            strides = transposed_strides(weight.spec.shape, channels_last)
            weight = self._with_strides(weight, strides)
        else:
            weight = self._image(weight, channels_last)
        node.inputs = x, weight, bias, scale, residual, mask
        self._emit(node, dense_strides(shape, channels_last))

    def _copy(self, node: Node) -> None:
        x, y = node.inputs[0], node.result
        if y in self._pinned:
            return self._emit(node)
        is_cast = x.spec.dtype != y.spec.dtype
        keeps_order = (is_cast or _is_channels_last(x)) and is_dense(*x.spec[:2])
        if not is_cast and x.root not in self._pinned and (keeps_order or _has(x, y.spec.strides)):
            self.renamed[y] = x
        else:
            self._emit(node, x.spec.strides if keeps_order else None)

    def _view(self, node: Node, op: Call) -> None:
        x, views = node.inputs[0], None
        if not _has(x, op.strides[0]) and (views := _try_view(op, x)) is None:
            x = self._as_recorded(x, op.strides[0])
            if not _has(x, op.strides[0]):
                views = _try_view(op, x)
        for position, value in enumerate(node.results):
            if value is not None:
                value.base = x.root
                value.offset = (_start(x) + self._shifts[value]) // value.spec.dtype.itemsize
                if views:
                    view = views[position]
                    value.spec = value.spec._replace(strides=view.stride())
                    value.offset = x.offset + view.storage_offset()
        node.inputs = x, *node.inputs[1:]
        self._emit(node)

    def _call(self, node: Node, op: Call) -> None:
        inputs, y = node.inputs, node.results[0] if node.results else None
        is_free = y is not None and not op.written and y not in self._pinned
        rank = len(y.spec.shape) if y else 0
        is_image = is_free and (rank == 4 or (rank in (3, 5) and not self._trains))
        strides: tuple[int, ...] | None = None
        if y and is_image and rank == 4 and op.name == "convolution":
            channels_last = self._wants_channels_last(*inputs[:2])
            node.inputs = *(self._image(v, channels_last) for v in inputs[:2]), *inputs[2:]
            strides = dense_strides(y.spec.shape, channels_last)
        elif y and is_image and op.name == "pixel_shuffle" and _is_channels_last(inputs[0]):
            strides = dense_strides(y.spec.shape, True)  # PyTorch's gives NCHW on a GPU.
        elif op.name in operators.CONTIGUOUS and not op.written:
            node.inputs = (self._image(inputs[0], False),)
        elif all(map(_has, inputs, op.strides)) or (is_free and op.name in operators.INDIFFERENT):
            pass
        elif y and is_image and op.name in operators.FOLLOWERS:
            strides = dense_strides(y.spec.shape, _is_channels_last(inputs[0]))
        elif y and is_image and op.name == "cat":
            strides = dense_strides(y.spec.shape, any(map(_is_channels_last, inputs)))
        elif operators.is_pointwise(op) or op.name == "copy_":
            whole = [
                v for v in inputs if y and v.spec.shape == y.spec.shape and all(v.spec.strides)
            ]
            if y and is_free and whole:
                leader = max(whole, key=_is_channels_last)
                strides = dense_like(y.spec.shape, leader.spec.strides)
        else:
            node.inputs = tuple(map(self._as_recorded, inputs, op.strides))
        self._emit(node, strides)

    def add(self, node: Node) -> None:
        op, renamed = node.op, self.renamed
        node.replace_inputs(renamed)
        if type(op) is Call:
            (self._view if op.is_view else self._call)(node, op)
        elif type(op) is Conv:
            self._conv(node, op)
        elif type(op) is Copy:
            self._copy(node)
        elif type(op) is MaxPool:
            self._emit(node, dense_strides(node.result.spec.shape, _is_channels_last(*node.inputs)))
        elif type(op) is LayerNorm:
            node.inputs = self._image(node.inputs[0], True), *node.inputs[1:]
            self._emit(node)
        elif type(op) is GroupNorm:
            x, gamma, beta, residual = node.inputs
            x, residual = (value and self._image(value, True) for value in (x, residual))
            node.inputs = x, gamma, beta, residual
            self._emit(node, x.spec.strides)
        elif type(op) is LiveNorm:
            given = NormInputs(*node.inputs)
            channels_last = _is_channels_last(given.x)
            x, residual = (v and self._image(v, channels_last) for v in (given.x, given.residual))
            node.inputs = given._replace(x=x, residual=residual)
            self._emit(node, x.spec.strides)
        elif type(op) is Epilogue:
            x, bias, scale, residual = node.inputs
            strides = dense_like(*x.spec[:2])
            node.inputs = x, bias, scale, residual and self._with_strides(residual, strides)
            self._emit(node, strides)
        else:
            self._emit(node)


def _try_view(op: Call, x: Value) -> list[torch.Tensor] | None:
    args, kwargs = op.bind([torch.empty_strided(*x.spec[:2], dtype=x.spec.dtype, device="meta")])
    try:
        views = op.target(*args, **kwargs)
    except RuntimeError:
        return None
    return [views] if isinstance(views, torch.Tensor) else list(views)


def choose_layouts(graph: Graph, channels_last: bool) -> Graph:
    layouts = _Layouts(graph, channels_last)
    for node in graph.nodes:
        layouts.add(node)
    graph.nodes = layouts.nodes
    graph.outputs = [layouts.renamed.get(value, value) for value in graph.outputs]
    return graph
