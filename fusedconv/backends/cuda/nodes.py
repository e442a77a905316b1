"""Chooses the kernel that runs each node of a graph on a GPU."""

import functools
from typing import Any

from torch import Tensor

from fusedconv.backends import nodes as plain
from fusedconv.backends.cuda import conv, elementwise, hopper, images, joint, native
from fusedconv.backends.cuda.choice import FOLLOWER, POOL, SHORTCUT
from fusedconv.backends.nodes import Kernel
from fusedconv.backends.problem import ConvProblem, JointProblem
from fusedconv.graph.graph import Node
from fusedconv.graph.layout import dense_strides
from fusedconv.graph.ops import Conv, Epilogue, Joined, MaxPool
from fusedconv.graph.values import TensorSpec

# A problem remembers its runner, so equal layers and later plans share one.
conv_problem = functools.lru_cache(1024)(ConvProblem)
joint_problem = functools.lru_cache(256)(JointProblem)


def _problem(op: Conv, specs: Any, result: TensorSpec) -> ConvProblem:
    geometry = op.stride, op.padding, op.dilation, op.groups
    shape: Any = result.shape
    return conv_problem(*specs, *geometry, op.activation, result.dtype, shape, op.channels_last)


def _specs(node: Node) -> list[Any]:
    return [value and value.spec for value in node.inputs]


def _problem_of(node: Any) -> Any:
    return node and _problem(node.op, _specs(node), node.result.spec)


def choose_joins(main: Node, shortcut: Any, follower: Any, pool: Any) -> tuple[Any, Any, Any, Any]:
    """Measures whether one kernel beats its parts. See `passes.joining.Choose`."""
    device = main.result.spec.device
    if device.type != "cuda":  # The reference gains nothing, but then runs the plan that a GPU may.
        return None, shortcut, follower, pool
    if native.kernels[device.index] and native.cudnn[device.index]:
        parts = map(_problem_of, (main, shortcut, follower))
        problem = joint_problem(*parts, pool and pool.op.window)
        if any(joint.own_choices(problem)):
            selection = conv.select(problem, device)
            pairs = zip((shortcut, follower, pool), (SHORTCUT, FOLLOWER, POOL), strict=True)
            kept = [node if selection.choice.joins & bit else None for node, bit in pairs]
            return selection, kept[0], kept[1], kept[2]
    return None, None, None, None


def _conv(node: Node) -> Kernel:
    runner, choice, _, microseconds = conv.select(_problem_of(node), node.result.spec.device)
    return Kernel(lambda xs, places: runner(*xs, into=places[0]), str(choice), microseconds, True)


def _joined(node: Node, op: Joined) -> Kernel:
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
            *joint.kernel_operands(choice.joins, *operands), into=places[0], next_into=places[-1]
        )

    return Kernel(run, str(choice), microseconds, True)


def _epilogue(op: Epilogue, operands: list[Any], places: list[Any]) -> Tensor:
    x, *others = operands
    return elementwise.epilogue(x, places[0], op.activation, 1, *others)


def _pool(op: MaxPool, otherwise: Kernel, operands: list[Any], places: list[Any]) -> Tensor:
    (x,), (y,) = operands, places
    if images.can_pool(x, op.window) and y.stride() == dense_strides(y.shape, True):
        return images.max_pool(x, op.window, keep_taps=False, into=y)[0]
    return otherwise.run(operands, places)


def kernel_for(node: Node) -> Kernel:
    """For a node on any device."""
    op, device = node.op, node.result.spec.device if node.results and node.result else None
    if device and device.type == "cuda" and native.kernels[device.index]:
        if type(op) is Epilogue:
            return Kernel(functools.partial(_epilogue, op), "epilogue kernel", needs_places=True)
        if type(op) is MaxPool:
            run = functools.partial(_pool, op, plain.kernel_for(node))
            return Kernel(run, "max pool kernel", needs_places=True)
        if type(op) is Joined:
            return _joined(node, op)
        if type(op) is Conv and native.cudnn[device.index]:
            return _conv(node)
    return plain.kernel_for(node)
