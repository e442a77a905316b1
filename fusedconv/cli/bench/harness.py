"""Checks results, times them and prints tables."""

import functools
import gc
import operator
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedconv.cli.errors import CommandError

Call = Callable[[], Any]
Row = dict[str, Any]
OURS = "fusedconv"
FAILURE = "failure"  # A row with this column fails the run, once every suite is done.
MIB = 2**20

_ONLY_IN_JSON = ("curves", "reasons")
_WARM_UP_CALLS = 4  # A model has recorded its plan and captured its graph by then.
_ROUNDS = 9
_MICROSECONDS_PER_GRAPH = 2000
_MOST_CALLS_PER_GRAPH = 20
_MICROSECONDS_PER_LOOP = 20_000
_FEWEST_CALLS_PER_LOOP = 5


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise CommandError("the benchmark needs a CUDA GPU, and PyTorch finds none")
    os.environ["FUSEDCONV_STRICT"] = "1"  # A fallback must not be timed under our name.


def _event_microseconds(call: Call) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()  # Keeps the GPU busy while the timed call is being launched.
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000


def _median_microseconds(call: Call) -> float:
    return statistics.median(_event_microseconds(call) for _ in range(_ROUNDS))


def _graph_timer(call: Call) -> Callable[[], float]:
    calls = int(
        min(max(_MICROSECONDS_PER_GRAPH / _event_microseconds(call), 1), _MOST_CALLS_PER_GRAPH)
    )
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(calls):
        call()
    graph.capture_end()
    return lambda: _event_microseconds(graph.replay) / calls


def _in_turns(timers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """Medians. Taking turns spreads a drift in the clocks over all contestants."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in timers}


def replay_times(calls: Mapping[str, Call]) -> dict[str, float]:
    """Microseconds a call on the GPU, from replays of a CUDA graph."""
    return _in_turns({name: _graph_timer(call) for name, call in calls.items()})


def _wall_microseconds(call: Call, repeats: int, wait: bool) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if wait:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / repeats


def wall_times(calls: Mapping[str, Call], repeats: int, wait: bool) -> dict[str, float]:
    """Microseconds a call when launched from Python, with or without waiting for the GPU."""
    return _in_turns(
        {name: lambda c=call: _wall_microseconds(c, repeats, wait) for name, call in calls.items()}  # type: ignore[misc]
    )


def loop_times(calls: Mapping[str, Call]) -> dict[str, float]:
    """Microseconds a call in a Python loop that is long enough for its start not to count."""
    fastest = min(_wall_microseconds(call, _FEWEST_CALLS_PER_LOOP, True) for call in calls.values())
    repeats = max(int(_MICROSECONDS_PER_LOOP / fastest), _FEWEST_CALLS_PER_LOOP)
    return wall_times(calls, repeats, wait=True)


def with_lead(times: dict[str, float]) -> Row:
    """The times, and how many times as fast as the best peer we are."""
    best = min(time for name, time in times.items() if name != OURS)
    return {**times, "lead": best / times[OURS]}


def compiled(function: Any, backend: Any = "inductor") -> Any:
    import torch._functorch.config

    # In PyTorch 2.11 this cache ignores autocast's dtype, and would run bfloat16 as float16.
    torch._functorch.config.enable_autograd_cache = False
    torch.compiler.reset()
    return torch.compile(function, backend=backend, dynamic=False)


def allocated_bytes() -> int:
    gc.collect()  # Or an earlier case's garbage may be freed in the middle of a measurement.
    return torch.cuda.memory_allocated()


def peak_bytes(call: Call) -> int:
    before = allocated_bytes()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def _held_bytes() -> int:
    """Tensors, and the room that CUDA graphs keep in private pools for their temporaries."""
    allocated = allocated_bytes()
    torch.cuda.empty_cache()  # Drops the pools of graphs that are gone.
    return allocated + sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if tuple(segment["segment_pool_id"]) != (0, 0)
    )


class Warm(NamedTuple):
    model: Any
    call: Call
    seconds: float  # To build it and warm it up.
    peak_mib: float  # All that it keeps, its input, and one call.


def warm_up(build: Callable[[], Any], x: Tensor, run: Any = operator.call) -> Warm:
    """`run` takes the model and `x`."""
    before = _held_bytes()
    torch.cuda.synchronize()
    start = time.perf_counter()
    model = build()
    call = functools.partial(run, model, x)
    for _ in range(_WARM_UP_CALLS):
        call()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    kept = _held_bytes() - before
    return Warm(model, call, seconds, (kept + x.nbytes + peak_bytes(call)) / MIB)


def ends(x: Tensor) -> Tensor:
    """The first and last item of a batch, which is what the float64 references are computed for."""
    return x.detach()[:: max(len(x) - 1, 1)]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected).norm() / expected.norm())


def check(case: str, errors: Mapping[str, float], tolerance: float) -> None:
    for name, error in errors.items():
        if not error <= tolerance:
            raise CommandError(f"{case}: {name} is wrong, with a relative error of {error:.1e}")


def tolerance_of(dtype: torch.dtype) -> float:
    """For one layer. TF32 has the precision of float16."""
    return 2 * max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps)


def dtype_name(dtype: torch.dtype) -> str:
    return {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}[dtype]


class Bench:
    """The options of a run, and this GPU's two ceilings."""

    def __init__(self, only: str, with_compile: bool) -> None:
        try:
            self._only = re.compile(only)
        except re.error as error:
            raise CommandError(f"--only is not a regular expression: {error}") from None
        self.with_compile = with_compile
        # Graphs cannot be captured on the default stream, nor can autograd change streams for one.
        torch.cuda.set_stream(torch.cuda.Stream())
        source = torch.randn(2**28, device="cuda")
        target = torch.empty_like(source)
        self.bytes_per_second = (
            2e6 * source.nbytes / _median_microseconds(lambda: target.copy_(source))
        )
        matrix = source[: 8192**2].view(8192, 8192).bfloat16()
        self.flops_per_second = 2e6 * 8192**3 / _median_microseconds(lambda: matrix @ matrix)

    def wants(self, case: str) -> bool:
        wanted = self._only.search(case) is not None
        if wanted:
            torch.cuda.empty_cache()
            if sys.stderr.isatty():
                print(f"\033[K{case}", end="\r", file=sys.stderr)
        return wanted

    def floor(self, moved_bytes: float, flops: float = 0) -> float:
        return 1e6 * max(moved_bytes / self.bytes_per_second, flops / self.flops_per_second)


def _format(value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return (
        f"{value:.1e}"
        if value < 0.05
        else f"{value:.{2 if value < 10 else 1 if value < 1000 else 0}f}"
    )


def format_table(rows: Sequence[Row]) -> str:
    if not rows:
        return "(no case was selected)"
    columns = list(dict.fromkeys(key for row in rows for key in row if key not in _ONLY_IN_JSON))
    columns.sort(key=lambda column: column == FAILURE)
    cells = [columns, *([_format(row.get(column)) for column in columns] for row in rows)]
    widths = [max(len(line[i]) for line in cells) for i in range(len(columns))]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in cells
    )
