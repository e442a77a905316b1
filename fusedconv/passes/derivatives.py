"""The derivative of each kind of node. One without a rule here is differentiated by PyTorch.

A rule may give the forward node more results, for it to save: slopes, statistics or taps.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from fusedconv.activations import IDENTITY, RELU, Activation
from fusedconv.graph import operators, ops, views
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import dense_spec, dense_strides, same_order
from fusedconv.graph.moments import layer_norm_sums, table
from fusedconv.graph.values import TensorSpec, Value
from fusedconv.passes.norms import group_norm_gradient
from fusedconv.passes.statistics import statistics_of

# Takes a node, whether each input needs a gradient, and the gradients of its results. Returns a
# graph of both passes, with the node's results and the inputs' gradients in it. See
# `capture.derivative`.
Record = Callable[[Node, Sequence[bool], Sequence[Any]], tuple[Graph, list[Any], list[Any]]]
Gradients = Sequence[Value | None]
_MOST_TAPS = 256  # A maximum's place in its window is saved in one byte.


def _saved(node: Node, position: int, spec: TensorSpec) -> Value:
    results: list[Any] = [*node.results, *[None] * (position + 1 - len(node.results))]
    results[position] = results[position] or Value(spec)
    node.results = tuple(results)
    return results[position]


def _slopes(node: Node, position: int, activation: Activation) -> Value:
    y = node.result.spec
    size = ops.slopes_size(y.count, y.dtype, activation)
    return _saved(node, position, TensorSpec((size,), (1,), torch.uint8, y.device))


class Derivation:
    """Writes backward nodes. `gradients` has the sum so far for each value that is `active`."""

    def __init__(
        self,
        active: Container[Value],
        read_once: Container[Value],
        gradients: dict[Value, Value],
        record: Record,
    ) -> None:
        self._active, self.gradients, self._record = active, gradients, record
        self._read_once = read_once
        self.nodes: list[Node] = []
        self._layers: tuple[str, ...] = ()
        # For a value that only a max pool reads, that node and its result's gradient.
        self._pools: dict[Value, tuple[Node, Value]] = {}

    def emit(self, op: ops.Op, inputs: tuple[Any, ...], *results: Value | None) -> Any:
        self.nodes.append(Node(op, inputs, results, self._layers))
        return results[0] if len(results) == 1 else results

    def conformed(self, value: Value, spec: TensorSpec) -> Value:
        own = value.spec
        is_alike = own.dtype == spec.dtype and same_order(own.shape, own.strides, spec.strides)
        is_alike = is_alike and own.device == spec.device
        return value if is_alike else self.emit(ops.Copy(), (value,), Value(spec))

    def _as_term(self, value: Value, spec: TensorSpec) -> Value:
        """A broadcast one is read as it is, and never written out."""
        is_broadcast = 0 in value.spec.strides and value.spec[2:] == spec[2:]
        return value if is_broadcast else self.conformed(value, spec)

    def add(self, value: Value, gradient: Value) -> None:
        if (earlier := self.gradients.get(value)) is not None:
            spec = dense_spec(value.spec)
            terms = tuple(self._as_term(each, spec) for each in (earlier, gradient))
            op = operators.call_of(torch.ops.aten.add.Tensor, terms)
            gradient = self.emit(op, terms, Value(spec))
        self.gradients[value] = gradient

    def differentiate(self, node: Node) -> None:
        incoming = [self.gradients.pop(value, None) for value in node.results]
        if not any(incoming):
            return
        self._layers, needs = node.layers, [value in self._active for value in node.inputs]
        rule = _RULES.get(type(node.op))
        found = rule(self, node, node.op, incoming[0], needs) if rule else None
        found = self._by_pytorch(node, incoming, needs) if found is None else found
        for value, gradient, is_needed in zip(node.inputs, found, needs, strict=False):
            if is_needed and gradient is not None:
                self.add(value, gradient)

    def _like_result(self, node: Node, dy: Value) -> Value:
        return self.conformed(dy, dense_spec(node.result.spec))

    def _copy(self, node: Node, op: ops.Copy, dy: Value, needs: list[bool]) -> Gradients:
        return (self.conformed(dy, dense_spec(node.inputs[0].spec)),)

    def _fold(self, node: Node, op: ops.Fold, dy: Value, needs: list[bool]) -> Gradients | None:
        if any(needs[1:]):
            return None
        source, _, gamma, variance, _ = node.inputs
        scaling = dy, None, gamma, variance, None
        return (self.emit(ops.Fold(op.eps), scaling, Value(dense_spec(source.spec))),)

    def _before_epilogue(
        self, node: Node, dy: Value, activation: Activation, operands: tuple[Any, ...]
    ) -> tuple[Value, Value, Value]:
        """The gradients of the sum, the bias and the residual. The activation is a ReLU or none."""
        bias, scale, mask = operands
        dy, gate = self._like_result(node, dy), node.result if activation == RELU else None
        if gate and not (mask or scale) and (pool := self._pools.get(gate)):
            # A maximum is positive where its source is, so the ReLU's result need not be saved.
            pooled, gradient = pool
            dpooled, dsums, _ = self._before_epilogue(pooled, gradient, RELU, operands)
            (unpooled,) = self._max_pool(pooled, pooled.op, dpooled, [True])  # type: ignore[arg-type]
            return unpooled, dsums, unpooled  # type: ignore[return-value]
        dsum = dy.like() if gate or mask or scale else None
        dbias = table(bias.spec.shape, dy) if bias in self._active else None
        dresidual = dy.like() if scale else None
        if dsum or dbias:
            self.emit(ops.EpilogueGrad(), (dy, gate, mask, scale), dsum, dbias, dresidual)
        return dsum or dy, dbias, dresidual or dsum or dy  # type: ignore[return-value]

    def _conv(self, node: Node, op: ops.Conv, dy: Value, needs: list[bool]) -> Gradients | None:
        x, weight, bias, scale, residual, mask = node.inputs
        y = node.result.spec
        if needs[3] or needs[5] or (needs[4] and residual.spec.shape != y.shape):
            return None
        dsum, dbias, dresidual = self._before_epilogue(node, dy, op.activation, (bias, scale, mask))
        dx, dweight = (
            Value(y._replace(shape=shape, strides=dense_strides(shape, op.channels_last)))
            for shape in (x.spec.shape, weight.spec.shape)
        )
        bare = op._replace(activation=IDENTITY, absorbed=())
        # The weight's comes first, so that the next layer finds the other one in L2.
        self.emit(ops.WeightGrad(bare), (x, dsum), dweight)
        self.emit(ops.DataGrad(bare), (dsum, weight, None, None), dx)
        return dx, dweight, dbias, None, dresidual

    def _epilogue(
        self, node: Node, op: ops.Epilogue, dy: Value, needs: list[bool]
    ) -> Gradients | None:
        x, bias, scale, residual = node.inputs
        if not (bias or scale or residual):
            saved = x if op.activation.kind.smooth else _slopes(node, 1, op.activation)
            dy = self._like_result(node, dy)
            return self.emit(ops.ActivationGrad(op.activation), (dy, saved), dy.like(), None)
        if needs[2]:
            return None
        dx, dbias, dresidual = self._before_epilogue(node, dy, op.activation, (bias, scale, None))
        return dx, dbias, None, dresidual

    def _live_norm(self, node: Node, op: ops.LiveNorm, dy: Value, needs: list[bool]) -> Gradients:
        given, activation = ops.NormInputs(*node.inputs), op.activation
        is_implied = activation == IDENTITY or activation.kind.smooth
        is_implied = is_implied or (activation == RELU and not given.residual)
        saved = statistics_of(node), None if is_implied else _slopes(node, 2, activation)
        dy, x = self._like_result(node, dy), given.x
        vectors = (table(x.spec.shape[1:2], x) for _ in range(2))
        results = x.like(), *vectors, None if activation == IDENTITY else x.like()
        *found, dresidual = self.emit(ops.NormGrad(activation), (dy, x, *saved, None), *results)
        return ops.NormInputs(found[0], found[1], found[2], None, None, residual=dresidual or dy)

    def _group_norm(self, node: Node, op: ops.GroupNorm, dy: Value, needs: list[bool]) -> Gradients:
        nodes, gradients = group_norm_gradient(node, self._like_result(node, dy))
        self.nodes += nodes
        return gradients

    def _layer_norm(self, node: Node, op: ops.LayerNorm, dy: Value, needs: list[bool]) -> Gradients:
        x, gamma, _ = node.inputs
        inputs = self._like_result(node, dy), x, gamma
        dx, parts = self.emit(ops.LayerNormGrad(op.eps), inputs, x.like(), layer_norm_sums(x))
        sums = self.emit(ops.Mean(1), (parts,), table((2, x.spec.shape[1]), x))
        self.nodes += (rows := [views.row(sums, index) for index in range(2)])
        return dx, rows[0].result, rows[1].result

    def _max_pool(self, node: Node, op: ops.MaxPool, dy: Value, needs: list[bool]) -> Gradients:
        x, y, (height, width) = node.inputs[0].spec, node.result.spec, op.window.kernel
        # Our kernels read 16 bytes of a pixel at a time.
        is_ours = (
            x.strides == dense_strides(x.shape, True) and x.shape[1] * x.dtype.itemsize % 16 == 0
        )
        dtype = torch.uint8 if is_ours and height * width <= _MOST_TAPS else torch.int64
        inputs = self._like_result(node, dy), _saved(node, 1, y._replace(dtype=dtype))
        if node.inputs[0] in self._read_once:
            self._pools[node.inputs[0]] = node, dy
        return (self.emit(ops.MaxPoolGrad(op.window), inputs, Value(dense_spec(x))),)

    def _call(self, node: Node, op: ops.Call, dy: Value, needs: list[bool]) -> Gradients | None:
        """A mean's gradient is divided before it is broadcast. PyTorch does that after."""
        if op.name != "mean" or len(arguments := operators.arguments_of(op, node.inputs)) != 4:
            return None
        x, dims = node.inputs[0].spec, arguments[1]
        if not (dims and x.shape and x.count) or x.dtype != dy.spec.dtype:
            return None
        averaged = {dim % len(x.shape) for dim in dims}
        shape = [1 if dim in averaged else size for dim, size in enumerate(x.shape)]
        divide = operators.call_of(torch.ops.aten.div.Scalar, (dy,), x.count // dy.spec.count)
        share = self.emit(divide, (dy,), dy.like(strides=dense_strides(dy.spec.shape, False)))
        self.nodes.append(kept := views.reshaped(share, shape))
        self.nodes.append(views.expanded(kept.result, x.shape))
        return (self.nodes[-1].result,)

    def _by_pytorch(self, node: Node, incoming: list[Any], needs: list[bool]) -> Gradients:
        op = node.op
        if not (type(op) is ops.Call and (op.is_view or operators.is_pointwise(op))):
            # Some of PyTorch's backward passes are wrong for a gradient in another layout.
            pairs = zip(incoming, node.results, strict=True)
            incoming = [dy and self.conformed(dy, dense_spec(y.spec)) for dy, y in pairs]
        graph, results, found = self._record(node, needs, incoming)
        ours = dict(zip(graph.inputs, filter(None, (*node.inputs, *incoming)), strict=True))
        read = {value for each in graph.nodes for value in each.inputs}
        for recorded in graph.nodes:
            if type(op) is ops.Call and not op.is_view and results[0] in recorded.results:
                # The forward pass has these already.
                for position, value in enumerate(results):
                    if value in read:
                        ours[value] = self.conformed(_saved(node, position, value.spec), value.spec)
            else:
                self._splice(recorded, ours)
        return [value and ours[value] for value in found]

    def _splice(self, recorded: Node, ours: dict[Value, Value]) -> None:
        inputs = tuple(ours[value] for value in recorded.inputs)
        if type(recorded.op) is ops.Call and recorded.op.name == "detach":
            ours[recorded.result] = inputs[0]
            return
        for value in filter(None, recorded.results):
            base = value.base and ours[value.base]
            offset = base.offset + value.offset if base else 0
            ours[value] = Value(value.spec, base and base.root, offset)
        op = ops.Copy() if operators.is_copy(recorded.op, inputs, recorded.results) else recorded.op
        self.emit(op, inputs, *(value and ours[value] for value in recorded.results))


_RULES: dict[type, Callable[..., Gradients | None]] = {
    ops.Call: Derivation._call,
    ops.Copy: Derivation._copy,
    ops.Fold: Derivation._fold,
    ops.Conv: Derivation._conv,
    ops.Epilogue: Derivation._epilogue,
    ops.LiveNorm: Derivation._live_norm,
    ops.GroupNorm: Derivation._group_norm,
    ops.LayerNorm: Derivation._layer_norm,
    ops.MaxPool: Derivation._max_pool,
}
