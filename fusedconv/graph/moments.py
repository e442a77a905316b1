"""The tables of a pass that sums each image's pixels, and how it divides those into parts."""

import math
from collections.abc import Sequence

import torch

from fusedconv.graph.graph import Node
from fusedconv.graph.layout import ALIGNED_CHANNELS, dense_strides, pitch_of
from fusedconv.graph.ops import Moments
from fusedconv.graph.values import TensorSpec, Value

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MOST_CHANNELS_IN_BLOCK = 256
_BLOCKS, _LAYER_NORM_BLOCKS = 4 * 132, 3 * 132  # What an H100 runs at once.
_LEAST_ELEMENTS_IN_BLOCK = 8192  # One round of loads.


def block_channels(channels: int) -> int:
    """How many of them one block sums. Blocks do not share a sector of 32 bytes."""
    blocks = math.ceil(channels / _MOST_CHANNELS_IN_BLOCK)
    return min(16 * math.ceil(channels / (16 * blocks)), channels)


def moment_parts(shape: Sequence[int]) -> int:
    images, channels, *sides = shape
    width = block_channels(channels)
    to_fill_gpu = _BLOCKS // (images * math.ceil(channels / width))
    return max(1, min(to_fill_gpu, math.prod(sides) * width // _LEAST_ELEMENTS_IN_BLOCK))


def is_summed_by_us(x: Value) -> bool:
    """Our kernels take no float64. On a CPU it lets tests compare a plan to the last digits."""
    _, _, dtype, device = x.spec
    return dtype in _DTYPES or (dtype, device.type) == (torch.float64, "cpu")


def is_summable(x: Value) -> bool:
    """Whether it is a channels-last image that a kernel can read eight channels at a time."""
    shape, pitch = x.spec.shape, pitch_of(*x.spec[:2])
    is_aligned = len(shape) == 4 and pitch and not (pitch | shape[1]) % ALIGNED_CHANNELS
    return bool(is_aligned and x.spec.count and is_summed_by_us(x))


def pixels_of(x: Value) -> int:
    return math.prod(x.spec.shape[2:])


def table(shape: Sequence[int], like: Value, dtype: torch.dtype | None = None) -> Value:
    """By default in the dtype in which `like` is summed."""
    dtype = dtype or torch.promote_types(like.spec.dtype, torch.float32)
    return Value(TensorSpec(tuple(shape), dense_strides(shape, False), dtype, like.spec.device))


def image_table(x: Value) -> Value:
    """A value for each image and channel, which broadcasts over `x`."""
    return table((*x.spec.shape[:2], *[1] * len(x.spec.shape[2:])), x)


def summing(
    inputs: Sequence[Value], powers: int, layers: tuple[str, ...], over_batch: bool = False
) -> Node:
    x = inputs[0]
    (images, channels), pixels = x.spec.shape[:2], pixels_of(x)
    images, pixels = (1, images * pixels) if over_batch else (images, pixels)
    shape = powers, images, moment_parts((images, channels, pixels)), channels
    return Node(Moments(over_batch), tuple(inputs), (table(shape, x, torch.float64),), layers)


def layer_norm_sums(x: Value) -> Value:
    """The second result of a `LayerNormGrad`, which has a part for each of its blocks."""
    parts = min(math.ceil(x.spec.count / _LEAST_ELEMENTS_IN_BLOCK), _LAYER_NORM_BLOCKS)
    return table((1, 2, parts, x.spec.shape[1]), x, torch.float64)
