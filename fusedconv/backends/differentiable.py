"""Runs a forward node with operators that autograd knows, to any order."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedconv.backends import nodes, norm_nodes, reference
from fusedconv.backends.dtypes import sum_dtype
from fusedconv.graph import ops
from fusedconv.graph.graph import Node
from fusedconv.graph.layout import dense_spec
from fusedconv.graph.values import TensorSpec, describe


class _Copy(torch.autograd.Function):
    """Turns the gradient's layout back, since some of PyTorch's backward passes need that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, to: TensorSpec) -> Tensor:
        ctx.spec = dense_spec(describe(x))
        return x.new_empty_strided(to.shape, to.strides, dtype=to.dtype).copy_(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:  # type: ignore[override]
        return _Copy.apply(dy, ctx.spec), None


def conformed(tensor: Tensor, spec: TensorSpec) -> Tensor:
    is_alike = (tensor.dtype, tensor.stride()) == (spec.dtype, spec.strides)
    return tensor if is_alike else _Copy.apply(tensor, spec)


def _normalised(x: Tensor, op: ops.GroupNorm) -> Tensor:
    grouped = x.unflatten(1, (op.groups, -1))
    variance, mean = torch.var_mean(grouped, (2, 3, 4), correction=0, keepdim=True)
    return ((grouped - mean) * (variance + op.eps).rsqrt()).flatten(1, 2)


def run(node: Node, operands: list[Any]) -> Any:
    """Only a `Call` returns more than its first result, and only a `Call` updates statistics."""
    op = node.op
    if type(op) is ops.Call:
        args, kwargs = op.bind(operands)
        return op.target(*args, **kwargs)
    spec = node.result.spec
    if type(op) is ops.Copy:
        return _Copy.apply(operands[0], spec)
    if type(op) is ops.Conv:
        return nodes.conv(op, spec, *operands)
    if type(op) is ops.MaxPool:
        return nodes.pool(op.window, *operands)
    if type(op) is ops.Fold:
        return nodes.fold(op, operands, len(spec.shape), sum_dtype(spec.dtype)).to(spec.dtype)
    if type(op) is ops.LayerNorm:
        return norm_nodes.layer_norm(op, operands).to(spec.dtype)
    if type(op) is ops.GroupNorm:
        x, gamma, beta, residual = operands
        operands = [_normalised(x.to(sum_dtype(spec.dtype)), op), beta, gamma, residual]
    if type(op) is ops.LiveNorm:
        given = ops.NormInputs(*operands)
        wide = given.x.to(sum_dtype(spec.dtype))
        normal = F.batch_norm(wide, None, None, given.gamma, given.beta, True, 0, op.eps)
        operands = [normal, None, None, given.residual]
    assert isinstance(op, ops.LiveNorm | ops.GroupNorm | ops.Epilogue)
    return reference.activate(nodes.before_activation(*operands), op.activation).to(spec.dtype)
