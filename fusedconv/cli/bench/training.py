"""Forward and backward passes."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fusedconv.cli.bench import contest, harness, networks, zoo
from fusedconv.cli.bench.convolutions import Layer, random_operands
from fusedconv.cli.bench.harness import FAILURE, OURS, Bench, Call, Row, Warm
from fusedconv.cli.bench.processes import Turn
from fusedconv.cli.bench.resnets import random_resnet
from fusedconv.cli.errors import require
from fusedconv.ops.conv import conv_bias_act
from fusedconv.runtime.explain import explain
from fusedconv.runtime.models import fuse

LAYERS = (
    Layer("16, 256->256 3x3 at 100", 256, 256, 3, 100, batch=16),
    Layer("128, 64->64 3x3 at 56", 64, 64, 3, 56),
    Layer("128, 256->64 1x1 at 56", 256, 64, 1, 56),
    Layer("128, 256->256 3x3 at 14", 256, 256, 3, 14),
    Layer("128, 1024->256 1x1 at 14", 1024, 256, 1, 14),
)
MODELS = tuple(
    (f"{norm} batch norm {dtype}", batch)
    for norm, batch in (("live", 128), ("frozen", 128), ("live", 32))
    for dtype in ("fp16", "bf16")
)
NETWORKS = (
    ("ResNet-34", 96),
    ("EfficientNet-B0", 64),
    ("YOLOv8s", 16),
    ("U-Net", 8),
    ("ConvNeXt-T", 64),
)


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


def _classifier_step(dtype: torch.dtype, model: Any, x: Tensor) -> Any:
    with torch.autocast(x.device.type, dtype, cache_enabled=False):
        logits = model(x)
    labels = torch.arange(len(x), device=x.device)
    # Summed and scaled, as a GradScaler would, so that float16 gradients do not underflow.
    loss = 16 * F.cross_entropy(logits.to(x.dtype), labels, reduction="sum")
    return torch.autograd.grad(loss, list(model.parameters()))


def _regression_step(model: Any, x: Tensor) -> Any:
    with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
        outputs = model(x)
    if isinstance(outputs, dict):
        outputs.pop("feats", None)  # A detector's loss reads only the shapes of these.
    loss: Any = sum((y.to(x.dtype) - 1).square().mean() for y in tree_leaves(outputs))
    return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


@contextlib.contextmanager
def _without_dropout(*models: nn.Module) -> Iterator[bool]:
    """float64 would draw other masks. Yields whether there is any."""
    kinds = nn.Dropout, require("torchvision").ops.StochasticDepth
    layers = [
        each.eval() for model in models for each in model.modules() if isinstance(each, kinds)
    ]
    yield bool(layers)
    for layer in layers:
        layer.train()


def _gradient_errors(model: nn.Module, x: Tensor, step: Any, warm: dict[str, Warm]) -> Row:
    """`model` is left in float64."""
    errors, each = {}, {}
    with _without_dropout(model, *(each.model for each in warm.values())) as has_dropout:
        with torch.backends.cudnn.flags(enabled=True, benchmark=False):
            exact = step(model.double(), x.double())
        for name, contestant in warm.items():
            if has_dropout and name == "compile":
                continue  # It would compile for minutes, and not the graph that was timed.
            grads = contestant.call()
            errors[name] = harness.relative_error(_flat(grads), _flat(exact))
            each[name] = torch.tensor(list(map(harness.relative_error, grads, exact)))
    _check_gradients("the gradients", errors)
    return {
        **contest.columns("error", errors),
        "our worst gradient's error / eager's": float((each[OURS] / each["eager"]).max()),
        **({} if errors[OURS] <= 1.5 * errors["eager"] else {FAILURE: "the error is too large"}),
    }


def measure(model: nn.Module, x: Tensor, step: Any, with_compile: bool, turn: Turn) -> Row:
    """`step` takes a model and its input, and returns the gradients."""

    def peer() -> nn.Module:
        return copy.deepcopy(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    warm = {}
    if with_compile:
        warm["compile"] = harness.warm_up(
            lambda: contest.compiled_out_of_turn(peer(), turn), x, step
        )
    turn.take()
    warm["eager"] = harness.warm_up(peer, x, step)
    warm[OURS] = harness.warm_up(lambda: fuse(copy.deepcopy(model)), x, step)
    calls: dict[str, Call] = {name: each.call for name, each in warm.items()}
    given = sum(tensor.nbytes for tensor in (x, *model.state_dict().values())) / harness.MIB
    python, replay = harness.wall_times(calls, 10, wait=True), harness.replay_times(calls)
    return {
        **contest.time_columns(python, replay),
        **contest.columns("MiB", {name: each.peak_mib - given for name, each in warm.items()}),
        "first steps, s": warm[OURS].seconds,
        "plans": len(explain(warm[OURS].model).plans),
        **_gradient_errors(model, x, step, warm),
    }


def resnet_on_the_gpu(name: str, batch: int, with_compile: bool, lock: str) -> Row:
    """For one of `MODELS`, in a process of its own."""
    torch.manual_seed(0)
    contest.prepare_gpu()
    x = torch.randn(batch, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    norm, *_, dtype = name.split()
    step = functools.partial(_classifier_step, torch.float16 if dtype == "fp16" else torch.bfloat16)
    return measure(_trainable_resnet50(norm), x, step, with_compile, Turn(lock))


def network_on_the_gpu(name: str, batch: int, with_compile: bool, lock: str) -> Row:
    torch.manual_seed(0)
    model, x = zoo.build(name, batch)
    contest.prepare_gpu()
    for path, parameter in model.cuda().train().named_parameters():
        parameter.requires_grad_(".dfl." not in path)  # YOLO's has no part in training.
    return measure(model, x.cuda(), _regression_step, with_compile, Turn(lock))


def training(bench: Bench) -> Iterator[Row]:
    """microseconds for a ResNet-50 step under autocast; MiB without the weights and the input"""
    return networks.in_processes(bench, resnet_on_the_gpu, MODELS, bench.with_compile)


def training_networks(bench: Bench) -> Iterator[Row]:
    """other networks in the same way, in bfloat16"""
    return networks.in_processes(bench, network_on_the_gpu, NETWORKS, bench.with_compile)
