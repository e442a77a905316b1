"""Batch norm with live statistics, a residual and an activation. For `fuse` alone."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedconv.activations import IDENTITY, Activation
from fusedconv.backends import reference
from fusedconv.backends.cuda import batch_norm as kernels
from fusedconv.backends.cuda.native import has_kernels
from fusedconv.backends.dtypes import sum_dtype
from fusedconv.backends.problem import NormSavings, RunningStatistics
from fusedconv.graph.layout import restrided
from fusedconv.ops.bias_act import ForwardPass, apply_bias_act, apply_gradients
from fusedconv.ops.checks import are_dense_vectors
from fusedconv.ops.routing import DIRECT, choose_backward_route, choose_route


def is_supported(x: Any, *per_channel: Tensor | None) -> bool:
    """Whether we take a dense tensor like `x` with these. PyTorch handles, or refuses, the rest."""
    return (
        len(x.shape) == 4
        and math.prod(x.shape) > x.shape[1]
        and are_dense_vectors(per_channel, x.shape[1], sum_dtype(x.dtype), x.device)
    )


def batch_norm_act(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running: RunningStatistics,
    activation: Activation,
) -> Tensor:
    """activation(batch_norm(x) + residual), where the residual has the shape and dtype of `x`."""
    if not activation.kind.smooth:
        return _BatchNormAct.apply(x, weight, bias, residual, running, activation)
    # Its gradient needs the value before the activation, which must therefore be written.
    z = _BatchNormAct.apply(x, weight, bias, residual, running, IDENTITY)
    return apply_bias_act(choose_route(z), z, None, 1, activation)


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running: RunningStatistics,
    activation: Activation,
    savings: NormSavings,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The result, and the three tensors that `backward` takes."""
    if has_kernels(x):
        launcher = kernels.launcher_for(x.shape, x.stride(), x.dtype, x.get_device(), activation)
        y, slopes, statistics = launcher.forward(x, weight, bias, residual, running, savings)
        return y, x, slopes, statistics
    if running.batches is not None:
        running.batches.add_(1)
    z = F.batch_norm(
        *(x.to(sum_dtype(x.dtype)), running.mean, running.variance, weight, bias),
        *(True, running.momentum, running.eps),
    )
    z = z if residual is None else z.add_(residual)
    y = reference.activate(z, activation).to(x.dtype)
    return y, x, None if activation == IDENTITY else z, None


def backward(
    dy: Tensor,
    weight: Tensor | None,
    saved: Sequence[Any],
    strides: tuple[int, ...],
    activation: Activation,
    eps: float,
    needs_residual: bool,
    direct: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of x, the weight, the bias and the residual.

    `strides` are those that x had: a hook on saved tensors may give it back with others. Unless
    `direct`, the gradients can be differentiated again, and a ReLU's slopes must have been kept.
    """
    x, slopes, statistics = saved
    if statistics is not None and direct:
        launcher = kernels.launcher_for(x.shape, strides, x.dtype, x.get_device(), activation)
        return launcher.backward(dy, restrided(x, strides), slopes, statistics, needs_residual)
    grad = apply_gradients(dy, slopes, None, ForwardPass(1, activation, strides), False)[0]
    return *reference.batch_norm_grad(grad, x, weight, eps), grad


class _BatchNormAct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, *others: Any) -> Tensor:
        bias, residual, running, activation = others
        savings = NormSavings(skips_slopes=not any(ctx.needs_input_grad))
        y, *saved = forward(x, weight, bias, residual, running, activation, savings)
        ctx.options = x.stride(), activation, running.eps
        ctx.save_for_backward(weight, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:  # type: ignore[override]
        (weight, *saved), needs = ctx.saved_tensors, ctx.needs_input_grad[:4]
        strides, activation, eps = ctx.options
        direct = choose_backward_route(dy, saved[0], weight) is DIRECT
        grads = backward(dy, weight, saved, strides, activation, eps, needs[3], direct)
        return *(g if needed else None for g, needed in zip(grads, needs, strict=True)), None, None
