"""The tensors of a graph, without their contents."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def span(self) -> int:
        """Elements from the first to just past the last."""
        pairs = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in pairs)

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}{list(self.shape)} strides {list(self.strides)}"


def describe(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


@dataclass(eq=False, slots=True)
class Value:
    """A view, or the result of a write in place, has the `base` whose memory it shares."""

    spec: TensorSpec
    base: "Value | None" = None
    offset: int = 0  # In elements, from the first one of the base.

    @property
    def root(self) -> "Value":
        return self.base or self

    def like(self, **changes: Any) -> "Value":
        """A value with memory of its own."""
        return Value(self.spec._replace(**changes))
