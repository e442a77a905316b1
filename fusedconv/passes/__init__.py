"""Turns a recorded graph into one that a backend runs. A pass may reuse its argument's parts."""

from fusedconv.graph.graph import Graph
from fusedconv.passes.arena import place_in_arena
from fusedconv.passes.boundaries import separate_boundaries
from fusedconv.passes.concatenation import distribute_norms
from fusedconv.passes.dead_code import remove_dead_code
from fusedconv.passes.fusion import MayFold, fuse
from fusedconv.passes.joining import Choose, join_neighbours
from fusedconv.passes.layouts import choose_layouts
from fusedconv.passes.precision import narrow
from fusedconv.passes.recognition import recognise
from fusedconv.passes.weights import hoist_folds
from fusedconv.passes.writes import remove_writes


def optimise(graph: Graph, channels_last: bool, may_fold: MayFold, choose: Choose | None) -> Graph:
    """Without `choose` the graph is for autograd: nothing is joined, and there is no arena."""
    promised = [value.spec for value in graph.outputs]
    graph = recognise(remove_writes(remove_dead_code(graph)))
    graph = distribute_norms(remove_dead_code(narrow(graph)))
    graph = choose_layouts(fuse(graph, may_fold), channels_last)
    graph = hoist_folds(remove_dead_code(graph))
    if choose is None:
        return separate_boundaries(graph, promised, replays=False)
    graph = separate_boundaries(join_neighbours(graph, choose), promised, replays=True)
    return place_in_arena(graph)
