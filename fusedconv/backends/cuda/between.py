"""Finds the launch for what lies between convolutions: resizing, pools, norms, squeeze-excite."""

from collections.abc import Sequence
from typing import Any

import torch

from fusedconv.activations import IDENTITY
from fusedconv.backends.cuda.jit.launch import Gpu, Launch
from fusedconv.backends.cuda.kernels import group_norm, layer_norm, moments, resizing, squeeze
from fusedconv.backends.cuda.kernels.fused_expression import is_supported
from fusedconv.backends.cuda.operands import Bound
from fusedconv.backends.cuda.problems import specs_of
from fusedconv.backends.fusions import FusionBuilder, in_order, prologue_of
from fusedconv.graph import ops
from fusedconv.graph.composite import Group, maps_read_by
from fusedconv.graph.graph import Node
from fusedconv.graph.values import TensorSpec, Value

OPS = (
    *(ops.Moments, ops.NormFactors, ops.GradientFactors, ops.Mean, ops.Excite),
    *(ops.LayerNorm, ops.LayerNormGrad, ops.MaxPool),
)


def _bound(launch: Launch, operands: Sequence[Value | None], results: Sequence[Value]) -> Bound:
    return Bound(launch, operands, [value.spec if value else None for value in operands], results)


def _moments(gpu: Gpu, group: Group, results: Sequence[Value]) -> Bound | None:
    """The elementwise node before them may have any results, and read any number of maps."""
    terms, core = group[:2]
    maps = maps_read_by(terms) if terms else core.inputs
    if (x := next((value for value in maps if moments.suits(value.spec)), None)) is None:
        return None
    *stored, sums = ordered = in_order(results, core)
    builder = FusionBuilder(x, stored)
    if terms:
        builder.add_pointwise(terms)
    fusion = builder.fusion(stored, core.inputs)
    if not is_supported(fusion):
        return None
    return _bound(moments.launch(gpu, x.spec, fusion, sums.spec), [x, *builder.operands], ordered)


def _layer_norm_gradient(gpu: Gpu, node: Node, op: ops.LayerNormGrad) -> Bound | None:
    (dy, x, gamma), (dx, sums) = node.inputs, node.results
    builder = FusionBuilder(dy)
    builder.add_epilogue(IDENTITY, (None, gamma, None, None), False)
    scaling = builder.fusion([dy])
    if not (layer_norm.suits_gradient(dy.spec, x.spec, dx.spec) and is_supported(scaling)):
        return None
    launch = layer_norm.gradient_launch(gpu, dy.spec, x.spec, op.eps, scaling, sums.spec)
    return _bound(launch, [dy, x, *builder.operands], node.results)


def _tables(gpu: Gpu, node: Node) -> Launch | None:
    op, specs, result = node.op, specs_of(node), node.result.spec
    if type(op) is ops.NormFactors and result.dtype == torch.float32:
        saves = len(node.results) > 2
        return group_norm.factors_launch(gpu, specs[0], *op, specs[1], specs[2], saves)
    if type(op) is ops.GradientFactors and result.dtype == torch.float32:
        return group_norm.gradient_factors_launch(gpu, specs[1], *op, specs[3])
    if type(op) is ops.Excite:
        layers: Any = *specs[1:3], op.inner, *specs[3:], op.outer, result
        if squeeze.suits(*layers):
            return squeeze.launch(gpu, specs[0], op.pixels, *layers)
    return None


def _as_rows(table: TensorSpec, channels: int) -> TensorSpec:
    """A dense table of means may have any shape."""
    return table._replace(shape=(table.count // channels, channels), strides=(channels, 1))


def bind(gpu: Gpu, group: Group, results: Sequence[Value]) -> Bound | None:
    """None if no kernel of ours can run this group. `results` are the values to store."""
    core, op = group.core, group.core.op
    if type(op) is ops.Moments:
        return _moments(gpu, group, results)
    if type(op) is ops.LayerNormGrad:
        return _layer_norm_gradient(gpu, core, op)
    if isinstance(op, ops.NormFactors | ops.GradientFactors | ops.Excite):
        launch = _tables(gpu, core)
        return launch and _bound(launch, core.inputs, core.results)
    if group.moments:
        return None
    x, (prologue, before) = group.x, prologue_of(group)
    builder = FusionBuilder(core.result, results)
    if type(op) is ops.LayerNorm:
        builder.add_affine(core)
    if group.epilogue:
        builder.add_pointwise(group.epilogue)
    epilogue, launch = builder.fusion(results), None
    if type(op) is ops.Mean and not group.epilogue:
        epilogue = epilogue._replace(results=(_as_rows(core.result.spec, x.spec.shape[-1]),))
    if not (is_supported(prologue) and is_supported(epilogue)):
        return None
    if type(op) is ops.LayerNorm:
        if layer_norm.suits(x.spec) and not prologue:
            launch = layer_norm.launch(gpu, x.spec, op.eps, epilogue)
    elif type(op) is ops.Mean:
        launch = None if prologue else squeeze.mean_launch(gpu, x.spec, op.pixels, epilogue)
    elif sampling := resizing.sampling_of(op, x.spec):
        is_cheap = not prologue or resizing.takes_prologue(sampling)
        launch = resizing.launch(gpu, sampling, x.spec, prologue, epilogue) if is_cheap else None
    return launch and _bound(launch, [x, *before, *builder.operands], results)
