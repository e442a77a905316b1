"""Launches a layer norm over each pixel's channels. See include/fusedconv/layer_norm.cuh."""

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
from fusedconv.backends.cuda.kernels.fused_expression import LANES, bind
from fusedconv.backends.problem import Fusion
from fusedconv.graph.layout import pitch_of
from fusedconv.graph.values import TensorSpec

_THREADS, _MOST_PACKS_PER_THREAD = 128, 4
MOST_CHANNELS = _THREADS * _MOST_PACKS_PER_THREAD * LANES


class _Geometry(Struct):
    x: Pointer
    pitch: Int
    channels: Int
    pixels: Int
    inverse_channels: Float
    eps: Float
    image_pixels: Divisor


def suits(x: TensorSpec) -> bool:
    return 2 <= len(x.shape) <= 5 and is_readable(x) and x.shape[1] <= MOST_CHANNELS


def launch(gpu: Gpu, x: TensorSpec, eps: float, epilogue: Fusion) -> Launch:
    """Takes x, the epilogue's operands, and its results."""
    images, channels = x.shape[:2]
    pixels, packs = x.count // channels, channels // LANES
    # Two threads fill a sector of 32 bytes.
    team = max(power_of_two_from(ceil_div(packs, _MOST_PACKS_PER_THREAD)), min(packs, 2))
    _, after = bind(None, epilogue, 1)
    geometry = _Geometry(
        *(pointer(0), pitch_of(x.shape, x.strides), channels, pixels),
        *(1 / channels, eps, divisor(pixels // images)),
    )
    form = x.dtype, team, ceil_div(packs, team), after.type
    return Launch(
        Variant("layer_norm.cuh", instance("layer_norm::layer_norm_kernel", *form), after.emitted),
        extended(geometry, epilogue=after.parameters),
        (ceil_div(pixels * team, _THREADS),),
        (_THREADS,),
    )
