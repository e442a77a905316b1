"""Launches the kernels of batch norm with live statistics."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusedconv.activations import GRADIENT_PASSES_AT_LIMIT, IDENTITY, Activation
from fusedconv.backends.cuda import elementwise, native
from fusedconv.backends.cuda.elementwise import addresses
from fusedconv.backends.cuda.native import DTYPE_CODES, current_stream, empty
from fusedconv.backends.dtypes import sum_dtype
from fusedconv.backends.problem import NormSavings, RunningStatistics

_TABLE_ROWS = 4  # Of the statistics, and at the start of the scratch.


class Launcher:
    """For dense tensors of one shape, layout and dtype."""

    def __init__(
        self, shape: Any, strides: tuple[int, ...], dtype: torch.dtype, device: int, act: Activation
    ) -> None:
        _, channels, height, width = shape
        extent, wide = elementwise.extent_from(shape, strides, 1), sum_dtype(dtype)
        self._kernels, self._device, self._strides = native.kernels[device], device, strides
        self._description = DTYPE_CODES[dtype], extent, (*act, GRADIENT_PASSES_AT_LIMIT)
        partials = self._kernels.partial_sums_count(device, DTYPE_CODES[dtype], extent)
        self._like = tuple(shape), strides, dtype, device
        self._scratch, self._statistics, self._vector = (
            ((size,), (1,), wide, device)
            for size in (_TABLE_ROWS * channels + 2 * partials, _TABLE_ROWS * channels, channels)
        )
        slopes = (elementwise.slopes_size(extent[0], dtype, act),), (1,), torch.uint8, device
        self._slopes = None if act == IDENTITY else slopes
        # From the middle, since zero padding makes the border untypical.
        self._pivot = (height // 2 * strides[2] + width // 2 * strides[3]) * dtype.itemsize

    def forward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        running: RunningStatistics,
        savings: NormSavings,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The result, and the slopes and the table of statistics that `backward` takes."""
        skips_slopes, is_deferred, residual_statistics, moments = savings
        y, statistics = None if is_deferred else empty(*self._like), empty(*self._statistics)
        scratch = empty(*self._scratch) if moments is None else None
        slopes = empty(*self._slopes) if self._slopes and not skips_slopes else None
        if residual is not None and residual.stride() != self._strides:
            residual = elementwise.per_element(residual, x)
        tensors = y, statistics, scratch, weight, bias, residual, residual_statistics, moments
        start = x.data_ptr()
        self._kernels.batch_norm(
            self._device,
            current_stream(self._device),
            *self._description,
            [start, start + self._pivot, *addresses(*tensors, slopes, *running[:3])],
            0 if moments is None else moments.shape[1],
            running.momentum,
            running.eps,
        )
        return x if y is None else y, slopes, statistics

    def backward(
        self, dy: Tensor, x: Tensor, slopes: Tensor | None, statistics: Tensor, needs_residual: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The gradients of x, the weight, the bias and the residual."""
        dx, dweight, dbias = empty(*self._like), empty(*self._vector), empty(*self._vector)
        grads = dx, dweight, dbias, empty(*self._like) if needs_residual else None
        dy = elementwise.in_order_of(dy, dx)
        scratch = empty(*self._scratch)
        self._kernels.batch_norm_grad(
            self._device,
            current_stream(self._device),
            *self._description,
            addresses(dy, slopes, x, statistics, scratch, *grads),
        )
        return grads


launcher_for = functools.lru_cache(1024)(Launcher)


def split_moments(result: Any) -> tuple[Tensor, Tensor | None]:
    """What the runner of a problem that feeds a norm returned."""
    return result if type(result) is tuple else (result, None)


def take_statistics(result: Any) -> Tensor:
    """The part of a norm's work that depends on the convolution's runner, for the tuner to time."""
    y, moments = split_moments(result)
    launcher = launcher_for(y.shape, y.stride(), y.dtype, y.get_device(), IDENTITY)
    running = RunningStatistics(None, None, None, 0.0, 1.0)
    return launcher.forward(y, None, None, None, running, NormSavings(True, True, None, moments))[0]
