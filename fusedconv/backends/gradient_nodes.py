"""Runs a backward node in plain PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedconv.activations import IDENTITY
from fusedconv.backends import nodes, reference, slopes
from fusedconv.backends.nodes import Kernel
from fusedconv.graph import ops
from fusedconv.graph.graph import Node

aten = torch.ops.aten


def mirror(weight: Tensor, groups: int) -> Tensor:
    """It is its own inverse."""
    return weight.flip(2, 3).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def _mirrors(op: ops.Mirrors, operands: list[Any], places: list[Any]) -> list[Tensor]:
    return list(map(mirror, operands, op.groups))


def _data_grad(op: ops.DataGrad, operands: list[Any], places: list[Any]) -> Tensor:
    dy, weight, addend, gate = operands
    weight = mirror(weight, op.conv.groups) if op.unmirrored else weight
    dx = reference.conv_gradients(op.conv, dy, places[0], weight.to(dy.dtype), True, False)[0]
    return reference.epilogue_grad(dx if addend is None else dx + addend, gate, None, None, False)[
        0
    ]


def _weight_grad(op: ops.WeightGrad, operands: list[Any], places: list[Any]) -> Tensor:
    x, dy = operands
    return reference.conv_gradients(op.conv, dy, x.to(dy.dtype), places[0], False, True)[1]


def _epilogue_grad(op: ops.EpilogueGrad, operands: list[Any], places: list[Any]) -> Any:
    dy, y, mask, scale = operands
    dsum, dbias, dresidual = reference.epilogue_grad(dy, y, mask, scale, places[1] is not None)
    # The first result may overwrite dy, which the last may be.
    dresidual = None if places[2] is None else places[2].copy_(dresidual)
    return dsum, None if dbias is None else dbias.view_as(places[1]), dresidual


def _activation_grad(op: ops.ActivationGrad, operands: list[Any], places: list[Any]) -> Any:
    dy, saved = operands
    if op.activation.kind.smooth:
        dx = reference.bias_act_grad(dy, saved, None, 1, op.activation)
    else:
        dx = slopes.apply(dy, op.activation, saved, dy)
    return dx, None if places[1] is None else reference.sum_except(dx, 1)


def _norm_grad(op: ops.NormGrad, operands: list[Any], places: list[Any]) -> Any:
    dy, x, statistics, saved, sums = operands
    mean, inverse, scale, shift = (reference.along(row, 1, 4) for row in statistics)
    g, count = dy.to(statistics.dtype, copy=True), x.numel() // x.shape[1]
    if saved is not None:
        g = slopes.apply(g, op.activation, saved, x)
    elif op.activation != IDENTITY:
        z = nodes.before_activation(x, shift, scale, None)
        g = reference.bias_act_grad(g, z, None, 1, op.activation)
    normal = (x - mean) * inverse
    if sums is None:
        dgamma, dbeta = reference.sum_except(g * normal, 1), reference.sum_except(g, 1)
    else:
        dbeta, products = sums.sum((1, 2)).to(g.dtype)
        dgamma = products * statistics[1]
    centre = (reference.along(dbeta, 1, 4) + normal * reference.along(dgamma, 1, 4)) / count
    return (g - centre) * scale, dgamma, dbeta, g


def _max_pool_grad(op: ops.MaxPoolGrad, operands: list[Any], places: list[Any]) -> Tensor:
    (dy, taps), (dx,), window = operands, places, op.window
    if taps.dtype == torch.uint8:
        return reference.max_pool_grad(dy, taps, dx.shape, window)
    return aten.max_pool2d_with_indices_backward(dy, dx, *window[:3], 1, window.ceil_mode, taps)


_FUNCTIONS: dict[type, Callable[..., Any]] = {
    ops.DataGrad: _data_grad,
    ops.Mirrors: _mirrors,
    ops.WeightGrad: _weight_grad,
    ops.EpilogueGrad: _epilogue_grad,
    ops.ActivationGrad: _activation_grad,
    ops.NormGrad: _norm_grad,
    ops.MaxPoolGrad: _max_pool_grad,
}


def kernel_for(node: Node) -> Kernel:
    """For a node of either pass."""
    if type(node.op) is ops.Composite:
        return nodes.apart(node, kernel_for)
    if (function := _FUNCTIONS.get(type(node.op))) is None:
        return nodes.kernel_for(node)
    return Kernel(functools.partial(function, node.op), needs_places=True)
