"""How a pass that sums each image's pixels divides them into parts."""

import math
from collections.abc import Sequence

_MOST_CHANNELS_IN_BLOCK = 256
_BLOCKS = 4 * 132  # What an H100 runs at once.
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
