"""Turns a kernel's variant into code for one kind of GPU: once a process, and side by side."""

import functools
import logging
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fusedconv.backends.cuda.cache_folder import default_folder, digest
from fusedconv.backends.cuda.jit import nvrtc
from fusedconv.backends.cuda.jit.kernel_cache import KernelCache
from fusedconv.backends.cuda.jit.nvrtc import Binary, CompileError

Capability = tuple[int, int]
OLDEST, HOPPER = (7, 5), (9, 0)
TYPE_NAMES = {
    torch.float16: "fusedconv::Half",
    torch.bfloat16: "fusedconv::BFloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "unsigned char",
    torch.uint8: "unsigned char",
}
_INCLUDE = Path(__file__).parents[3] / "include"
_MOST_THREADS = 16
_log = logging.getLogger("fusedconv")


class Variant(NamedTuple):
    """One instance of a kernel's template. It never names a batch or image size."""

    header: str  # In include/fusedconv/.
    kernel: str  # Within the namespace, and with its template arguments.
    emitted: str = ""  # Code that those arguments refer to.

    @property
    def source(self) -> str:
        return f'#include "fusedconv/{self.header}"\nnamespace fusedconv {{\n{self.emitted}}}\n'


def instance(template: str, *arguments: Any) -> str:
    """A template with its arguments, which may be dtypes, numbers, truth values or code."""
    texts = (
        str(each).lower() if type(each) is bool else TYPE_NAMES.get(each) or str(each)
        for each in arguments
    )
    return f"{template}<{', '.join(texts)}>"


@functools.cache
def _headers() -> dict[str, str]:
    paths = sorted(_INCLUDE.glob("**/*.cuh"))
    return {path.relative_to(_INCLUDE).as_posix(): path.read_text("utf-8") for path in paths}


@functools.cache
def _toolchain() -> str:
    return f"NVRTC {nvrtc.version()}, headers {digest(repr(_headers()).encode())}"


@functools.cache
def _options(capability: Capability) -> tuple[str, ...]:
    number, known = 10 * capability[0] + capability[1], nvrtc.architectures()
    target = "sm_90a" if capability == HOPPER else f"sm_{number}"
    if number not in known:  # The driver then finishes the job.
        target = f"compute_{max((each for each in known if each < number), default=number)}"
    # NVRTC's own cache would start the driver, and keep each kernel a second time.
    uncached = ("--no-cache",) if nvrtc.version() >= (12, 9) else ()
    return f"-arch={target}", "-std=c++17", "-default-device", *uncached


def compile_variant(variant: Variant, capability: Capability, *options: str) -> Binary:
    _log.info("compiling %s", variant.kernel)
    kernel, options = f"fusedconv::{variant.kernel}", (*_options(capability), *options)
    return nvrtc.compile_kernel(variant.source, kernel, _headers(), options)


class _Job:
    """Whichever thread asks first does it."""

    def __init__(self, variant: Variant, capability: Capability) -> None:
        self._variant, self._capability = variant, capability
        self._lock = threading.Lock()
        self._outcome: Binary | str | None = None

    def _cached_or_compiled(self) -> Binary:
        cache = KernelCache(default_folder())
        key = repr((_toolchain(), _options(self._capability), self._variant))
        if (binary := cache.load(key)) is None:
            cache.store(key, binary := compile_variant(self._variant, self._capability))
        return binary

    def result(self) -> Binary:
        with self._lock:
            if self._outcome is None:
                try:
                    self._outcome = self._cached_or_compiled()
                except CompileError as error:
                    self._outcome = str(error)
        if isinstance(self._outcome, str):
            raise CompileError(self._outcome)
        return self._outcome


_jobs: dict[tuple[Variant, Capability], _Job] = {}


def binary_of(variant: Variant, capability: Capability) -> Binary:
    return _jobs.setdefault((variant, capability), _Job(variant, capability)).result()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS), "fusedconv")


def in_background(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """Starts the call. What it returns waits for the result."""
    try:
        return _pool().submit(function, *arguments).result
    except RuntimeError:  # No pool takes work once the main thread has ended.
        return functools.partial(function, *arguments)


def compile_ahead(variants: Iterable[Variant], capability: Capability) -> None:
    """Returns at once. A failure shows only when the kernel is needed."""
    _headers()  # Or each thread would read them all, as none finds them cached yet.
    for variant in variants:
        job = _Job(variant, capability)
        if _jobs.setdefault((variant, capability), job) is job:
            in_background(job.result)
