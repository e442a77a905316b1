"""Where a call's time on the GPU goes, from PyTorch's profiler."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from fusedconv.cli.bench.harness import Call, Row

_CALLS = 3
_NAME_WIDTH = 72


def _events(call: Call) -> Sequence[Any]:
    with torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as run:
        for _ in range(_CALLS):
            call()
        torch.cuda.synchronize()
    return run.events()


def _on_the_gpu(events: Sequence[Any]) -> list[Any]:
    # An annotation spans kernels that are listed too.
    return [e for e in events if e.device_type == DeviceType.CUDA and not e.is_user_annotation]


def _short_name(name: str) -> str:
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 3]}..."


def longest_kernels(call: Call, count: int) -> list[Row]:
    """Each with its launches and microseconds in one call."""
    times = collections.defaultdict(list)
    for event in _on_the_gpu(_events(call)):
        times[_short_name(event.name)].append(event.device_time)
    total = sum(map(sum, times.values()))
    return [
        {
            "kernel": name,
            "launches": round(len(own) / _CALLS),
            "us": sum(own) / _CALLS,
            "%": 100 * sum(own) / total,
        }
        for name, own in sorted(times.items(), key=lambda item: -sum(item[1]))[:count]
    ]


def percent_in_pytorch(call: Call) -> float | None:
    """Of the GPU's time, in kernels that PyTorch's operators launch. A CUDA graph hides them."""
    events = _events(call)
    total = sum(event.device_time for event in _on_the_gpu(events))
    operators = (event for event in events if event.name.startswith("aten::"))
    theirs = sum(kernel.duration for event in operators for kernel in event.kernels)
    return 100 * theirs / total if total else None
