"""The kernels of a plan whose input needs a gradient: our own operations, which autograd knows."""

from typing import Any

import torch
from torch import Tensor

from fusedconv.backends import nodes
from fusedconv.backends.nodes import Kernel
from fusedconv.graph.graph import Node
from fusedconv.graph.layout import dense_like
from fusedconv.graph.ops import Conv, Copy, MaxPool
from fusedconv.graph.values import TensorSpec, describe
from fusedconv.ops.conv import conv_bias_act
from fusedconv.ops.max_pool import max_pool


class _Copy(torch.autograd.Function):
    """Turns the gradient's layout back, since some of PyTorch's backward passes need that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, to: TensorSpec) -> Tensor:
        ctx.spec = describe(x)._replace(strides=dense_like(tuple(x.shape), x.stride()))
        return to.empty().copy_(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:  # type: ignore[override]
        return _Copy.apply(dy, ctx.spec), None


def kernel_for(node: Node) -> Kernel:
    op = node.op
    if type(op) is Copy:
        return Kernel(lambda operands, _: _Copy.apply(operands[0], node.result.spec))
    if type(op) is MaxPool:
        return Kernel(lambda operands, _: max_pool(operands[0], op.window))
    if type(op) is not Conv:
        return nodes.kernel_for(node)

    def run(operands: list[Any], _: Any) -> Tensor:
        x, weight, bias, scale, residual, mask = operands
        others = {"scale": scale, "residual": residual, "mask": mask, **op.activation.keywords}
        geometry = op.stride, op.padding, op.dilation, op.groups
        return conv_bias_act(x.to(weight.dtype), weight, bias, *geometry, **others)

    return Kernel(run, "conv_bias_act, with autograd")
