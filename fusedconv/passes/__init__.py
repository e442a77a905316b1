"""Turns a recorded graph into one that a backend runs. A pass may reuse its argument's parts."""

from collections.abc import Callable
from typing import NamedTuple

from fusedconv.graph.graph import Graph
from fusedconv.passes import composition
from fusedconv.passes.arena import place
from fusedconv.passes.boundaries import gather_small_copies, separate_boundaries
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
from fusedconv.passes.stacks import add_stacked_parts
from fusedconv.passes.statistics import MomentsOf, share_norms_work
from fusedconv.passes.upsampling import IsFaster, MaySum, absorb_upsampling
from fusedconv.passes.weights import hoist_folds
from fusedconv.passes.writes import remove_writes


def _if_changed(rewrite: Callable[[Graph], Graph], graph: Graph) -> Graph:
    """Removes what the pass left dead. Most graphs give it nothing to do."""
    before = graph.nodes
    return graph if rewrite(graph).nodes == before else remove_dead_code(graph)


def simplify(graph: Graph, channels_last: bool, may_fold: MayFold) -> Graph:
    """The passes that inference and training have in common. `training.py` goes on from here."""
    graph = recognise(remove_writes(remove_dead_code(graph)))
    graph = remove_dead_code(narrow(_if_changed(add_stacked_parts, graph)))
    graph = _if_changed(remove_permutes, graph)
    if not graph.differentiated or converts(graph, channels_last):
        graph = _if_changed(use_moments, graph)
    graph = distribute_norms(graph)
    return remove_dead_code(choose_layouts(fuse(graph, may_fold), channels_last))


class Backend(NamedTuple):
    """`foresee` is shown the graph, and what could be joined in it, before any kernel is chosen."""

    choose_joins: Choose
    is_faster: IsFaster
    choose_parts: composition.Choose
    moments_of: MomentsOf
    foresee: Callable[..., None]


def for_inference(
    graph: Graph, channels_last: bool, may_fold: MayFold, may_sum: MaySum, backend: Backend
) -> Graph:
    promised = [value.spec for value in graph.outputs]
    graph = hoist_folds(simplify(graph, channels_last, may_fold))
    graph = alternate_directions(write_slices(fuse_pointwise(graph)))
    backend.foresee(graph, groups := joinable(graph), composition.composable(graph))
    graph = join_neighbours(graph, groups, backend.choose_joins)
    graph = absorb_upsampling(graph, may_sum, backend.is_faster)
    graph = composition.compose_kernels(graph, backend.choose_parts)
    graph = separate_boundaries(share_norms_work(graph, backend.moments_of), promised, replays=True)
    place([gather_small_copies(graph)])
    return graph
