"""Drops the nodes and results that no output depends on."""

from fusedconv.graph.graph import Graph
from fusedconv.graph.ops import Composite, GradientFactors, LayerNormGrad, NormFactors, Pointwise

_WRITE_ALL = Composite, GradientFactors, LayerNormGrad, NormFactors, Pointwise


def remove_dead_code(graph: Graph) -> Graph:
    needed = {*graph.outputs, *graph.kept}
    roots = {value.root for value in needed}
    kept = []
    for node in reversed(graph.nodes):
        if (
            needed.isdisjoint(node.results)
            and roots.isdisjoint(node.written)
            and not node.has_effect
        ):
            continue
        if len(node.results) > 1 and type(node.op) not in _WRITE_ALL:
            node.results = tuple([value if value in needed else None for value in node.results])
        for value in node.inputs:
            if value is not None:
                needed.add(value)
                roots.add(value.base or value)
        kept.append(node)
    graph.nodes = kept[::-1]
    return graph
