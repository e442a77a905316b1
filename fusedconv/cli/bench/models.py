"""Whole models."""

import copy
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fusedconv import freeze
from fusedconv.cli.bench import harness
from fusedconv.cli.bench.harness import MIB, OURS, Bench, Call, Row
from fusedconv.cli.bench.resnets import AtenByHand, random_resnet

CASES = (
    ("resnet50", torch.float16, 128, (224, 224)),
    ("resnet50", torch.bfloat16, 128, (224, 224)),
    ("resnet50", torch.float16, 32, (224, 224)),
    ("resnet50", torch.float16, 1, (224, 224)),
    ("resnet50", torch.float16, 8, (800, 1333)),
    ("resnet18", torch.float16, 128, (224, 224)),
    ("resnet101", torch.float16, 128, (224, 224)),
)


def _exact(model: nn.Module, x: Tensor) -> tuple[Tensor, float]:
    """The float64 result, and the convolutions' FLOPs for one image."""
    exact, flops = copy.deepcopy(model).double(), []
    for conv in exact.modules():
        if isinstance(conv, nn.Conv2d):
            conv.register_forward_hook(
                lambda m, _, y: flops.append(2 * y[0].numel() * m.weight[0].numel())
            )
    with torch.backends.cudnn.flags(enabled=False):
        return exact(x.double()), sum(flops)


def _images(batch: int, size: tuple[int, int], dtype: torch.dtype) -> Tensor:
    return torch.randn(batch, 3, *size, device="cuda").to(dtype, memory_format=torch.channels_last)


def _bytes_under_autocast(model: nn.Module, x: Tensor) -> int:
    """Like a frozen model, and unlike the cast peers, this one keeps its float32 weights."""
    call = torch.autocast("cuda", x.dtype, cache_enabled=False)(functools.partial(model, x))
    call()
    return sum(t.nbytes for t in (x, *model.state_dict().values())) + harness.peak_bytes(call)


def _measure(bench: Bench, case: str, name: str, x: Tensor) -> Iterator[Row]:
    model, dtype, batch = random_resnet(name), x.dtype, len(x)
    expected, flops = _exact(model, harness.ends(x))

    def cast() -> nn.Module:
        return copy.deepcopy(model).to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    builders: dict[str, Any] = {OURS: lambda: freeze(model, dtype), "eager": cast}
    if bench.with_compile:
        builders["compile"] = lambda: harness.compiled(cast())
    builders["ATen by hand"] = lambda: AtenByHand(model, dtype)

    calls: dict[str, Call] = {}
    errors, memory = {}, {}
    for contestant, build in builders.items():
        # With freezing, torch.compile folds batch norm too.
        with torch._inductor.config.patch(freezing=True):
            warm = harness.warm_up(build, x)
        calls[contestant], memory[contestant] = warm.call, warm.peak_mib
        errors[contestant] = harness.relative_error(harness.ends(warm.call()), expected)
    harness.check(case, errors, 10 * harness.tolerance_of(dtype))
    harness.check(case, {OURS: errors[OURS]}, 1.5 * errors["eager"])
    memory["eager under autocast"] = _bytes_under_autocast(model, x) / MIB

    floor = bench.floor(0, flops * batch)
    replay, python = harness.replay_times(calls), harness.loop_times(calls)
    yield {"case": f"{case}: graph replay, us", "floor": floor, **harness.with_lead(replay)}
    ratio = replay["ATen by hand"] / python[OURS]
    yield {"case": f"{case}: from Python, us", **python, "ATen's replay / ours": ratio}
    yield {"case": f"{case}: peak memory, MiB", **memory}
    yield {"case": f"{case}: error against float64", **errors}


def models(bench: Bench) -> Iterator[Row]:
    """inference with channels-last input; the floor counts FLOPs alone"""
    import torch._inductor.config

    for name, dtype, batch, size in CASES:
        case = f"{name} {harness.dtype_name(dtype)} batch {batch}"
        case += "" if size == (224, 224) else " at {}x{}".format(*size)
        if bench.wants(case):
            with torch.no_grad():
                rows = list(_measure(bench, case, name, _images(batch, size, dtype)))
            yield from rows


def _floors(bench: Bench, stage: nn.Module, x: Tensor) -> tuple[Tensor, float, float]:
    """The result, the floor of the stage as a whole, and the sum of its layers' own floors."""
    costs: list[tuple[int, int]] = []

    def count(layer: Any, inputs: tuple[Tensor], y: Tensor) -> None:
        weight = getattr(layer, "weight", y[:0])
        moved = inputs[0].nbytes // (4 if layer in strided else 1) + weight.nbytes + y.nbytes
        flops = 2 * y.numel() * math.prod(weight.shape[1:]) if len(weight) else 0
        costs.append((moved + y.nbytes * (layer in adding), flops))

    strided, adding = set(), set()
    for name, layer in stage.named_modules():
        if name.endswith("downsample.0") and layer.stride == (2, 2):
            strided.add(layer)
        if name.endswith("conv3"):
            adding.add(layer)
        if isinstance(layer, nn.Conv2d | nn.MaxPool2d | nn.AdaptiveAvgPool2d | nn.Linear):
            layer.register_forward_hook(count)
    y = stage(x)
    whole = bench.floor(x.nbytes + y.nbytes, sum(flops for _, flops in costs))
    return y, whole, sum(bench.floor(*cost) for cost in costs)


@torch.no_grad()
def stages(bench: Bench) -> Iterator[Row]:
    """microseconds for each stage of ResNet-50 frozen by itself, at batch 128 in fp16"""
    if not bench.wants("stages"):
        return
    model: Any = random_resnet("resnet50")
    parts = {
        "stem": nn.Sequential(model.conv1, model.bn1, model.relu, model.maxpool),
        **{f"layer{i}": getattr(model, f"layer{i}") for i in range(1, 5)},
        "head": nn.Sequential(model.avgpool, nn.Flatten(), model.fc),
    }
    x = _images(128, (224, 224), torch.float16)
    for case, stage in parts.items():
        ours = harness.warm_up(functools.partial(freeze, stage, torch.float16), x).call
        expected = _exact(stage, harness.ends(x))[0]
        error = harness.relative_error(harness.ends(ours()), expected)
        harness.check(case, {OURS: error}, 10 * harness.tolerance_of(x.dtype))
        x, whole, apart = _floors(bench, stage.to(x.dtype, memory_format=torch.channels_last), x)
        times = harness.replay_times({OURS: ours})
        yield {"case": case, "floor": whole, "floor layer by layer": apart, **times}
