"""What a first call costs, each case in a new process."""

import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusedconv import freeze
from fusedconv.cli.bench import harness, processes
from fusedconv.cli.bench.harness import FAILURE, MIB, OURS, Bench, Row
from fusedconv.cli.bench.resnets import random_resnet
from fusedconv.cli.errors import CommandError

_FIRST_SIZES, _TIMED_SIZES, _MANY_SIZES = 6, 40, 2000


def distinct_sizes(count: int) -> list[tuple[int, ...]]:
    return random.Random(0).sample(list(itertools.product(range(200, 321), repeat=2)), count)


def _image(size: tuple[int, ...]) -> Tensor:
    return torch.randn(1, 3, *size, device="cuda")


def _timed(call: Callable[..., Tensor], *arguments: Any) -> tuple[Tensor, float]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    y = call(*arguments)
    torch.cuda.synchronize()
    return y, time.perf_counter() - start


def _check(model: nn.Module, x: Tensor, y: Tensor) -> None:
    error = harness.relative_error(harness.ends(y), model(harness.ends(x)).double())
    harness.check("ResNet-50", {OURS: error}, 10 * harness.tolerance_of(torch.float16))


def _first_call(case: str) -> list[Row]:
    model, x = random_resnet("resnet50"), torch.randn(128, 3, 224, 224, device="cuda")
    y, seconds = _timed(lambda: freeze(model, torch.float16)(x))
    peak = torch.cuda.max_memory_allocated()
    _check(model, x, y)
    return [{"case": case, "seconds": seconds, "peak MiB": peak / MIB}]


def _new_sizes(case: str) -> list[Row]:
    model = random_resnet("resnet50")
    frozen = freeze(model, torch.float16)
    images = [_image(size) for size in distinct_sizes(_FIRST_SIZES + _TIMED_SIZES)]
    results = [_timed(frozen, x) for x in images]
    for x, (y, _) in zip(images, results, strict=True):
        _check(model, x, y)
    times = [1000 * seconds for _, seconds in results[_FIRST_SIZES:]]
    slow = statistics.quantiles(times, n=20, method="inclusive")[-1]
    return [{"case": case, "median ms": statistics.median(times), "95th percentile ms": slow}]


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _many_sizes(case: str) -> list[Row]:
    model = random_resnet("resnet50")
    frozen = freeze(model, torch.float16)
    rows, start = [], time.perf_counter()
    for count, size in enumerate(distinct_sizes(_MANY_SIZES), 1):
        x = _image(size)
        for _ in range(3):
            y = frozen(x)
        if count % (_MANY_SIZES // 4) == 0:
            torch.cuda.synchronize()
            row = {
                "case": f"{case}: after {count}",
                "seconds": time.perf_counter() - start,
                "GPU allocated MiB": harness.allocated_bytes() / MIB,
                "GPU reserved MiB": torch.cuda.memory_reserved() / MIB,
                "host RSS MiB": _resident_bytes() / MIB,
            }
            print(harness.format_table([row]), file=sys.stderr)
            rows.append(row)
    _check(model, x, y)
    return rows


def _run(function: Callable[[str], list[Row]], *cases: str) -> Iterator[Row]:
    """The cases share a tuning cache, which starts empty."""
    with tempfile.TemporaryDirectory() as cache:
        for case in cases:
            try:
                yield from processes.call(function, case, FUSEDCONV_CACHE_DIR=cache)
            except CommandError as error:
                yield {"case": case, FAILURE: str(error)}


def startup(bench: Bench) -> Iterator[Row]:
    """ResNet-50 in fp16 in a new process: freeze and a call at batch 128, new sizes at batch 1"""
    if bench.wants("first call"):
        yield from _run(_first_call, "empty tuning cache", "filled tuning cache")
    for case, function in (("a new image size", _new_sizes), ("2000 sizes", _many_sizes)):
        if bench.wants(case):
            yield from _run(function, case)
