"""Launches the small steps of a group or instance norm. See include/fusedconv/group_norm.cuh."""

import torch

from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, ceil_div
from fusedconv.backends.cuda.jit.structs import (
    Divisor,
    Double,
    Float,
    Int,
    Long,
    Pointer,
    Struct,
    divisor,
    pointer,
)
from fusedconv.backends.cuda.kernels.feature_map import power_of_two_from
from fusedconv.backends.cuda.kernels.occupancy import WARP
from fusedconv.graph.values import TensorSpec

_HEADER = "group_norm.cuh"
_THREADS, _MOST_THREADS, _IN_FLIGHT = 256, 1024, 4


class _Factors(Struct):
    moments: Pointer
    gamma: Pointer
    beta: Pointer
    scale: Pointer
    shift: Pointer
    mean: Pointer
    inverse_deviation: Pointer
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


class _GradientFactors(Struct):
    sums: Pointer
    mean: Pointer
    inverse_deviation: Pointer
    gamma: Pointer
    factor: Pointer
    constant: Pointer
    dgamma: Pointer
    dbeta: Pointer
    inverse_count: Float
    gamma_stride: Int
    images: Int
    channels: Int
    groups: Divisor
    group_channels: Divisor


def _stride(vector: TensorSpec | None, channels: int) -> int:
    return vector.strides[vector.shape.index(channels)] if vector else 0


def factors_launch(
    gpu: Gpu,
    moments: TensorSpec,
    pixels: int,
    groups: int,
    eps: float,
    gamma: TensorSpec | None,
    beta: TensorSpec | None,
    saves: bool = False,
) -> Launch:
    """Takes the operands and results of a `NormFactors`, which has four of those if it `saves`."""
    _, images, parts, channels = moments.shape
    group_channels, teams = channels // groups, images * groups
    team = min(power_of_two_from(ceil_div(parts, _IN_FLIGHT) * group_channels), _MOST_THREADS)
    threads, affine = max(team, _THREADS), (gamma, beta)
    parameters = _Factors(
        *(pointer(0), pointer(1) if gamma else 0, pointer(2) if beta else 0),
        *(pointer(3), pointer(4), pointer(5) * saves, pointer(6) * saves),
        *(images * parts * channels, 1 / (pixels * group_channels), eps),
        *(_stride(spec, channels) for spec in affine),
        *(channels, parts, teams, team.bit_length() - 1, divisor(groups), divisor(group_channels)),
    )
    dtypes = (spec.dtype if spec else torch.float32 for spec in affine)
    variant = Variant(_HEADER, instance("group_norm::factors_kernel", *dtypes))
    return Launch(variant, parameters, (ceil_div(teams * team, threads),), (threads,))


def gradient_factors_launch(
    gpu: Gpu, mean: TensorSpec, pixels: int, groups: int, gamma: TensorSpec | None
) -> Launch:
    """Takes the operands and results of a `GradientFactors`."""
    images, channels = mean.shape[:2]
    parameters = _GradientFactors(
        *(*map(pointer, range(3)), pointer(3) if gamma else 0, *map(pointer, range(4, 8))),
        *(groups / (pixels * channels), _stride(gamma, channels), images, channels),
        *(divisor(groups), divisor(channels // groups)),
    )
    kernel = instance("group_norm::gradient_factors_kernel", gamma.dtype if gamma else "float")
    grid = ceil_div((images * groups + channels) * WARP, _THREADS)
    return Launch(Variant(_HEADER, kernel), parameters, (grid,), (_THREADS,))
