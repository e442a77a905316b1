"""Spells group norm, instance norm, global pooling and squeeze-excite with each image's moments.

A convolution's kernel can then sum the moments, and what is left of a norm is elementwise.
In training a norm stays one node until it has been differentiated, and `sums.py` finds the means.
"""

from typing import Any

import torch

from fusedconv.graph import operators, views
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import ALIGNED_CHANNELS, dense_strides, is_dense
from fusedconv.graph.moments import image_table, is_summed_by_us, pixels_of, summing
from fusedconv.graph.ops import Call, Conv, Copy, Excite, GroupNorm, Mean, NormFactors, Pointwise
from fusedconv.graph.values import Value
from fusedconv.passes.lowering import Lowering, Unsupported
from fusedconv.passes.permutes import linear_layer

_FEWEST_PIXELS_TO_POOL = 128  # Below this, PyTorch's one launch beats our two.


def _normalising(
    x: Value, y: Value, groups: int, eps: float, affine: Any, layers: Any
) -> list[Node]:
    moments, scale, shift = summing([x], 2, layers), image_table(x), image_table(x)
    op, operands = NormFactors(pixels_of(x), groups, eps), (shift, x, scale)
    # Said to have been recorded in y's layout, it has y follow x into any other.
    apply = operators.call_of(torch.ops.aten.addcmul.default, (shift, y, scale))
    return [
        moments,
        Node(op, (moments.result, *affine), (scale, shift), layers),
        Node(apply, operands, (y,), layers),
    ]


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._users, self._producers = graph.users(), graph.producers()
        self._pinned = graph.pinned() | graph.tapped_roots()
        self._trains = bool(graph.differentiated)
        self.replaced: dict[Node, list[Node]] = {}
        self.renamed: dict[Any, Value] = {}

    def _is_map(self, x: Value) -> bool:
        shape, ranks = x.spec.shape, (4,) if self._trains else (3, 4, 5)
        is_sized = len(shape) in ranks and x.spec.count > 0 and shape[1] % ALIGNED_CHANNELS == 0
        return is_sized and is_summed_by_us(x) and x.root not in self._pinned

    def _replace_norm(self, node: Node, x: Value, affine: Any, op: GroupNorm) -> None:
        if self._trains:
            self.replaced[node] = [Node(op, (x, *affine, None), (node.result,), node.layers)]
        else:
            self.replaced[node] = _normalising(x, node.result, *op[:2], affine, node.layers)

    def _next(self, value: Value) -> Any:
        """Its only reader, if that has one result."""
        user, *others = self._users[value] or [None]
        is_simple = user and not others and len(user.results) == 1 and not user.has_effect
        return user if is_simple and user.result.root not in self._pinned else None  # type: ignore[union-attr]

    def _made_by(self, value: Any, *names: str) -> Any:
        node = self._producers.get(value)
        return node if node and type(node.op) is Call and node.op.name in names else None

    def _group_norm(self, node: Node, op: Call) -> None:
        x, gamma, beta, *sizes, groups, eps = op.bind(node.inputs)[0]
        if self._is_map(x) and tuple(sizes) == (*x.spec.shape[:2], pixels_of(x)):
            self._replace_norm(node, x, (gamma, beta), GroupNorm(groups, eps))

    def _unrepeated(self, vector: Value | None, channels: int) -> Value | None:
        cast = self._producers.get(vector)  # type: ignore[arg-type]
        repeat = self._made_by(
            cast.inputs[0] if cast and type(cast.op) is Copy else vector, "repeat"
        )
        source = repeat and repeat.inputs[0]
        is_vector = source and source.spec.shape == (channels,) and source.root not in self._pinned
        return source if is_vector else None

    def _instance_norm(self, node: Node, op: Call) -> None:
        """PyTorch runs it as a batch norm of one image that has all the images' channels."""
        flat, gamma, beta, mean, variance, is_training, _, eps = op.bind(node.inputs)[0]
        view = self._made_by(flat, "view")
        if not (view and is_training and mean is variance is None and self._is_map(view.inputs[0])):
            return
        x, y, (images, channels, *sides) = view.inputs[0], node.result, view.inputs[0].spec.shape
        affine = [vector and self._unrepeated(vector, channels) for vector in (gamma, beta)]
        readers = self._users[y]
        back: Any = readers[0] if len(readers) == 1 else None
        if (
            flat.spec.shape == (1, images * channels, *sides)
            and affine.count(None) == (gamma, beta).count(None)
            and back
            and self._made_by(back.result, "view")
            and back.result.spec[::2] == x.spec[::2]
        ):
            # The view after it now shows a value of its own shape, in any layout.
            y.spec, self.renamed[back.result] = back.result.spec, y
            back.op = operators.call_of(torch.ops.aten.alias.default, (y,), is_view=True)
            self._replace_norm(
                node, x, affine, GroupNorm(channels, eps, absorbed=("instance norm",))
            )

    def _reader(self, value: Value, chain: list[Node]) -> tuple[Value, Any]:
        """Looks through reshapes and copies. Returns what the reader reads, and the reader."""
        while node := self._next(value):
            is_reshape = node.is_view and node.op.name in operators.RESHAPES
            if not (is_reshape or type(node.op) is Copy) or node.result.spec[2:] != value.spec[2:]:
                break
            chain.append(node)
            value = node.result
        return value, node

    def _small_layer(self, value: Value, chain: list[Node]) -> tuple[Any, ...] | None:
        """The weight and the bias of the layer that reads a row for each image."""
        images, channels = value.spec.shape[:2]
        value, node = self._reader(value, chain)
        if not node or value.spec.shape[:2] != (images, channels):
            return None
        op = node.op
        if type(op) is Conv and node.inputs[0] is value and not any(node.inputs[3:]):
            _, weight, bias, *_ = node.inputs
            is_bare = op.activation.kind.name == "linear" and op.activation[2:] == (1, None)
            is_single = pixels_of(weight) == pixels_of(node.result) == op.groups == 1
            if not (is_bare and is_single) or any(op.padding) or op.is_transposed:
                return None
        elif (layer := linear_layer(node)) and layer[0] is value:
            chain.append(view := views.permuted(layer[1], (1, 0)))
            weight, bias = view.result, layer[2]
        else:
            return None
        chain.append(node)
        return None if any(v and v.root in self._pinned for v in (weight, bias)) else (weight, bias)

    def _activation(self, chain: list[Node]) -> Pointwise:
        """Extends the chain by all that works on its last result alone."""
        lowering, value = Lowering(), chain[-1].result
        symbol = lowering.read(value)
        while True:
            skipped: list[Node] = []
            operand, node = self._reader(value, skipped)
            is_unary = (
                node and node.inputs == (operand,) and node.result.spec[::2] == operand.spec[::2]
            )
            if not (is_unary and type(node.op) is Call and operators.is_pointwise(node.op)):
                break
            lowering.made[operand] = symbol
            try:
                lowering.add(node)
            except Unsupported:
                break
            chain += [*skipped, node]
            value, symbol = node.result, lowering.made[node.result]
        return Pointwise(lowering.expression(symbol), tuple(lowering.numbers), torch.float32)

    def _excite(self, mean: Node, moments: Value) -> bool:
        operands: list[Any] = []
        chain, activations, x = [mean], [], mean.inputs[0]
        for _ in range(2):
            if (layer := self._small_layer(chain[-1].result, chain)) is None:
                return False
            operands += layer
            activations.append(self._activation(chain))
        gate, dtypes = chain[-1].result, {value.spec.dtype for value in operands[::2]}
        is_table = gate.spec.shape[:2] == x.spec.shape[:2] and pixels_of(gate) == 1
        if not (is_table and is_dense(*gate.spec[:2]) and dtypes == {gate.spec.dtype}):
            return False
        gate.spec = gate.spec._replace(strides=dense_strides(gate.spec.shape, False))
        convolutions = tuple(node.op.layer for node in chain if type(node.op) is Conv)
        op = Excite(pixels_of(x), activations[0], activations[1], convolutions)
        layers = tuple(dict.fromkeys(layer for node in chain for layer in node.layers))
        transposes = [node for node in chain if node.result in operands]
        self.replaced[chain[-1]] = [*transposes, Node(op, (moments, *operands), (gate,), layers)]
        return True

    def _mean(self, node: Node, op: Call) -> None:
        x, *others = operators.arguments_of(op, node.inputs)
        if self._trains or len(others) != 3 or not self._is_map(x):
            return
        if node.result.spec.dtype != x.spec.dtype or x.spec.dtype == torch.float64:
            return
        rank = len(x.spec.shape)
        if rank == 3 or sorted(dim % rank for dim in others[0] or ()) != [*range(2, rank)]:
            return
        moments = summing([x], 1, node.layers)
        if self._excite(node, moments.result) or pixels_of(x) >= _FEWEST_PIXELS_TO_POOL:
            mean = Node(Mean(pixels_of(x)), moments.results, node.results, node.layers)
            self.replaced[node] = [moments, mean]

    def add(self, node: Node) -> None:
        op = node.op
        if (
            type(op) is not Call
            or op.name not in _RULES
            or node.has_effect
            or any(node.results[1:])
        ):
            return
        if node.result and node.result not in self._pinned:
            _RULES[op.name](self, node, op)


_RULES = {
    "native_group_norm": _Rewriter._group_norm,
    **dict.fromkeys(operators.BATCH_NORMS, _Rewriter._instance_norm),
    "mean": _Rewriter._mean,
}


def use_moments(graph: Graph) -> Graph:
    rewriter = _Rewriter(graph)
    for node in graph.nodes:
        rewriter.add(node)
    graph.nodes = [new for node in graph.nodes for new in rewriter.replaced.get(node, [node])]
    for node in graph.nodes if rewriter.renamed else ():
        node.replace_inputs(rewriter.renamed)
    return graph
