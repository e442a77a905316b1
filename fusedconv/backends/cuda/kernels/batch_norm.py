"""Launches the kernels of batch norm with live statistics."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusedconv.activations import Activation
from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.jit.compiler import instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, Launcher, gpu_of
from fusedconv.backends.cuda.jit.structs import Double, Pointer, Struct, pointer
from fusedconv.backends.cuda.kernels import activation as act
from fusedconv.backends.cuda.kernels import channel_pass, epilogue
from fusedconv.backends.cuda.kernels.channel_pass import (
    ChannelIndex,
    Extent,
    ExtentField,
    Functor,
    Operand,
    Pass,
    channel_index,
    extent_from,
)
from fusedconv.backends.cuda.kernels.elementwise import addresses, are_aligned
from fusedconv.backends.cuda.native import empty
from fusedconv.backends.dtypes import sum_dtype
from fusedconv.graph.ops import LiveNorm, NormInputs
from fusedconv.graph.values import TensorSpec, describe

_HEADER = "batch_norm.cuh"
_STATISTICS_ROWS, _SCALE_ROW, _SHIFT_ROW = 4, 2, 3
_SCRATCH_ROWS = 2  # Those that come before the backward pass's partial sums.


class _Moments(Struct):
    x: Pointer
    pivot: Pointer
    channels: ChannelIndex


class _StoreStatistics(Struct):
    pivots: Pointer
    statistics: Pointer
    weight: Pointer
    bias: Pointer
    residual_statistics: Pointer
    running_mean: Pointer
    running_var: Pointer
    batches: Pointer
    extent: ExtentField
    momentum: Double
    eps: Double


class _NormGrad(Struct):
    dy: Pointer
    slopes: Pointer
    x: Pointer
    statistics: Pointer
    scratch: Pointer
    dx: Pointer
    dresidual: Pointer
    extent: ExtentField
    activation: act.Settings
    channels: ChannelIndex


class _StoreGradients(Struct):
    statistics: Pointer
    scratch: Pointer
    dweight: Pointer
    dbias: Pointer
    extent: ExtentField


def _functor(name: str, fields: Any, *arguments: Any, emitted: str = "") -> Functor:
    return Functor(_HEADER, instance(f"fusedconv::{name}", *arguments), fields, emitted)


def _totals(done: Functor, moments: int, rows: int, channels: int) -> Launch:
    return channel_pass.totals(
        done, moments, Extent(rows * channels, channels, 1), 2, torch.float64
    )


@functools.lru_cache(1024)
def forward_launcher(
    gpu: Gpu,
    x: TensorSpec,
    op: LiveNorm,
    moment_rows: int,
    writes: bool,
    scales_residual: bool,
    is_aligned: bool,
) -> tuple[Launcher, int]:
    """Takes the `NormInputs`, y, the statistics, the slopes, and scratch of the size it returns."""
    given = NormInputs(*map(pointer, range(9)))
    y, statistics, slopes, scratch = map(pointer, range(9, 13))
    (_, channels, height, width), strides, dtype, _ = x
    extent, wide = extent_from(x.shape, strides, 1), sum_dtype(dtype)
    # From the middle, since zero padding makes the border untypical.
    pivot = given.x + (height // 2 * strides[2] + width // 2 * strides[3]) * dtype.itemsize
    fields = _StoreStatistics(
        *(0 if moment_rows else pivot, statistics, given.gamma, given.beta),
        *(given.residual_statistics, given.running_mean, given.running_variance, given.batches),
        *(ExtentField(*extent), op.momentum, op.eps),
    )
    done = _functor("StoreStatistics", fields, dtype)
    if moment_rows:
        launches, room = [_totals(done, given.moments, moment_rows, channels)], 0
    else:
        moments = _functor("Moments", _Moments(given.x, pivot, channel_index(extent)), dtype)
        over = Pass(gpu, dtype, extent, is_aligned, 4)
        launches, room = over.with_totals(moments, scratch, 2, done)

    def row(table: int, index: int) -> Operand:
        return epilogue.operand(table + index * channels * wide.itemsize, wide)

    if writes:
        operands = epilogue.Operands(
            *(given.x, y, slopes, row(statistics, _SHIFT_ROW), row(statistics, _SCALE_ROW)),
            *(epilogue.operand(given.residual, dtype), Operand()),
            row(given.residual_statistics, _SCALE_ROW) if scales_residual else Operand(),
        )
        launches.append(epilogue.forward_launch(dtype, extent, op.activation, operands, is_aligned))
    return Launcher(gpu, launches), room


@functools.lru_cache(1024)
def backward_launcher(
    gpu: Gpu, spec: TensorSpec, activation: Activation, sum_rows: int, is_aligned: bool
) -> tuple[Launcher, int]:
    """Takes a `NormGrad`'s operands and results, and as much scratch as it says here."""
    dy, x, statistics, slopes, sums = map(pointer, range(5))
    dx, dweight, dbias, dresidual, scratch = map(pointer, range(5, 10))
    extent, dtype = extent_from(spec.shape, spec.strides, 1), spec.dtype
    fields = _NormGrad(
        *(dy, slopes, x, statistics, scratch, dx, dresidual, ExtentField(*extent)),
        *(act.settings(activation), channel_index(extent)),
    )
    emitted = act.emitted(activation.kind, activation.kind.smooth and dtype.itemsize == 2)
    summing, writing = (
        _functor("NormGrad", fields, dtype, act.TYPE, is_summing, emitted=emitted)
        for is_summing in (True, False)
    )
    stored = _StoreGradients(statistics, scratch, dweight, dbias, ExtentField(*extent))
    table, done = _SCRATCH_ROWS * extent.channels, _functor("StoreGradients", stored, dtype)
    if sum_rows:
        launches, room = [_totals(done, sums, sum_rows, extent.channels)], 0
    else:
        partials = scratch + table * sum_dtype(dtype).itemsize
        over = Pass(gpu, dtype, extent, is_aligned, 2)
        launches, room = over.with_totals(summing, partials, 2, done)
    resident = 2 if activation.kind.smooth else 3  # A smooth one needs the registers.
    over = Pass(gpu, dtype, extent, is_aligned, resident, from_end=sum_rows > 0)
    launches.append(over.plan(writing)[0])
    return Launcher(gpu, launches), table + room


