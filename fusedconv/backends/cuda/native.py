"""Loads the two native modules on first use, or says why they cannot run."""

import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fusedconv import torch_private
from fusedconv.backends.cuda.cudnn import gate
from fusedconv.backends.cuda.jit import compiler, nvrtc

# Numbered as in include/fusedconv/types.cuh and csrc/types.h.
DTYPE_CODES = {
    torch.float16: 0,
    torch.bfloat16: 1,
    torch.float32: 2,
    torch.float64: 3,
    torch.int8: 4,
    torch.bool: 4,
}

current_stream = torch_private.current_stream
_current_device, _empty_here = torch_private.current_device, torch_private.empty_on_current_device

_REINSTALL = "reinstall fusedconv with pip's -v, which shows what the build could not find"
_MEND_NVRTC = "reinstall PyTorch, which brings it"
Function = TypeVar("Function", bound=Callable[..., Any])


class Unavailable(RuntimeError):
    """The native code cannot run. The message says why, and how to mend it."""


class OldCudnn(Unavailable):
    """The one cause that the import has already warned of."""


class KernelFailure(RuntimeError):
    """One kernel cannot be had, and the user has been warned. The caller takes another way."""


def _import(name: str) -> Any:
    if torch.version.cuda is None:
        raise Unavailable("this PyTorch is not built for CUDA; install one that is")
    try:
        return importlib.import_module(f"fusedconv.{name}")
    except ModuleNotFoundError:
        raise Unavailable(f"fusedconv.{name} was not built; {_REINSTALL}") from None
    except ImportError as error:
        raise Unavailable(f"fusedconv.{name} does not load ({error}); {_REINSTALL}") from None


def load_kernels(device: int) -> Any:
    module = _import("_kernels")
    if (capability := torch.cuda.get_device_capability(device)) < compiler.OLDEST:
        needed, found = ("{}.{}".format(*each) for each in (compiler.OLDEST, capability))
        raise Unavailable(f"the kernels need compute capability {needed} and this GPU has {found}")
    try:
        nvrtc.version()
    except nvrtc.CompileError as error:
        raise Unavailable(f"the compiler NVRTC does not load ({error}); {_MEND_NVRTC}") from None
    return module


def load_cudnn(device: int) -> Any:
    load_kernels(device)
    if reason := gate.shortfall(gate.REQUIRED_CUDNN):
        raise OldCudnn(f"fusedconv {reason}; install a newer PyTorch")
    version = gate.cudnn_version() or 0
    # Checked before the import, which would otherwise bring a second cuDNN into the process.
    if version // 10000 != gate.REQUIRED_CUDNN // 10000:
        raise Unavailable(
            f"fusedconv is built for cuDNN 9 and PyTorch has {gate.format_version(version)}; "
            "install a PyTorch with cuDNN 9"
        )
    module = _import("_cudnn")
    if module.runtime_version() != version:
        raise Unavailable(
            f"fusedconv found cuDNN {gate.format_version(module.runtime_version())} and PyTorch "
            f"{gate.format_version(version)}; take the other cuDNN off LD_LIBRARY_PATH"
        )
    major, minor = torch.cuda.get_device_capability(device)
    if major > module.newest_device() // 100:
        raise Unavailable(
            f"cuDNN {gate.format_version(version)} does not know compute capability "
            f"{major}.{minor}; install a newer PyTorch"
        )
    return module


def is_strict() -> bool:
    return os.environ.get("FUSEDCONV_STRICT", "").strip().lower() not in (
        "",
        "0",
        "false",
        "no",
        "off",
    )


_warned: set[str] = set()


def kernel_failure(kernel: str, error: Exception) -> RuntimeError:
    """The exception to raise. It warns of the first such kernel alone."""
    lines = str(error).splitlines()
    cause = next((line for line in lines if "error" in line), lines[0]).strip().rstrip(".")
    reason = (
        f"the kernel {kernel.partition('<')[0]} could not be compiled and loaded ({cause}). If the "
        f"compiler NVRTC is damaged, {_MEND_NVRTC}; otherwise update NVIDIA's driver or fusedconv"
    )
    if is_strict():
        return RuntimeError(f"FUSEDCONV_STRICT forbids a fallback, but {reason}.")
    if "a kernel" not in _warned:
        _warned.add("a kernel")
        warnings.warn(f"fusedconv is falling back on cuDNN or PyTorch: {reason}.", stacklevel=2)
    return KernelFailure(reason)


def or_else(plain: Callable[..., Any]) -> Callable[[Function], Function]:
    """Calls `plain` with the same arguments if the decorated function's kernel cannot be had."""

    def decorate(function: Any) -> Any:
        def either(*arguments: Any, **keywords: Any) -> Any:
            try:
                return function(*arguments, **keywords)
            except KernelFailure:
                return plain(*arguments, **keywords)

        return either

    return decorate


class PerDevice(dict[int, Any]):
    """`self[device]` is a native module, or None after one warning, or an error if strict."""

    def __init__(self, load: Callable[[int], Any]) -> None:
        self._load = load
        self._failures: dict[int, Unavailable] = {}

    def __missing__(self, device: int) -> Any:
        if device not in self._failures:
            try:
                return self.setdefault(device, self._load(device))
            except Unavailable as error:
                self._failures[device] = error.with_traceback(None)
        failure = self._failures[device]
        if is_strict():
            raise RuntimeError(f"FUSEDCONV_STRICT forbids plain PyTorch on CUDA, but {failure}.")
        if not isinstance(failure, OldCudnn) and str(failure) not in _warned:
            _warned.add(str(failure))
            warnings.warn(f"fusedconv is using plain PyTorch because {failure}.", stacklevel=2)
        return None


kernels = PerDevice(load_kernels)
cudnn = PerDevice(load_cudnn)


def empty(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: int
) -> torch.Tensor:
    """torch.empty_strided, in the way that compiled code calls it, at a third of the cost."""
    if device == _current_device():
        return _empty_here(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", device))


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def runs_on(device: torch.device) -> bool:
    """Whether both the kernels and cuDNN's plans do."""
    return is_gpu(device) and bool(kernels[device.index] and cudnn[device.index])


def has_kernels(x: torch.Tensor) -> bool:
    """Whether a kernel can be launched on `x`."""
    return x.is_cuda and kernels[x.get_device()] is not None and x.numel() > 0


def has_cudnn(x: torch.Tensor) -> bool:
    """Whether cuDNN's plans can run on `x`, as well as the kernels."""
    return has_kernels(x) and cudnn[x.get_device()] is not None
