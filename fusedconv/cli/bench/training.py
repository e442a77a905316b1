"""Forward and backward passes."""

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedconv.cli.bench import harness
from fusedconv.cli.bench.convolutions import Layer, random_operands
from fusedconv.cli.bench.harness import OURS, Bench, Call, Row
from fusedconv.cli.bench.resnets import random_resnet
from fusedconv.cli.errors import require
from fusedconv.ops.conv import conv_bias_act
from fusedconv.runtime.models import fuse

LAYERS = (
    Layer("16, 256->256 3x3 at 100", 256, 256, 3, 100, batch=16),
    Layer("128, 64->64 3x3 at 56", 64, 64, 3, 56),
    Layer("128, 256->64 1x1 at 56", 256, 64, 1, 56),
    Layer("128, 256->256 3x3 at 14", 256, 256, 3, 14),
    Layer("128, 1024->256 1x1 at 14", 1024, 256, 1, 14),
)
MODELS = (("live", 128), ("frozen", 128), ("live", 32))


def _flat(grads: Any) -> Tensor:
    return torch.cat([grad.flatten() for grad in grads])


def _check_gradients(case: str, errors: dict[str, float]) -> None:
    # A ReLU's gradient jumps where rounding moves a value across zero, so eager sets the scale.
    harness.check(case, errors, min(3 * errors["eager"], 0.9))


def _measure_layer(bench: Bench, layer: Layer) -> Row:
    inputs = [tensor.requires_grad_() for tensor in random_operands(layer).values()]
    pad = layer.kernel // 2
    dy = torch.randn_like(F.conv2d(inputs[0], inputs[1], padding=pad))

    def step(function: Any, inputs: list[Tensor], dy: Tensor) -> Any:
        return torch.autograd.grad(function(*inputs, 1, pad), inputs, dy)

    def unfused(*arguments: Any) -> Tensor:
        return F.conv2d(*arguments).relu_()

    calls: dict[str, Call] = {
        OURS: functools.partial(step, conv_bias_act, inputs, dy),
        "eager": functools.partial(step, unfused, inputs, dy),
    }
    with torch.backends.cudnn.flags(enabled=False):
        exact = _flat(step(unfused, [tensor.double() for tensor in inputs], dy.double()))
    _check_gradients(
        layer.name, {k: harness.relative_error(_flat(f()), exact) for k, f in calls.items()}
    )
    calls["bare convolutions"] = lambda: step(
        lambda x, w, *g: F.conv2d(x, w, None, *g), inputs[:2], dy
    )
    return {"case": layer.name, "one pass": bench.floor(dy.nbytes), **harness.replay_times(calls)}


def backward(bench: Bench) -> Iterator[Row]:
    """microseconds for conv + bias + ReLU, forward and backward, fp16, channels-last"""
    for layer in LAYERS:
        if bench.wants(layer.name):
            yield _measure_layer(bench, layer)


def _trainable_resnet50(norm: str) -> nn.Module:
    model = random_resnet("resnet50")
    if norm == "frozen":
        vision, state = require("torchvision"), model.state_dict()
        model = vision.models.resnet50(norm_layer=vision.ops.FrozenBatchNorm2d).cuda()
        model.load_state_dict(state)
    return model.train().requires_grad_()


def _step(model: Any, x: Tensor, dtype: torch.dtype) -> Any:
    with torch.autocast(x.device.type, dtype, cache_enabled=False):
        logits = model(x)
    labels = torch.arange(len(x), device=x.device)
    # Summed and scaled, as a GradScaler would, so that float16 gradients do not underflow.
    loss = 16 * F.cross_entropy(logits.to(x.dtype), labels, reduction="sum")
    return torch.autograd.grad(loss, list(model.parameters()))


def _measure_model(
    bench: Bench, case: str, norm: str, dtype: torch.dtype, batch: int
) -> Iterator[Row]:
    model = _trainable_resnet50(norm)
    x = torch.randn(batch, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)

    def peer() -> nn.Module:
        return copy.deepcopy(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    models = {OURS: fuse(copy.deepcopy(model)), "eager": peer()}
    if bench.with_compile:
        models["compile"] = harness.compiled(peer())
    calls: dict[str, Call] = {
        name: functools.partial(_step, m, x, dtype) for name, m in models.items()
    }
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        exact = _step(model.double(), x.double(), dtype)
    errors, each = {}, {}
    for name, call in calls.items():
        grads = call()
        errors[name] = harness.relative_error(_flat(grads), _flat(exact))
        each[name] = torch.tensor(list(map(harness.relative_error, grads, exact)))
    worst = {name: float((own / each["eager"]).max()) for name, own in each.items()}
    _check_gradients(case, errors)
    memory = {name: harness.peak_bytes(call) / 2**20 for name, call in calls.items()}

    yield {"case": f"{case}: graph replay, us", **harness.with_lead(harness.replay_times(calls))}
    yield {
        "case": f"{case}: from Python, us",
        **harness.with_lead(harness.wall_times(calls, 10, wait=True)),
    }
    yield {"case": f"{case}: peak memory beyond weights and input, MiB", **memory}
    yield {"case": f"{case}: gradients' error against float64", **errors}
    yield {"case": f"{case}: largest ratio of one gradient's error to eager's", **worst}


def training(bench: Bench) -> Iterator[Row]:
    """ResNet-50 under autocast, forward and backward; the peers have channels-last weights"""
    for (norm, batch), dtype in itertools.product(MODELS, (torch.float16, torch.bfloat16)):
        case = f"{norm} batch norm {harness.dtype_name(dtype)} batch {batch}"
        if bench.wants(case):
            yield from _measure_model(bench, case, norm, dtype, batch)
