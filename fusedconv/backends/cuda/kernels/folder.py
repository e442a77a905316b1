"""Launches the kernels that notice a changed weight and fold again, without the host's help."""

import ctypes
import struct
from typing import Any

import torch
from torch import Tensor

from fusedconv.backends.cuda.jit.compiler import Variant
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, Launcher, gpu_of
from fusedconv.backends.cuda.jit.structs import Bool, Int, Pointer, Struct, pointer
from fusedconv.backends.cuda.native import DTYPE_CODES
from fusedconv.backends.folder import FoldJob
from fusedconv.graph.ops import FOLD_TERM

# The structs of include/fusedconv/fold.cuh.
_RANK, _TERMS = 5, 2
_WATCHED = struct.Struct("6q")
_JOB = struct.Struct("15q")
_TERM = struct.Struct("19q2d")
_THREADS, _ROUNDS = 256, 8
_CACHE_LINE = 128
VARIANTS = Variant("fold.cuh", "sample_weights_kernel"), Variant("fold.cuh", "fold_weights_kernel")


class _Refold(Struct):
    watched: Pointer
    watched_count: Int
    jobs: Pointer
    job_count: Int
    changed: Pointer
    overflowed: Pointer
    force: Bool


def launcher(gpu: Gpu, watched: int, jobs: int, force: bool) -> Launcher:
    """Takes the two tables as one, the scratch and the flag."""
    tables = pointer(0), watched, pointer(0, watched * _WATCHED.size), jobs
    parameters = _Refold(*tables, pointer(1), pointer(2), force)
    pairs = zip(VARIANTS, (watched, gpu.multiprocessors), strict=True)
    return Launcher(
        gpu, [Launch(kernel, parameters, (grid,), (_THREADS,)) for kernel, grid in pairs]
    )


def _padded(values: Any, fill: int) -> tuple[int, ...]:
    return *values, *[fill] * (_RANK - len(values))


def _pack_term(source: Any, vectors: list[Any], eps: float, fill: float) -> bytes:
    fields = [0] * (2 + _RANK)
    if source is not None:
        fields = [source.data_ptr(), DTYPE_CODES[source.dtype], *_padded(source.stride(), 0)]
    for vector in vectors:
        if vector is None:
            fields += 0, 0, 0
        else:
            channel_stride = vector.stride(vector.shape.index(vector.numel()))
            fields += vector.data_ptr(), DTYPE_CODES[vector.dtype], channel_stride
    return _TERM.pack(*fields, eps, fill)


def _pack_job(job: FoldJob) -> bytes:
    op, operands, y = job
    geometry = *_padded(y.shape, 1), *_padded(y.stride(), 0), len(op.eps), op.spreads
    packed = _JOB.pack(y.data_ptr(), DTYPE_CODES[y.dtype], y.numel(), *geometry)
    for index, eps in enumerate(op.eps):
        source, *vectors = operands[index * FOLD_TERM : (index + 1) * FOLD_TERM]
        packed += _pack_term(source, vectors, eps, op.fill)
    return packed.ljust(_JOB.size + _TERMS * _TERM.size, b"\0")


def _shares(t: Tensor) -> list[tuple[int, ...]]:
    """Several where each sample has its own cache line, as one block would wait long for those."""
    rounds = 1 if t.nbytes > _THREADS * _ROUNDS * _CACHE_LINE else _ROUNDS
    whole = t.data_ptr(), len(t), t.element_size()
    return [(*whole, first, first + rounds) for first in range(0, _ROUNDS, rounds)]


class NativeFolder:
    """As `Folder`, but `has_overflowed` turns true only once the device has got that far."""

    def __init__(self, jobs: list[FoldJob], watched: list[Tensor]) -> None:
        shares = [share for t in watched for share in _shares(t)]
        gpu, count = gpu_of(watched[0].get_device()), len(shares)
        self._launchers = [launcher(gpu, count, len(jobs), force) for force in (False, True)]
        self._launchers[0].load()
        self._tensors = jobs, watched
        self._scratch = watched[0].new_zeros((2, count), dtype=torch.int64)
        fingerprints, changed = (row.data_ptr() for row in self._scratch)
        tables = bytearray(8)  # The flag comes first.
        for i, share in enumerate(shares):
            tables += _WATCHED.pack(*share, fingerprints + 8 * i)
        tables += b"".join(map(_pack_job, jobs))
        # Since it is copied from, PyTorch keeps this memory until the stream is done with it.
        self._host = torch.frombuffer(tables, dtype=torch.uint8).pin_memory()
        self._tables = self._host.to(watched[0].device, non_blocking=True)
        self._flag = ctypes.c_int.from_address(self._host.data_ptr())
        self._addresses = self._tables[8:].data_ptr(), changed, self._host.data_ptr()

    @property
    def has_overflowed(self) -> bool:
        return bool(self._flag.value)

    def update(self, force: bool) -> None:
        self._launchers[force].launch(self._addresses)
