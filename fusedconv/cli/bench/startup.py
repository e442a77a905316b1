"""What a first call costs, each case in a new process."""

import functools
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

from fusedconv import bias_act, freeze, upfirdn2d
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


def _first_operation(case: str) -> list[Row]:
    x, taps = torch.randn(4, 64, 64, 64, device="cuda").half(), torch.randn(64, device="cuda")
    operation: Any = functools.partial(bias_act, x, taps.half(), act="leaky_relu", clamp=256)
    if case.startswith("upfirdn2d"):
        operation = functools.partial(upfirdn2d, x, taps[:16].view(4, 4), padding=1)
    y, seconds = _timed(operation)
    error = harness.relative_error(y, operation(impl="ref").double())
    harness.check(case, {OURS: error}, harness.tolerance_of(x.dtype))
    return [{"case": case, "ms": 1000 * seconds}]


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
    """The cases share the caches, which start empty."""
    with tempfile.TemporaryDirectory() as cache:
        for case in cases:
            try:
                yield from processes.call(function, case, FUSEDCONV_CACHE_DIR=cache)
            except CommandError as error:
                yield {"case": case, FAILURE: str(error)}


def startup(bench: Bench) -> Iterator[Row]:
    """first calls in a new process, in fp16: ResNet-50 at batch 128, and new sizes at batch 1"""
    if bench.wants("first call"):
        yield from _run(_first_call, "ResNet-50, empty caches", "ResNet-50, filled caches")
    for name in filter(bench.wants, ("bias_act", "upfirdn2d")):
        yield from _run(_first_operation, f"{name}, empty cache", f"{name}, filled cache")
    for case, function in (("a new image size", _new_sizes), ("2000 sizes", _many_sizes)):
        if bench.wants(case):
            yield from _run(function, case)
