"""Cuts a forward graph into segments, each of which has a backward pass of its own.

Autograd sees one Function a segment, so a segment's weights get their gradients while the earlier
segments still work on theirs. DDP sends those meanwhile. A segment also ends at each output that
later nodes read, a "tap", so that the caller can ask for its gradient.
"""

import bisect
import itertools
from typing import NamedTuple

from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.obstacle import Obstacle
from fusedconv.graph.ops import Call, Conv, Copy
from fusedconv.graph.values import Value

_MOST_SEGMENTS = 4  # Apart from those for taps. Each costs the host time on every step.
_FEWEST_CONVOLUTIONS = 4  # In a segment.
_SEARCHED_NODES = 16  # For a cut that few values cross, as one between residual blocks.


class Segment(NamedTuple):
    nodes: list[Node]
    # Whose gradients it hands to autograd: the taps that it reads, and the inputs and weights that
    # no earlier segment reads.
    sources: list[Value]
    operands: list[Value]  # The inputs, taps and weights with a gradient that it reads.
    outputs: list[int]  # The positions of the graph's outputs whose gradients autograd hands to it.


def _passes_gradients(node: Node) -> bool:
    name = node.op.name if type(node.op) is Call else ""
    return not (name == "detach" or name.endswith("_like") or name.startswith("new_"))


def active_values(graph: Graph) -> set[Value]:
    """Those that may have a gradient."""
    active, read = set(graph.differentiated), set[Value]()
    for node in graph.nodes:
        is_active = not active.isdisjoint(node.inputs) and _passes_gradients(node)
        if node.written and (is_active or not read.isdisjoint(node.written)):
            raise Obstacle("writes in place to part of a tensor that a gradient depends on")
        if is_active:
            results = [value for value in node.results if value]
            active.update(
                v for v in results if v.spec.dtype.is_floating_point or v.spec.dtype.is_complex
            )
            read.update(value.root for value in (*node.inputs, *results) if value)
    return active


def expose_taps(graph: Graph) -> Graph:
    """A tap's readers may read it in another dtype or layout, which then stands for it."""
    producers, pinned = graph.producers(), graph.pinned()
    for position in graph.tapped:
        while type((node := producers[graph.outputs[position]]).op) is Copy:
            (source,) = node.inputs
            if source.base or source not in producers or pinned & {source, node.result}:
                break
            graph.outputs[position] = source
    return graph


def _check_outputs(graph: Graph, active: set[Value]) -> None:
    outputs = [graph.outputs[position] for position in graph.differentiable]
    if len(set(outputs)) < len(outputs):
        raise Obstacle("returns both a tensor with a gradient and a copy of it")
    # The caller may run the backward pass of unrelated outputs apart, which would free it twice.
    reached = {value: {value} for value in outputs}
    related: set[frozenset[Value]] = set()
    for node in reversed(graph.nodes) if len(outputs) > 1 else ():
        found = set[Value]().union(*(reached.get(value, ()) for value in node.results))
        related.add(frozenset(() if node.is_view or type(node.op) is Copy else found))
        for value in filter(active.__contains__, node.inputs):
            reached.setdefault(value, set()).update(found)
    for pair in map(set, itertools.combinations(outputs, 2)):
        if not any(pair <= group for group in related):
            raise Obstacle("returns tensors whose gradients have nothing in common")


def _even_cuts(graph: Graph, active: set[Value], given: set[int]) -> list[int]:
    """Those that no `given` cut is near."""
    nodes, last = graph.nodes, graph.last_uses()
    convs = [i for i, node in enumerate(nodes) if type(node.op) is Conv and node.result in active]
    crossing = [0] * (len(nodes) + 1)
    for position, node in enumerate(nodes):
        for value in filter(active.__contains__, node.results):
            for cut in range(position + 1, last.get(value, 0) + 1):
                crossing[cut] += 1
    count = min(len(convs) // _FEWEST_CONVOLUTIONS, _MOST_SEGMENTS)
    taken = {round(count * bisect.bisect_left(convs, cut) / max(len(convs), 1)) for cut in given}
    starts = (convs[len(convs) * i // count - 1] + 2 for i in range(1, count) if i not in taken)
    windows = (range(start, min(start + _SEARCHED_NODES, len(nodes))) for start in starts)
    return [min(window, key=crossing.__getitem__) for window in windows]


def split(graph: Graph, active: set[Value], overlaps: bool) -> list[Segment]:
    """Unless it `overlaps` communication, there are only as many segments as the taps need."""
    _check_outputs(graph, active)
    made_at = {value: i for i, node in enumerate(graph.nodes) for value in node.results}
    taps = {graph.outputs[position] for position in graph.tapped}
    cuts = {made_at[tap] + 1 for tap in taps}
    cuts.update(_even_cuts(graph, active, cuts) if overlaps else ())
    segments, unread = [], set(graph.differentiated)
    given = {*graph.inputs, *graph.differentiated, *taps}
    for start, end in itertools.pairwise(sorted({0, *cuts, len(graph.nodes)})):
        nodes = graph.nodes[start:end]
        read = dict.fromkeys(value for node in nodes for value in node.inputs)
        sources = [value for value in read if value in unread or value in taps]
        unread.difference_update(sources)
        outputs = [p for p in sorted(graph.tapped) if start <= made_at[graph.outputs[p]] < end]
        segments.append(
            Segment(nodes, sources, [value for value in read if value in given], outputs)
        )
    segments = segments or [Segment([], [], [], [])]
    segments[-1].outputs.extend(sorted(graph.differentiable - graph.tapped))
    segments[-1].sources.extend(unread.intersection(graph.outputs))
    segments[-1].operands.extend(graph.differentiated.intersection(graph.outputs))
    return segments
