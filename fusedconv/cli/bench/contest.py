"""One network, frozen, beside eager PyTorch and torch.compile."""

import copy
import functools
import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fusedconv import explain, freeze
from fusedconv.cli.bench import harness, zoo
from fusedconv.cli.bench.harness import FAILURE, OURS, Row, Warm
from fusedconv.cli.bench.processes import Turn

# Their first call caches anchors, so torch.compile would compile twice if it came before eager.
# They also take longest to tune, which keeps the GPU busy while the other networks compile.
_COMPILED_LAST = {"YOLOv8s"}


def floating_tensors(outputs: Any) -> list[Tensor]:
    return [y for y in tree_leaves(outputs) if isinstance(y, Tensor) and y.is_floating_point()]


def error_of(outputs: Any, expected: Any) -> float:
    """Each output counts alike, or a detector's boxes in pixels would hide all the others."""
    pairs = zip(floating_tensors(outputs), floating_tensors(expected), strict=True)
    squares = [harness.relative_error(harness.ends(y), exact) ** 2 for y, exact in pairs]
    return math.sqrt(statistics.fmean(squares))


def exact_outputs(model: nn.Module, x: Tensor, dtype: torch.dtype = torch.float64) -> Any:
    # PyTorch's own 3-D convolution would unfold its input into tens of gigabytes.
    with torch.backends.cudnn.flags(enabled=x.dim() == 5, benchmark=False, allow_tf32=False):
        return copy.deepcopy(model).to(dtype)(harness.ends(x).to(dtype).contiguous())


def compiled_out_of_turn(model: nn.Module, turn: Turn) -> Any:
    """Inductor's kernels are tuned as they first run, so the turn begins once it has returned."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def out_of_turn(compiler: Any, *arguments: Any, **options: Any) -> Any:
        turn.give_up()
        function = compiler(*arguments, **options)
        turn.take()
        return function

    def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        # It calls the inner one again later, for a backward pass.
        inner = functools.partial(out_of_turn, compile_fx_inner)
        return out_of_turn(compile_fx, graph, inputs, inner)

    return harness.compiled(model, inductor)


def _contestants(
    model: nn.Module, x: Tensor, with_compile: bool, compile_last: bool, turn: Turn
) -> dict[str, Warm]:
    """Returns with the turn taken."""
    import torch._inductor.config

    def cast(source: nn.Module) -> nn.Module:
        return copy.deepcopy(source).half().to(memory_format=zoo.layout_of(x))  # type: ignore[call-overload]

    def compile_from(source: nn.Module) -> Warm:
        turn.give_up()
        with torch._inductor.config.patch(freezing=True):
            return harness.warm_up(lambda: compiled_out_of_turn(cast(source), turn), x)

    warm = {}
    if with_compile and not compile_last:
        warm["compile"] = compile_from(model)
    turn.take()
    warm["eager"] = harness.warm_up(lambda: cast(model), x)
    warm[OURS] = harness.warm_up(lambda: freeze(model, torch.float16), x)
    if with_compile and compile_last:
        warm["compile"] = compile_from(warm["eager"].model)
    turn.take()
    return {name: warm[name] for name in (OURS, "compile", "eager") if name in warm}


def verdict(errors: Mapping[str, float]) -> Row:
    """Empty if all is well. A wrong peer would make any error of ours look small."""
    limits = dict.fromkeys(errors, 10 * harness.tolerance_of(torch.float16))
    limits[OURS] = 1.5 * errors["eager"]
    breaches = [
        f"{name}'s error of {error:.1e} is over {limits[name]:.1e}"
        for name, error in errors.items()
        if not error <= limits[name]
    ]
    return {FAILURE: "; ".join(breaches)} if breaches else {}


def columns(title: str, values: Mapping[str, float]) -> Row:
    return {f"{'ours' if name == OURS else name} {title}": value for name, value in values.items()}


def time_columns(python: Mapping[str, float], replay: Mapping[str, float]) -> Row:
    return {
        **({"lead": replay["compile"] / python[OURS]} if "compile" in replay else {}),
        **({"ours / own replay": python[OURS] / replay[OURS]} if replay else {}),
        "eager / ours": python["eager"] / python[OURS],
        **columns("Python", python),
        **columns("replay", replay),
    }


@torch.no_grad()
def measure(
    model: nn.Module,
    x: Tensor,
    with_compile: bool,
    compile_last: bool,
    turn: Turn,
    with_replay: bool = True,
) -> Row:
    warm = _contestants(model, x, with_compile, compile_last, turn)
    calls: dict[str, Callable[[], Any]] = {name: each.call for name, each in warm.items()}
    expected = exact_outputs(model, x)
    errors = {name: error_of(call(), expected) for name, call in calls.items()}
    report: Any = explain(warm[OURS].model)
    plans, reasons = len(report.plans), {k: str(v) for k, v in report.in_python.items()}
    torch.cuda.empty_cache()  # A graph cannot use what the reference left in the allocator.
    python = harness.loop_times(calls)
    return {
        **time_columns(python, harness.replay_times(calls) if with_replay else {}),
        **columns("error", errors),
        **columns("MiB", {name: each.peak_mib for name, each in warm.items()}),
        "first call, s": warm[OURS].seconds,
        "plans": plans,
        "in Python": len(reasons),
        "reasons": reasons,
        **verdict(errors),
    }


def prepare_gpu() -> None:
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())  # Graphs cannot be captured on the default one.
    # cuBLAS keeps workspaces, which would count against whoever used it first.
    square = torch.ones(64, 64, device="cuda", dtype=torch.float16)
    F.linear(square @ square, square, square[0])


def on_the_gpu(name: str, batch: int, with_compile: bool, lock: str) -> Row:
    """Runs in a process of its own, whose end frees the GPU's memory and then the turn."""
    torch.manual_seed(0)
    model, x = zoo.build(name, batch)
    prepare_gpu()
    x = x.to("cuda", torch.float16)
    return measure(model.cuda(), x, with_compile, name in _COMPILED_LAST, Turn(lock))
