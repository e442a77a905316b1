"""Chooses the kernel that runs each node of a graph on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedconv.backends import gradient_nodes as plain
from fusedconv.backends.cuda import between, composed, conv, copies, native
from fusedconv.backends.cuda.choice import APART, FOLLOWER, POOL, SHORTCUT, SPLIT, TORCH
from fusedconv.backends.cuda.jit.launch import Gpu, gpu_of
from fusedconv.backends.cuda.kernels import batch_norm, elementwise, images, weights
from fusedconv.backends.cuda.kernels.hopper.runner import HopperRunner
from fusedconv.backends.cuda.kernels.pointwise import PointwiseRunner
from fusedconv.backends.cuda.operands import Bound, BoundRunner
from fusedconv.backends.cuda.problems import (
    forward_problem,
    joined_problem_of,
    mirror_of,
    problem_of,
    specs_of,
)
from fusedconv.backends.cuda.tuning import groups, joined
from fusedconv.backends.nodes import Kernel, apart
from fusedconv.backends.problem import ConvProblem
from fusedconv.graph import operators, ops
from fusedconv.graph.composite import Group, group_of, parts_of
from fusedconv.graph.graph import Node
from fusedconv.graph.layout import dense_strides, pitch_of, pitched_strides
from fusedconv.graph.values import TensorSpec, Value, describe
from fusedconv.torch_private import cudnn_benchmark


def _gpu(node: Node) -> Gpu:
    return gpu_of(next(filter(None, node.inputs)).spec.device.index)


def choose_joins(main: Node, shortcut: Any, follower: Any, pool: Any) -> tuple[Any, Any, Any, Any]:
    """Measures whether one kernel beats its parts. See `passes.joining.Choose`."""
    device = main.result.spec.device
    if not native.is_gpu(device):  # The reference gains nothing, but then runs what a GPU may.
        return None, shortcut, follower, pool
    if native.runs_on(device):
        problem = joined_problem_of(main, shortcut, follower, pool)
        if any(joined.own_choices(_gpu(main), problem)):
            selection = conv.select(problem, device, tune=True)
            pairs = zip((shortcut, follower, pool), (SHORTCUT, FOLLOWER, POOL), strict=True)
            kept = [node if selection.choice.joins & bit else None for node, bit in pairs]
            return selection, kept[0], kept[1], kept[2]
    return None, None, None, None


def _tuned_kernel_for(node: Node) -> Kernel:
    return kernel_for(node, tune=True)


def is_faster(one: Node, other: Node) -> bool:
    """For two convolutions. Where nothing may be timed, the second stays."""
    if not native.is_gpu(one.result.spec.device):
        return True  # The reference gains nothing, but then runs what a GPU may.
    first, second = (_tuned_kernel_for(node).microseconds for node in (one, other))
    return first is not None and second is not None and first < second


def choose_parts(
    tune: bool, group: Group, stored: Callable[[Group], list[Value]]
) -> tuple[Any, Group]:
    """Which neighbours a node's kernel takes in. See `passes.composition.Choose`."""
    device, alone = group.core.result.spec.device, Group.alone(group.core)
    if not native.is_gpu(device):  # The reference gains nothing, but then runs what a GPU may.
        return None, group
    if not group.is_convolution:
        parts = group._replace(moments=None), group._replace(prologue=None, moments=None)
        runnable = (part for part in parts if between.bind(_gpu(group.core), part, stored(part)))
        return None, next(runnable, alone) if native.kernels[device.index] else alone
    if not ((tune or cudnn_benchmark()) and native.runs_on(device)):
        return None, alone
    problem = groups.group_problem(group, stored(group), _tuned_kernel_for)
    if not any(problem.choices(_gpu(group.core))):
        return None, alone
    selection = conv.select(problem, device, tune=True)
    if group.moments and selection.runner.moments:
        group.moments.result.spec = selection.runner.moments
    is_apart = selection.choice.kind == APART
    return selection, alone if is_apart else groups.taken(group, selection.choice.joins)


def moments_of(tune: bool, node: Node) -> TensorSpec | None:
    """See `passes.statistics.MomentsOf`."""
    return kernel_for(node, tune).moments


def mirrors_weight(node: Node) -> bool:
    """Whether the kernel of a data gradient, or of a `Composite` around one, would do that."""
    group = group_of(parts_of(node)) if type(node.op) is ops.Composite else Group.alone(node)
    problem = problem_of(group.core)
    if not native.is_gpu(device := problem.x.device):
        return mirror_of(problem) is not None
    if group.core is not node:
        return bool((fused := composed.of_group(group, node.results)) and fused.mirrored_groups)
    return native.runs_on(device) and conv.select(problem, device, False).choice.mirrored


def _convolution(problem: ConvProblem, tune: bool, run: Callable[..., Any]) -> Kernel | None:
    """`run` takes the runner, the operands and the places."""
    if not native.runs_on(problem.x.device):
        return None
    runner, choice, _, microseconds = conv.select(problem, problem.x.device, tune)
    is_copied = choice.kind == TORCH or (choice.kind == SPLIT and problem.pitch)
    copied = problem.result.nbytes if is_copied else 0
    scratch = runner.workspace_bytes + copied  # type: ignore[attr-defined]
    sums = getattr(runner, "moments", None)
    return Kernel(functools.partial(run, runner), str(choice), microseconds, True, scratch, sums)


