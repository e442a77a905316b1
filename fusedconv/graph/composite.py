"""Makes several nodes one `Composite` node, and takes that apart again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedconv.graph.graph import Node
from fusedconv.graph.ops import Composite, Conv, DataGrad, Moments, Part, Pointwise
from fusedconv.graph.values import Value


class Group(NamedTuple):
    """A node with the neighbours that its kernel could take in, in their order.

    The prologue is elementwise, a layer norm before a 1x1 convolution, or the 1x1 convolution that
    expands a depthwise one's input. `Moments` are the core if only an elementwise node joins them.
    """

    prologue: Node | None
    core: Node
    epilogue: Node | None
    moments: Node | None

    @classmethod
    def alone(cls, node: Node) -> "Group":
        return cls(None, node, None, None)

    @property
    def nodes(self) -> list[Node]:
        return [node for node in self if node]

    @property
    def expansion(self) -> Node | None:
        return self.prologue if self.prologue and type(self.prologue.op) is Conv else None

    @property
    def is_convolution(self) -> bool:
        return type(self.core.op) in (Conv, DataGrad)

    @property
    def sums_batch(self) -> bool:
        return self.moments is not None and self.moments.op == Moments(over_batch=True)

    @property
    def x(self) -> Value:
        """The feature map that it starts from."""
        is_elementwise = self.prologue and type(self.prologue.op) is Pointwise
        return maps_read_by(self[0])[0] if is_elementwise else self.nodes[0].inputs[0]  # type: ignore[arg-type]


def compose(nodes: Sequence[Node], results: Sequence[Value], choice: Any = None) -> Node:
    """`results` are those that other nodes read."""
    made = [value for node in nodes for value in node.results if value]
    read = dict.fromkeys(value for node in nodes for value in node.inputs if value)
    inputs = [value for value in read if value not in made]
    inner = [value for value in made if value not in results]
    numbers: dict[Any, int] = {value: i for i, value in enumerate((*inputs, *results, *inner))}
    parts = tuple(
        Part(node.op, *(tuple(map(numbers.get, values)) for values in (node.inputs, node.results)))
        for node in nodes
    )
    layers = tuple(dict.fromkeys(layer for node in nodes for layer in node.layers))
    op = Composite(parts, tuple(value.spec for value in inner), choice)
    return Node(op, tuple(inputs), tuple(results), layers)


def parts_of(node: Node) -> list[Node]:
    """They read the node's own inputs, and make its own results."""
    assert type(node.op) is Composite
    values: dict[int | None, Value] = dict(
        enumerate((*node.inputs, *node.results, *map(Value, node.op.inner)))
    )
    return [
        Node(op, tuple(map(values.get, inputs)), tuple(map(values.get, results)))
        for op, inputs, results in node.op.parts
    ]


def group_of(nodes: Sequence[Node]) -> Group:
    start = int(type(nodes[0].op) is Pointwise or type(nodes[1].op) is Conv)
    after = {type(node.op): node for node in nodes[start + 1 :]}
    return Group(nodes[0] if start else None, nodes[start], *map(after.get, (Pointwise, Moments)))


def maps_read_by(node: Node) -> list[Value]:
    """The operands of a `Pointwise` node that have a value for each element."""
    assert type(node.op) is Pointwise
    shape, others = node.result.spec.shape, node.op.per_channel | node.op.bits
    return [v for i, v in enumerate(node.inputs) if v.spec.shape == shape and i not in others]
