"""Chooses the kernel that runs each node of a graph on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedconv.backends import gradient_nodes as plain
from fusedconv.backends.cuda import conv, native
from fusedconv.backends.cuda.choice import FOLLOWER, POOL, SHORTCUT, TORCH
from fusedconv.backends.cuda.kernels import batch_norm, elementwise, hopper, images, weights
from fusedconv.backends.cuda.tuning import joined
from fusedconv.backends.nodes import Kernel
from fusedconv.backends.problem import DATA_GRAD, WEIGHT_GRAD, ConvProblem, JoinedProblem
from fusedconv.graph import ops
from fusedconv.graph.graph import Node
from fusedconv.graph.layout import dense_strides
from fusedconv.graph.values import TensorSpec

# A problem remembers its runner, so equal layers and later plans share one.
conv_problem = functools.lru_cache(1024)(ConvProblem)
joined_problem = functools.lru_cache(256)(JoinedProblem)


def _problem(op: ops.Conv, specs: Any, result: TensorSpec) -> ConvProblem:
    geometry = op.stride, op.padding, op.dilation, op.groups
    shape: Any = result.shape
    described = result.dtype, shape, op.channels_last
    return conv_problem(
        *specs, *geometry, op.activation, *described, feeds_norm=op.feeds_norm, is_placed=True
    )


def _specs(node: Node) -> list[Any]:
    return [value and value.spec for value in node.inputs]


def _problem_of(node: Any) -> Any:
    return node and _problem(node.op, _specs(node), node.result.spec)


def choose_joins(main: Node, shortcut: Any, follower: Any, pool: Any) -> tuple[Any, Any, Any, Any]:
    """Measures whether one kernel beats its parts. See `passes.joining.Choose`."""
    device = main.result.spec.device
    if device.type != "cuda":  # The reference gains nothing, but then runs the plan that a GPU may.
        return None, shortcut, follower, pool
    if native.runs_on(device):
        parts = map(_problem_of, (main, shortcut, follower))
        problem = joined_problem(*parts, pool and pool.op.window)
        if any(joined.own_choices(problem)):
            selection = conv.select(problem, device, tune=True)
            pairs = zip((shortcut, follower, pool), (SHORTCUT, FOLLOWER, POOL), strict=True)
            kept = [node if selection.choice.joins & bit else None for node, bit in pairs]
            return selection, kept[0], kept[1], kept[2]
    return None, None, None, None


def moments_of(tune: bool, node: Node) -> TensorSpec | None:
    """See `passes.statistics.MomentsOf`."""
    device = node.result.spec.device
    runner = conv.select(_problem_of(node), device, tune).runner if native.runs_on(device) else None
    return runner.moments if isinstance(runner, hopper.HopperRunner) else None


def _convolution(problem: ConvProblem, tune: bool, run: Callable[..., Any]) -> Kernel | None:
    """`run` takes the runner, the operands and the places."""
    if not native.runs_on(problem.x.device):
        return None
    runner, choice, _, microseconds = conv.select(problem, problem.x.device, tune)
    copied = problem.result.count * problem.dtype.itemsize if choice.kind == TORCH else 0
    scratch = runner.workspace_bytes + copied  # type: ignore[attr-defined]
    return Kernel(functools.partial(run, runner), str(choice), microseconds, True, scratch)


def _conv(node: Node, op: ops.Conv, tune: bool) -> Kernel | None:
    def run(runner: Any, operands: list[Any], places: list[Any]) -> Any:
        if len(places) > 1 and places[1] is not None:
            return runner(*operands, into=places[0], next_into=places[1])
        return runner(*operands, into=places[0])

    return _convolution(_problem_of(node), tune, run)


def _data_grad(node: Node, op: ops.DataGrad, tune: bool) -> Kernel | None:
    dy, weight, addend, gate = _specs(node)
    forward = _problem(op.conv, (node.result.spec, weight, None, None, None, None), dy)

    def run(runner: Any, operands: list[Any], places: list[Any]) -> Tensor:
        return runner(*operands[:2], None, None, *operands[2:], into=places[0])

    return _convolution(forward.gradient(DATA_GRAD, bool(addend), bool(gate)), tune, run)


def _weight_grad(node: Node, op: ops.WeightGrad, tune: bool) -> Kernel | None:
    x, dy = _specs(node)
    forward = _problem(op.conv, (x, node.result.spec, None, None, None, None), dy)

    def run(runner: Any, operands: list[Any], places: list[Any]) -> Tensor:
        return runner(*operands, None, None, None, None, into=places[0])

    return _convolution(forward.gradient(WEIGHT_GRAD), tune, run)


def _joined(node: Node, op: ops.Joined, tune: bool) -> Kernel:
    x, weight, bias, other, shortcut_weight, next_weight, next_bias = _specs(node)
    shape = x.shape[0], weight.shape[0], *op.size
    y = node.result.spec._replace(shape=shape, strides=dense_strides(shape, True))
    main = _problem(op.main, (x, weight, bias, None, y if op.shortcut else other, None), y)
    shortcut = follower = None
    if op.shortcut:
        shortcut = _problem(op.shortcut, (other, shortcut_weight, None, None, None, None), y)
    if op.follower:
        specs = y, next_weight, next_bias, None, None, None
        follower = _problem(op.follower, specs, node.results[1].spec)
    _, choice, _, microseconds = op.choice
    runner = hopper.HopperRunner(main, choice, shortcut, follower)

    def run(operands: list[Any], places: list[Any]) -> Any:
        return runner(
            *joined.kernel_operands(choice.joins, *operands), into=places[0], next_into=places[-1]
        )

    return Kernel(run, str(choice), microseconds, True)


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
    launcher = batch_norm.launcher_for(node.inputs[0].spec, op.activation)
    return Kernel(functools.partial(launcher.forward, op), "batch norm kernels", needs_places=True)


def _norm_grad(node: Node, op: ops.NormGrad, tune: bool) -> Kernel:
    launcher = batch_norm.launcher_for(node.inputs[1].spec, op.activation)
    return Kernel(launcher.backward, "batch norm gradient kernels", needs_places=True)


def _max_pool(node: Node, op: ops.MaxPool, tune: bool) -> Kernel | None:
    otherwise, taps = plain.kernel_for(node), node.results[1] if node.results[1:] else None

    def run(operands: list[Any], places: list[Any]) -> Any:
        x, y = operands[0], places[0]
        if not (images.can_pool(x, op.window) and y.stride() == dense_strides(y.shape, True)):
            return otherwise.run(operands, places)
        images.max_pool(x, op.window, *places)
        return places

    is_ours = taps is None or taps.spec.dtype == torch.uint8
    return Kernel(run, "max pool kernel", needs_places=True) if is_ours else None


def _max_pool_grad(node: Node, op: ops.MaxPoolGrad, tune: bool) -> Kernel | None:
    def run(operands: list[Any], places: list[Any]) -> Tensor:
        return images.max_pool_grad(operands[0], operands[1], places[0], op.window)

    is_ours = node.inputs[1].spec.dtype == torch.uint8
    return Kernel(run, "max pool gradient kernel", needs_places=True) if is_ours else None


def _folds(node: Node, op: ops.Folds, tune: bool) -> Kernel:
    return Kernel(weights.FoldsRunner(node, op), "weight copy kernel", needs_places=True)


# Each returns None for a node that it leaves to PyTorch.
_BUILDERS: dict[type, Callable[..., Kernel | None]] = {
    ops.Conv: _conv,
    ops.Joined: _joined,
    ops.Epilogue: _epilogue,
    ops.LiveNorm: _live_norm,
    ops.MaxPool: _max_pool,
    ops.Folds: _folds,
    ops.DataGrad: _data_grad,
    ops.WeightGrad: _weight_grad,
    ops.EpilogueGrad: _epilogue_grad,
    ops.ActivationGrad: _activation_grad,
    ops.NormGrad: _norm_grad,
    ops.MaxPoolGrad: _max_pool_grad,
}


def kernel_for(node: Node, tune: bool) -> Kernel:
    """For a node on any device. `tune` overrides `cudnn.benchmark`."""
    kernel = None
    if build := _BUILDERS.get(type(node.op)):
        device = next(filter(None, node.inputs)).spec.device
        if device.type == "cuda" and native.kernels[device.index]:
            kernel = build(node, node.op, tune)
    return kernel or plain.kernel_for(node)
