"""Chooses the tile of the filtered_lrelu kernel, and sums its shared memory.

The sums are those of include/fusedconv/filtered_lrelu/, which does not compile if they differ.
"""

import functools
from typing import NamedTuple

import torch

from fusedconv.backends.cuda.jit.compiler import Capability
from fusedconv.backends.cuda.jit.launch import ceil_div, round_up
from fusedconv.backends.filtered import BLOCK_ROWS

_COLUMNS = 128  # Upsampled.
_FIRST_WITH_BANDS = 8, 0
_LONGEST_FULL_BAND = 16  # Each row of a full filter has its own bands in shared memory.
_LEFT_BAND_BYTES, _RIGHT_BAND_BYTES = 1024, 512
_GROUP_BYTES = 16  # Of a channels-last pixel.

# With tensor cores and without. A tall tile has less halo, and a small one leaves room for others.
_MOST_OUT_ROWS = {True: 96, False: 48}
_PREFERRED_BYTES = {True: 74 * 1024, False: 55 * 1024}
_MOST_UPSAMPLED_ROWS = 192


class FilterShape(NamedTuple):
    factor: int
    rows: int
    columns: int
    separable: bool


class Tiling(NamedTuple):
    up: FilterShape
    down: FilterShape
    tensor_cores: bool
    planes: int
    out_rows: int

    @property
    def threads(self) -> int:
        return _COLUMNS * (2 if self.tensor_cores else 1)

    @property
    def _down_window(self) -> int:
        return round_up(7 * self.down.factor + self.down.columns, 16)

    @property
    def out_columns(self) -> int:
        return (_COLUMNS - self._down_window) // (8 * self.down.factor) * 8 + 8

    @property
    def shared_bytes(self) -> int:
        up, down = self.up, self.down
        halo_blocks = ceil_div(down.rows - 1, BLOCK_ROWS)
        blocks = self.out_rows * down.factor // BLOCK_ROWS + halo_blocks
        kinds, early = (2, 4) if up.factor == 4 else (1, 0)
        up_rows, up_columns = round_up(up.rows, up.factor), round_up(up.columns, up.factor)
        row_steps = ceil_div(early + (up_rows + 14) // up.factor + 1, 16)
        column_steps = ceil_div(early + (up_columns + 14) // up.factor + 2, 16)
        in_rows = (blocks - 1) * 16 // up.factor // 8 * 8 + 16 * row_steps
        in_columns = (_COLUMNS - 16) // up.factor // 8 * 8 + 16 * column_steps
        sizes = in_rows * (in_columns | 8), self.out_rows * (self.out_columns | 8)
        planes = self.planes * (round_up(max(sizes), 64) + 8)
        middle_rows = self.out_rows if down.separable else blocks * BLOCK_ROWS
        if not self.tensor_cores:
            taps = (1 if up.separable else up_columns) * round_up(up.rows + up.factor - 1, 4)
            down_taps = round_up(down.rows + down.factor - 1, 4)
            taps += (1 if down.separable else down.columns) * down_taps + round_up(down.columns, 4)
            return 4 * (taps + middle_rows * _COLUMNS + planes)
        left = (kinds if up.separable else up_rows) * column_steps
        left += down.factor + halo_blocks if down.separable else 1
        right = 2 * kinds * row_steps if up.separable else 1
        right += (1 if down.separable else down.rows) * self._down_window // 16
        bands = left * _LEFT_BAND_BYTES + right * _RIGHT_BAND_BYTES
        return bands + 2 * (middle_rows * (_COLUMNS + 8) + planes)


def _most_bytes(capability: Capability) -> int:
    """What a block may have at the least. The GPUs for data centres have more."""
    has_more = capability in ((8, 0), (9, 0), (10, 0))
    return 1024 * (64 if capability < (8, 0) else 163 if has_more else 99)


def _suits_tensor_cores(up: FilterShape, down: FilterShape) -> bool:
    sides = (side for f in (up, down) if not f.separable for side in (f.rows, f.columns))
    return (up.separable or up.factor <= 2) and all(side <= _LONGEST_FULL_BAND for side in sides)


@functools.cache
def choose(
    capability: Capability,
    dtype: torch.dtype,
    up: FilterShape,
    down: FilterShape,
    channels_last: bool,
) -> Tiling | None:
    """None if even the smallest is too large for this GPU."""
    tensor_cores = (
        dtype.itemsize == 2 and capability >= _FIRST_WITH_BANDS and _suits_tensor_cores(up, down)
    )
    tallest = min(_MOST_OUT_ROWS[tensor_cores], _MOST_UPSAMPLED_ROWS // down.factor)
    planes = _GROUP_BYTES // (2 if tensor_cores else 4) if channels_last else 1
    while planes:
        for rows in range(tallest, 0, -BLOCK_ROWS):
            tiling = Tiling(up, down, tensor_cores, planes, rows)
            is_small = tiling.shared_bytes <= _PREFERRED_BYTES[tensor_cores] or rows == BLOCK_ROWS
            if is_small and tiling.shared_bytes <= _most_bytes(capability):
                return tiling
        planes //= 2
    return None
