"""Keeps feature maps in the half dtype where autocast widens them only to narrow them again.

Upsampling and layer norm, for instance, then read and write half, as in `model.half()`. Their
arithmetic stays float32. What the model itself casts, and what only leads to an output, stays wide,
apart from what will be fused with a norm.
"""

import torch

from fusedconv.graph import operators
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.ops import Call, Copy, MaxPool, Norm
from fusedconv.graph.values import Value

_HALVES = (torch.float16, torch.bfloat16)
_NORMS = ("native_layer_norm", "native_group_norm")
_KEEP_MAGNITUDES = operators.UPSAMPLINGS | {
    *("add", "sub", "mul", "div", "cat", "mean", "avg_pool2d", "_adaptive_avg_pool2d"),
    *("constant_pad_nd", "pixel_shuffle", "upsample_nearest3d", "upsample_trilinear3d", *_NORMS),
}


def _may_narrow(node: Node) -> bool:
    op, result = node.op, node.results[0] if node.results else None
    if node.is_view:
        dtype = node.inputs[0].spec.dtype
        return all(value is None or value.spec.dtype == dtype for value in node.results)
    if not (node.may_narrow and result and result.spec.dtype == torch.float32):
        return False
    if type(op) is Call:
        # A quotient of two maps may need float32's range.
        is_safe = op.name != "div" or len(node.inputs) == 1
        is_known = op.name in _KEEP_MAGNITUDES or operators.activation_of(op) is not None
        return is_known and is_safe and not any(node.results[1:]) and "dtype" not in op.kwargs
    return type(op) in (Copy, Norm, MaxPool)


def _ends_of_blocks(graph: Graph) -> set[Value]:
    """The add and the activation after a norm, which round once if they join its convolution."""
    norms = {node.result for node in graph.nodes if type(node.op) is Norm}
    adds, activations = set[Value](), set[Value]()
    for node in graph.nodes:
        if type(node.op) is Call and node.op.name == "add" and not norms.isdisjoint(node.inputs):
            adds.add(node.result)
        elif operators.activation_of(node.op) and (
            node.inputs[0] in norms or node.inputs[0] in adds
        ):
            activations.add(node.result)
    return adds | activations


def _headed_for_half(graph: Graph) -> set[Value]:
    found = _ends_of_blocks(graph)
    for node in reversed(graph.nodes):
        if type(node.op) is Norm or (type(node.op) is Copy and node.result.spec.dtype in _HALVES):
            found.update(node.results, node.inputs[:1])
        elif not found.isdisjoint(node.results) and _may_narrow(node):
            found.update(node.inputs)
    return found


def _scaled_sums(graph: Graph) -> set[Value]:
    """Where a block in training adds a branch that it scales by a weight, as ConvNeXt's do.

    Such a scale starts so small that a sum in half precision would lose the branch.
    """
    weights, scaled, sums = set(graph.weights), set[Value](), set[Value]()
    for node in graph.nodes if graph.differentiated else ():
        name = node.op.name if type(node.op) is Call else None
        roots = {value.root for value in node.inputs if value}
        is_bare_scale = type(node.op) is Norm and node.inputs[3] is None
        if is_bare_scale or (name == "mul" and roots & weights):
            scaled.add(node.result)
        elif name == "add" and roots & scaled and not roots & weights:
            sums.add(node.result)
    return sums


def narrow(graph: Graph) -> Graph:
    wanted = _headed_for_half(graph) - _scaled_sums(graph)
    pinned, weights = graph.pinned(), set(graph.weights)
    halves: dict[Value, Value] = {}  # For a float32 value, its twin.
    nodes: list[Node] = []

    def cast(value: Value, dtype: torch.dtype) -> Value:
        nodes.append(Node(Copy(), (value,), (value.like(dtype=dtype),)))
        return nodes[-1].result

    for node in graph.nodes:
        op = node.op
        maps = [v for v in node.inputs if v and v.root not in weights]
        if type(op) is Copy and node.inputs[0] in halves:
            node.inputs = (halves[node.inputs[0]],)
        sources = [halves.get(value, value) for value in maps]
        if (
            not sources
            or (dtype := sources[0].spec.dtype) not in _HALVES
            or wanted.isdisjoint(node.results)
            or any(value.spec.dtype != dtype for value in sources)
            or any(value and value.root in pinned for value in (*maps, *node.results))
            or not _may_narrow(node)
        ):
            nodes.append(node)
        elif type(op) is Copy:
            halves[node.result] = sources[0]
            nodes.append(node)
        elif node.is_view:
            if maps[0] in halves:
                twins = [
                    v and Value(v.spec._replace(dtype=dtype), sources[0].root, v.offset)
                    for v in node.results
                ]
                halves |= {v: twin for v, twin in zip(node.results, twins, strict=True) if v}
                nodes.append(Node(op, (sources[0],), tuple(twins), node.layers))
            nodes.append(node)
        else:
            inputs = [halves.get(value, value) for value in node.inputs]
            if type(op) is Call and not operators.is_pointwise(op):
                inputs = [v if v.spec.dtype == dtype else cast(v, dtype) for v in inputs]
            halves[node.result] = twin = node.result.like(dtype=dtype)
            nodes.append(Node(op, tuple(inputs), (twin, *node.results[1:]), node.layers))
            nodes.append(Node(Copy(), (twin,), (node.result,), node.layers))
    graph.nodes = nodes
    return graph