def _conv(node: Node, op: ops.Conv, tune: bool) -> Kernel | None:
    def run(runner: Any, operands: list[Any], places: list[Any]) -> Any:
        if op.is_transposed:
            operands = [operands[0], operands[1].transpose(0, 1), *operands[2:]]
        if len(places) > 1 and places[1] is not None:
            return runner(*operands, into=places[0], next_into=places[1])
        return runner(*operands, into=places[0])

    return _convolution(problem_of(node), tune, run)


def _data_grad(node: Node, op: ops.DataGrad, tune: bool) -> Kernel | None:
    def run(runner: Any, operands: list[Any], places: list[Any]) -> Tensor:
        runner = runner.forward if op.unmirrored else runner
        return runner(*operands[:2], None, None, *operands[2:], into=places[0])

    # PyTorch's settings may have changed since the weight was mirrored.
    is_stale = op.unmirrored and not mirrors_weight(node)
    return None if is_stale else _convolution(problem_of(node), tune, run)


def _mirrors(node: Node, op: ops.Mirrors, tune: bool) -> Kernel:
    run = functools.partial(weights.mirror_into, op.groups)
    return Kernel(run, "gathered copy kernel", needs_places=True)


def _weight_grad(node: Node, op: ops.WeightGrad, tune: bool) -> Kernel | None:
    def run(runner: Any, operands: list[Any], places: list[Any]) -> Tensor:
        return runner(*operands, None, None, None, None, into=places[0])

    return _convolution(problem_of(node), tune, run)


def _joined(node: Node, op: ops.Joined, tune: bool) -> Kernel:
    x, weight, bias, other, shortcut_weight, next_weight, next_bias = specs_of(node)
    shape = x.shape[0], weight.shape[0], *op.size
    strides = pitched_strides(shape, pitch_of(*node.result.spec[:2]) or shape[1])
    y = node.result.spec._replace(shape=shape, strides=strides)
    main = forward_problem(op.main, (x, weight, bias, None, y if op.shortcut else other, None), y)
    shortcut = follower = None
    if op.shortcut:
        shortcut = forward_problem(op.shortcut, (other, shortcut_weight, None, None, None, None), y)
    if op.follower:
        specs = y, next_weight, next_bias, None, None, None
        follower = forward_problem(op.follower, specs, node.results[1].spec)
    _, choice, _, microseconds = op.choice
    runner = HopperRunner(main, choice, shortcut, follower)

    def run(operands: list[Any], places: list[Any]) -> Any:
        return runner(
            *joined.kernel_operands(choice.joins, *operands), into=places[0], next_into=places[-1]
        )

    return Kernel(run, str(choice), microseconds, True)


def _kernel_of(node: Node, bound: Bound, choice: Any = None, time: float | None = None) -> Kernel:
    runner = BoundRunner(_gpu(node), bound, node.inputs, node.results)
    name = bound.launch.variant.kernel.partition("<")[0].rpartition("::")[2].replace("_", " ")
    return Kernel(runner, str(choice or name), time, needs_places=True)


def _between(node: Node, op: Any, tune: bool) -> Kernel | None:
    bound = between.bind(_gpu(node), Group.alone(node), node.results)
    return bound and _kernel_of(node, bound)


def _copy(node: Node, op: Any, tune: bool) -> Kernel | None:
    copier = copies.copier_for(_gpu(node), node)
    return Kernel(copier, copier.name, needs_places=True) if copier else None


def _call(node: Node, op: ops.Call, tune: bool) -> Kernel | None:
    if op.name == "cat":
        return _copy(node, op, tune)
    return _between(node, op, tune) if op.name in operators.SAMPLINGS else None


def _composite(node: Node, op: ops.Composite, tune: bool) -> Kernel:
    """A later pass may have copied an input, after which the kernel might not take it."""
    group, gpu = group_of(parts_of(node)), _gpu(node)
    if not group.is_convolution:
        if bound := between.bind(gpu, group, node.results):
            return _kernel_of(node, bound)
    elif op.choice and (fused := composed.of_group(group, node.results)):
        _, choice, _, microseconds = op.choice
        if fused.can_run(gpu, choice):
            return _kernel_of(node, fused.bind(gpu, choice), choice, microseconds)
    return apart(node, functools.partial(kernel_for, tune=tune))


def _epilogue(node: Node, op: ops.Epilogue, tune: bool) -> Kernel:
    def run(operands: list[Any], places: list[Any]) -> list[Any]:
        x, bias, scale, residual = operands
        slopes = places[1] if len(places) > 1 else None
        elementwise.epilogue(x, places[0], op.activation, 1, bias, scale, residual, None, slopes)
        return places

    return Kernel(run, "epilogue kernel", needs_places=True)


