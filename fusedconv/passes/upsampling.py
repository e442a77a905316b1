"""Has a convolution after a nearest upsampling by 2 read the small map, as a transposed one.

Taps that would read copies of one pixel are summed beforehand. A 3x3 layer then does four products
for each pixel instead of nine, and the large map is never written.
"""

from collections.abc import Callable

from fusedconv.graph import operators
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import transposed_strides
from fusedconv.graph.ops import FOLD_TERM, Call, Conv, Fold
from fusedconv.graph.values import Value

# Says whether the first convolution beats the second.
IsFaster = Callable[[Node, Node], bool]
# Takes a weight, gamma, variance and eps. Says whether four such values sum within float16.
MaySum = Callable[[Value, Value | None, Value | None, float], bool]


def _doubles(node: Node) -> bool:
    op = node.op
    if type(op) is not Call or op.name not in ("upsample_nearest2d", "_upsample_nearest_exact2d"):
        return False
    x, size, *factors = operators.arguments_of(op, node.inputs)
    return list(size) == [2 * side for side in x.spec.shape[2:]] and set(factors) <= {None, 2}


def _has_transposed_form(conv: Node, op: Conv) -> bool:
    window = conv.inputs[1].spec.shape[2:]
    return (
        op.channels_last
        and {*op.stride, *op.dilation, op.groups} == {1}
        and not (op.is_transposed or op.padding_after or conv.inputs[5])
        and all(padding < side for padding, side in zip(op.padding, window, strict=True))
    )


def _transposed(conv: Node, op: Conv, x: Value) -> Node:
    filters, channels, *window = (weight := conv.inputs[1]).spec.shape
    shape = filters, channels, *(side + 1 for side in window)
    spread = weight.spec._replace(shape=shape, strides=transposed_strides(shape, True))
    padding = tuple(side - 1 - own for side, own in zip(window, op.padding, strict=True))
    op = op._replace(stride=(2, 2), padding=padding, is_transposed=True, from_end=False)
    op = op._replace(absorbed=("upsampling", *op.absorbed))
    return Node(op, (x, Value(spread), *conv.inputs[2:]), conv.results, conv.layers)


def absorb_upsampling(graph: Graph, may_sum: MaySum, is_faster: IsFaster) -> Graph:
    """For inference, once the weights' folds have left the call."""
    doublings = [node for node in graph.nodes if _doubles(node)]
    if not doublings:
        return graph
    users, pinned, replaced = graph.users(), graph.pinned(), dict[Node, Node | None]()
    folds = {node.result: node for node in graph.folds}
    for node in doublings:
        x, (conv, *others) = node.inputs[0], users[node.result]
        if (
            others
            or not conv
            or type(op := conv.op) is not Conv
            or conv.inputs[0] is not node.result
        ):
            continue
        weight = conv.inputs[1]
        if not (_has_transposed_form(conv, op) and pinned.isdisjoint((x.root, weight.root))):
            continue
        fold = folds.get(weight) or Node(Fold(), (weight, *[None] * (FOLD_TERM - 1)), ())
        (source, _, gamma, variance, _), twin = fold.inputs, _transposed(conv, op, x)
        assert type(fold.op) is Fold
        if may_sum(source, gamma, variance, fold.op.eps[0]) and is_faster(twin, conv):
            graph.folds.append(Node(fold.op._replace(spreads=True), fold.inputs, twin.inputs[1:2]))
            twin.layers = tuple(dict.fromkeys((*node.layers, *conv.layers)))
            replaced |= {node: None, conv: twin}
    graph.nodes = [new for node in graph.nodes if (new := replaced.get(node, node))]
    users = graph.users()
    graph.folds = [node for node in graph.folds if users[node.result]]
    return graph