def _vector(size: int, spec: TensorSpec) -> Tensor:
    return empty((size,), (1,), sum_dtype(spec.dtype), spec.device.index)


def forward(gpu: Gpu, x: TensorSpec, op: LiveNorm, operands: Any, places: Any) -> Any:
    """For a dense `x`. Takes a node's operands and places."""
    given, (y, statistics, slopes) = NormInputs(*operands), places
    statistics = _vector(_STATISTICS_ROWS * x.shape[1], x) if statistics is None else statistics
    rows = 0 if given.moments is None else given.moments.shape[-2]
    is_aligned = are_aligned(*addresses(given.x, y, given.residual))
    launcher, room = forward_launcher(
        gpu, x, op, rows, y is not None, given.residual_statistics is not None, is_aligned
    )
    scratch = _vector(room, x) if room else None
    launcher.launch(addresses(*given, y, statistics, slopes, scratch))
    return places


def backward(gpu: Gpu, x: TensorSpec, activation: Activation, operands: Any, places: Any) -> Any:
    dx, *vectors, dresidual = places
    dx = x.empty() if dx is None else dx
    vectors = [_vector(x.shape[1], x) if vector is None else vector for vector in vectors]
    is_aligned = are_aligned(*addresses(*operands[:2], dx, dresidual))
    rows = 0 if operands[4] is None else operands[4].shape[-2]
    launcher, room = backward_launcher(gpu, x, activation, rows, is_aligned)
    scratch = _vector(room, x)
    launcher.launch(addresses(*operands, dx, *vectors, dresidual, scratch))
    return places


@native.or_else(lambda result: result[0] if type(result) is tuple else result)
def take_statistics(result: Any) -> Tensor:
    """The part of a norm's work that depends on the convolution's runner, for the tuner to time."""
    y, moments = result if type(result) is tuple else (result, None)
    operands = NormInputs(y, None, None, None, None, moments=moments)
    forward(gpu_of(y.get_device()), describe(y), LiveNorm(0.0, 1.0), operands, [None] * 3)
    return y
