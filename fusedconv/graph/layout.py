"""What shapes and strides say about memory layout."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from fusedconv.graph.values import TensorSpec, Value

ALIGNED_CHANNELS = 8  # A slice begins and ends at a multiple of this, so at one of 16 bytes.


def pitched_strides(shape: Sequence[int], pitch: int) -> tuple[int, ...]:
    """Channels-last, with `pitch` elements from one pixel to the next."""
    strides = [pitch]
    for size in shape[:1:-1]:
        strides.append(strides[-1] * size)
    return strides.pop(), 1, *reversed(strides)


def dense_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    if len(shape) == 4:  # Single operations ask on every call.
        _, c, h, w = shape
        return (h * w * c, 1, w * c, c) if channels_last else (c * h * w, h * w, w, 1)
    if channels_last:
        return pitched_strides(shape, shape[1])
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@functools.lru_cache(4096)
def pitch_of(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """That of a channels-last tensor, or of some channels of one. None for any other."""
    if len(shape) < 2:
        return None
    pitch = next((strides[d] for d in (*range(len(shape) - 1, 1, -1), 0) if shape[d] > 1), shape[1])
    fits = pitch >= shape[1] and same_order(shape, strides, pitched_strides(shape, pitch))
    return pitch if fits else None


def same_order(shape: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    """Whether two sets of strides put every element in the same place."""
    triples = zip(shape, strides, others, strict=True)
    return strides == others or all(size == 1 or a == b for size, a, b in triples)


def suggests_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """PyTorch's reading of strides, dense or not. Where they fit both layouts it says NCHW."""
    if strides[1] == 0:
        return False
    extent = strides[1]
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if shape[dim] == 0 or strides[dim] < extent or (dim == 0 and extent == strides[1]):
            return False
        extent = strides[dim] * shape[dim]
    return True


def is_channels_last(x: Tensor) -> bool:
    return x.dim() == 4 and suggests_channels_last(x.shape, x.stride())


def restrided(x: Tensor, strides: Sequence[int]) -> Tensor:
    """`x` with exactly these dense strides, copied only if its elements lie elsewhere."""
    if x.stride() == tuple(strides):
        return x
    if same_order(x.shape, x.stride(), strides):
        return x.as_strided(x.shape, strides).detach()
    return x.new_empty_strided(x.shape, strides).copy_(x)


@functools.lru_cache(4096)
def dense_like(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps or overlaps, with the dimensions in the order that `strides` has."""
    dense, extent = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda d: (strides[d], shape[d] > 1, -d)):
        dense[dim] = extent
        extent *= max(shape[dim], 1)
    return tuple(dense)


@functools.lru_cache(4096)
def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return same_order(shape, strides, dense_like(shape, strides))


def dense_spec(spec: TensorSpec) -> TensorSpec:
    """That of a gradient, or of a copy that keeps the layout."""
    return spec if is_dense(*spec[:2]) else spec._replace(strides=dense_like(*spec[:2]))


def covers(value: Value) -> bool:
    """Whether it has each element of its root, once."""
    own, root = value.spec, value.root.spec
    is_alike = own == root or (own.count, own.dtype) == (root.count, root.dtype)
    return is_alike and value.offset == 0 and is_dense(*own[:2]) and is_dense(*root[:2])


def mirrored_spec(weight: TensorSpec, groups: int) -> TensorSpec:
    """See `ops.Mirrors`."""
    filters, channels, *window = weight.shape
    shape = channels * groups, filters // groups, *window
    return weight._replace(shape=shape, strides=dense_strides(shape, True))


def transposed_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    """A transposed convolution's weight lies as PyTorch's, whose first two sides are exchanged."""
    filters, channels, *window = shape
    first, second, *taps = dense_strides((channels, filters, *window), channels_last)
    return second, first, *taps
