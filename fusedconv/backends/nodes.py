"""Runs any node of a graph in plain PyTorch. Without places to write to, it is differentiable."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedconv.activations import IDENTITY
from fusedconv.backends import reference
from fusedconv.backends.dtypes import sum_dtype
from fusedconv.graph.graph import Node
from fusedconv.graph.operators import with_out
from fusedconv.graph.ops import FOLD_TERM, Call, Conv, Copy, Epilogue, Fold, Joined, MaxPool, Window


class Kernel(NamedTuple):
    """`run` takes a node's operands and a place for each result, and returns the results.

    A place may be None unless `needs_places`. The caller copies a result that lies elsewhere.
    """

    run: Callable[[list[Any], list[Any]], Any]
    name: str = "plain PyTorch"
    microseconds: float | None = None
    needs_places: bool = False


def _call(op: Call, operands: list[Any], places: list[Any]) -> Any:
    args, kwargs = op.bind(operands)
    if len(places) == 1 and places[0] is not None and (variant := with_out(op.target)):
        return variant(*args, **kwargs, out=places[0])
    return op.target(*args, **kwargs)


def _copy(operands: list[Any], places: list[Any]) -> Tensor:
    return places[0].copy_(operands[0])


def _conv(op: Conv, dtype: torch.dtype, x: Tensor, weight: Tensor, *epilogue: Any) -> Tensor:
    bias, scale, *others = epilogue
    inner = None
    if bias is not None and scale is None and bias.dtype == dtype:
        inner, bias = bias.reshape(-1), None
    y = torch.conv2d(x.to(dtype), weight, inner, op.stride, op.padding, op.dilation, op.groups)
    return reference.epilogue(y, op.activation, bias, scale, *others)


def _pool(window: Window, x: Tensor) -> Tensor:
    return torch.max_pool2d(x, window.kernel, window.stride, window.padding, 1, window.ceil_mode)


def _joined(op: Joined, dtype: torch.dtype, x: Tensor, weight: Tensor, *others: Any) -> Any:
    bias, residual, shortcut_weight, *follower = others
    if op.shortcut:
        residual = _conv(op.shortcut, dtype, residual, shortcut_weight, None, None, None, None)
    y = _conv(op.main, dtype, x, weight, bias, None, residual, None)
    if op.follower:
        return y, _conv(op.follower, dtype, y, *follower, None, None, None)
    return _pool(op.window, y) if op.window else y


def _epilogue(op: Epilogue, x: Tensor, bias: Any, scale: Any, residual: Any) -> Tensor:
    z = x.to(sum_dtype(x.dtype))
    if scale is not None:
        z = z * reference.along(scale, 1, x.dim())
    if bias is not None:
        z = z + reference.along(bias, 1, x.dim())
    if residual is not None:
        z = z + residual
    return z if op.activation == IDENTITY else reference.activate(z, op.activation)


def fold(op: Fold, operands: Sequence[Any], rank: int) -> Tensor:
    """In float64, so that the result is rounded once."""
    terms = []
    for index, eps in enumerate(op.eps):
        source, *vectors = operands[index * FOLD_TERM : (index + 1) * FOLD_TERM]
        mean, gamma, variance, beta = (
            None if v is None else reference.along(v.double(), 0, rank) for v in vectors
        )
        term: Any = op.fill if source is None else source.double()
        term = term if mean is None else term - mean
        term = term if gamma is None else term * gamma
        term = term if variance is None else term / (variance + eps).sqrt()
        terms.append(term if beta is None else term + beta)
    return sum(terms[1:], terms[0])


def kernel_for(node: Node) -> Kernel:
    op = node.op
    if type(op) is Call:
        return Kernel(functools.partial(_call, op))
    if type(op) is Copy:
        return Kernel(_copy, needs_places=True)
    dtype, rank = node.result.spec.dtype, len(node.result.spec.shape)
    if type(op) is Fold:
        return Kernel(lambda xs, places: places[0].copy_(fold(op, xs, rank)), needs_places=True)
    if type(op) is Conv:
        return Kernel(lambda operands, _: _conv(op, dtype, *operands))
    if type(op) is Joined:
        return Kernel(lambda operands, _: _joined(op, dtype, *operands))
    if type(op) is MaxPool:
        return Kernel(lambda operands, _: _pool(op.window, *operands))
    assert type(op) is Epilogue
    return Kernel(lambda operands, _: _epilogue(op, *operands))
