"""conv_bias_act and its gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedconv.activations import IDENTITY, KINDS, RELU
from fusedconv.backends import reference
from fusedconv.backends.cuda import conv as cuda_conv
from fusedconv.backends.cuda import native
from fusedconv.backends.dtypes import autocast_dtype
from fusedconv.backends.problem import ConvProblem
from fusedconv.graph.layout import dense_strides, restrided
from fusedconv.ops.bias_act import apply_bias_act
from fusedconv.ops.conv_checks import Checked, check_conv
from fusedconv.ops.conv_gradients import epilogue_gradients, operand_gradients, runs_directly
from fusedconv.ops.known_calls import KnownCalls
from fusedconv.ops.routing import AUTOGRAD, DIRECT, PLAIN, REGISTERED, choose_route, register
from fusedconv.torch_private import bare_apply, without_autocast

known_calls = KnownCalls()


def conv_bias_act(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    act: str = "relu",
    alpha: float | None = None,
    gain: float = 1.0,
    clamp: float | None = None,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Returns `clamp(gain * act((conv2d(x, weight) * scale + bias + residual) * mask))`.

    The first seven arguments are those of `F.conv2d`. `bias` and `scale` hold one value for each
    output channel; `residual` and `mask` broadcast to the output. `alpha` is leaky ReLU's slope,
    and `clamp=c` limits the result to `[-c, c]`.
    """
    tensors = x, weight, bias, scale, residual, mask
    options = stride, padding, dilation, groups, act, alpha, gain, clamp
    if not is_dynamo_compiling() and isinstance(x, Tensor):
        present = [t for t in tensors if t is not None]
        absent = weight is None, bias is None, scale is None, residual is None, mask is None
        key = *options, absent, autocast_dtype(x)
        if run := known_calls.recall(present, key):
            return run(*tensors)
    route = choose_route(*tensors)
    checked = check_conv(tensors, options, cache=route is DIRECT or route is AUTOGRAD)
    problem = checked.problem
    if not checked.is_ready:
        return _with_ready_input(checked, *tensors)
    if route is DIRECT:
        known_calls.remember(present, key, functools.partial(run_conv, problem))
        return run_conv(problem, *tensors)
    if route is PLAIN:
        return reference.conv(problem, *tensors)

    if x.dtype != problem.dtype or weight.dtype != problem.dtype:
        return _again(problem, x.to(problem.dtype), weight.to(problem.dtype), *tensors[2:])
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        # These gradients need values that a fused forward pass never writes.
        if (scale is not None and scale.requires_grad) or (mask is not None and mask.requires_grad):
            y = _again(problem, x, weight, None, None, None, None, activate=False)
            return reference.epilogue(y, problem.activation, *tensors[2:])
        if problem.activation != RELU and problem.activation != IDENTITY:
            y = _again(problem, *tensors, activate=False)
            return apply_bias_act(choose_route(y), y, None, 1, problem.activation)
    if route is REGISTERED:
        geometry = problem.stride, problem.padding, problem.dilation, problem.groups
        return torch.ops.fusedconv.conv_bias_act(*tensors, *geometry, *problem.activation)
    known_calls.remember(present, key, functools.partial(_apply, problem))
    return _apply(problem, *tensors)


def _again(problem: ConvProblem, *tensors: Any, activate: bool = True) -> Tensor:
    x, weight, bias, scale, residual, mask = tensors
    activation = problem.activation if activate else IDENTITY
    return conv_bias_act(
        *(x, weight, bias, problem.stride, problem.padding, problem.dilation, problem.groups),
        **activation.keywords(),
        scale=scale,
        residual=residual,
        mask=mask,
    )


def _with_ready_input(checked: Checked, x: Tensor, *others: Tensor | None) -> Tensor:
    rows, columns = checked.extra_padding
    batch = x if x.dim() == 4 else x.unsqueeze(0)
    if rows or columns:
        batch = F.pad(batch, (0, columns, 0, rows))
    y = _again(checked.problem, batch, *others)
    return y if x.dim() == 4 else y.squeeze(0)


def run_conv(problem: ConvProblem, x: Tensor, *others: Any) -> Tensor:
    if x.is_cuda and problem.out_shape[0] and native.cudnn[x.get_device()] is not None:
        return cuda_conv.conv(problem, x, *others)
    weight, bias, scale, residual, mask = others
    return reference.conv(problem, x, weight, bias, scale, residual, mask, in_place=True)


def _save(ctx: Any, problem: ConvProblem, tensors: Sequence[Any], y: Tensor) -> None:
    x, weight, _, scale, _, mask = tensors
    ctx.problem = problem
    # Only a ReLU needs the output, so a linear one may be modified in place.
    ctx.save_for_backward(x, weight, scale, mask, y if problem.activation == RELU else None)


def _backward(ctx: Any, dy: Tensor, needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    x, weight, scale, mask, y = ctx.saved_tensors
    p: ConvProblem = ctx.problem
    needs_x, needs_weight, needs_bias, _, needs_residual = needs[:5]
    direct = ctx.is_eager and runs_directly(dy)
    dconv, dbias, summand = epilogue_gradients(
        p, direct, dy, (y, mask, scale), needs_bias, needs_residual
    )
    dresidual = None
    if needs_residual and summand is not None and p.residual:
        dresidual = summand.to(torch.promote_types(p.dtype, p.residual.dtype))
        dresidual = dresidual.sum_to_size(p.residual.shape).to(p.residual.dtype)
    dx, dweight = operand_gradients(p, direct, dconv, x, weight, (needs_x, needs_weight))
    return dx, dweight, dbias, None, dresidual, None


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, problem: ConvProblem, *tensors: Any) -> Tensor:
        y, ctx.is_eager = run_conv(problem, *tensors), True
        _save(ctx, problem, tensors, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, *_backward(ctx, dy, ctx.needs_input_grad[1:])


_apply = bare_apply(_Conv)


def _registered_problem(arguments: Sequence[Any], cache: bool) -> ConvProblem:
    *geometry, code, alpha, gain, clamp = arguments[6:]
    name = KINDS[code].name
    # The operands were cast before the op was recorded.
    with without_autocast():
        return check_conv(arguments[:6], (*geometry, name, alpha, gain, clamp), cache).problem


def _registered_forward(*arguments: Any) -> Tensor:
    problem = _registered_problem(arguments, cache=True)
    with without_autocast():
        y = run_conv(problem, *arguments[:6])
    return restrided(y, dense_strides(problem.out_shape, problem.channels_last))


def _registered_fake(*arguments: Any) -> Tensor:
    problem = _registered_problem(arguments, cache=False)
    strides = dense_strides(problem.out_shape, problem.channels_last)
    return arguments[0].new_empty_strided(problem.out_shape, strides)


def _registered_save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    problem = _registered_problem(inputs, cache=False)
    _save(ctx, problem, inputs[:6], output)
    ctx.is_eager = False
    ctx.is_differentiable = problem.activation in (RELU, IDENTITY) and not any(
        t is not None and t.requires_grad for t in (inputs[3], inputs[5])
    )


def _registered_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if not ctx.is_differentiable:
        raise RuntimeError("call fusedconv.conv_bias_act, not its registered op, for this gradient")
    return *_backward(ctx, grad, ctx.needs_input_grad), *[None] * 8


register(
    "conv_bias_act(Tensor x, Tensor weight, Tensor? bias, Tensor? scale, Tensor? residual, "
    "Tensor? mask, SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups, "
    "int act, float alpha, float gain, float? clamp) -> Tensor",
    _registered_forward,
    _registered_fake,
    _registered_save,
    _registered_backward,
)
