"""Runs the epilogue kernel and its backward passes on tensors of any dtype and layout."""

from collections.abc import Callable
from math import gcd
from typing import Any

import torch
from torch import Tensor

from fusedconv.activations import Activation
from fusedconv.backends import reference, slabs
from fusedconv.backends import slopes as plain_slopes
from fusedconv.backends.cuda.jit.launch import gpu_of
from fusedconv.backends.cuda.kernels import epilogue as launchers
from fusedconv.backends.cuda.kernels.channel_pass import Extent, extent_from
from fusedconv.backends.cuda.native import KernelFailure, current_stream, empty, or_else
from fusedconv.backends.dtypes import sum_dtype
from fusedconv.graph.layout import restrided, same_order


def per_channel(values: Tensor, main: Tensor) -> Tensor:
    if values.dtype != main.dtype:
        values = values.to(sum_dtype(main.dtype))
    return values.contiguous()


def per_element(values: Tensor, main: Tensor) -> Tensor:
    dtype = values.dtype
    if dtype not in (main.dtype, torch.bool, torch.int8):
        dtype = sum_dtype(main.dtype)
    if (
        dtype == values.dtype
        and values.shape == main.shape
        and (
            values.stride() == main.stride()
            or same_order(main.shape, values.stride(), main.stride())
        )
    ):
        return values
    return torch.empty_like(main, dtype=dtype).copy_(values)


def are_aligned(*addresses: int) -> bool:
    return gcd(16, *addresses) == 16


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def extent_of(dense: Tensor, dim: int | None) -> Extent:
    return extent_from(dense.shape, dense.stride(), dim)


