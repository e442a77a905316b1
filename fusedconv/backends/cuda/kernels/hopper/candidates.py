"""Which of the wide, cluster, halo and stem kernels can run a convolution."""

import math
from collections.abc import Iterator

import torch

from fusedconv.activations import IDENTITY, RELU
from fusedconv.backends.cuda.choice import CLUSTER, HALO, STEM, WIDE, Choice
from fusedconv.backends.cuda.jit.compiler import HOPPER
from fusedconv.backends.cuda.jit.launch import Gpu
from fusedconv.backends.cuda.kernels.hopper.launches import DEPTH, is_scaled, steps_of
from fusedconv.backends.problem import FORWARD, ConvProblem

_WIDE_TILES = (64, 128, 256)
_SCALING_TILES = (128, 256)
_JOINING_TILE = 128
_CLUSTERS = (1, 2, 4, 8)
_MOST_CLUSTER_BLOCKS = 2048  # Beyond a few waves, latency is no longer what matters.


def _is_simple(p: ConvProblem) -> bool:
    """What all the kernels need. The window's limits are those of the copy engine."""
    spans = [(size - 1) * step for size, step in zip(p.weight.shape[2:], p.dilation, strict=True)]
    return (
        p.direction == FORWARD
        and p.dtype in (torch.float16, torch.bfloat16)
        and p.channels_last
        and len(p.out_shape) == 4
        and p.padding_after is None
        and p.groups == 1
        and p.out_shape[1] % DEPTH == 0
        and p.activation in (IDENTITY, RELU)
        and (p.residual is None or p.residual.dtype == p.dtype)
        and max(p.stride) <= 8
        and max(*p.padding, *spans) < 128
        and max(*p.element_counts, p.result.span) < 2**31
    )


def _is_deep(p: ConvProblem) -> bool:
    return _is_simple(p) and p.x.shape[1] % DEPTH == 0


def _has_window(p: ConvProblem, side: int, stride: int) -> bool:
    return (*p.weight.shape[2:], *p.stride, *p.dilation) == (side, side, stride, stride, 1, 1)


def _is_stem(p: ConvProblem) -> bool:
    return (
        _is_simple(p)
        and _has_window(p, 7, 2)
        and p.x.shape[1] <= 3
        and p.x.dtype in (p.dtype, torch.float32)
        and p.x.span < 2**31
        and max(p.x.strides) < 2**31
        and p.residual is None
        and p.mask is None
    )


def choices(
    gpu: Gpu,
    p: ConvProblem,
    shortcut: ConvProblem | None = None,
    follower: ConvProblem | None = None,
) -> Iterator[Choice]:
    """The kernels that can run all of these at once."""
    if gpu.capability != HOPPER:
        return
    if any(is_scaled(part) for part in (p, shortcut, follower) if part):
        is_alone = shortcut is None and follower is None and not (p.mask_gates or p.feeds_norm)
        if (
            is_alone
            and _is_deep(p)
            and (p.mask is None or p.mask.dtype in (p.dtype, torch.bool, torch.int8))
        ):
            yield from (Choice(WIDE, engine=t) for t in _SCALING_TILES if p.out_shape[1] % t == 0)
        return
    if shortcut is None and follower is None and _is_stem(p):
        yield Choice(STEM)
    if not all(_is_deep(part) for part in (p, shortcut, follower) if part):
        return
    n, filters, h, w = p.out_shape
    if follower:
        is_pointwise = _has_window(follower, 1, 1) and follower.padding == (0, 0)
        if is_pointwise and follower.out_shape[1] in _WIDE_TILES and filters % _JOINING_TILE == 0:
            yield Choice(WIDE, engine=_JOINING_TILE)
        return
    has_both = p.residual is not None and p.mask is not None
    if shortcut is None and p.x.shape[1] == DEPTH and _has_window(p, 3, 1) and not has_both:
        yield Choice(HALO)
    yield from (Choice(WIDE, engine=tile) for tile in _WIDE_TILES if filters % tile == 0)
    tiles = math.ceil(n * h * w / DEPTH) * filters // DEPTH
    steps = steps_of(p, shortcut)
    for blocks in _CLUSTERS:
        if p.mask is None and blocks <= steps and tiles * blocks <= _MOST_CLUSTER_BLOCKS:
            yield Choice(CLUSTER, engine=blocks)
