"""StyleGAN3's filtered_lrelu and its gradients."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedconv.activations import CODES, Activation
from fusedconv.backends import filtered as plain
from fusedconv.backends import reference
from fusedconv.backends.cuda.kernels import filtered as kernel
from fusedconv.backends.cuda.kernels.resample import output_layout
from fusedconv.backends.cuda.native import has_kernels
from fusedconv.backends.filtered import FilteredProblem
from fusedconv.backends.problem import Axis, Resampling
from fusedconv.graph.layout import restrided
from fusedconv.ops.bias_act import bias_act
from fusedconv.ops.filtered_lrelu_checks import check_filtered_lrelu
from fusedconv.ops.known_calls import KnownCalls
from fusedconv.ops.routing import (
    AUTOGRAD,
    DIRECT,
    REGISTERED,
    Route,
    choose_backward_route,
    choose_route,
    register,
)
from fusedconv.ops.upfirdn2d import upfirdn2d
from fusedconv.torch_private import bare_apply

known_calls = KnownCalls()
_MOST_TAPS = {1: 16, 2: 32, 4: 32}  # Along an axis, for each factor that the kernel takes.
_SQRT2 = math.sqrt(2)


def filtered_lrelu(
    x: Tensor,
    fu: Tensor | None = None,
    fd: Tensor | None = None,
    b: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: int | Sequence[int] = 0,
    gain: float = _SQRT2,
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    impl: str = "cuda",
) -> Tensor:
    """Adds `b`, upsamples with `fu`, applies leaky ReLU, gain and clamp, and downsamples with `fd`.

    The filters and `padding` are as in `upfirdn2d`, and the padding is that of the upsampled image.
    The result has the dtype and layout of `x`, whatever autocast says. `impl="ref"` forces plain
    PyTorch.
    """
    padding = tuple(padding) if type(padding) is list else padding
    options = up, down, padding, gain, slope, clamp, flip_filter, impl
    present = [x, *[t for t in (fu, fd, b) if t is not None]]
    key = fu is None, fd is None, b is None, *options
    if not is_dynamo_compiling() and (run := known_calls.recall(present, key)):
        return run(x, fu, fd, b, None)
    route = choose_route(x, fu, fd, b)
    is_eager = route is DIRECT or route is AUTOGRAD
    problem = check_filtered_lrelu((x, fu, fd, b), options, cache=is_eager)
    if _only_activates(fu, fd, problem):
        return bias_act(x, b, 1, "leaky_relu", slope, gain, clamp, impl)
    is_fused = impl == "cuda" and _suits_kernel(x, fu, fd, problem)
    if not is_fused or not (has_kernels(x) if is_eager else route is REGISTERED):
        return composition(x, fu, fd, b, *options)
    if route is DIRECT:
        known_calls.remember(present, key, kernel.prepare(x, fu, fd, b, problem, kernel.NO_SLOPES))
    elif route is AUTOGRAD:
        known_calls.remember(present, key, functools.partial(_apply, route, problem=problem))
    return _apply(route, x, fu, fd, b, None, problem)


def composition(
    x: Tensor, fu: Tensor | None, fd: Tensor | None, b: Tensor | None, *options: Any
) -> Tensor:
    """The same from `bias_act` and `upfirdn2d`, with the upsampled tensor in memory."""
    up, down, padding, gain, slope, clamp, flip_filter, impl = options
    if b is not None:
        x = bias_act(x, b, impl=impl)
    x = upfirdn2d(x, fu, up, 1, padding, flip_filter, up**2, impl)
    x = bias_act(x, act="leaky_relu", alpha=slope, gain=gain, clamp=clamp, impl=impl)
    if fd is None and down == 1:
        return x
    return upfirdn2d(x, fd, 1, down, 0, flip_filter, 1, impl)


def _only_activates(fu: Tensor | None, fd: Tensor | None, problem: FilteredProblem) -> bool:
    axes = problem.up.rows, problem.up.columns, problem.down.rows, problem.down.columns
    return (
        fu is None
        and fd is None
        and all(a.up == a.down == 1 and a.pad == 0 and a.size == a.out for a in axes)
    )


def _suits_kernel(x: Tensor, fu: Tensor | None, fd: Tensor | None, p: FilteredProblem) -> bool:
    # No kernel computes a filter's gradient.
    if torch.is_grad_enabled() and any(f is not None and f.requires_grad for f in (fu, fd)):
        return False
    return x.dtype != torch.float64 and all(
        any(
            r.rows.up * r.rows.down == factor == r.columns.up * r.columns.down
            and r.rows.taps <= most
            and r.columns.taps <= most
            for factor, most in _MOST_TAPS.items()
        )
        for r in (p.up, p.down)
    )


def _apply(
    route: Route,
    x: Tensor,
    fu: Tensor | None,
    fd: Tensor | None,
    b: Tensor | None,
    slopes: Tensor | None,
    problem: FilteredProblem,
) -> Tensor:
    """With `slopes` in the activation's place it is linear, and the gradient of any order."""
    if route is DIRECT:
        return _forward(x, fu, fd, b, slopes, problem, keep_slopes=False)[0]
    if route is AUTOGRAD:
        return _recorded(x, fu, fd, b, slopes, problem)
    needs_grad = x.requires_grad or (b is not None and b.requires_grad)
    keep_slopes = slopes is None and needs_grad and torch.is_grad_enabled()
    up, down, activation = problem
    axes = [*up.rows, *up.columns, *down.rows, *down.columns]
    numbers = up.gain, down.gain, activation.alpha, activation.gain, activation.clamp
    tensors = x, fu, fd, b, slopes
    return torch.ops.fusedconv.filtered_lrelu(*tensors, axes, up.correlate, *numbers, keep_slopes)[
        0
    ]


