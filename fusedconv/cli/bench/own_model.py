"""`bench --model`: one network of the user's choice, beside eager PyTorch."""

import argparse
import contextlib
import copy
import functools
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fusedconv import explain, freeze, fuse
from fusedconv.cli import info
from fusedconv.cli.bench import contest, harness, named_models, profiles
from fusedconv.cli.bench.harness import OURS, Row, Warm
from fusedconv.cli.errors import CommandError, briefly
from fusedconv.cli.progress import showing_progress

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_KERNELS_SHOWN = 10
_LOSS_SCALE = 256  # As a GradScaler would, so that float16 gradients do not underflow.


def add_arguments(group: Any) -> None:
    names = "a torchvision or timm name, timm/NAME where both have it, or package.module:callable"
    group.add_argument("--model", metavar="NAME", help=names)
    group.add_argument("--input", metavar="SHAPE", help="default: 32x3x224x224, or timm's size")
    group.add_argument("--train", action="store_true", help="forward and backward, under autocast")
    group.add_argument("--dtype", choices=_DTYPES, help="default: fp16, or bf16 with --train")
    group.add_argument("--compile", action="store_true", help="also time torch.compile")


def check_arguments(arguments: argparse.Namespace) -> None:
    if arguments.model is None:
        for flag in ("input", "train", "dtype", "compile"):
            if getattr(arguments, flag):
                raise CommandError(f"--{flag} needs --model")
    elif arguments.suites or arguments.only or arguments.charts:
        raise CommandError("--model takes no suite, --only or --charts")
    elif arguments.compile and arguments.no_compile:
        raise CommandError("--compile and --no-compile contradict each other")


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _infer(dtype: torch.dtype | None, model: Any, x: Tensor) -> Any:
    with torch.autocast(x.device.type, dtype, enabled=dtype is not None, cache_enabled=False):
        return model(x)


def _train(dtype: torch.dtype | None, model: Any, x: Tensor) -> list[Tensor]:
    outputs = contest.floating_tensors(_infer(dtype, model, x))
    loss: Any = sum((y.to(x.dtype) - 1).square().mean() for y in outputs)
    parameters = [each for each in model.parameters() if each.requires_grad]
    grads = torch.autograd.grad(_LOSS_SCALE * loss, parameters, allow_unused=True)
    return [grad for grad in grads if grad is not None]


def _channels_last(model: nn.Module) -> nn.Module:
    model, layouts = copy.deepcopy(model), {4: torch.channels_last, 5: torch.channels_last_3d}
    for parameter in model.parameters():
        if layout := layouts.get(parameter.dim()):
            parameter.data = parameter.data.to(memory_format=layout)
    return model


def _peer(model: nn.Module, x: Tensor, dtype: torch.dtype, trains: bool) -> tuple[Any, Tensor, Any]:
    """The builder, input and step of the fastest plain form that the model's code allows."""
    step = functools.partial(_train if trains else _infer, dtype)
    forms: list[Any] = [(lambda: _channels_last(model), x, step)]
    if not trains:
        cast = functools.partial(_infer, None)
        forms.insert(0, (lambda: _channels_last(model).to(dtype), x.to(dtype), cast))
    for build, given, run in forms:
        try:
            run(build(), given)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            _say(f"eager takes a slower form, since this one fails: {briefly(error)}")
        else:
            return build, given, run
    return lambda: copy.deepcopy(model), x, step


def _contestants(
    model: nn.Module, x: Tensor, dtype: torch.dtype, trains: bool, with_compile: bool
) -> dict[str, Warm]:
    _say("Warming up eager PyTorch")
    build, given, step = _peer(model, x, dtype, trains)
    warm = {"eager": harness.warm_up(build, given, step)}
    if with_compile:
        import torch._inductor.config

        _say("Running torch.compile, which can take minutes")
        with torch._inductor.config.patch(freezing=not trains):
            warm["torch.compile"] = harness.warm_up(lambda: harness.compiled(build()), given, step)
    _say("Planning and tuning fusedconv")
    ours: Callable[[], nn.Module] = (
        (lambda: fuse(copy.deepcopy(model))) if trains else (lambda: freeze(model, dtype))
    )
    with showing_progress():
        warm[OURS] = harness.warm_up(ours, given, step)
    return warm


@contextlib.contextmanager
def _with_only_norms_training(*models: nn.Module) -> Iterator[None]:
    """Dropout would draw other masks in float64."""
    modules = {each for model in models for each in model.modules() if each.training}
    others = [each for each in modules if not isinstance(each, nn.modules.batchnorm._NormBase)]
    for module in others:
        module.training = False
    try:
        yield
    finally:
        for module in others:
            module.training = True


