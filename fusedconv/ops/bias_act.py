"""bias_act and its gradients."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedconv.activations import IDENTITY, KINDS, Activation, parse_activation
from fusedconv.backends import reference, slabs
from fusedconv.backends.cuda.kernels import elementwise
from fusedconv.backends.cuda.native import has_kernels
from fusedconv.backends.dtypes import sum_dtype
from fusedconv.graph.ops import slopes_size
from fusedconv.ops.checks import (
    as_int,
    check_device,
    check_float,
    check_impl,
    check_output_size,
    check_tensor,
    checked,
)
from fusedconv.ops.known_calls import KnownCalls
from fusedconv.ops.routing import (
    AUTOGRAD,
    DIRECT,
    PLAIN,
    REGISTERED,
    Route,
    choose_backward_route,
    choose_route,
    register,
)
from fusedconv.torch_private import bare_apply

known_calls = KnownCalls()


def bias_act(
    x: Tensor,
    b: Tensor | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
    impl: str = "cuda",
) -> Tensor:
    """Returns `clamp(gain * act(x + b))`, with the 1-D `b` broadcast along `dim`.

    The result has the dtype and layout of `x`, whatever autocast says. `alpha` is leaky ReLU's
    slope. `gain` defaults to the square root of 2 for relu, leaky_relu and swish, and else to 1.
    `clamp=c` limits the result to `[-c, c]`. `impl="ref"` forces plain PyTorch.
    """
    present, key = (x,) if b is None else (x, b), (b is None, dim, act, alpha, gain, clamp, impl)
    if not is_dynamo_compiling() and (run := known_calls.recall(present, key)):
        return run(x, b)
    route = choose_route(x, b)
    is_eager = route is DIRECT or route is AUTOGRAD
    if not is_eager or x is None:
        check_tensor("x", x)
        if b is not None:
            check_tensor("b", b)
    specs = (x.shape, x.dtype, x.device), None if b is None else (b.shape, b.dtype, b.device)
    cached = _check_cached if is_eager else None
    dim, activation = checked(check_bias_act, cached, *specs, dim, impl, act, alpha, gain, clamp)
    route = PLAIN if impl == "ref" else route
    if route is DIRECT or route is AUTOGRAD:
        run = elementwise.prepare_bias_act(x, b, dim, activation) if has_kernels(x) else None
        if run := _bound(dim, activation, run) if route is AUTOGRAD else run:
            known_calls.remember(present, key, run)
    return apply_bias_act(route, x, b, dim, activation)


def _bound(dim: int, activation: Activation, prepared: Any) -> Any:
    return lambda x, b: _apply(x, b, dim, activation, prepared)


def check_bias_act(x: Any, b: Any, dim: int, impl: str, *activation: Any) -> tuple[int, Activation]:
    shape, dtype, device = x
    check_float("x", dtype)
    check_output_size(shape)
    check_impl(impl)
    if b is None:
        return 0, parse_activation(*activation)
    check_float("b", b[1])
    check_device("b", b[2], device)
    dim = as_int("dim", dim)
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim must be a dimension of x, which has shape {tuple(shape)}, got {dim}")
    if b[0] != (shape[dim],):
        raise ValueError(
            f"b must have shape ({shape[dim]},) to match dimension {dim} of x, got {tuple(b[0])}"
        )
    return dim % len(shape), parse_activation(*activation)


_check_cached = functools.lru_cache(1024, typed=True)(check_bias_act)


def apply_bias_act(
    route: Route, x: Tensor, b: Tensor | None, dim: int, activation: Activation
) -> Tensor:
    if route is DIRECT:
        return _forward(x, b, dim, activation, keep_slopes=False)[0]
    if route is AUTOGRAD:
        return _apply(x, b, dim, activation, None)
    if route is REGISTERED:
        needs_grad = x.requires_grad or (b is not None and b.requires_grad)
        keep_slopes = needs_grad and torch.is_grad_enabled()
        return torch.ops.fusedconv.bias_act(x, b, dim, *activation, keep_slopes)[0]
    return reference.bias_act(x, b, dim, activation)


def _depends_on_input(activation: Activation) -> bool:
    """Whether the derivative does."""
    return activation.code != IDENTITY.code or activation.clamp is not None


def empty_slopes(x: Tensor, activation: Activation) -> Tensor | None:
    if not KINDS[activation.code].smooth and _depends_on_input(activation):
        size = slopes_size(x.numel(), x.dtype, activation)
        return x.new_empty(size, dtype=torch.uint8)
    return None


def _forward(
    x: Tensor, b: Tensor | None, dim: int, activation: Activation, keep_slopes: bool
) -> tuple[Tensor, Tensor | None]:
    """The result, and the slopes if they were wanted and a kernel made them."""
    if not has_kernels(x):
        return slabs.bias_act(x, b, dim, activation), None
    slopes = empty_slopes(x, activation) if keep_slopes else None
    y = elementwise.epilogue(x, torch.empty_like(x), activation, dim, b, None, None, None, slopes)
    return y, slopes


class ForwardPass(NamedTuple):
    """What the backward pass knows of the forward one, tensors aside."""

    dim: int
    activation: Activation
    strides: Sequence[int]  # The output's, which is the order of the slopes.


def _gradients(
    dy: Tensor, saved: Tensor | None, b: Tensor | None, forward: ForwardPass, sum_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """dx and, in the dtype of sums, db. `saved` is the slopes, the input or nothing."""
    dim, activation, strides = forward
    backend = elementwise if has_kernels(dy) else slabs
    dx = dy.new_empty_strided(dy.shape, strides)
    return dx, backend.activation_grad(dy, dx, saved, b, activation, dim, sum_bias)


def apply_gradients(
    dy: Tensor, saved: Tensor | None, b: Tensor | None, forward: ForwardPass, sum_bias: bool
) -> tuple[Tensor, Tensor | None]:
    route = choose_backward_route(dy, saved, b)
    if route is DIRECT:
        return _gradients(dy, saved, b, forward, sum_bias)
    if route is AUTOGRAD:
        return _BiasActGrad.apply(dy, saved, b, forward, sum_bias)
    dim, activation, strides = forward
    dx, db = torch.ops.fusedconv.bias_act_grad(dy, saved, b, dim, *activation, strides, sum_bias)
    return dx, db if sum_bias else None


def _save(
    ctx: Any, x: Tensor, b: Tensor | None, slopes: Tensor | None, forward: ForwardPass
) -> None:
    ctx.forward_pass = forward
    ctx.bias_dtype = None if b is None else b.dtype
    # Never the output, so the caller may modify it in place.
    if slopes is not None or not _depends_on_input(forward.activation):
        ctx.save_for_backward(slopes, None)
    else:
        ctx.save_for_backward(x, b)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
    saved, b = ctx.saved_tensors
    forward: ForwardPass = ctx.forward_pass
    needs_x, needs_b = ctx.needs_input_grad[:2]
    if forward.activation == IDENTITY:
        dx, db = dy, reference.sum_except(dy, forward.dim) if needs_b else None
    elif KINDS[forward.activation.code].smooth and torch.is_grad_enabled():
        # The gradient will be differentiated, and it depends on the input.
        # An alias, so that hooks on the input do not fire a second time.
        z = reference.add_bias(saved, b, forward.dim).view_as(saved)
        y = reference.activate(z, forward.activation)
        (grad,) = torch.autograd.grad(y, z, dy.to(z.dtype), create_graph=True)
        dx, db = grad.to(dy.dtype), reference.sum_except(grad, forward.dim) if needs_b else None
    else:
        dx, db = apply_gradients(dy, saved, b, forward, needs_b)
    return dx if needs_x else None, None if db is None else db.to(ctx.bias_dtype)


def _second_backward(ctx: Any, ddx: Tensor, ddb: Tensor | None) -> Tensor:
    """A piecewise-linear gradient multiplies by constants, so it is its own gradient."""
    saved, b = ctx.saved_tensors
    forward: ForwardPass = ctx.forward_pass
    if ddb is not None and ctx.sum_bias:
        ddx = apply_bias_act(choose_route(ddx, ddb), ddx, ddb, forward.dim, IDENTITY)
    return apply_gradients(ddx, saved, b, forward, sum_bias=False)[0]


def _save_second(ctx: Any, saved: Tensor | None, b: Tensor | None, *options: Any) -> None:
    ctx.forward_pass, ctx.sum_bias = options
    ctx.save_for_backward(saved, b)


class _BiasAct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, b: Tensor | None, dim: int, activation: Activation, prepared: Any
    ) -> Tensor:
        if prepared:
            y = prepared(x, b, slopes := empty_slopes(x, activation))
        else:
            y, slopes = _forward(x, b, dim, activation, keep_slopes=True)
        _save(ctx, x, b, slopes, ForwardPass(dim, activation, y.stride()))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:  # type: ignore[override]
        return *_backward(ctx, dy), None, None, None


_apply = bare_apply(_BiasAct)


class _BiasActGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, *others: Any) -> tuple[Tensor, Tensor | None]:
        _save_second(ctx, *others)
        # An unused bias gradient then arrives as None, and costs no pass.
        ctx.set_materialize_grads(False)
        ctx.like = dy.shape, dy.dtype
        return _gradients(dy, *others)

    @staticmethod
    def backward(ctx: Any, ddx: Tensor | None, ddb: Tensor | None) -> Any:  # type: ignore[override]
        if ddx is None:
            if ddb is None:
                return (None,) * 5
            ddx = ddb.new_zeros(ctx.like[0], dtype=ctx.like[1])
        return _second_backward(ctx, ddx, ddb), None, None, None, None


def _registered_fake(x: Tensor, b: Tensor | None, dim: int, *options: Any) -> tuple[Tensor, Tensor]:
    slopes = empty_slopes(x, Activation(*options[:4])) if options[4] and has_kernels(x) else None
    return torch.empty_like(x), x.new_empty(0, dtype=torch.uint8) if slopes is None else slopes


def _registered_forward(
    x: Tensor, b: Tensor | None, dim: int, *options: Any
) -> tuple[Tensor, Tensor]:
    y, slopes = _forward(x, b, dim, Activation(*options[:4]), options[4])
    return y, x.new_empty(0, dtype=torch.uint8) if slopes is None else slopes


def _registered_save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    x, b, dim, *activation, _ = inputs
    y, slopes = output
    forward = ForwardPass(dim, Activation(*activation), y.stride())
    _save(ctx, x, b, slopes if slopes.numel() > 0 else None, forward)


def _registered_grad_fake(dy: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    _, _, dim, *_, strides, sum_bias = others
    db = dy.new_empty(dy.shape[dim] if sum_bias else 0, dtype=sum_dtype(dy.dtype))
    return dy.new_empty_strided(dy.shape, strides), db


def _registered_grad(dy: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    saved, b, dim, *activation, strides, sum_bias = others
    dx, db = _gradients(dy, saved, b, ForwardPass(dim, Activation(*activation), strides), sum_bias)
    absent = dy.new_empty(0, dtype=sum_dtype(dy.dtype))
    return dx, absent if db is None else db


def _registered_grad_save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    _, saved, b, dim, *activation, strides, sum_bias = inputs
    _save_second(ctx, saved, b, ForwardPass(dim, Activation(*activation), strides), sum_bias)


_ACTIVATION = "int act, float alpha, float gain, float? clamp"
register(
    f"bias_act(Tensor x, Tensor? b, int dim, {_ACTIVATION}, bool keep_slopes) -> (Tensor, Tensor)",
    _registered_forward,
    _registered_fake,
    _registered_save,
    lambda ctx, dy, _: (*_backward(ctx, dy), *[None] * 6),
)
register(
    f"bias_act_grad(Tensor dy, Tensor? saved, Tensor? b, int dim, {_ACTIVATION}, "
    "SymInt[] strides, bool sum_bias) -> (Tensor, Tensor)",
    _registered_grad,
    _registered_grad_fake,
    _registered_grad_save,
    lambda ctx, ddx, ddb: (_second_backward(ctx, ddx, ddb), *[None] * 9),
)
