"""Runs the nodes that work on an image's or a pixel's statistics, in plain PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedconv.backends import pointwise
from fusedconv.graph.ops import Excite, LayerNorm, Mean, Moments, NormFactors


def _moments(op: Moments, operands: list[Any], places: list[Any]) -> Tensor:
    """Everything goes into the first part."""
    x, moments, sides = operands[0], places[0].zero_(), tuple(range(2, operands[0].dim()))
    mean, pixels = x.mean(sides, dtype=torch.float32).double(), math.prod(x.shape[2:])
    moments[0, :, 0] = mean * pixels
    if len(moments) > 1:
        moments[1, :, 0] = (x.float().var(sides, correction=0) + mean * mean) * pixels
    return moments


def _flat(vector: Tensor | None) -> Any:
    return None if vector is None else vector.flatten().float()


def _factors(op: NormFactors, operands: list[Any], places: list[Any]) -> tuple[Tensor, Tensor]:
    moments, gamma, beta = operands
    per_group = moments.sum(2).unflatten(2, (op.groups, -1)).mean(3) / op.pixels
    mean, square = per_group.repeat_interleave(moments.shape[3] // op.groups, 2)
    scale = ((square - mean * mean).clamp(min=0) + op.eps).rsqrt()
    scale = scale if gamma is None else scale * _flat(gamma)
    shift = -mean * scale if beta is None else _flat(beta) - mean * scale
    return scale.view_as(places[0]), shift.view_as(places[1])


def _mean(op: Mean, operands: list[Any], places: list[Any]) -> Tensor:
    return (operands[0][0].sum(1) / op.pixels).view_as(places[0])


def _excite(op: Excite, operands: list[Any], places: list[Any]) -> Tensor:
    x = (operands[0][0].sum(1) / op.pixels).float()
    for weight, bias, after in zip(operands[1::2], operands[2::2], op[1:3], strict=True):
        x = F.linear(x, weight.flatten(1).float(), _flat(bias))
        (x,) = pointwise.evaluate(after.expression, [x], after.numbers, after.precision)
    return x.view_as(places[0])


def _layer_norm(op: LayerNorm, operands: list[Any], places: list[Any]) -> Tensor:
    x, gamma, beta = operands
    y = F.layer_norm(x.movedim(1, -1).float(), x.shape[1:2], _flat(gamma), _flat(beta), op.eps)
    return y.movedim(-1, 1)


RUNNERS: dict[type, Callable[..., Any]] = {
    Moments: _moments,
    NormFactors: _factors,
    Mean: _mean,
    Excite: _excite,
    LayerNorm: _layer_norm,
}
