"""Takes the casts and folds of weights out of the call, to be redone only when a weight changes."""

import torch

from fusedconv.graph.graph import Graph
from fusedconv.graph.ops import FOLD_TERM, Copy, Fold
from fusedconv.graph.values import Value

MOST_DIMENSIONS = 5
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def hoist_folds(graph: Graph) -> Graph:
    pinned, device, kept = graph.pinned(), graph.device, []

    def suits(value: Value) -> bool:
        shape, _, dtype, place = value.spec
        is_float = dtype in _FLOATS and dtype == value.root.spec.dtype
        return is_float and place == device and len(shape) <= MOST_DIMENSIONS and 0 not in shape

    weights = set(graph.weights)
    for node in graph.nodes:
        if (
            type(node.op) in (Copy, Fold)
            and node.result not in pinned
            and suits(node.result)
            and all(value.root in weights and suits(value) for value in node.inputs if value)
        ):
            if type(node.op) is Copy:
                node.op, node.inputs = Fold(), (node.inputs[0], *[None] * (FOLD_TERM - 1))
            graph.folds.append(node)
        else:
            kept.append(node)
    graph.nodes = kept
    return graph
