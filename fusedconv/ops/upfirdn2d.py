"""upfirdn2d and its gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedconv.backends import reference, slabs
from fusedconv.backends.cuda.kernels import resample
from fusedconv.backends.cuda.native import has_kernels
from fusedconv.backends.problem import Axis, Resampling
from fusedconv.graph.layout import restrided
from fusedconv.ops.checks import check_impl
from fusedconv.ops.known_calls import KnownCalls
from fusedconv.ops.routing import (
    AUTOGRAD,
    DIRECT,
    PLAIN,
    Route,
    choose_backward_route,
    choose_route,
    register,
)
from fusedconv.ops.upfirdn2d_checks import check_upfirdn2d
from fusedconv.torch_private import bare_apply

known_calls = KnownCalls()


def upfirdn2d(
    x: Tensor,
    f: Tensor | None,
    up: int | Sequence[int] = 1,
    down: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    """Upsamples, pads, filters and downsamples each channel of the (N, C, H, W) tensor `x`.

    It puts `up - 1` zeros after every sample, pads with zeros (negative padding crops), convolves
    with `f` where they overlap fully, keeps every `down`-th sample and multiplies by `gain`.

    `f` is (fh, fw), or (taps,) for both axes, or None. `up` and `down` are an int or (x, y), and
    `padding` an int, (x, y) or (x0, x1, y0, y1). `flip_filter=True` correlates instead. The result
    has the dtype and layout of `x`, whatever autocast says. `impl="ref"` forces plain PyTorch.
    """
    padding = tuple(padding) if type(padding) is list else padding
    present, key = (
        (x,) if f is None else (x, f),
        (f is None, up, down, padding, flip_filter, gain, impl),
    )
    if not is_dynamo_compiling() and (run := known_calls.recall(present, key)):
        return run(x, f)
    check_impl(impl)
    route = choose_route(x, f)
    is_eager = route is DIRECT or route is AUTOGRAD
    resampling = check_upfirdn2d(x, f, up, down, padding, flip_filter, gain, cache=is_eager)
    route = PLAIN if impl == "ref" else route
    if route is DIRECT and has_kernels(x):
        known_calls.remember(present, key, resample.prepare(x, f, resampling))
    elif route is AUTOGRAD:
        known_calls.remember(present, key, functools.partial(_apply, route, resampling=resampling))
    return _apply(route, x, f, resampling)


def _apply(route: Route, x: Tensor, f: Tensor | None, resampling: Resampling) -> Tensor:
    if route is DIRECT:
        return _forward(x, f, resampling)
    # No kernel computes a filter's gradient.
    if route is PLAIN or (f is not None and f.requires_grad and torch.is_grad_enabled()):
        return reference.upfirdn2d(x, f, resampling)
    if route is AUTOGRAD:
        return _recorded(x, f, resampling)
    rows, columns, correlate, gain = resampling
    return torch.ops.fusedconv.upfirdn2d(x, f, list(rows), list(columns), correlate, gain)


def _forward(x: Tensor, f: Tensor | None, resampling: Resampling) -> Tensor:
    if has_kernels(x):
        return resample.prepare(x, f, resampling)(x, f)
    return slabs.upfirdn2d(x, f, resampling)


def _save(ctx: Any, f: Tensor | None, resampling: Resampling) -> None:
    ctx.resampling = resampling
    ctx.save_for_backward(f)


def _backward(ctx: Any, dy: Tensor) -> Tensor:
    if ctx.needs_input_grad[1]:
        raise RuntimeError("call fusedconv.upfirdn2d, not its registered op, for this gradient")
    (f,) = ctx.saved_tensors
    return _apply(choose_backward_route(dy, f), dy, f, ctx.resampling.transposed())


class _UpFirDn2d(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, f: Tensor | None, resampling: Resampling) -> Tensor:
        _save(ctx, f, resampling)
        return _forward(x, f, resampling)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:  # type: ignore[override]
        return _backward(ctx, dy), None, None


_recorded = bare_apply(_UpFirDn2d)


def _unflatten(rows: Any, columns: Any, correlate: bool, gain: float) -> Resampling:
    return Resampling(Axis(*rows), Axis(*columns), correlate, gain)


def _registered_forward(x: Tensor, f: Tensor | None, *options: Any) -> Tensor:
    resampling = _unflatten(*options)
    _, strides = resample.output_layout(x.shape, x.stride(), resampling)
    return restrided(_forward(x, f, resampling), strides)


def _registered_fake(x: Tensor, f: Tensor | None, *options: Any) -> Tensor:
    return x.new_empty_strided(*resample.output_layout(x.shape, x.stride(), _unflatten(*options)))


register(
    "upfirdn2d(Tensor x, Tensor? f, SymInt[] rows, SymInt[] columns, bool correlate, float gain) "
    "-> Tensor",
    _registered_forward,
    _registered_fake,
    lambda ctx, inputs, output: _save(ctx, inputs[1], _unflatten(*inputs[2:])),
    lambda ctx, dy: (_backward(ctx, dy), *[None] * 5),
)