def _dtype(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def _sums(like: Tensor, partials: int, channels: int, dtype: torch.dtype | None) -> tuple[Any, Any]:
    """Room for a bias's partial sums, and for its gradient."""
    if dtype is None:
        return None, None
    device, wide = like.get_device(), sum_dtype(like.dtype)
    return empty((partials,), (1,), wide, device), empty((channels,), (1,), dtype, device)


def in_order_of(tensor: Tensor, result: Tensor) -> Tensor:
    """`tensor`, or a copy in `result` for the kernel to overwrite if their orders differ."""
    strides = result.stride()
    if tensor.stride() == strides or same_order(result.shape, tensor.stride(), strides):
        return tensor
    return result.copy_(tensor)


def _plain_epilogue(
    x: Tensor,
    y: Tensor,
    activation: Activation,
    dim: int,
    bias: Tensor | None,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    slopes: Tensor | None = None,
    mask_gates: bool = False,
) -> Tensor:
    z = x.to(sum_dtype(x.dtype))
    z = z if scale is None else z * reference.along(scale, dim, z.dim())
    z = reference.add_bias(z, bias, dim)
    z = z if residual is None else z + residual
    if mask is not None:
        z = z.masked_fill(mask <= 0, 0) if mask_gates else z * mask
    if slopes is not None:
        plain_slopes.store(z, activation, slopes, y)
    return y.copy_(reference.activate(z, activation))


@or_else(_plain_epilogue)
def epilogue(
    x: Tensor,
    y: Tensor,
    activation: Activation,
    dim: int,
    bias: Tensor | None,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    slopes: Tensor | None = None,
    mask_gates: bool = False,
) -> Tensor:
    """Writes activation((x * scale + bias + residual) * mask) to the dense `y`, which may be x."""
    device = y.get_device()
    bias = None if bias is None else per_channel(bias, y)
    scale = None if scale is None else per_channel(scale, y)
    residual = None if residual is None else per_element(residual, y)
    mask = None if mask is None else per_element(mask, y)
    extent = extent_of(y, None if bias is None and scale is None else dim)
    given = addresses(y if x is y else in_order_of(x, y), y, bias, scale, residual, mask, slopes)
    others = _dtype(bias), _dtype(scale), _dtype(residual), _dtype(mask)
    launchers.forward(
        gpu_of(device), y.dtype, extent, activation, others, are_aligned(*given[:6]), mask_gates
    ).launch(given)
    return y


def prepare_bias_act(
    x: Tensor, b: Tensor | None, dim: int, activation: Activation
) -> Callable[..., Tensor] | None:
    """The forward pass for tensors like these, unless they would have to be copied first."""
    is_dense = torch.ops.aten.is_non_overlapping_and_dense(x)
    if not is_dense or (b is not None and per_channel(b, x) is not b):
        return None
    device = x.get_device()
    like, others = (tuple(x.shape), x.stride(), x.dtype, device), (_dtype(b), None, None, None)
    extent = extent_of(x, None if b is None else dim)
    is_aligned = are_aligned(*addresses(x, b))
    try:
        gpu = gpu_of(device)
        launch = launchers.forward(gpu, x.dtype, extent, activation, others, is_aligned).load()
    except KernelFailure:
        return None

    def run(x: Tensor, b: Tensor | None, slopes: Tensor | None = None) -> Tensor:
        y, start, bias = empty(*like), x.data_ptr(), 0 if b is None else b.data_ptr()
        if is_aligned == bool((start | bias) & 15):
            return epilogue(x, y, activation, dim, b, None, None, None, slopes)
        kept = 0 if slopes is None else slopes.data_ptr()
        launch(current_stream(device), (start, y.data_ptr(), bias, 0, 0, 0, kept))
        return y

    return run


def _plain_activation_grad(
    dy: Tensor, dx: Tensor, saved: Any, bias: Any, activation: Activation, dim: int, sum_bias: bool
) -> Tensor | None:
    if saved is None or activation.kind.smooth:
        return slabs.activation_grad(dy, dx, saved, bias, activation, dim, sum_bias)
    gradient = plain_slopes.apply(dy, activation, saved, dx)
    dx.copy_(gradient)
    return reference.sum_except(gradient, dim) if sum_bias else None


@or_else(_plain_activation_grad)
def activation_grad(
    dy: Tensor,
    dx: Tensor,
    saved: Tensor | None,
    bias: Tensor | None,
    activation: Activation,
    dim: int,
    sum_bias: bool,
) -> Tensor | None:
    """Fills `dx`, which has the forward output's strides, and returns the bias gradient if asked.

    `saved` is the forward pass's slopes, or its input if the activation is smooth.
    """
    extent = extent_of(dx, dim if sum_bias or bias is not None else None)
    bias = None if bias is None else per_channel(bias, dx)
    if saved is not None and activation.kind.smooth:
        saved = per_element(saved, dx)
    given = addresses(in_order_of(dy, dx), saved, bias, dx)
    total = sum_dtype(dx.dtype) if sum_bias else None
    launcher, partials = launchers.activation_gradient(
        *(gpu_of(dx.get_device()), dx.dtype, extent, activation, _dtype(bias), total),
        are_aligned(*given),
    )
    scratch, db = _sums(dx, partials, extent.channels, total)
    launcher.launch(given + addresses(scratch, db))
    return db


def _plain_epilogue_grad(
    dy: Tensor, strides: tuple[int, ...], y: Any, mask: Any, scale: Any, bias_dtype: Any, *_: Any
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    dconv, dbias, dresidual = reference.epilogue_grad(dy, y, mask, scale, bias_dtype is not None)
    dbias = None if dbias is None else dbias.to(bias_dtype)
    return restrided(dconv, strides), dbias, restrided(dresidual, strides).clone()  # type: ignore[arg-type]


@or_else(_plain_epilogue_grad)
def epilogue_grad(
    dy: Tensor,
    strides: tuple[int, ...],
    y: Tensor | None,
    mask: Tensor | None,
    scale: Tensor | None,
    bias_dtype: torch.dtype | None,
    needs_residual: bool,
    into: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the bare convolution, the bias and the residual, laid out by `strides`.

    `y` is the output if a ReLU made it. Without a `bias_dtype` there is no sum for the bias.
    """
    changes = y is not None or mask is not None or scale is not None
    if not changes and bias_dtype is None:
        dy = restrided(dy, strides)
        return dy, None, dy
    device = dy.get_device()
    dconv = restrided(dy, strides) if not changes else into
    dconv = empty(tuple(dy.shape), strides, dy.dtype, device) if dconv is None else dconv
    dresidual = torch.empty_like(dconv) if needs_residual and scale is not None else None
    extent = extent_of(dconv, None if bias_dtype is None and scale is None else 1)
    y = None if y is None else per_element(y, dconv)
    mask = None if mask is None else per_element(mask, dconv)
    scale = None if scale is None else per_channel(scale, dconv)
    source, result = (in_order_of(dy, dconv), dconv) if changes else (dconv, None)
    given = addresses(source, y, mask, scale, result, dresidual)
    launcher, partials = launchers.gradient(
        *(gpu_of(device), dy.dtype, extent, _dtype(mask), _dtype(scale), bias_dtype),
        are_aligned(*given),
    )
    scratch, dbias = _sums(dconv, partials, extent.channels, bias_dtype)
    launcher.launch(given + addresses(scratch, dbias))
    return dconv, dbias, dconv if dresidual is None else dresidual
