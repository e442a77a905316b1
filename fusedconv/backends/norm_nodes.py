"""Runs the nodes that work on an image's or a pixel's statistics, in plain PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedconv.backends import pointwise
from fusedconv.backends.dtypes import sum_dtype
from fusedconv.graph.ops import (
    Excite,
    GradientFactors,
    LayerNorm,
    LayerNormGrad,
    Mean,
    Moments,
    NormFactors,
)


def _moments(op: Moments, operands: list[Any], places: list[Any]) -> Tensor:
    """Everything goes into the first part."""
    x, moments = operands[0], places[0].zero_()
    dims = *[0] * op.over_batch, *range(2, x.dim())
    wide, pixels = sum_dtype(x.dtype), math.prod(x.shape[dim] for dim in dims)
    for power, terms in enumerate(operands):
        moments[power, :, 0] = terms.sum(dims, dtype=wide)
    if len(moments) > len(operands):
        mean = moments[0, :, 0] / pixels
        moments[1, :, 0] = (x.to(wide).var(dims, correction=0) + mean * mean) * pixels
    return moments


def _flat(vector: Tensor | None, dtype: torch.dtype = torch.float32) -> Any:
    return None if vector is None else vector.flatten().to(dtype)


def _group_means(table: Tensor, groups: int) -> Tensor:
    means = table.unflatten(-1, (groups, -1)).mean(-1)
    return means.repeat_interleave(table.shape[-1] // groups, -1)


def _factors(op: NormFactors, operands: list[Any], places: list[Any]) -> list[Tensor]:
    moments, gamma, beta = operands
    mean, square = _group_means(moments.sum(2), op.groups) / op.pixels
    inverse = ((square - mean * mean).clamp(min=0) + op.eps).rsqrt()
    scale = inverse if gamma is None else inverse * gamma.flatten()
    shift = -mean * scale if beta is None else beta.flatten() - mean * scale
    return [each.view_as(places[0]) for each in (scale, shift, mean, inverse)[: len(places)]]


def _gradient_factors(op: GradientFactors, operands: list[Any], places: list[Any]) -> Any:
    sums, mean, inverse = (table.flatten(1).double() for table in operands[:3])
    sums, gamma = sums.unflatten(0, (2, -1)), operands[3]
    scaled = sums if gamma is None else sums * gamma.flatten()
    first, second = _group_means(scaled, op.groups) / op.pixels
    factor = -(inverse**3) * second
    tables = (each.view_as(places[0]) for each in (factor, -inverse * first - factor * mean))
    return *tables, (sums[1] * inverse).sum(0), sums[0].sum(0)


def _mean(op: Mean, operands: list[Any], places: list[Any]) -> Tensor:
    return (operands[0].sum(2) / op.pixels).view_as(places[0])


def _excite(op: Excite, operands: list[Any], places: list[Any]) -> Tensor:
    x = (operands[0][0].sum(1) / op.pixels).float()
    for weight, bias, after in zip(operands[1::2], operands[2::2], op[1:3], strict=True):
        x = F.linear(x, weight.flatten(1).float(), _flat(bias))
        (x,) = pointwise.evaluate(after.expression, [x], after.numbers, after.precision)
    return x.view_as(places[0])


def layer_norm(op: LayerNorm, operands: list[Any], places: Any = None) -> Tensor:
    x, *affine = operands
    wide = sum_dtype(x.dtype)
    gamma, beta = (_flat(vector, wide) for vector in affine)
    return F.layer_norm(x.movedim(1, -1).to(wide), x.shape[1:2], gamma, beta, op.eps).movedim(-1, 1)


def _layer_norm_gradient(op: LayerNormGrad, operands: list[Any], places: list[Any]) -> Any:
    dy, x = (each.movedim(1, -1).to(sum_dtype(each.dtype)) for each in operands[:2])
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    inverse, sums = (variance + op.eps).rsqrt(), places[1].zero_()
    normal = (x - mean) * inverse
    for image, terms in enumerate((dy * normal, dy)):
        sums[0, image, 0] = terms.flatten(0, -2).sum(0)
    g = dy if operands[2] is None else dy * _flat(operands[2], dy.dtype)
    centre = g.mean(-1, keepdim=True) + normal * (g * normal).mean(-1, keepdim=True)
    return ((g - centre) * inverse).movedim(-1, 1), sums


RUNNERS: dict[type, Callable[..., Any]] = {
    Moments: _moments,
    NormFactors: _factors,
    Mean: _mean,
    Excite: _excite,
    GradientFactors: _gradient_factors,
    LayerNorm: layer_norm,
    LayerNormGrad: _layer_norm_gradient,
}
