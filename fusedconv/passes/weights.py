"""Takes the casts and folds of weights out of the call, to be redone only when a weight changes."""

import torch

from fusedconv.graph.graph import Graph
from fusedconv.graph.ops import FOLD_TERM, Copy, Fold

MOST_DIMENSIONS = 5
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def hoist_folds(graph: Graph) -> Graph:
    weights, pinned, kept = set(graph.weights), graph.pinned(), []
    device = graph.device
    for node in graph.nodes:
        is_fixed = type(node.op) in (Copy, Fold) and node.result not in pinned
        for value in (*node.inputs, node.result) if is_fixed else ():
            if value is not None:
                spec = value.spec
                is_fixed &= value is node.result or value.root in weights
                is_fixed &= spec.dtype in _FLOATS and spec.dtype == value.root.spec.dtype
                is_fixed &= spec.device == device and len(spec.shape) <= MOST_DIMENSIONS
                is_fixed &= spec.count > 0
        if not is_fixed:
            kept.append(node)
            continue
        if type(node.op) is Copy:
            node.op, node.inputs = Fold(), (node.inputs[0], *[None] * (FOLD_TERM - 1))
        graph.folds.append(node)
    graph.nodes = kept
    return graph
