"""NVRTC, the CUDA compiler that comes with PyTorch. It needs no GPU, and does not hold the GIL."""

import ctypes
import functools
from collections.abc import Iterable, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

import torch


class CompileError(RuntimeError):
    """NVRTC is missing or broken, or refused a kernel."""


class Binary(NamedTuple):
    symbol: str  # The kernel's name in the image.
    image: bytes
    log: str = ""


@functools.cache
def _library() -> Any:
    name = f"libnvrtc.so.{(torch.version.cuda or '').partition('.')[0]}"
    try:
        library = ctypes.CDLL(name)  # PyTorch has loaded it, so its name is enough.
    except OSError as error:
        raise CompileError(str(error)) from None
    library.nvrtcGetErrorString.restype = c_char_p
    return library


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise CompileError(f"{function} gave {_library().nvrtcGetErrorString(status).decode()}")


def version() -> tuple[int, int]:
    major, minor = c_int(), c_int()
    _call("nvrtcVersion", byref(major), byref(minor))
    return major.value, minor.value


def architectures() -> list[int]:
    """Such as 90 for compute capability 9.0, from the oldest."""
    _call("nvrtcGetNumSupportedArchs", byref(count := c_int()))
    _call("nvrtcGetSupportedArchs", numbers := (c_int * count.value)())
    return sorted(numbers)


def _strings(texts: Iterable[str]) -> Any:
    encoded = [text.encode() for text in texts]
    return (c_char_p * len(encoded))(*encoded)


def _output(program: c_void_p, kind: str) -> bytes:
    _call(f"nvrtcGet{kind}Size", program, byref(size := c_size_t()))
    _call(f"nvrtcGet{kind}", program, buffer := ctypes.create_string_buffer(size.value))
    return buffer.raw


def compile_kernel(
    source: str, kernel: str, headers: Mapping[str, str], options: Sequence[str]
) -> Binary:
    """`kernel` is its name in C++. The image is machine code, or PTX for a virtual architecture."""
    program, included = c_void_p(), (len(headers), _strings(headers.values()), _strings(headers))
    _call("nvrtcCreateProgram", byref(program), source.encode(), b"kernel.cu", *included)
    try:
        _call("nvrtcAddNameExpression", program, kernel.encode())
        status = _library().nvrtcCompileProgram(program, len(options), _strings(options))
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(log.strip() or _library().nvrtcGetErrorString(status).decode())
        _call("nvrtcGetLoweredName", program, kernel.encode(), byref(symbol := c_char_p()))
        is_virtual = any(option.startswith("-arch=compute_") for option in options)
        image = _output(program, "PTX" if is_virtual else "CUBIN")
        return Binary((symbol.value or b"").decode(), image, log)
    finally:
        _call("nvrtcDestroyProgram", byref(program))
