"""Launches the kernel that casts, reorders and scales several weights at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedconv.backends import nodes as plain
from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.kernels import elementwise
from fusedconv.backends.cuda.native import DTYPE_CODES, current_stream, empty
from fusedconv.graph.graph import Node
from fusedconv.graph.layout import dense_strides
from fusedconv.graph.ops import FOLD_TERM, Fold, Folds
from fusedconv.graph.values import TensorSpec, Value, describe

_NO_VECTORS = [0] * 6


class Geometry(NamedTuple):
    """With the addresses and an eps, these make a `WeightCopy` of include/fusedconv/kernels.h."""

    from_dtype: int
    to_dtype: int
    shape: tuple[int, ...]
    from_strides: tuple[int, ...]
    to_strides: tuple[int, ...]


def _geometry(source: TensorSpec, result: TensorSpec, is_scaled: bool) -> Geometry:
    shape, strides = source.shape, [source.strides, result.strides]
    if len(shape) == 1 and not is_scaled:  # The kernel is made for long filters.
        shape, strides = (1, *shape), [(shape[0] * own[0], *own) for own in strides]
    shape, ours, theirs = ((*each, *[1] * (4 - len(each))) for each in (shape, *strides))
    return Geometry(DTYPE_CODES[source.dtype], DTYPE_CODES[result.dtype], shape, ours, theirs)


def _launch(device: int, copies: list[tuple[Any, ...]]) -> None:
    native.kernels[device].weight_copies(device, current_stream(device), copies)


def mirrored(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Channels-last, with filters and channels exchanged and the window flipped."""
    (k, c, r, s), device = weight.shape, weight.get_device()
    result = empty((c, k, r, s), dense_strides((c, k, r, s), True), dtype, device)
    last_tap = result.data_ptr() + (r * s - 1) * k * dtype.itemsize
    backwards = describe(result)._replace(strides=(1, r * s * k, -s * k, -k))
    geometry = _geometry(describe(weight), backwards, False)
    _launch(device, [(*geometry, [weight.data_ptr(), last_tap, *_NO_VECTORS], 0)])
    return result


def _are_plain(vectors: Sequence[Value | None]) -> bool:
    specs = [vector.spec for vector in vectors if vector]
    return all(spec.dtype == torch.float32 and spec.span == spec.count for spec in specs)


class _Copy(NamedTuple):
    geometry: Geometry
    job: int
    shift_job: (
        int | None
    )  # The job that makes the bias of the same norm, which the kernel does too.
    eps: float


class FoldsRunner:
    """Runs a `Folds` node. PyTorch does the jobs that the kernel cannot."""

    def __init__(self, node: Node, op: Folds) -> None:
        self._op, self._device = op, node.result.spec.device.index
        jobs = list(enumerate(zip(op.jobs, op.split(node.inputs), node.results, strict=True)))
        shifts = {
            (fold, gamma, variance, result.spec.dtype): index
            for index, (fold, (source, mean, gamma, variance, beta), result) in jobs
            if mean and not source and _are_plain((mean, beta))
        }
        copies = []
        for index, (fold, (source, mean, gamma, variance, beta), result) in jobs:
            if source and not (mean or beta) and _are_plain((gamma, variance)):
                dtypes = source.spec.dtype, result.spec.dtype
                if torch.float64 not in dtypes and len(source.spec.shape) <= 4:
                    geometry = _geometry(source.spec, result.spec, bool(gamma or variance))
                    shift = shifts.pop((Fold(fold.eps), gamma, variance, dtypes[1]), None)
                    copies.append(_Copy(geometry, index, shift, fold.eps[0]))
        self._copies = sorted(copies, key=lambda copy: copy.geometry[:2])  # A launch has one pair.
        taken = {index for copy in copies for index in (copy.job, copy.shift_job)}
        self._others = [index for index, _ in jobs if index not in taken]
        self._most_filters = max(
            (c.geometry.shape[0] for c in copies if c.shift_job is not None), default=0
        )

    def __call__(self, operands: list[Any], places: list[Any]) -> list[Any]:
        pointers, copies = elementwise.addresses(*operands), []
        # The kernel writes each norm's scale too, which nothing reads.
        scales = empty((self._most_filters,), (1,), torch.float32, self._device)
        for geometry, job, shift_job, eps in self._copies:
            source, mean, gamma, variance, beta = pointers[job * FOLD_TERM : (job + 1) * FOLD_TERM]
            outputs = 0, 0
            if shift_job is not None:
                _, mean, _, _, beta = pointers[shift_job * FOLD_TERM : (shift_job + 1) * FOLD_TERM]
                outputs = scales.data_ptr(), places[shift_job].data_ptr()
            addresses = [source, places[job].data_ptr(), gamma, beta, mean, variance, *outputs]
            copies.append((*geometry, addresses, eps))
        _launch(self._device, copies)
        for job in self._others:
            own = operands[job * FOLD_TERM : (job + 1) * FOLD_TERM]
            plain.fold_into(self._op.jobs[job], own, places[job])
        return places
