"""Launches the kernels of batch norm with live statistics."""

import functools
from typing import Any

from torch import Tensor

from fusedconv.activations import GRADIENT_PASSES_AT_LIMIT, Activation
from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.kernels import elementwise
from fusedconv.backends.cuda.kernels.elementwise import addresses
from fusedconv.backends.cuda.native import DTYPE_CODES, current_stream, empty
from fusedconv.backends.dtypes import sum_dtype
from fusedconv.graph.ops import LiveNorm, NormInputs
from fusedconv.graph.values import TensorSpec, describe

_TABLE_ROWS = 4  # Of the statistics, and at the start of the scratch.


class Launcher:
    """For dense tensors like `x`. Its methods take a node's operands and places."""

    def __init__(self, x: TensorSpec, activation: Activation) -> None:
        (_, channels, height, width), strides, dtype, _ = x
        extent, wide = elementwise.extent_from(x.shape, strides, 1), sum_dtype(dtype)
        self._device = device = x.device.index
        self._kernels = native.kernels[device]
        self._description = DTYPE_CODES[dtype], extent, (*activation, GRADIENT_PASSES_AT_LIMIT)
        partials = self._kernels.partial_sums_count(device, DTYPE_CODES[dtype], extent)
        self._like = x.shape, strides, dtype, device
        self._scratch, self._statistics, self._vector = (
            ((size,), (1,), wide, device)
            for size in (_TABLE_ROWS * channels + 2 * partials, _TABLE_ROWS * channels, channels)
        )
        # From the middle, since zero padding makes the border untypical.
        self._pivot = (height // 2 * strides[2] + width // 2 * strides[3]) * dtype.itemsize

    def forward(self, op: LiveNorm, operands: Any, places: Any) -> Any:
        given, (y, statistics, slopes) = NormInputs(*operands), places
        statistics = empty(*self._statistics) if statistics is None else statistics
        scratch = empty(*self._scratch) if given.moments is None else None
        start = given.x.data_ptr()
        others = addresses(
            *(y, statistics, scratch, given.gamma, given.beta),
            *(given.residual, given.residual_statistics, given.moments, slopes),
            *(given.running_mean, given.running_variance, given.batches),
        )
        self._kernels.batch_norm(
            self._device,
            current_stream(self._device),
            *self._description,
            [start, start + self._pivot, *others],
            0 if given.moments is None else given.moments.shape[1],
            op.momentum,
            op.eps,
        )
        return places

    def backward(self, operands: Any, places: Any) -> Any:
        (dy, x, statistics, slopes), (dx, *vectors, dresidual) = operands, places
        dx = empty(*self._like) if dx is None else dx
        vectors = [empty(*self._vector) if vector is None else vector for vector in vectors]
        scratch = empty(*self._scratch)
        self._kernels.batch_norm_grad(
            self._device,
            current_stream(self._device),
            *self._description,
            addresses(dy, slopes, x, statistics, scratch, dx, *vectors, dresidual),
        )
        return places


launcher_for = functools.lru_cache(1024)(Launcher)


def take_statistics(result: Any) -> Tensor:
    """The part of a norm's work that depends on the convolution's runner, for the tuner to time."""
    y, moments = result if type(result) is tuple else (result, None)
    op, operands = LiveNorm(0.0, 1.0), NormInputs(y, None, None, None, None, moments=moments)
    launcher_for(describe(y), op.activation).forward(op, operands, [None] * 3)
    return y
