"""Says which kernels a graph will ask for, so that they compile side by side. It needs no GPU.

A kernel that is missing here is only slower to come: it compiles when it is first launched.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from fusedconv.backends.cuda import between, copies, native, problems
from fusedconv.backends.cuda.choice import HALO, STEM
from fusedconv.backends.cuda.jit.compiler import Variant, compile_ahead
from fusedconv.backends.cuda.jit.launch import Gpu, Launcher, gpu_of
from fusedconv.backends.cuda.kernels import (
    batch_norm,
    epilogue,
    folder,
    images,
    pointwise,
    weights,
)
from fusedconv.backends.cuda.kernels.channel_pass import extent_from
from fusedconv.backends.cuda.kernels.hopper import candidates
from fusedconv.backends.cuda.kernels.hopper.launches import Convolution
from fusedconv.backends.cuda.tuning import groups, joined, runners, timed
from fusedconv.backends.dtypes import sum_dtype
from fusedconv.backends.problem import DATA_GRAD, ConvProblem
from fusedconv.graph import operators, ops
from fusedconv.graph.composite import Group, group_of, parts_of
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.values import TensorSpec
from fusedconv.torch_private import cudnn_benchmark


def _epilogue(gpu: Gpu, y: TensorSpec, activation: Any, others: Any, gates: bool) -> Launcher:
    """`others` describe the bias, the scale, the residual and the mask."""
    kept = y.dtype, torch.bool, torch.int8
    dtypes = tuple(x and (x.dtype if x.dtype in kept else sum_dtype(y.dtype)) for x in others)
    extent = extent_from(y.shape, y.strides, 1 if any(others[:2]) else None)
    return epilogue.forward(gpu, y.dtype, extent, activation, dtypes, True, gates)


def _around_convolution(gpu: Gpu, p: ConvProblem, tune: bool) -> Iterator[Launcher | Convolution]:
    if runners.needs_slice_pass(p):
        kernel = runners.SlicePass(p, gpu).kernel
        yield kernel.launcher((True,) * kernel.operand_count)
    elif p.has_epilogue:
        yield _epilogue(gpu, p.result, p.activation, p.specs[2:], p.mask_gates)
    is_thin = p.direction != DATA_GRAD and p.x.shape[1] < images.PADDED_CHANNELS
    if is_thin and p.channels_last and len(p.stride) == 2 and p.dtype != torch.float64:
        yield from (images.padding_launcher(gpu, x, p.dtype) for x in (p.x, p.weight))
    if tune and (wider := problems.rounded_of(p)):
        yield runners.unpadding(p, wider, gpu).kernel.launcher((True,))
        yield from _around_convolution(gpu, wider, tune)
    choices = timed.choices(gpu, p) if tune else []
    if not choices and (tune or p.has_epilogue) and (mirror := problems.mirror_of(p)):
        yield from weights.mirroring_launchers(gpu, (p.weight,), (p.groups,), p.dtype)
        p, choices = mirror, timed.choices(gpu, mirror) if tune else []
    for choice in candidates.choices(gpu, p):
        if tune or choice.kind in (STEM, HALO):
            yield Convolution(gpu, p, choice)
    if choices:
        yield Launcher(gpu, timed.launches(gpu, p, choices))


def _between(gpu: Gpu, group: Group, results: Any) -> Iterator[Launcher]:
    if bound := between.bind(gpu, group, results):
        yield Launcher(gpu, [bound.launch])


def _live_norm(gpu: Gpu, node: Node, op: ops.LiveNorm) -> Iterator[Launcher]:
    given = ops.NormInputs(*node.inputs)
    rows, writes = given.moments.spec.shape[-2] if given.moments else 0, node.results[0] is not None
    options = rows, writes, given.residual_statistics is not None, True
    yield batch_norm.forward_launcher(gpu, given.x.spec, op, *options)[0]


def launches_of(gpu: Gpu, node: Node, tune: bool) -> Iterator[Launcher | Convolution]:
    """For a convolution, those of all the candidates that the tuner may try."""
    op, specs = node.op, problems.specs_of(node)
    dbias = node.results[1].spec.dtype if any(node.results[1:2]) else None
    if type(op) in (ops.Conv, ops.DataGrad, ops.WeightGrad):
        yield from _around_convolution(gpu, problems.problem_of(node), tune)
    elif type(op) is ops.Pointwise and not op.bits:
        aligned = tuple(v.offset * v.spec.dtype.itemsize % 16 == 0 for v in node.inputs)
        results = tuple(value.spec for value in node.results)
        yield pointwise.launcher_for(gpu, op, tuple(specs), results, aligned)
    elif type(op) is ops.Copy or (type(op) is ops.Call and op.name == "cat"):
        copier = copies.copier_for(gpu, node)
        yield from (runner.launcher((True,)) for runner in copier.runners) if copier else ()
    elif type(op) is ops.Epilogue:
        yield _epilogue(gpu, node.result.spec, op.activation, (*specs[1:], None), False)
    elif type(op) is ops.LiveNorm:
        yield from _live_norm(gpu, node, op)
    elif type(op) is ops.NormGrad:
        rows = specs[4].shape[-2] if specs[4] else 0
        yield batch_norm.backward_launcher(gpu, specs[1], op.activation, rows, True)[0]
    elif type(op) is ops.EpilogueGrad:
        (dy, _, mask, scale), dim = specs, 1 if dbias or specs[3] else None
        others = mask and mask.dtype, scale and scale.dtype, dbias
        yield epilogue.gradient(
            gpu, dy.dtype, extent_from(dy.shape, dy.strides, dim), *others, True
        )[0]
    elif type(op) is ops.ActivationGrad:
        dy = specs[0]
        extent = extent_from(dy.shape, dy.strides, 1 if dbias else None)
        yield epilogue.activation_gradient(gpu, dy.dtype, extent, op.activation, None, dbias, True)[
            0
        ]
    elif type(op) is ops.MaxPool and images.suits_pool(specs[0], op.window):
        yield images.pool_launcher(gpu, specs[0], op.window, any(node.results[1:]))
    elif isinstance(op, between.OPS) or (type(op) is ops.Call and op.name in operators.SAMPLINGS):
        yield from _between(gpu, Group.alone(node), node.results[:1])
    elif type(op) is ops.Composite and not (group := group_of(parts_of(node))).is_convolution:
        yield from _between(gpu, group, node.results)
    elif type(op) is ops.MaxPoolGrad and specs[1].dtype == torch.uint8:
        yield images.pool_gradient_launcher(gpu, node.result.spec, op.window)
    elif type(op) is ops.Folds:
        yield from weights.FoldsRunner(gpu, node, op).launchers


def launches_of_graph(
    gpu: Gpu, graph: Graph, tune: bool, joinable: Iterable[Any] = (), composable: Iterable[Any] = ()
) -> Iterator[Launcher | Convolution]:
    """The last two have the nodes that may become one. See `passes.joining` and `composition`."""
    seen, device = set[Any](), graph.device
    for group, stored in composable:
        if not group.is_convolution:
            yield from _between(gpu, group, stored)
        elif tune and (whole := groups.group_problem(group, stored, None)) not in seen:
            seen.add(whole)
            yield Launcher(gpu, list(whole.launches(gpu)))
    for node in graph.nodes:
        if type(node.op) is ops.Conv:  # A network repeats its layers.
            if (problem := problems.problem_of(node)) in seen:
                continue
            seen.add(problem)
        if all(value.spec.device == device for value in node.inputs if value):
            yield from launches_of(gpu, node, tune)
    for p in dict.fromkeys(problems.joined_problem_of(*nodes) for nodes in joinable):
        for choice in joined.own_choices(gpu, p):
            yield Convolution(gpu, p.main, choice, *joined.parts_taken(p, choice.joins))
    if graph.folds:
        yield folder.launcher(gpu, 1, 1, False)


def _variants(found: Launcher | Convolution) -> list[Variant]:
    if isinstance(found, Launcher):
        return [launch.variant for launch in found.launches]
    return [found.variant]


@functools.lru_cache(256)
def _sightings(*outline: Any) -> Iterator[int]:
    return itertools.count()


def start_compiling(tune: bool, graph: Graph, *neighbours: Iterable[Any]) -> None:
    """`tune` overrides `cudnn.benchmark`."""
    if graph.device.type != "cuda" or not native.kernels[graph.device.index]:
        return
    gpu, tune = gpu_of(graph.device.index), tune or cudnn_benchmark()
    outline = ((str(n.op), n.layers, *(v.spec.dtype for v in n.results if v)) for n in graph.nodes)
    # At another size it asks for much the same kernels, and a new size should be quick.
    if next(_sightings(gpu, tune, *outline)) == 0:
        for found in launches_of_graph(gpu, graph, tune, *neighbours):
            compile_ahead(_variants(found), gpu.capability)
