"""Launches the kernel that casts, reorders and scales several weights at once."""

import ctypes
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from fusedconv.backends import gradient_nodes
from fusedconv.backends import nodes as plain
from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, Launcher, ceil_div, gpu_of
from fusedconv.backends.cuda.jit.structs import (
    Divisor,
    Float,
    FourLongs,
    Int,
    Long,
    Pointer,
    Struct,
    divisor,
    pointer,
)
from fusedconv.backends.cuda.native import empty
from fusedconv.graph.graph import Node
from fusedconv.graph.layout import dense_strides, mirrored_spec, restrided
from fusedconv.graph.ops import FOLD_TERM, Fold, Folds
from fusedconv.graph.values import TensorSpec, Value, describe

_WARP, _WARPS, _SEGMENT, _MOST_COPIES = 32, 4, 256, 16
_POINTERS = 7  # For each copy.


class _WeightCopy(Struct):
    filters: Long
    from_strides: FourLongs
    to_strides: FourLongs
    source: Pointer
    to: Pointer
    gamma: Pointer
    beta: Pointer
    mean: Pointer
    variance: Pointer
    shift: Pointer
    eps: Float


class _Job(Struct):
    copy: _WeightCopy
    groups: Divisor
    middle: Divisor
    inner: Divisor
    length: Int


class _Jobs(Struct):
    first_blocks: Annotated[Sequence[int], ctypes.c_int32 * _MOST_COPIES]
    jobs: Annotated[Sequence[_Job], _Job * _MOST_COPIES]  # type: ignore[operator]


class Geometry(NamedTuple):
    """Of one copy, with a filter's dimensions in the order of the result."""

    dtypes: tuple[torch.dtype, torch.dtype]
    shape: tuple[int, ...]
    from_strides: tuple[int, ...]
    to_strides: tuple[int, ...]
    eps: float


def _geometry(source: TensorSpec, result: TensorSpec, is_scaled: bool, eps: float = 0) -> Geometry:
    shape, strides = source.shape, [source.strides, result.strides]
    if len(shape) == 1 and not is_scaled:  # The kernel is made for long filters.
        shape, strides = (1, *shape), [(shape[0] * own[0], *own) for own in strides]
    padded = ((*each, *[1] * (4 - len(each))) for each in (shape, *strides))
    dims = list(zip(*padded, strict=True))
    if dims[0][2] == 1 and not is_scaled:
        dims[:2] = dims[1], dims[0]
    if dims[1][2] == 1:
        dims.append(dims.pop(1))
    if max(sum((d[0] - 1) * abs(d[i]) for d in dims[1:]) for i in (1, 2)) + _SEGMENT >= 2**31:
        raise ValueError("fusedconv: a filter spans 2^31 elements")
    return Geometry((source.dtype, result.dtype), *zip(*dims, strict=True), eps)  # type: ignore[call-arg, arg-type]


@functools.lru_cache(1024)
def launcher_for(gpu: Gpu, copies: tuple[Geometry, ...]) -> Launcher:
    """For a few copies between the same dtypes. Takes the pointers of each `_WeightCopy`."""
    jobs, firsts, blocks = [], [], 0
    for i, (_, (filters, outer, middle, inner), *strides, eps) in enumerate(copies):
        pointers = map(pointer, range(i * _POINTERS, (i + 1) * _POINTERS))
        groups, length = ceil_div(filters, _WARPS), outer * middle * inner
        copy = _WeightCopy(filters, *strides, *pointers, eps)
        jobs.append(_Job(copy, divisor(groups), divisor(middle), divisor(inner), length))
        firsts.append(blocks)
        blocks += groups * ceil_div(length, _SEGMENT)
    variant = Variant("weight_copy.cuh", instance("weight_copy_kernel", *copies[0].dtypes))
    parameters = _Jobs((*firsts, *[blocks] * (_MOST_COPIES - len(jobs))), tuple(jobs))
    return Launcher(gpu, [Launch(variant, parameters, (blocks,), (_WARP, _WARPS))])


def _mirror_geometry(weight: TensorSpec, dtype: torch.dtype, groups: int) -> Geometry:
    """It writes from the last tap backwards. A weight with groups is dense and channels-last."""
    k, c, r, s = weight.shape
    if groups == 1:
        strides = 1, r * s * k, -s * k, -k
    else:
        k, taps = k // groups, r * s
        weight = weight._replace(shape=(groups, k, c, taps), strides=(k * taps * c, taps * c, 1, c))
        strides = c * taps * k, 1, taps * k, -k
    return _geometry(weight, weight._replace(strides=strides, dtype=dtype), False)


