"""A launch as plain data, which needs no GPU to make, and the launcher that runs a list of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.jit import compiler
from fusedconv.backends.cuda.jit.compiler import HOPPER, Capability, Variant
from fusedconv.backends.cuda.jit.structs import PointerField, TensorMap, offsets_of
from fusedconv.backends.cuda.native import current_stream

_FIRST_DRIVER_TO_CAPTURE_EARLY_LAUNCHES = 12030


class Gpu(NamedTuple):
    device: int
    capability: Capability
    multiprocessors: int


@functools.cache
def gpu_of(device: int) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    return Gpu(device, (found.major, found.minor), found.multi_processor_count)


class Launch(NamedTuple):
    variant: Variant
    parameters: Any  # The kernel's one argument. See `structs.py`.
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int = 0
    cluster: int = 1  # Blocks along x.
    early: bool = True  # The kernel calls await_earlier_kernels().


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(number: int, unit: int) -> int:
    return ceil_div(number, unit) * unit


@functools.cache
def _loaded(variant: Variant, gpu: Gpu) -> Any:
    try:
        binary = compiler.binary_of(variant, gpu.capability)
        return native.kernels[gpu.device].Kernel(gpu.device, binary.image, binary.symbol)
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise torch.OutOfMemoryError(str(error)) from None
        raise native.kernel_failure(variant.kernel, error) from None


def _bound(launch: Launch, gpu: Gpu) -> Any:
    if launch.grid[0] >= 2**31:
        raise ValueError("fusedconv: the tensor is too large")
    module = native.kernels[gpu.device]
    kind: Any = type(launch.parameters)
    may_be_early = module.driver_version() >= _FIRST_DRIVER_TO_CAPTURE_EARLY_LAUNCHES
    return module.Launch(
        _loaded(launch.variant, gpu),
        *((*sides, 1, 1)[:3] for sides in (launch.grid, launch.block)),
        launch.shared_bytes,
        launch.cluster,
        launch.early and may_be_early and gpu.capability >= HOPPER,
        bytes(launch.parameters),
        offsets_of(kind, PointerField),
        offsets_of(kind, TensorMap),
    )


class Launcher:
    """Raises `native.KernelFailure` if a kernel cannot be had, and has then launched none."""

    def __init__(self, gpu: Gpu, launches: Sequence[Launch]) -> None:
        self._gpu, self._device, self.launches = gpu, gpu.device, launches
        self._run: Callable[[int, Sequence[int]], None] | None = None

    def load(self) -> Any:
        """Waits for the compiler."""
        gpu = self._gpu
        if len(self.launches) > 1:
            compiler.compile_ahead((each.variant for each in self.launches[1:]), gpu.capability)
        bound = [_bound(launch, gpu) for launch in self.launches]
        self._run = native.kernels[gpu.device].Sequence(gpu.device, bound).run
        return self._run

    def launch(self, addresses: Sequence[int]) -> None:
        (self._run or self.load())(current_stream(self._device), addresses)
