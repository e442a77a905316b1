"""Launches a layer norm over channels, and its gradient. See include/fusedconv/layer_norm.cuh."""

from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, ceil_div
from fusedconv.backends.cuda.jit.structs import (
    Divisor,
    Float,
    Int,
    Pointer,
    Struct,
    divisor,
    extended,
    pointer,
)
from fusedconv.backends.cuda.kernels.feature_map import is_readable, power_of_two_from
from fusedconv.backends.cuda.kernels.fused_expression import LANES, bind, bind_prologue
from fusedconv.backends.problem import Fusion
from fusedconv.graph.layout import pitch_of
from fusedconv.graph.values import TensorSpec

_HEADER = "layer_norm.cuh"
_THREADS, _MOST_PACKS_PER_THREAD, _MOST_PACKS_FOR_GRADIENT = 128, 4, 3
MOST_CHANNELS = _THREADS * _MOST_PACKS_PER_THREAD * LANES


class _Geometry(Struct):
    x: Pointer
    pitch: Int
    channels: Int
    pixels: Int
    inverse_channels: Float
    eps: Float
    image_pixels: Divisor


class _GradientGeometry(Struct):
    dy: Pointer
    x: Pointer
    dx: Pointer
    sums: Pointer
    dy_pitch: Int
    x_pitch: Int
    channels: Int
    pixels: Int
    inverse_channels: Float
    eps: Float


def _team(packs: int, most_per_thread: int) -> int:
    """Two threads fill a sector of 32 bytes."""
    return max(power_of_two_from(ceil_div(packs, most_per_thread)), min(packs, 2))


def suits(x: TensorSpec) -> bool:
    return 2 <= len(x.shape) <= 5 and is_readable(x) and x.shape[1] <= MOST_CHANNELS


def launch(gpu: Gpu, x: TensorSpec, eps: float, epilogue: Fusion) -> Launch:
    """Takes x, the epilogue's operands, and its results."""
    images, channels = x.shape[:2]
    pixels, packs = x.count // channels, channels // LANES
    team = _team(packs, _MOST_PACKS_PER_THREAD)
    _, after = bind(None, epilogue, 1)
    geometry = _Geometry(
        *(pointer(0), pitch_of(x.shape, x.strides), channels, pixels),
        *(1 / channels, eps, divisor(pixels // images)),
    )
    form = x.dtype, team, ceil_div(packs, team), after.type
    return Launch(
        Variant(_HEADER, instance("layer_norm::layer_norm_kernel", *form), after.emitted),
        extended(geometry, epilogue=after.parameters),
        (ceil_div(pixels * team, _THREADS),),
        (_THREADS,),
    )


def suits_gradient(dy: TensorSpec, x: TensorSpec, dx: TensorSpec) -> bool:
    channels = x.shape[1]
    return (
        all(suits(each) and each.dtype == x.dtype for each in (dy, x, dx))
        and pitch_of(*dx[:2]) == channels <= _THREADS * _MOST_PACKS_FOR_GRADIENT * LANES
    )


def gradient_launch(
    gpu: Gpu, dy: TensorSpec, x: TensorSpec, eps: float, scaling: Fusion, sums: TensorSpec
) -> Launch:
    """Takes dy, x, the operands of what multiplies by gamma, dx and the sums."""
    channels, end = x.shape[1], 2 + len(scaling.operands)
    team, bound = _team(channels // LANES, _MOST_PACKS_FOR_GRADIENT), bind_prologue(scaling, 2)
    geometry = _GradientGeometry(
        *(*map(pointer, (0, 1, end, end + 1)), pitch_of(*dy[:2]), pitch_of(*x[:2])),
        *(channels, x.count // channels, 1 / channels, eps),
    )
    form = x.dtype, team, ceil_div(channels // LANES, team), bound.type
    return Launch(
        Variant(_HEADER, instance("layer_norm::gradient_kernel", *form), bound.emitted),
        extended(geometry, scaling=bound.parameters),
        *((sums.shape[2],), (_THREADS,)),
    )
