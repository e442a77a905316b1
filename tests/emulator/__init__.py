"""Runs the real kernels on a CPU, by interpreting the PTX that NVRTC makes of them.

Blocks run one after another, and each warp runs until it must wait. Registers, shared memory and
`native.empty` start as NaN. An asynchronous copy or product spoils its target at once and lands
only when it is awaited. A kernel may touch only live tensors whose `data_ptr()` was taken while
emulating.
"""

import contextlib
import sys
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fusedconv.backends.cuda import native, nodes
from fusedconv.backends.cuda.jit import launch
from fusedconv.backends.cuda.jit.launch import Gpu, Launcher
from tests.emulator import interpreter
from tests.emulator.ptx import EmulationError

__all__ = ["EmulationError", "GpuLike", "emulating"]

_CPU = (-1, None)  # A tensor's get_device(), and its device's index.
_emulations = []


@dataclass
class GpuLike:
    gpu: Gpu
    device: str
    reverse: bool = False
    instructions: int = 0  # That emulated threads have run.
    launched: list = field(default_factory=list)  # Each emulated `Launch`.


def _empty(shape, strides, dtype, device):
    tensor = torch.empty_strided(shape, strides, dtype=dtype)
    tensor.untyped_storage().fill_(0xFF)
    return tensor


@contextlib.contextmanager
def _replaced(original, stand_in, name):
    """In each module that imports the function."""

    def replace(old, new):
        for title, module in list(sys.modules.items()):
            if (
                title.startswith(("fusedconv", "tests", "__main__"))
                and vars(module).get(name) is old
            ):
                setattr(module, name, new)

    replace(original, stand_in)
    try:
        yield
    finally:
        replace(stand_in, original)


def _on_cpu(owner, name, stand_in):
    """Diverts calls whose last argument is a CPU."""
    original = getattr(owner, name)

    def either(*arguments, **keywords):
        is_cpu = keywords.get("device", arguments[-1] if arguments else 0) in _CPU
        return (stand_in if is_cpu else original)(*arguments, **keywords)

    return _replaced(original, either, name)


def _with_our_kernels(kernel_for):
    """A convolution stays with PyTorch, since the tuner needs a GPU."""

    def ours_or_plain(node, tune):
        build = nodes._BUILDERS.get(type(node.op))
        return (build and build(node, node.op, tune)) or kernel_for(node, tune)

    return _replaced(kernel_for, ours_or_plain, "kernel_for")


_storages = {}


def _recording(data_ptr):
    def record(tensor):
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        _storages[start, start + storage.nbytes()] = StorageWeakRef(storage)
        return data_ptr(tensor)

    return record


def _live_ranges():
    for bounds in [bounds for bounds, storage in _storages.items() if storage.expired()]:
        del _storages[bounds]
    return list(_storages)


def _loading(load):
    def emulated_load(launcher):
        gpu = launcher._gpu
        if gpu.device not in _CPU:
            return load(launcher)

        def run(stream, addresses):
            now = _emulations[-1]  # A launcher is cached, and outlives the one that loaded it.
            for each in launcher.launches:
                now.launched.append(each)
                now.instructions += interpreter.run(
                    each, gpu.capability, addresses, _live_ranges(), now.reverse
                )

        launcher._run = run
        return run

    return emulated_load


@contextlib.contextmanager
def emulating(capability=(9, 0), reverse=False):
    """Makes the CPU a GPU for `Launcher`, `gpu_of`, `native.empty` and `kernel_for`.

    It yields a `GpuLike`. A warp's threads run in step. With `reverse`, blocks, warps and threads
    go from last to first, and each thread runs alone until it must wait, so a missing `__syncwarp`
    can show too.
    """
    emulation = GpuLike(Gpu(-1, capability, multiprocessors=4), "cpu", reverse)
    with (
        _on_cpu(launch, "gpu_of", lambda device: emulation.gpu),
        _on_cpu(native, "current_stream", lambda device: 0),
        _on_cpu(native, "empty", _empty),
        _with_our_kernels(nodes.kernel_for),
        mock.patch.object(Launcher, "load", _loading(Launcher.load)),
        mock.patch.object(torch.Tensor, "data_ptr", _recording(torch.Tensor.data_ptr)),
    ):
        _emulations.append(emulation)
        try:
            yield emulation
        finally:
            _emulations.pop()
