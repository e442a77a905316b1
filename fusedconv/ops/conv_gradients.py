"""The steps of a convolution's backward pass.

With `direct` they run on our kernels and tuned plans. Otherwise they are made of differentiable
operators, which serves other devices and the higher orders.
"""

import torch
from torch import Tensor

from fusedconv.backends import reference
from fusedconv.backends.cuda import conv as cuda_conv
from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.kernels import elementwise
from fusedconv.backends.problem import DATA_GRAD, WEIGHT_GRAD, ConvProblem
from fusedconv.graph.layout import dense_strides
from fusedconv.ops.routing import DIRECT, choose_backward_route


def runs_directly(dy: Tensor) -> bool:
    return (
        choose_backward_route(dy) is DIRECT and not torch.is_grad_enabled() and native.has_cudnn(dy)
    )


def epilogue_gradients(
    p: ConvProblem,
    direct: bool,
    dy: Tensor,
    saved: tuple[Tensor | None, Tensor | None, Tensor | None],
    needs_bias: bool,
    needs_residual: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Those of the bare convolution, the bias and the residual before any broadcast.

    `saved` is a ReLU's output, the mask and the scale.
    """
    bias = p.bias if needs_bias else None
    if direct:
        strides, dtype = dense_strides(p.out_shape, p.channels_last), bias and bias.dtype
        grads = elementwise.epilogue_grad(dy, strides, *saved, dtype, needs_residual)
    else:
        grads = reference.epilogue_grad(dy, *saved, needs_bias)
    dconv, dbias, dresidual = grads
    if bias and dbias is not None and (dbias.shape, dbias.dtype) != (bias.shape, bias.dtype):
        dbias = dbias.reshape(bias.shape).to(bias.dtype)
    return dconv, dbias, dresidual


def operand_gradients(
    p: ConvProblem,
    direct: bool,
    dconv: Tensor,
    x: Tensor,
    weight: Tensor,
    needs: tuple[bool, bool],
) -> tuple[Tensor | None, Tensor | None]:
    """Those of x and the weight, as far as they are needed."""
    needs_x, needs_weight = needs
    if not needs_x and not needs_weight:
        return None, None
    # A hook on saved tensors may give them back with other strides.
    if not direct or x.stride() != p.x.strides or weight.stride() != p.weight.strides:
        return reference.conv_gradients(p, dconv, x, weight, needs_x, needs_weight)

    # The weight's comes first, so that the next layer finds the other one in L2.
    dx, dweight, no_epilogue = None, None, (None,) * 4
    if needs_weight:
        dweight = cuda_conv.conv(p.gradient(WEIGHT_GRAD), x, dconv, *no_epilogue)
    if needs_x:
        dx = cuda_conv.conv(p.gradient(DATA_GRAD), dconv, weight, *no_epilogue)
    return dx, dweight
