"""Turns a recorded graph into one that a backend runs. A pass may reuse its argument's parts."""

from collections.abc import Callable

from fusedconv.graph.graph import Graph
from fusedconv.passes.arena import place
from fusedconv.passes.boundaries import separate_boundaries
from fusedconv.passes.concatenation import distribute_norms
from fusedconv.passes.dead_code import remove_dead_code
from fusedconv.passes.fusion import MayFold, fuse
from fusedconv.passes.joining import Choose, join_neighbours, joinable
from fusedconv.passes.layouts import choose_layouts
from fusedconv.passes.pointwise import fuse_pointwise
from fusedconv.passes.precision import narrow
from fusedconv.passes.recognition import recognise
from fusedconv.passes.statistics import MomentsOf, share_norms_work
from fusedconv.passes.weights import hoist_folds
from fusedconv.passes.writes import remove_writes


def simplify(graph: Graph, channels_last: bool, may_fold: MayFold) -> Graph:
    """The passes that inference and training have in common. `training.py` goes on from here."""
    graph = recognise(remove_writes(remove_dead_code(graph)))
    graph = distribute_norms(remove_dead_code(narrow(graph)))
    return remove_dead_code(choose_layouts(fuse(graph, may_fold), channels_last))


def for_inference(
    graph: Graph,
    channels_last: bool,
    may_fold: MayFold,
    choose: Choose,
    moments_of: MomentsOf,
    foresee: Callable[..., None],
) -> Graph:
    """`foresee` is shown the graph, and what could be joined in it, before any kernel is chosen."""
    promised = [value.spec for value in graph.outputs]
    graph = fuse_pointwise(hoist_folds(simplify(graph, channels_last, may_fold)))
    foresee(graph, groups := joinable(graph))
    graph = join_neighbours(graph, groups, choose)
    graph = separate_boundaries(share_norms_work(graph, moments_of), promised, replays=True)
    place([graph])
    return graph
