"""Plans the launches of the epilogue kernel and its backward passes.

A dtype of None says that an operand is absent, and `is_aligned` that all addresses are.
"""

import functools
from typing import Any

import torch

from fusedconv.activations import Activation
from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, Launcher, ceil_div
from fusedconv.backends.cuda.jit.structs import Bool, Int, Long, Pointer, Struct, pointer
from fusedconv.backends.cuda.kernels import activation as act
from fusedconv.backends.cuda.kernels.channel_pass import (
    ChannelIndex,
    Extent,
    Functor,
    Operand,
    Pass,
    channel_index,
    lanes_of,
)
from fusedconv.backends.cuda.native import DTYPE_CODES

DType = torch.dtype | None
_THREADS, _PACKS_PER_THREAD = 256, 2
_GRADIENTS = "activation_grad.cuh"


class Operands(Struct):
    x: Pointer
    y: Pointer
    slopes: Pointer
    bias: Operand
    scale: Operand
    residual: Operand
    mask: Operand
    residual_scale: Operand


class _Epilogue(Struct):
    operands: Operands
    count: Long
    channels: ChannelIndex
    activation: act.Settings
    mask_gates: Bool


def operand(address: int, dtype: DType) -> Operand:
    return Operand() if dtype is None else Operand(address, DTYPE_CODES[dtype])


def _is_present(given: Any) -> bool:
    return any(bytes(given))


def _form(dtype: torch.dtype, extent: Extent, o: Operands) -> str:
    """For aligned addresses."""
    (count, channels, inner), lanes = extent, lanes_of(dtype)
    if dtype.itemsize > 4 or count >= 2**31 or count % lanes:
        return "kGeneral"
    fits_channels = inner % lanes == 0 or (inner == 1 and channels % lanes == 0)
    if not any(map(_is_present, (o.scale, o.residual, o.mask))):
        return "kBiasAlone" if fits_channels else "kBiasAnywhere"
    is_alike = all(t.dtype == DTYPE_CODES[dtype] for t in (o.residual, o.mask) if _is_present(t))
    return "kRegular" if fits_channels and is_alike else "kGeneral"


def forward_launch(
    dtype: torch.dtype,
    extent: Extent,
    activation: Activation,
    o: Operands,
    is_aligned: bool,
    mask_gates: bool = False,
) -> Launch:
    count, lanes = extent.elements, lanes_of(dtype)
    form = _form(dtype, extent, o) if is_aligned else "kGeneral"
    arguments = act.TYPE, f"fusedconv::Form::{form}", _is_present(o.residual_scale)
    kernel = instance("epilogue_kernel", dtype, *arguments)
    return Launch(
        Variant("epilogue.cuh", kernel, act.emitted(activation.kind)),
        _Epilogue(o, count, channel_index(extent), act.settings(activation), mask_gates),
        (ceil_div(count, _THREADS * _PACKS_PER_THREAD * lanes),),
        (_THREADS,),
    )


@functools.lru_cache(2048)
def forward(
    gpu: Gpu,
    dtype: torch.dtype,
    extent: Extent,
    activation: Activation,
    others: tuple[DType, ...],
    is_aligned: bool,
    mask_gates: bool = False,
) -> Launcher:
    """Takes x, y, the bias, scale, residual and mask, whose dtypes are `others`, and the slopes."""
    optional = [operand(pointer(2 + i), each) for i, each in enumerate(others)]
    operands = Operands(pointer(0), pointer(1), pointer(6), *optional, Operand())
    launch = forward_launch(dtype, extent, activation, operands, is_aligned, mask_gates)
    return Launcher(gpu, [launch])


class _ActivationGrad(Struct):
    dy: Pointer
    saved: Pointer
    bias: Operand
    dx: Pointer
    activation: act.Settings
    channels: ChannelIndex


class _EpilogueGrad(Struct):
    dy: Pointer
    y: Pointer
    mask: Operand
    scale: Operand
    dconv: Pointer
    dresidual: Pointer
    channels: ChannelIndex


class _StoreTotal(Struct):
    data: Pointer
    dtype: Int


def _with_bias_sum(over: Pass, op: Functor, dbias: DType, position: int) -> tuple[Launcher, int]:
    if dbias is None:
        return Launcher(over.gpu, [over.plan(op)[0]]), 0
    total = _StoreTotal(pointer(position + 1), DTYPE_CODES[dbias])
    done = Functor(_GRADIENTS, "fusedconv::StoreTotal", total)
    launches, partials = over.with_totals(op, pointer(position), 1, done)
    return Launcher(over.gpu, launches), partials


@functools.lru_cache(1024)
def activation_gradient(
    gpu: Gpu,
    dtype: torch.dtype,
    extent: Extent,
    activation: Activation,
    bias: DType,
    dbias: DType,
    is_aligned: bool,
) -> tuple[Launcher, int]:
    """Takes dy, what was saved, the bias, dx, as many partial sums as it says here, and dbias."""
    fields = _ActivationGrad(
        *(pointer(0), pointer(1), operand(pointer(2), bias), pointer(3)),
        *(act.settings(activation), channel_index(extent)),
    )
    name = instance("fusedconv::ActivationGrad", dtype, act.TYPE)
    op = Functor(_GRADIENTS, name, fields, act.emitted(activation.kind))
    over = Pass(gpu, dtype, extent, is_aligned, 2 if activation.kind.smooth else 4)
    return _with_bias_sum(over, op, dbias, 4)


@functools.lru_cache(1024)
def gradient(
    gpu: Gpu,
    dtype: torch.dtype,
    extent: Extent,
    mask: DType,
    scale: DType,
    dbias: DType,
    is_aligned: bool,
) -> tuple[Launcher, int]:
    """Takes dy, y, the mask, the scale, dconv, dresidual, the partial sums and dbias."""
    fields = _EpilogueGrad(
        *(pointer(0), pointer(1), operand(pointer(2), mask), operand(pointer(3), scale)),
        *(pointer(4), pointer(5), channel_index(extent)),
    )
    op = Functor(_GRADIENTS, instance("fusedconv::EpilogueGrad", dtype), fields)
    return _with_bias_sum(Pass(gpu, dtype, extent, is_aligned, 4), op, dbias, 6)