def _forward(
    x: Tensor,
    fu: Tensor | None,
    fd: Tensor | None,
    b: Tensor | None,
    slopes: Tensor | None,
    problem: FilteredProblem,
    keep_slopes: bool,
) -> tuple[Tensor, Tensor | None]:
    """The result, and the slopes that were given or asked for."""
    mode = kernel.NO_SLOPES if slopes is None else kernel.READS_SLOPES
    if slopes is not None:
        slopes = slopes.contiguous()  # A hook on saved tensors may bring them back otherwise.
    elif keep_slopes:
        mode = kernel.WRITES_SLOPES
        slopes = x.new_empty(plain.slopes_shape(x, problem), dtype=torch.int32)
    if has_kernels(x):
        return kernel.prepare(x, fu, fd, b, problem, mode)(x, fu, fd, b, slopes), slopes
    return plain.run(x, fu, fd, b, slopes, problem, mode == kernel.READS_SLOPES), slopes


def _save(ctx: Any, problem: FilteredProblem, b: Tensor | None, *saved: Tensor | None) -> None:
    ctx.problem, ctx.bias_dtype = problem, None if b is None else b.dtype
    ctx.save_for_backward(*saved)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    needs_x, needs_fu, needs_fd, needs_b = ctx.needs_input_grad[:4]
    if needs_fu or needs_fd:
        raise RuntimeError("call filtered_lrelu, not its registered op, for a filter's gradient")
    fu, fd, slopes = ctx.saved_tensors
    route = choose_backward_route(dy, fu, fd)
    dx = _apply(route, dy, fd, fu, None, slopes, ctx.problem.transposed())
    db = reference.sum_except(dx, 1).to(ctx.bias_dtype) if needs_b else None
    return dx if needs_x else None, None, None, db


class _FilteredLRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Any) -> Tensor:
        fu, fd, b, slopes, problem = others
        y, slopes = _forward(x, fu, fd, b, slopes, problem, keep_slopes=True)
        _save(ctx, problem, b, fu, fd, slopes)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:  # type: ignore[override]
        return *_backward(ctx, dy), None, None


_recorded = bare_apply(_FilteredLRelu)


def _unflatten(axes: Any, correlate: bool, *numbers: Any) -> FilteredProblem:
    up_gain, down_gain, *activation = numbers
    size = len(Axis._fields)
    each = [Axis(*axes[i : i + size]) for i in range(0, len(axes), size)]
    return FilteredProblem(
        Resampling(each[0], each[1], correlate, up_gain),
        Resampling(each[2], each[3], correlate, down_gain),
        Activation(CODES["leaky_relu"], *activation),
    )


def _registered_forward(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    fu, fd, b, slopes, *options, keep_slopes = others
    problem = _unflatten(*options)
    if slopes is not None and slopes.shape != plain.slopes_shape(x, problem):
        raise RuntimeError("the forward pass of filtered_lrelu kept no slopes for this gradient")
    y, kept = _forward(x, fu, fd, b, slopes, problem, keep_slopes)
    y = restrided(y, output_layout(x.shape, x.stride(), problem.down)[1])
    return y, x.new_empty(0, dtype=torch.int32) if kept is None or slopes is not None else kept


def _registered_fake(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    _, _, _, slopes, *options, keep_slopes = others
    problem = _unflatten(*options)
    shape = plain.slopes_shape(x, problem) if keep_slopes and slopes is None else (0,)
    y = x.new_empty_strided(*output_layout(x.shape, x.stride(), problem.down))
    return y, x.new_empty(shape, dtype=torch.int32)


def _registered_save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    _, fu, fd, b, slopes, *options, _ = inputs
    _save(ctx, _unflatten(*options), b, fu, fd, output[1] if slopes is None else slopes)


register(
    "filtered_lrelu(Tensor x, Tensor? fu, Tensor? fd, Tensor? b, Tensor? slopes, SymInt[] axes, "
    "bool correlate, float up_gain, float down_gain, float slope, float gain, float? clamp, "
    "bool keep_slopes) -> (Tensor, Tensor)",
    _registered_forward,
    _registered_fake,
    _registered_save,
    lambda ctx, dy, _: (*_backward(ctx, dy), *[None] * 9),
)
