"""Rewrites layers over the last dimension of a permuted feature map as layers over its channels.

ConvNeXt permutes a map, and applies a layer norm, linear layers and an activation to it. On the map
itself those are nodes of ours: a linear layer is a 1x1 convolution, and the permutes are gone.
"""

from typing import Any

import torch

from fusedconv.graph import operators, views
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import dense_strides
from fusedconv.graph.moments import is_summed_by_us
from fusedconv.graph.ops import Call, Conv, Copy, LayerNorm
from fusedconv.graph.values import TensorSpec, Value

_CHANNELS_LAST, _CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
# In float32 PyTorch lets a convolution use TF32, but not a linear layer.
_HALVES = (torch.float16, torch.bfloat16)


def linear_layer(node: Node) -> tuple[Value, Value, Value | None] | None:
    """The input, the weight as (inputs, outputs) and the bias, if the node is one."""
    op = node.op
    if type(op) is not Call or op.name not in ("mm", "addmm") or not node.result:
        return None
    absent: list[Any] = [None] * (op.name == "mm")
    bias, x, weight, *factors = absent + operators.arguments_of(op, node.inputs)
    inputs, outputs = weight.spec.shape
    is_plain = set(factors) <= {1} and (bias is None or bias.spec.shape == (outputs,))
    return (x, weight, bias) if is_plain and weight.spec.strides == (1, inputs) else None


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._pinned = graph.pinned() | graph.tapped_roots()
        self._reshapes = operators.RESHAPES - ({"detach"} if graph.differentiated else set())
        self._maps: dict[Value, Value] = {}  # For a value that lists each pixel's channels in turn.
        self._returned: dict[Any, Value] = {}  # For one that has been permuted back.
        self.nodes: list[Node] = []

    def _emit(self, node: Node) -> Value:
        self.nodes.append(node)
        return node.result

    def _follow_view(self, node: Node, op: Call) -> None:
        x, y = node.inputs[0], node.result
        order = [dim % 4 for dim in op.args[1]] if op.name == "permute" else None
        if order == _CHANNELS_LAST and y.spec.dtype.is_floating_point:
            self._maps[y] = self._returned.get(x, x)
        elif (twin := self._maps.get(x)) and y.spec.dtype == x.spec.dtype:
            if order == _CHANNELS_FIRST and y.spec.shape == twin.spec.shape:
                self._returned[y] = twin
            elif op.name in self._reshapes and y.spec.shape[-1:] == x.spec.shape[-1:]:
                self._maps[y] = twin

    def _as_operand(self, value: Value, like: Value) -> Value | None:
        shape, channels = value.spec.shape, like.spec.shape[1]
        if twin := self._maps.get(value):
            return twin if twin.spec.shape == like.spec.shape else None
        if value.spec.count == 1 and len(shape) <= 4:
            return value
        if shape[-1] == value.spec.count == channels and views.is_contiguous(value):
            return self._emit(views.reshaped(value, (channels, 1, 1)))
        return None

    def _on_map(self, node: Node, x: Value) -> tuple[Any, tuple[Any, ...]] | None:
        """The same work on the map of `x`, which is one of the node's inputs."""
        op, twin = node.op, self._maps[x]
        if type(op) is Copy:
            return op, (twin,)
        if type(op) is not Call or op.written or node.has_effect or any(node.results[1:]):
            return None
        if (layer := linear_layer(node)) and layer[0] is x and x.spec.dtype in _HALVES:
            weight = self._emit(views.permuted(layer[1], (1, 0)))
            weight = self._emit(views.reshaped(weight, (*weight.spec.shape, 1, 1)))
            conv = Conv((1, 1), (0, 0), (1, 1), 1, node.layers[0] if node.layers else None)
            return conv, (twin, weight, layer[2], None, None, None)
        if op.name == "native_layer_norm" and is_summed_by_us(x):
            given, shape, gamma, beta, eps = op.bind(node.inputs)[0]
            is_over_channels = given is x and len(shape) == 1
            return (LayerNorm(eps), (twin, gamma, beta)) if is_over_channels else None
        if operators.is_pointwise(op) and x.spec.shape == node.result.spec.shape:
            mapped = (v for v in node.inputs if v in self._maps)
            operands = [self._as_operand(value, twin) for value in node.inputs]
            if all(operands) and all(value.spec.shape == x.spec.shape for value in mapped):
                return op._replace(strides=tuple(v.spec.strides for v in operands)), tuple(operands)  # type: ignore[union-attr]
        return None

    def _replace(self, node: Node, x: Value) -> bool:
        if (found := self._on_map(node, x)) is None:
            return False
        y, (images, _, *sides) = node.result, self._maps[x].spec.shape
        shape = images, y.spec.shape[-1], *sides
        twin = Value(TensorSpec(shape, dense_strides(shape, True), *y.spec[2:]))
        self._maps[y] = self._emit(Node(*found, (twin,), node.layers, node.may_narrow))
        # For any reader that is not rewritten. The copy is dropped if the map is channels-last.
        pixels = self._emit(views.permuted(twin, _CHANNELS_LAST))
        self._emit(Node(Copy(), (self._emit(views.reshaped(pixels, y.spec.shape)),), (y,)))
        return True

    def add(self, node: Node) -> None:
        values = [value for value in (*node.inputs, *node.results) if value]
        is_free = all(value.root not in self._pinned and value.spec.count for value in values)
        if is_free and node.results and node.result:
            if node.is_view:
                self._follow_view(node, node.op)  # type: ignore[arg-type]
            elif (x := next(filter(self._maps.get, node.inputs), None)) and self._replace(node, x):
                return
        if not node.is_view and self._returned:
            node.replace_inputs(self._returned)
        self.nodes.append(node)


def remove_permutes(graph: Graph) -> Graph:
    if any(node.is_view and node.op.name == "permute" for node in graph.nodes):  # type: ignore[union-attr]
        rewriter = _Rewriter(graph)
        for node in graph.nodes:
            rewriter.add(node)
        graph.nodes = rewriter.nodes
    return graph
