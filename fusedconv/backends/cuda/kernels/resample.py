"""Launches the upfirdn2d kernels."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.native import DTYPE_CODES, current_stream, empty
from fusedconv.backends.dtypes import sum_dtype
from fusedconv.backends.problem import Resampling
from fusedconv.graph.layout import dense_strides, suggests_channels_last

Shape = tuple[int, ...]


def output_layout(shape: Shape, strides: Shape, resampling: Resampling) -> tuple[Shape, Shape]:
    out = (shape[0], shape[1], resampling.rows.out, resampling.columns.out)
    return out, dense_strides(out, suggests_channels_last(shape, strides))


@functools.lru_cache(1024)
def _launcher(
    device: int, dtype: torch.dtype, shape: Shape, strides: Shape, separable: bool, r: Resampling
) -> Callable[[Tensor, Tensor | None], Tensor]:
    out, out_strides = output_layout(shape, strides, r)
    kernels, wide = native.kernels[device], sum_dtype(dtype)
    params = kernels.UpfirdnParams(
        *(DTYPE_CODES[dtype], shape[0], shape[1], r.rows, r.columns, strides, out_strides),
        *(separable, r.correlate, r.gain),
    )

    def run(x: Tensor, f: Tensor | None) -> Tensor:
        if f is None:
            f = x.new_ones(1, dtype=wide)
        elif f.dtype is not wide or not f.is_contiguous():
            f = f.to(wide).contiguous()
        y, stream = empty(out, out_strides, dtype, device), current_stream(device)
        kernels.upfirdn2d(device, stream, params, x.data_ptr(), f.data_ptr(), y.data_ptr())
        return y

    return run


def prepare(
    x: Tensor, f: Tensor | None, resampling: Resampling
) -> Callable[[Tensor, Tensor | None], Tensor]:
    """The operation for tensors like these."""
    separable = f is not None and f.dim() == 1
    return _launcher(x.get_device(), x.dtype, x.shape, x.stride(), separable, resampling)
