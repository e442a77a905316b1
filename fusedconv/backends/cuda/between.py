"""Finds the launch for what lies between convolutions: resizing, pools, norms, squeeze-excite."""

from collections.abc import Sequence
from typing import Any

from fusedconv.activations import IDENTITY
from fusedconv.backends.cuda.jit.launch import Gpu, Launch
from fusedconv.backends.cuda.kernels import group_norm, layer_norm, resizing, squeeze
from fusedconv.backends.cuda.kernels.fused_expression import is_supported
from fusedconv.backends.cuda.operands import Bound
from fusedconv.backends.cuda.problems import specs_of
from fusedconv.backends.fusions import FusionBuilder, prologue_of
from fusedconv.graph import ops
from fusedconv.graph.composite import Group
from fusedconv.graph.graph import Node
from fusedconv.graph.values import Value

OPS = ops.Moments, ops.NormFactors, ops.Mean, ops.Excite, ops.LayerNorm, ops.MaxPool


def _bound(launch: Launch, operands: Sequence[Value | None], results: Sequence[Value]) -> Bound:
    return Bound(launch, operands, [value.spec if value else None for value in operands], results)


def _statistics(gpu: Gpu, node: Node) -> Launch | None:
    op, specs, result = node.op, specs_of(node), node.result.spec
    if type(op) is ops.Moments and group_norm.suits(specs[0]):
        return group_norm.moments_launch(gpu, specs[0], result)
    if type(op) is ops.NormFactors:
        return group_norm.factors_launch(gpu, specs[0], *op, *specs[1:])
    if type(op) is ops.Excite:
        layers: Any = *specs[1:3], op.inner, *specs[3:], op.outer, result
        if squeeze.suits(*layers):
            return squeeze.launch(gpu, specs[0], op.pixels, *layers)
    return None


def bind(gpu: Gpu, group: Group, results: Sequence[Value]) -> Bound | None:
    """None if no kernel of ours can run this group. `results` are the values to store."""
    core, op = group.core, group.core.op
    if isinstance(op, ops.Moments | ops.NormFactors | ops.Excite):
        launch = _statistics(gpu, core)
        return launch and _bound(launch, core.inputs, core.results)
    if group.moments:
        return None
    x, (prologue, before) = group.x, prologue_of(group)
    builder = FusionBuilder(core.result, results)
    if type(op) is ops.LayerNorm:
        builder.add_epilogue(IDENTITY, (core.inputs[2], core.inputs[1], None, None), False)
    if group.epilogue:
        builder.add_pointwise(group.epilogue)
    epilogue, launch = builder.fusion(results), None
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
