"""Turns a write in place, such as `relu_`, into a plain operator if no alias can see it."""

from collections import defaultdict

from fusedconv.graph import operators
from fusedconv.graph.graph import Graph
from fusedconv.graph.layout import covers
from fusedconv.graph.ops import Call
from fusedconv.graph.values import Value


def remove_writes(graph: Graph) -> Graph:
    last_use = graph.last_uses()
    aliases: dict[Value, list[Value]] = defaultdict(list)
    successors: dict[Value, Value] = {}  # The root that took over from each recorded one.
    for position, node in enumerate(graph.nodes):
        recorded_roots = [value.root for value in node.results if value]
        for value in node.results:
            if value and value.base in successors:
                value.base = successors[value.base]
        op = node.op
        if type(op) is Call and op.written == (0,) and len(node.results) == 1 and node.result:
            target, twin = node.inputs[0], operators.out_of_place(op.target)
            is_unseen = all(last_use.get(v, 0) <= position for v in aliases[target.root])
            if twin and is_unseen and covers(target):
                node.op = op._replace(target=twin, name=op.name.removesuffix("_"), written=())
                node.result.base, successors[recorded_roots[0]] = None, node.result
        for value in node.results:
            if value:
                aliases[value.root].append(value)
    return graph
