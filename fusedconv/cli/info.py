"""Print the versions, the GPUs, which routes are active, and the caches on disk."""

import argparse
import platform
from collections.abc import Callable
from typing import Any

import torch

from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.cudnn import gate
from fusedconv.backends.cuda.jit import nvrtc
from fusedconv.cli import cache
from fusedconv.version import __version__


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _route(load: Callable[[int], Any], device: int, active: str) -> str:
    try:
        return active.format(load(device))
    except native.Unavailable as error:
        return f"plain PyTorch, because {error}"


def _nvrtc() -> str:
    try:
        return "{}.{}".format(*nvrtc.version())
    except nvrtc.CompileError as error:
        return f"none ({error})" if torch.version.cuda else "none"


def describe() -> dict[str, str]:
    cudnn = gate.cudnn_version()
    facts = {
        "fusedconv": __version__,
        "Python": platform.python_version(),
        "PyTorch": torch.__version__,
        "CUDA": torch.version.cuda or "none",
        "cuDNN": "none" if cudnn is None else gate.format_version(cudnn),
        "NVRTC": _nvrtc(),
    }
    if not torch.cuda.is_available():
        why = "finds no GPU" if torch.version.cuda else "is not built for CUDA"
        facts["GPU"] = "none"
        facts["all operations"] = f"plain PyTorch, because this PyTorch {why}"
    for device in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(device)
        facts[f"GPU {device}"] = f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}"
        facts[f"convolutions on {device}"] = _route(
            native.load_cudnn, device, "cuDNN graphs, frontend {.frontend_version}"
        )
        facts[f"bias_act, upfirdn2d on {device}"] = _route(
            native.load_kernels, device, "CUDA kernels, compiled at first use"
        )
    facts["strict"] = "yes" if native.is_strict() else "no"
    return facts | cache.describe()


def run(arguments: argparse.Namespace) -> None:
    facts = describe()
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:<{width}}  {value}")
