"""The kernels of a plan whose input needs a gradient: our own operations, which autograd knows."""

from typing import Any

from torch import Tensor

from fusedconv.backends import nodes
from fusedconv.backends.nodes import Kernel
from fusedconv.graph.graph import Node
from fusedconv.graph.ops import Conv, MaxPool
from fusedconv.ops.conv import conv_bias_act
from fusedconv.ops.max_pool import max_pool


def kernel_for(node: Node) -> Kernel:
    op = node.op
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