@functools.lru_cache(1024)
def mirroring_launchers(
    gpu: Gpu, weights: tuple[TensorSpec, ...], groups: tuple[int, ...], dtype: torch.dtype
) -> list[Launcher]:
    copies = tuple(map(_mirror_geometry, weights, itertools.repeat(dtype), groups))
    starts = range(0, len(copies), _MOST_COPIES)
    return [launcher_for(gpu, copies[i : i + _MOST_COPIES]) for i in starts]


def mirror_into(groups: tuple[int, ...], weights: list[Tensor], places: list[Tensor]) -> Any:
    """Runs a `Mirrors` node, whose weights have one dtype."""
    gpu, addresses = gpu_of(places[0].get_device()), list[int]()
    for weight, place in zip(weights, places, strict=True):
        taps = place.shape[2] * place.shape[3]
        last_tap = place.data_ptr() + (taps - 1) * place.shape[1] * place.itemsize
        addresses += weight.data_ptr(), last_tap, *[0] * (_POINTERS - 2)
    launchers = mirroring_launchers(gpu, tuple(map(describe, weights)), groups, places[0].dtype)
    for i, launcher in enumerate(launchers):
        launcher.launch(addresses[i * _MOST_COPIES * _POINTERS :][: _MOST_COPIES * _POINTERS])
    return places


def _plain_mirror(weight: Tensor, dtype: torch.dtype, groups: int = 1) -> Tensor:
    flipped = gradient_nodes.mirror(weight, groups).to(dtype)
    return restrided(flipped, dense_strides(flipped.shape, True))


@native.or_else(_plain_mirror)
def mirrored(weight: Tensor, dtype: torch.dtype, groups: int = 1) -> Tensor:
    """For a data gradient outside a plan. See `ops.Mirrors`."""
    weight = weight if groups == 1 else restrided(weight, dense_strides(weight.shape, True))
    shape, strides, *_ = mirrored_spec(describe(weight), groups)
    return mirror_into((groups,), [weight], [empty(shape, strides, dtype, weight.get_device())])[0]


def _are_plain(vectors: Sequence[Value | None]) -> bool:
    specs = [vector.spec for vector in vectors if vector]
    return all(spec.dtype == torch.float32 and spec.span == spec.count for spec in specs)


class _Copy(NamedTuple):
    geometry: Geometry
    job: int
    shift_job: int | None  # It makes the bias of the same norm, which the kernel does too.


def _pointers_of(given: Sequence[Sequence[int]], first_result: int, copy: _Copy) -> tuple[int, ...]:
    """Those of a `_WeightCopy`, from the operands of each job."""
    (source, mean, gamma, variance, beta), shift = given[copy.job], 0
    if copy.shift_job is not None:
        (_, mean, _, _, beta), shift = given[copy.shift_job], first_result + copy.shift_job
    return source, first_result + copy.job, gamma, beta, mean, variance, shift


class FoldsRunner:
    """Runs a `Folds` node. PyTorch does the jobs that the kernel cannot."""

    def __init__(self, gpu: Gpu, node: Node, op: Folds) -> None:
        self._op = op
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
                    shift = shifts.pop((Fold(fold.eps), gamma, variance, dtypes[1]), None)
                    is_scaled = bool(gamma or variance) or shift is not None
                    geometry = _geometry(source.spec, result.spec, is_scaled, fold.eps[0])
                    copies.append(_Copy(geometry, index, shift))
        copies.sort(key=lambda copy: str(copy.geometry.dtypes))
        alike = [list(g) for _, g in itertools.groupby(copies, lambda copy: copy.geometry.dtypes)]
        batches = [
            each[i : i + _MOST_COPIES] for each in alike for i in range(0, len(each), _MOST_COPIES)
        ]
        self.launchers = [
            launcher_for(gpu, tuple(copy.geometry for copy in batch)) for batch in batches
        ]
        self._present = [i for i, value in enumerate(node.inputs) if value]
        # Where a call has each pointer among its addresses: null, the operands, then the results.
        numbers = {position: number for number, position in enumerate(self._present, 1)}
        given = op.split([numbers.get(i, 0) for i in range(len(node.inputs))])
        pointers = functools.partial(_pointers_of, given, 1 + len(numbers))
        self._pickers = [
            operator.itemgetter(*itertools.chain(*map(pointers, batch))) for batch in batches
        ]
        taken = {index for copy in copies for index in (copy.job, copy.shift_job)}
        self._others = [index for index, _ in jobs if index not in taken]

    def __call__(self, operands: list[Any], places: list[Any]) -> list[Any]:
        tensors = *map(operands.__getitem__, self._present), *places
        addresses = 0, *map(Tensor.data_ptr, tensors)
        for launcher, pick in zip(self.launchers, self._pickers, strict=True):
            launcher.launch(pick(addresses))
        for job in self._others:
            own = operands[job * FOLD_TERM : (job + 1) * FOLD_TERM]
            plain.fold_into(self._op.jobs[job], own, places[job])
        return places
