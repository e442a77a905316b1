"""Keeps folded weights up to date, in plain PyTorch. A GPU has a kernel for it."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedconv.backends import nodes
from fusedconv.graph.ops import Fold

_SAMPLES = 2048


class FoldJob(NamedTuple):
    op: Fold
    operands: list[Any]
    result: Tensor


@functools.lru_cache(256)
def _sampled_places(count: int) -> Tensor:
    """One in each of `_SAMPLES` equal stretches, as in include/fusedconv/fold.cuh."""
    index = torch.arange(_SAMPLES, device="cpu")
    return index * count // _SAMPLES + index * 1000003 % (count // _SAMPLES)


class Folder:
    """`watched` has the memory of the jobs' operands, each as one dimension."""

    def __init__(self, jobs: list[FoldJob], watched: list[Tensor]) -> None:
        self._jobs, self._watched = jobs, watched
        self._seen: Tensor | None = None
        self.has_overflowed = False  # Scaling took a finite weight beyond float16.

    def _has_changed(self) -> bool:
        samples = (t[_sampled_places(len(t))] if len(t) > _SAMPLES else t for t in self._watched)
        before, self._seen = self._seen, torch.cat([t.view(torch.uint8) for t in samples])
        return before is None or not torch.equal(before, self._seen)

    def update(self, force: bool) -> None:
        # On a GPU, to ask whether anything has changed would be to wait for the device.
        is_on_host = self._watched[0].is_cpu
        if is_on_host and not self._has_changed() and not force:
            return
        for op, operands, result in self._jobs:
            exact = nodes.fold(op, operands, result.dim())
            result.copy_(exact)
            may_grow = op.spreads or (operands[3] is not None and operands[1] is None)
            if is_on_host and may_grow and result.dtype == torch.float16:
                self.has_overflowed |= bool((result.isinf() & exact.isfinite()).any())