def _epilogue_grad(node: Node, op: ops.EpilogueGrad, tune: bool) -> Kernel:
    strides, (_, dbias, dresidual) = node.inputs[0].spec.strides, node.results
    wanted = dbias and dbias.spec.dtype, dresidual is not None

    def run(operands: list[Any], places: list[Any]) -> Any:
        dy, y, mask, scale = operands
        first, sums, last = elementwise.epilogue_grad(
            dy, strides, y, mask, scale, *wanted, places[0]
        )
        return first, None if sums is None else sums.view_as(places[1]), last

    return Kernel(run, "epilogue gradient kernel", needs_places=True)


def _activation_grad(node: Node, op: ops.ActivationGrad, tune: bool) -> Kernel:
    def run(operands: list[Any], places: list[Any]) -> Any:
        (dy, saved), (dx, sums) = operands, places
        dx = torch.empty_like(dy) if dx is None else dx
        return dx, elementwise.activation_grad(
            dy, dx, saved, None, op.activation, 1, sums is not None
        )

    return Kernel(run, "activation gradient kernel", needs_places=True)


def _live_norm(node: Node, op: ops.LiveNorm, tune: bool) -> Kernel:
    run = functools.partial(batch_norm.forward, _gpu(node), node.inputs[0].spec, op)
    return Kernel(run, "batch norm kernels", needs_places=True)


def _norm_grad(node: Node, op: ops.NormGrad, tune: bool) -> Kernel:
    run = functools.partial(batch_norm.backward, _gpu(node), node.inputs[1].spec, op.activation)
    return Kernel(run, "batch norm gradient kernels", needs_places=True)


def _pointwise(node: Node, op: ops.Pointwise, tune: bool) -> Kernel | None:
    if op.bits:  # They are made only for kernels that sum.
        return None
    results = tuple(value.spec for value in node.results)
    runner = PointwiseRunner(_gpu(node), op, tuple(specs_of(node)), results)
    return Kernel(runner, "pointwise kernel", needs_places=True)


def _max_pool(node: Node, op: ops.MaxPool, tune: bool) -> Kernel | None:
    otherwise, taps = plain.kernel_for(node), node.results[1] if node.results[1:] else None

    def run(operands: list[Any], places: list[Any]) -> Any:
        x, y = operands[0], places[0]
        is_suited = images.suits_pool(describe(x), op.window) and x.data_ptr() % 16 == 0
        if not (is_suited and y.stride() == dense_strides(y.shape, True)):
            return otherwise.run(operands, places)
        images.max_pool(x, op.window, *places)
        return places

    x, y = node.inputs[0].spec, node.result.spec
    if taps is None and (pitch_of(*x[:2]), pitch_of(*y[:2])) != (x.shape[1], y.shape[1]):
        return _between(node, op, tune)
    is_ours = taps is None or taps.spec.dtype == torch.uint8
    return Kernel(run, "max pool kernel", needs_places=True) if is_ours else None


def _max_pool_grad(node: Node, op: ops.MaxPoolGrad, tune: bool) -> Kernel | None:
    def run(operands: list[Any], places: list[Any]) -> Tensor:
        return images.max_pool_grad(operands[0], operands[1], places[0], op.window)

    is_ours = node.inputs[1].spec.dtype == torch.uint8
    return Kernel(run, "max pool gradient kernel", needs_places=True) if is_ours else None


def _folds(node: Node, op: ops.Folds, tune: bool) -> Kernel:
    return Kernel(
        weights.FoldsRunner(_gpu(node), node, op), "gathered copy kernel", needs_places=True
    )


# Each returns None for a node that it leaves to PyTorch.
_BUILDERS: dict[type, Callable[..., Kernel | None]] = {
    **dict.fromkeys(between.OPS, _between),
    ops.Conv: _conv,
    ops.Joined: _joined,
    ops.Composite: _composite,
    ops.Call: _call,
    ops.Copy: _copy,
    ops.Epilogue: _epilogue,
    ops.Pointwise: _pointwise,
    ops.LiveNorm: _live_norm,
    ops.MaxPool: _max_pool,
    ops.Folds: _folds,
    ops.DataGrad: _data_grad,
    ops.Mirrors: _mirrors,
    ops.WeightGrad: _weight_grad,
    ops.EpilogueGrad: _epilogue_grad,
    ops.ActivationGrad: _activation_grad,
    ops.NormGrad: _norm_grad,
    ops.MaxPoolGrad: _max_pool_grad,
}


def kernel_for(node: Node, tune: bool) -> Kernel:
    """For a node on any device. `tune` overrides `cudnn.benchmark`."""
    kernel = None
    if (build := _BUILDERS.get(type(node.op))) and any(node.inputs):
        device = next(filter(None, node.inputs)).spec.device
        if native.is_gpu(device) and native.kernels[device.index]:
            kernel = build(node, node.op, tune)
    otherwise = plain.kernel_for(node)
    if kernel is None:
        return otherwise
    return kernel._replace(run=native.or_else(otherwise.run)(kernel.run))
