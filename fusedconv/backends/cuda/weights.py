"""Launches the kernel that casts, reorders and scales weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedconv.backends.cuda import elementwise, native
from fusedconv.backends.cuda.native import DTYPE_CODES, current_stream, empty
from fusedconv.graph.layout import dense_strides
from fusedconv.graph.values import TensorSpec


def _job(
    weight: Tensor, dtype: torch.dtype, to: int, strides: Any, others: Sequence[Any], eps: float
) -> tuple[Any, ...]:
    addresses = [weight.data_ptr(), to, *elementwise.addresses(*others)]
    codes = DTYPE_CODES[weight.dtype], DTYPE_CODES[dtype]
    return *codes, weight.shape, weight.stride(), strides, addresses, eps


class Copies:
    """Gathers copies for one launch, if their dtypes agree. No dtype may be float64."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._jobs: list[tuple[Any, ...]] = []

    def scaled(self, weight: Tensor, to: TensorSpec, scale: Tensor | None) -> Tensor:
        result = empty(to.shape, to.strides, to.dtype, self._device)
        others = scale, None, None, None, None, None
        self._jobs.append(_job(weight, to.dtype, result.data_ptr(), to.strides, others, 0))
        return result

    def folded(
        self, weight: Tensor, to: TensorSpec, norm: Sequence[Any], eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The scaled weight, the scale and the shift of a float32 (gamma, beta, mean, variance)."""
        result = empty(to.shape, to.strides, to.dtype, self._device)
        scale = empty(to.shape[:1], (1,), torch.float32, self._device)
        shift = empty(to.shape[:1], (1,), to.dtype, self._device)
        others = *norm, scale, shift
        self._jobs.append(_job(weight, to.dtype, result.data_ptr(), to.strides, others, eps))
        return result, scale, shift

    def mirrored(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Channels-last, with filters and channels exchanged and the window flipped."""
        k, c, r, s = weight.shape
        result = empty((c, k, r, s), dense_strides((c, k, r, s), True), dtype, self._device)
        last_tap = result.data_ptr() + (r * s - 1) * k * dtype.itemsize
        self._jobs.append(_job(weight, dtype, last_tap, (1, r * s * k, -s * k, -k), (None,) * 6, 0))
        return result

    def launch(self) -> None:
        """The sources must still be alive."""
        if self._jobs:
            device = self._device
            native.kernels[device].weight_copies(device, current_stream(device), self._jobs)
