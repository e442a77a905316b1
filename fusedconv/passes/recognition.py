"""Replaces the recorded operators that the later passes understand with our own kinds of node."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fusedconv.activations import Activation
from fusedconv.graph import operators, views
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import dense_like, same_order
from fusedconv.graph.ops import Call, Conv, Copy, LiveNorm, MaxPool, Norm, NormInputs, Pair, Window
from fusedconv.graph.values import Value

_RECOGNISED = {
    "add",
    "mul",
    "convolution",
    "conv_bias_act",
    "max_pool2d_with_indices",
    *operators.BATCH_NORMS,
}


def _pair(values: Sequence[int]) -> Pair:
    return values[0], values[-1]


def _is_feature_map(value: Value) -> bool:
    return len(value.spec.shape) > 1 and value.spec.dtype.is_floating_point and value.spec.count > 0


class _Recogniser:
    def __init__(self, graph: Graph) -> None:
        self._producers, self._pinned = graph.producers(), graph.pinned()
        self._weights, self._from_inputs = set(graph.weights), set(graph.inputs)
        self._has_gradients = bool(graph.differentiated)
        for node in graph.nodes:
            if not self._from_inputs.isdisjoint(node.inputs):
                self._from_inputs.update(filter(None, node.results))

    def _source(self, value: Value) -> Value:
        """Looks through casts and views, which keep the order of one value for each channel."""
        while (node := self._producers.get(value)) and value.root not in self._pinned:
            is_same = node.is_view or type(node.op) is Copy
            if self._has_gradients and type(node.op) is Call and node.op.name == "detach":
                break
            is_whole = node.inputs and node.inputs[0].spec.count == value.spec.count
            if not (is_same and is_whole and node.inputs[0].spec.dtype.is_floating_point):
                break
            if not value.spec.dtype.is_floating_point or 0 in value.spec.strides:
                break
            value = node.inputs[0]
        return value

    def _vector(self, value: Any, x: Value) -> Value | None:
        """The weight behind `value`, if it has one number for each channel of `x`."""
        if type(value) is not Value or (weight := self._source(value)) not in self._weights:
            return None
        spec, channels = weight.spec, x.spec.shape[1]
        is_vector = spec.count == channels == max(spec.shape, default=0)
        return weight if is_vector and spec.device == x.spec.device else None

    def _operands(self, value: Any, name: str) -> Iterator[list[Any]]:
        """The arguments of the call that makes `value`, in each order that means the same."""
        node = self._producers.get(self._source(value)) if type(value) is Value else None
        op = node and node.op
        if node and type(op) is Call and op.name == name and node.result not in self._pinned:
            args, keywords = op.bind(node.inputs)
            if len(args) == (1 if name == "rsqrt" else 2) and keywords.get("alpha", 1) == 1:
                yield args
                if name in ("add", "mul"):
                    yield args[::-1]

    def _spelled_out_norm(self, node: Node) -> tuple[float, list[Any]] | None:
        """x * s + (beta - mean * s), where s = gamma * rsqrt(variance + eps)."""
        matches = (
            (x, scale, shift, eps, [mean, gamma, variance, beta])
            for scaled, shift in self._operands(node.result, "add")
            for beta, product in self._operands(shift, "sub")
            for x, scale in self._operands(scaled, "mul")
            if scaled in self._producers and self._source(scaled) is scaled
            for mean, factor in self._operands(product, "mul")
            if type(scale) is type(factor) is Value and self._source(factor) is self._source(scale)
            for gamma, inverse in self._operands(scale, "mul")
            for (widened,) in self._operands(inverse, "rsqrt")
            for variance, eps in self._operands(widened, "add")
        )
        for x, scale, shift, eps, vectors in matches:
            if type(eps) in (int, float) and _scales_channels(scale, x, node):
                # Vectors of other shapes would have broadcast to more than one value a channel.
                weights = [self._vector(vector, x) for vector in vectors]
                if all(weights) and _scales_channels(shift, x, node) and x.root not in self._pinned:
                    return eps, [x, *weights]
        return None

    def _norm(self, node: Node, op: Call) -> tuple[float, list[Any]] | None:
        if op.name in ("add", "mul") and node.result not in self._from_inputs:
            return None  # It may be a part of a norm's own formula.
        if op.name == "add":
            return self._spelled_out_norm(node)
        if op.name == "mul":
            for x, scale in self._operands(node.result, "mul"):
                if _scales_channels(scale, x, node) and (gamma := self._vector(scale, x)):
                    return 0.0, [x, None, gamma, None, None]
            return None
        x, gamma, beta, mean, variance, is_training, _, eps = op.bind(node.inputs)[0]
        vectors = mean, gamma, variance, beta
        if is_training or any(node.results[1:]) or not _is_feature_map(x):
            return None
        weights = [self._vector(vector, x) for vector in vectors]
        return (eps, [x, *weights]) if weights.count(None) == vectors.count(None) else None

    def _live_norm(self, node: Node, op: Call) -> None:
        x, gamma, beta, mean, variance, is_training, momentum, eps = op.bind(node.inputs)[0]
        shape, _, dtype, device = x.spec
        vector = shape[1:2], (1,), torch.promote_types(dtype, torch.float32), device
        vectors = [value for value in (gamma, beta, mean, variance) if value]
        if (
            is_training
            and not any(node.results[1:])
            and len(shape) == 4
            and shape[1] < x.spec.count
            and shape[0] > 1 - (x.base is None)  # Instance norm views its batch as one image.
            and (mean is None) == (variance is None)
            and all(value in self._weights and value.spec == vector for value in vectors)
        ):
            node.op, node.results = LiveNorm(momentum, eps), (node.result, None, None)
            node.inputs = NormInputs(x, gamma, beta, mean, variance)

    def _before_cast(self, value: Value) -> Value:
        node = self._producers.get(value)
        is_cast = node and type(node.op) is Copy and node.inputs[0].spec.dtype.is_floating_point
        is_free = is_cast and self._pinned.isdisjoint((value, node.inputs[0].root))  # type: ignore[union-attr]
        return node.inputs[0] if is_free else value  # type: ignore[union-attr]

    def _padding(self, x: Value) -> tuple[Value, list[int], list[int]] | None:
        """What `x` is with zeros around it, and how many come before and after on each side."""
        node, sides = self._producers.get(self._before_cast(x)), len(x.spec.shape) - 2
        if not (node and type(node.op) is Call and node.op.name == "constant_pad_nd"):
            return None
        source, amounts, value = operators.arguments_of(node.op, node.inputs)
        amounts = [*amounts, *[0] * (2 * sides - len(amounts))]
        before, after = amounts[: 2 * sides : 2][::-1], amounts[1 : 2 * sides : 2][::-1]
        is_plain = value == 0 and min(amounts) >= 0 and not any(amounts[2 * sides :])
        is_free = source.spec.count and self._pinned.isdisjoint((source.root, node.result))
        may_be_uneven = before == after or not self._has_gradients
        return (source, before, after) if is_plain and is_free and may_be_uneven else None

    def _convolution(self, node: Node, op: Call) -> Iterator[Node]:
        x, weight, bias, *geometry, is_transposed, _, groups = op.bind(node.inputs)[0]
        sides = len(x.spec.shape) - 2
        is_trainable = sides == 2 and not is_transposed
        if (
            not x.spec.count
            or (is_transposed and groups > 1)
            or (self._has_gradients and not is_trainable)
        ):
            return
        stride, padding, dilation = (tuple(each * (sides // len(each))) for each in geometry)
        conv = Conv(stride, padding, dilation, groups, node.layers[0] if node.layers else None)
        if is_transposed:
            if any(extra >= step for extra, step in zip(op.args[7], stride, strict=False)):
                return  # It would be the data gradient of no convolution.
            yield (view := views.permuted(self._before_cast(weight), (1, 0, *range(2, 2 + sides))))
            yield from (cast := _cast_like(view.result, weight))
            conv, weight = conv._replace(is_transposed=True), (*cast, view)[0].result
        elif found := self._padding(x):
            before, after = (tuple(map(sum, zip(padding, each, strict=True))) for each in found[1:])
            yield from (cast := _cast_like(found[0], x))
            conv = conv._replace(padding=before, padding_after=None if before == after else after)
            x = cast[0].result if cast else found[0]
        node.op, node.inputs = conv, (x, weight, bias, None, None, None)

    def replace(self, node: Node, op: Call) -> Iterator[Node]:
        """Changes `node`, and yields any that must come before it."""
        name, x, y = op.name, node.inputs[0], node.result
        layer = node.layers[0] if node.layers else None
        if operators.is_copy(op, node.inputs, node.results):
            node.op = Copy()
        elif _is_times_one(op) and x.spec == y.spec and not self._has_gradients:
            node.op = Copy()  # Diffusers' blocks end with one.
        elif name == "as_strided":
            # PyTorch's global pooling ends with one. As an alias it does not pin its input.
            is_same = x.spec.shape == y.spec.shape and same_order(
                x.spec.shape, x.spec.strides, y.spec.strides
            )
            if is_same and x.offset == y.offset and not self._has_gradients:
                node.op = operators.call_of(torch.ops.aten.alias.default, (x,), is_view=True)
                y.spec = x.spec
        elif name not in _RECOGNISED or not _is_feature_map(y):
            return
        elif name in ("add", "mul", *operators.BATCH_NORMS):
            if norm := self._norm(node, op):
                eps, (x, *vectors) = norm
                if x.spec.dtype != y.spec.dtype:
                    wide = Value(y.spec)
                    yield Node(Copy(), (x,), (wide,), node.layers, node.may_narrow)
                    x = wide
                node.op, node.inputs, node.results = Norm(eps), (x, *vectors), (y,)
            elif name in operators.BATCH_NORMS:
                self._live_norm(node, op)
        elif name == "convolution":
            yield from self._convolution(node, op)
        elif len(y.spec.shape) != 4:
            return
        elif name == "conv_bias_act":
            args = op.bind(node.inputs)[0]
            stride, padding, dilation = map(_pair, args[6:9])
            node.op = Conv(stride, padding, dilation, args[9], layer, Activation(*args[10:]))
            node.inputs = tuple(args[:6])
        elif name == "max_pool2d_with_indices" and node.results[1] is None:
            kernel, stride, padding, dilation, ceil = (*op.args, *_POOL[len(op.args) :])[1:]
            if _pair(dilation) == (1, 1) and max(kernel) < 2**15:
                window = Window(_pair(kernel), _pair(stride or kernel), _pair(padding), ceil)
                node.op, node.results = MaxPool(window), (y,)


_POOL: Any = (None, None, [], [0], [1], False)  # The defaults of max_pool2d_with_indices.


def _is_times_one(op: Call) -> bool:
    return op.name in ("mul", "div") and op.args[1:] == (1,) and not op.kwargs


def _cast_like(value: Value, like: Value) -> list[Node]:
    if value.spec.dtype == like.spec.dtype:
        return []
    result = value.like(dtype=like.spec.dtype, strides=dense_like(*value.spec[:2]))
    return [Node(Copy(), (value,), (result,))]


def _scales_channels(vector: Any, x: Any, node: Node) -> bool:
    if type(vector) is not Value or type(x) is not Value or not _is_feature_map(x):
        return False
    shape = x.spec.shape
    padded = (1,) * (len(shape) - len(vector.spec.shape)) + vector.spec.shape
    return padded == (1, shape[1], *[1] * (len(shape) - 2)) and shape == node.result.spec.shape


def recognise(graph: Graph) -> Graph:
    recogniser = _Recogniser(graph)
    nodes: list[Node] = []
    for node in graph.nodes:
        if type(node.op) is Call and node.inputs and node.results and node.result:
            nodes += recogniser.replace(node, node.op)
        nodes.append(node)
    graph.nodes = nodes
    return graph
