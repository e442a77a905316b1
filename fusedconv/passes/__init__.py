"""Turns a recorded graph into one that a backend runs. A pass may reuse its argument's parts."""

from collections.abc import Callable

from fusedconv.graph.graph import Graph
from fusedconv.passes import composition
from fusedconv.passes.arena import place
from fusedconv.passes.boundaries import separate_boundaries
from fusedconv.passes.concatenation import distribute_norms
from fusedconv.passes.dead_code import remove_dead_code
from fusedconv.passes.directions import alternate_directions
from fusedconv.passes.fusion import MayFold, fuse
from fusedconv.passes.image_statistics import use_moments
from fusedconv.passes.joining import Choose, join_neighbours, joinable
from fusedconv.passes.layouts import choose_layouts, converts
from fusedconv.passes.permutes import remove_permutes
from fusedconv.passes.pointwise import fuse_pointwise
from fusedconv.passes.precision import narrow
from fusedconv.passes.recognition import recognise
from fusedconv.passes.slices import write_slices
from fusedconv.passes.statistics import MomentsOf, share_norms_work
from fusedconv.passes.weights import hoist_folds
from fusedconv.passes.writes import remove_writes


def _if_changed(rewrite: Callable[[Graph], Graph], graph: Graph) -> Graph:
    """Removes what the pass left dead. Most graphs give it nothing to do."""
    before = graph.nodes
    return graph if rewrite(graph).nodes == before else remove_dead_code(graph)


def simplify(graph: Graph, channels_last: bool, may_fold: MayFold) -> Graph:
    """The passes that inference and training have in common. `training.py` goes on from here."""
    graph = recognise(remove_writes(remove_dead_code(graph)))
    graph = remove_dead_code(narrow(graph))
    graph = _if_changed(remove_permutes, graph)
    if not graph.differentiated or converts(graph, channels_last):
        graph = _if_changed(use_moments, graph)
    graph = distribute_norms(graph)
    return remove_dead_code(choose_layouts(fuse(graph, may_fold), channels_last))


def for_inference(
    graph: Graph,
    channels_last: bool,
    may_fold: MayFold,
    choose_joins: Choose,
    choose_parts: composition.Choose,
    moments_of: MomentsOf,
    foresee: Callable[..., None],
) -> Graph:
    """`foresee` is shown the graph, and what could be joined in it, before any kernel is chosen."""
    promised = [value.spec for value in graph.outputs]
    graph = hoist_folds(simplify(graph, channels_last, may_fold))
    graph = alternate_directions(write_slices(fuse_pointwise(graph)))
    foresee(graph, groups := joinable(graph), composition.composable(graph))
    graph = composition.compose_kernels(join_neighbours(graph, groups, choose_joins), choose_parts)
    graph = separate_boundaries(share_norms_work(graph, moments_of), promised, replays=True)
    place([graph])
    return graph
