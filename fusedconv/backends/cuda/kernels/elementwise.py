"""Launches the epilogue kernel and its backward pass."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedconv.activations import GRADIENT_PASSES_AT_LIMIT, Activation
from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.native import DTYPE_CODES, current_stream, empty
from fusedconv.backends.dtypes import sum_dtype
from fusedconv.graph.layout import restrided, same_order

_ABSENT = (0, 0)


class Extent(NamedTuple):
    """A dense tensor, as the kernels that have a value for each channel see it."""

    elements: int
    channels: int
    channel_stride: int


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


def as_operand(tensor: Tensor | None) -> tuple[int, int]:
    return _ABSENT if tensor is None else (tensor.data_ptr(), DTYPE_CODES[tensor.dtype])


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def extent_from(shape: Sequence[int], strides: Sequence[int], dim: int | None) -> Extent:
    count, channels = math.prod(shape), 1 if dim is None else shape[dim]
    return Extent(count, channels, count if channels == 1 else strides[dim or 0])


def extent_of(dense: Tensor, dim: int | None) -> Extent:
    return extent_from(dense.shape, dense.stride(), dim)


def _bias_grad(like: Tensor, extent: Extent, dtype: torch.dtype | None) -> tuple[Any, Any, Any]:
    """The gradient, a kernel's argument for it, and what must be kept until the launch."""
    if dtype is None:
        return None, (0, 0, 0), None
    device = like.get_device()
    count = native.kernels[device].partial_sums_count(device, DTYPE_CODES[like.dtype], extent)
    partials = empty((count,), (1,), sum_dtype(like.dtype), device)
    dbias = empty((extent.channels,), (1,), dtype, device)
    return dbias, (partials.data_ptr(), dbias.data_ptr(), DTYPE_CODES[dtype]), partials


def in_order_of(tensor: Tensor, result: Tensor) -> Tensor:
    """`tensor`, or a copy in `result` for the kernel to overwrite if their orders differ."""
    strides = result.stride()
    if tensor.stride() == strides or same_order(result.shape, tensor.stride(), strides):
        return tensor
    return result.copy_(tensor)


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
    native.kernels[device].epilogue(
        device,
        current_stream(device),
        DTYPE_CODES[y.dtype],
        extent_of(y, None if bias is None and scale is None else dim),
        (*activation, GRADIENT_PASSES_AT_LIMIT),
        (y if x is y else in_order_of(x, y)).data_ptr(),
        y.data_ptr(),
        0 if slopes is None else slopes.data_ptr(),
        as_operand(bias),
        as_operand(scale),
        as_operand(residual),
        as_operand(mask),
        mask_gates,
    )
    return y


def prepare_bias_act(
    x: Tensor, b: Tensor | None, dim: int, activation: Activation
) -> Callable[..., Tensor] | None:
    """The forward pass for tensors like these, unless they would have to be copied first."""
    is_dense = torch.ops.aten.is_non_overlapping_and_dense(x)
    if not is_dense or (b is not None and per_channel(b, x) is not b):
        return None
    device = x.get_device()
    kernels, like = native.kernels[device], (tuple(x.shape), x.stride(), x.dtype, device)
    extent = extent_of(x, None if b is None else dim)
    options = *activation, GRADIENT_PASSES_AT_LIMIT
    params = kernels.BiasActParams(DTYPE_CODES[x.dtype], extent, options, as_operand(b)[1])

    def run(x: Tensor, b: Tensor | None) -> Tensor:
        y, bias = empty(*like), 0 if b is None else b.data_ptr()
        kernels.bias_act(device, current_stream(device), params, x.data_ptr(), bias, y.data_ptr())
        return y

    return run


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
    device = dx.get_device()
    kernels, dtype = native.kernels[device], DTYPE_CODES[dx.dtype]
    extent = extent_of(dx, dim if sum_bias or bias is not None else None)
    bias = None if bias is None else per_channel(bias, dx)
    if saved is not None and activation.kind.smooth:
        saved = per_element(saved, dx)
    db, sums, _partials = _bias_grad(dx, extent, sum_dtype(dx.dtype) if sum_bias else None)
    kernels.activation_grad(
        device,
        current_stream(device),
        dtype,
        extent,
        (*activation, GRADIENT_PASSES_AT_LIMIT),
        in_order_of(dy, dx).data_ptr(),
        address(saved),
        as_operand(bias),
        dx.data_ptr(),
        sums,
    )
    return db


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
    dbias, sums, _partials = _bias_grad(dconv, extent, bias_dtype)
    y = None if y is None else per_element(y, dconv)
    mask = None if mask is None else per_element(mask, dconv)
    scale = None if scale is None else per_channel(scale, dconv)
    native.kernels[device].epilogue_grad(
        *(device, current_stream(device), DTYPE_CODES[dy.dtype], extent),
        *(in_order_of(dy, dconv).data_ptr() if changes else dconv.data_ptr(), address(y)),
        *(as_operand(mask), as_operand(scale)),
        *(address(dconv if changes else None), address(dresidual), sums),
    )
    return dconv, dbias, dconv if dresidual is None else dresidual
