"""Launches the steps of a group or instance norm. See include/fusedconv/group_norm.cuh."""

import math

import torch

from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, ceil_div
from fusedconv.backends.cuda.jit.structs import (
    Divisor,
    Double,
    Int,
    Long,
    Pointer,
    Struct,
    divisor,
    pointer,
)
from fusedconv.backends.cuda.kernels.feature_map import is_readable, power_of_two_from
from fusedconv.backends.cuda.kernels.fused_expression import LANES
from fusedconv.graph.layout import pitch_of
from fusedconv.graph.moments import block_channels
from fusedconv.graph.values import TensorSpec

_HEADER = "group_norm.cuh"
_THREADS, _MOST_THREADS, _IN_FLIGHT = 256, 1024, 4


class _Moments(Struct):
    x: Pointer
    moments: Pointer
    power_stride: Long
    pitch: Int
    channels: Int
    pixels: Int
    part_pixels: Int
    rows: Int
    runs: Int
    packs: Divisor
    width: Divisor
    blocks_across: Divisor
    parts: Divisor


class _Factors(Struct):
    moments: Pointer
    gamma: Pointer
    beta: Pointer
    scale: Pointer
    shift: Pointer
    power_stride: Long
    inverse_count: Double
    eps: Double
    gamma_stride: Int
    beta_stride: Int
    channels: Int
    parts: Int
    teams: Int
    team_bits: Int
    groups: Divisor
    group_channels: Divisor


def suits(x: TensorSpec) -> bool:
    """Whether `moments_launch` can read it."""
    return 3 <= len(x.shape) <= 5 and is_readable(x)


def moments_launch(gpu: Gpu, x: TensorSpec, moments: TensorSpec) -> Launch:
    """Takes x and the moments, which may have any number of parts."""
    powers, images, parts, channels = moments.shape
    pixels, width = math.prod(x.shape[2:]), block_channels(channels)
    packs, across = width // LANES, ceil_div(channels, width)
    parameters = _Moments(
        *(pointer(0), pointer(1), moments.count // powers, pitch_of(x.shape, x.strides)),
        *(channels, pixels, ceil_div(pixels, parts), _THREADS // packs, _THREADS // width),
        *map(divisor, (packs, width, across, parts)),
    )
    variant = Variant(_HEADER, instance("group_norm::moments_kernel", x.dtype, powers))
    return Launch(variant, parameters, (images * parts * across,), (_THREADS,))


def factors_launch(
    gpu: Gpu,
    moments: TensorSpec,
    pixels: int,
    groups: int,
    eps: float,
    gamma: TensorSpec | None,
    beta: TensorSpec | None,
) -> Launch:
    """Takes the moments of two powers, gamma, beta, the scale and the shift."""
    _, images, parts, channels = moments.shape
    group_channels, teams = channels // groups, images * groups
    team = min(power_of_two_from(ceil_div(parts, _IN_FLIGHT) * group_channels), _MOST_THREADS)
    threads, affine = max(team, _THREADS), (gamma, beta)
    parameters = _Factors(
        *(
            pointer(0),
            pointer(1) if gamma else 0,
            pointer(2) if beta else 0,
            pointer(3),
            pointer(4),
        ),
        *(images * parts * channels, 1 / (pixels * group_channels), eps),
        *(spec.strides[spec.shape.index(channels)] if spec else 0 for spec in affine),
        *(channels, parts, teams, team.bit_length() - 1, divisor(groups), divisor(group_channels)),
    )
    dtypes = (spec.dtype if spec else torch.float32 for spec in affine)
    variant = Variant(_HEADER, instance("group_norm::factors_kernel", *dtypes))
    return Launch(variant, parameters, (ceil_div(teams * team, threads),), (threads,))
