"""Stands in for cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col, with their limits."""

import struct

from tests.emulator.ptx import require

BYTES = 128
_MOST_RANK = 5


def _padded(values, count):
    return (*values, *[0] * count)[:count]


def _check_windows(sizes, lower, upper, window_pixels):
    require(len(sizes) >= 3, "im2col takes 3 to 5 dimensions")
    require(0 < window_pixels <= 1024, "im2col takes 1 to 1024 pixels")
    limit = 2 ** (16 // (len(sizes) - 2) - 1)
    for size, low, high in zip(sizes[1:-1], lower, upper, strict=False):
        require(-limit <= min(low, high) <= max(low, high) < limit, "im2col's corner is too far")
        require(size + high > low, "im2col's bounding box is empty")


def encode(
    address,
    rank,
    sizes,
    strides,
    box,
    steps,
    lower=(),
    upper=(),
    window_pixels=0,
    swizzle=128,
    element_bytes=2,
):
    """Takes a `TensorMap`'s fields by name. `swizzle` is a row's bytes, or 0 for none."""
    require(1 <= rank <= min(_MOST_RANK, len(sizes)), "a tensor map's rank is out of range")
    sizes, strides, steps = sizes[:rank], strides[: rank - 1], steps[:rank]
    box = box[: 1 if window_pixels else rank]
    row_bytes = box[0] * element_bytes
    require(address % 16 == 0, "a tensor map's address must be a multiple of 16")
    require(all(0 < n <= 2**32 for n in sizes), "a tensor map's sizes must be 1 to 2^32")
    require(
        all(0 <= n < 2**40 and n % 16 == 0 for n in strides),
        "a tensor map's strides must be multiples of 16 below 2^40",
    )
    require(all(0 < n <= 8 for n in steps), "a tensor map's steps must be 1 to 8")
    require(all(0 < n <= 256 for n in box), "a box's sides must be 1 to 256")
    require(row_bytes % 16 == 0, "a box's rows must be multiples of 16 bytes")
    require(swizzle in (0, 32, 64, 128), "a swizzle must span 32, 64 or 128 bytes")
    require(not swizzle or row_bytes <= swizzle, "a box's rows must fit in the swizzle")
    require(row_bytes >= swizzle, "the emulator knows only rows that fill the swizzle")
    if window_pixels:
        _check_windows(sizes, lower, upper, window_pixels)
    return struct.pack(
        "5Q5I20h",
        *(address, *_padded(strides, 4), *_padded([n - 1 for n in sizes], 5)),
        *(*_padded(box, 5), *_padded(steps, 5), *_padded(lower, 3), *_padded(upper, 3)),
        *(rank, window_pixels, swizzle or 16, element_bytes),
    ).ljust(BYTES, b"\0")