def _errors_against(
    dtype: torch.dtype, model: nn.Module, x: Tensor, warm: dict[str, Warm], trains: bool
) -> dict[str, float]:
    if not trains:
        expected = contest.exact_outputs(model, x, dtype)
        return {name: contest.error_of(each.call(), expected) for name, each in warm.items()}

    def flat(grads: list[Tensor]) -> Tensor:
        return torch.cat([grad.flatten() for grad in grads])

    with _with_only_norms_training(model, *(each.model for each in warm.values())):
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            exact = flat(_train(None, copy.deepcopy(model).to(dtype), x.to(dtype)))
        return {name: harness.relative_error(flat(w.call()), exact) for name, w in warm.items()}


def _errors(model: nn.Module, x: Tensor, warm: dict[str, Warm], trains: bool) -> dict[str, float]:
    """Empty if no comparison runs, since the times still stand."""
    for dtype in (torch.float64, torch.float32):
        _say(f"Comparing with {dtype}")
        try:
            return _errors_against(dtype, model, x, warm, trains)
        except (RuntimeError, TypeError, ValueError) as error:
            _say(f"That comparison failed: {briefly(error)}")
    return {}


def measure(
    model: nn.Module, x: Tensor, dtype: torch.dtype, trains: bool, with_compile: bool
) -> dict[str, Any]:
    with torch.set_grad_enabled(trains):
        warm = _contestants(model.train(trains), x, dtype, trains, with_compile)
        _say("Timing")
        times = harness.loop_times({name: each.call for name, each in warm.items()})
        kernels = profiles.longest_kernels(warm[OURS].call, _KERNELS_SHOWN)
        report = explain(warm[OURS].model)
        errors = _errors(model, x, warm, trains)
    rows: list[Row] = [
        {
            "way": name,
            "ms": times[name] / 1000,
            "speed": times["eager"] / times[name],
            "error": errors.get(name),
            "peak MiB": each.peak_mib,
            "first calls, s": each.seconds,
        }
        for name, each in warm.items()
    ]
    return {
        "ways": rows,
        "kernels": kernels,
        "convolutions": {"fused": report.fused, "total": report.total},
        "in Python": report.in_python,
    }


def _print(title: str, figures: dict[str, Any]) -> None:
    print(f"\n{title}, called from Python\n{harness.format_table(figures['ways'])}")
    print("\n{fused} of {total} convolutions are fused.".format(**figures["convolutions"]))
    for module, reason in figures["in Python"].items():
        print(f"{module or 'The model'} ran in Python: {reason}")
    if figures["kernels"]:
        print(f"\nThe longest kernels with fusedconv\n{harness.format_table(figures['kernels'])}")


def _on_the_gpu(model: nn.Module, x: Tensor) -> tuple[nn.Module, Tensor]:
    harness.require_gpu()
    contest.prepare_gpu()
    return model.cuda(), x.cuda()


def _check_it_runs(name: str, model: nn.Module, x: Tensor, trains: bool) -> None:
    try:
        with torch.no_grad():
            outputs = copy.deepcopy(model).train(trains)(x)  # A call may leave state behind.
    except Exception as error:  # The user's code may raise anything.
        raise named_models.wrong_shape(name, x.shape, error) from None
    if not contest.floating_tensors(outputs):
        raise CommandError(f"{name} returns no floating-point tensor, but {type(outputs).__name__}")
    if trains and not any(parameter.requires_grad for parameter in model.parameters()):
        raise CommandError(f"--train needs a parameter that requires a gradient; {name} has none")


def run(arguments: argparse.Namespace) -> None:
    name, trains = arguments.model, arguments.train
    dtype = arguments.dtype or ("bf16" if trains else "fp16")
    shape = None if arguments.input is None else named_models.parse_shape(arguments.input)
    torch.manual_seed(0)
    _say(f"Loading {name}")
    try:
        model, x = _on_the_gpu(*named_models.load(name, shape))
        _check_it_runs(name, model, x, trains)
        x = x.to(_DTYPES[dtype]).float()  # Rounding the input is nobody's error.
        figures = measure(model, x, _DTYPES[dtype], trains, arguments.compile)
    except torch.OutOfMemoryError:
        raise CommandError("the GPU ran out of memory; give --input a smaller batch") from None
    task = "forward and backward" if trains else "inference"
    title = f"{name} on {'x'.join(map(str, x.shape))}, {dtype} {task}"
    _print(title, figures)
    if arguments.json:
        results = {"environment": info.describe(), "case": title, **figures}
        arguments.json.write_text(json.dumps(results, indent=1))
