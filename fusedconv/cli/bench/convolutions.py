"""Single convolutions."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedconv.cli.bench import harness, zoo
from fusedconv.cli.bench.harness import OURS, Bench, Call, Row
from fusedconv.ops.conv import conv_bias_act


class Layer(NamedTuple):
    name: str
    channels: int
    filters: int
    kernel: int
    size: int
    stride: int = 1
    groups: int = 1
    extra: str | None = None  # residual, mask or scale
    batch: int = 128
    dtype: torch.dtype = torch.float16
    channels_last: bool = True
    view: str | None = None  # How x is not an ordinary dense tensor.


RESNET = (
    Layer("stem 3->64 7x7 stride 2", 3, 64, 7, 224, stride=2),
    Layer("64->64 3x3 at 56", 64, 64, 3, 56),
    Layer("64->256 1x1 + residual at 56", 64, 256, 1, 56, extra="residual"),
    Layer("256->128 1x1 at 56", 256, 128, 1, 56),
    Layer("128->512 1x1 + residual at 28", 128, 512, 1, 28, extra="residual"),
    Layer("256->1024 1x1 + residual at 14", 256, 1024, 1, 14, extra="residual"),
    Layer("256->256 3x3 at 14", 256, 256, 3, 14),
    Layer("256->256 3x3 at 28", 256, 256, 3, 28),
    Layer("256->256 3x3 + mask at 28", 256, 256, 3, 28, extra="mask"),
    Layer("256->256 3x3 + scale at 28", 256, 256, 3, 28, extra="scale"),
)

AWKWARD = (
    Layer("64->64 3x3 NCHW", 64, 64, 3, 56, batch=32, channels_last=False),
    Layer("NCHW x, channels-last weight", 64, 64, 3, 56, batch=32, view="nchw"),
    Layer("1->32 3x3", 1, 32, 3, 128, batch=32),
    Layer("512->512 on 1x1 images", 512, 512, 1, 1),
    Layer("3->64 5x5 fp32 NCHW", 3, 64, 5, 112, batch=32, dtype=torch.float32, channels_last=False),
    Layer("256->256 1x1 TF32", 256, 256, 1, 28, batch=32, dtype=torch.float32),
    Layer("37->53 3x3", 37, 53, 3, 56, batch=32),
    Layer("256->36 3x3", 256, 36, 3, 50, batch=16),
    Layer("depthwise 3x3", 128, 128, 3, 56, groups=128, batch=32),
    Layer("depthwise 3x3 bf16", 128, 128, 3, 56, groups=128, batch=32, dtype=torch.bfloat16),
    Layer("depthwise 3x3 NCHW", 128, 128, 3, 56, groups=128, batch=32, channels_last=False),
    Layer("groups of 4", 128, 128, 3, 56, groups=32, batch=32),
    Layer("misaligned x", 64, 64, 3, 56, batch=32, view="misaligned"),
    Layer("channel slice", 64, 64, 3, 56, batch=32, view="slice"),
    Layer("transposed x", 64, 64, 3, 56, batch=32, view="transposed"),
    Layer("expanded x", 64, 64, 3, 56, batch=32, view="expanded"),
)

_DEPTHWISE_NETWORKS, _FEWEST_DEPTHWISE_BYTES = ("EfficientNet-B0", "MobileNetV3-Large"), 20e6


def depthwise_layers() -> list[Layer]:
    """The networks' distinct ones whose input and output together are large."""
    found: list[Layer] = []

    def note(conv: Any, inputs: tuple[Tensor], y: Tensor) -> None:
        channels, size = inputs[0].shape[1:3]
        kernel, stride = conv.kernel_size[0], conv.stride[0]
        name = f"{channels} channels {kernel}x{kernel} stride {stride} at {size}"
        layer = Layer(name, channels, channels, kernel, size, stride, groups=channels)
        moved = (inputs[0].numel() + y.numel()) * layer.batch * layer.dtype.itemsize
        if moved > _FEWEST_DEPTHWISE_BYTES and layer not in found:
            found.append(layer)

    for network in _DEPTHWISE_NETWORKS:
        model, x = zoo.build(network)
        for module in model.modules():
            if isinstance(module, nn.Conv2d) and module.groups > 1:
                module.register_forward_hook(note)
        model(x)
    return found


def _as_view(x: Tensor, view: str | None) -> Tensor:
    if view == "nchw":
        return x.contiguous()
    if view == "misaligned":
        return x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()).copy_(x)
    if view == "slice":
        return torch.cat([x, x], 1)[:, : x.shape[1]]
    if view == "transposed":
        return x.transpose(2, 3)
    return x[:1].expand_as(x) if view == "expanded" else x


def random_operands(layer: Layer) -> dict[str, Tensor]:
    layout = torch.channels_last if layer.channels_last else torch.contiguous_format

    def noise(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=layer.dtype, device="cuda", memory_format=layout).normal_()

    x = noise(layer.batch, layer.channels, layer.size, layer.size)
    weight = noise(layer.filters, layer.channels // layer.groups, layer.kernel, layer.kernel)
    weight /= math.sqrt(weight[0].numel())
    operands = {"x": _as_view(x, layer.view), "weight": weight}
    operands["bias"] = noise(1, layer.filters, 1, 1).flatten()
    if layer.extra == "scale":
        operands["scale"] = noise(1, layer.filters, 1, 1)
    elif layer.extra:
        size = (layer.size - 1) // layer.stride + 1
        full = noise(layer.batch, layer.filters, size, size)
        operands[layer.extra] = full > 0 if layer.extra == "mask" else full
    return operands


def _unfused(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor, **extra: Tensor) -> Tensor:
    geometry = layer.stride, layer.kernel // 2, 1, layer.groups
    if "scale" in extra:
        return (
            F.conv2d(x, weight, None, *geometry)
            .mul_(extra["scale"])
            .add_(bias[:, None, None])
            .relu_()
        )
    y = F.conv2d(x, weight, bias, *geometry)
    if "residual" in extra:
        y += extra["residual"]
    if "mask" in extra:
        y *= extra["mask"]
    return y.relu_()


def _aten_by_hand(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor, **extra: Tensor) -> Tensor:
    geometry = (layer.stride,) * 2, (layer.kernel // 2,) * 2, (1, 1), layer.groups
    if "residual" in extra:
        return torch.cudnn_convolution_add_relu(x, weight, extra["residual"], 1, bias, *geometry)
    return torch.cudnn_convolution_relu(x, weight, bias, *geometry)


def _measure(bench: Bench, layer: Layer, name: str, all_peers: bool) -> Row:
    operands: dict[str, Any] = random_operands(layer)
    geometry: dict[str, Any] = {
        "stride": layer.stride,
        "padding": layer.kernel // 2,
        "groups": layer.groups,
    }
    calls: dict[str, Call] = {
        OURS: lambda: conv_bias_act(**operands, **geometry),
        "eager": lambda: _unfused(layer, **operands),
    }
    if all_peers and bench.with_compile:
        compiled = harness.compiled(_unfused)
        calls["compile"] = lambda: compiled(layer, **operands)
    if all_peers and layer.extra in (None, "residual"):
        calls["ATen by hand"] = lambda: _aten_by_hand(layer, **operands)

    exact = {
        key: (harness.ends(value) if key in ("x", "residual", "mask") else value).double()
        for key, value in operands.items()
    }
    with torch.backends.cudnn.flags(enabled=False):
        expected = _unfused(layer, **exact)
    errors = {
        key: harness.relative_error(harness.ends(call()), expected) for key, call in calls.items()
    }
    harness.check(name, errors, harness.tolerance_of(layer.dtype))

    y = calls[OURS]()
    moved = y.nbytes + sum(operand.nbytes for operand in operands.values())
    floor = bench.floor(moved, 2 * y.numel() * operands["weight"][0].numel())
    times = harness.replay_times(calls)
    return {
        "case": name,
        "floor": floor,
        "error / eager's": errors[OURS] / errors["eager"],
        **times,
    }


def layers(bench: Bench) -> Iterator[Row]:
    """microseconds for conv + bias + ReLU at batch 128, fp16, channels-last"""
    for layer in RESNET:
        if bench.wants(layer.name):
            yield _measure(bench, layer, layer.name, all_peers=True)


def awkward(bench: Bench) -> Iterator[Row]:
    """microseconds for shapes that cuDNN fuses badly, with cudnn.benchmark off and on"""
    for tuned in (False, True):
        torch.backends.cudnn.benchmark = tuned
        for layer in AWKWARD:
            # PyTorch's plan cache ignores the setting, so each one gets a batch size of its own.
            name = f"{layer.name}, {'tuned' if tuned else 'untuned'}"
            if bench.wants(name):
                row = _measure(bench, layer._replace(batch=layer.batch + 2 * tuned), name, False)
                yield row | {"time / eager's": row[OURS] / row["eager"]}


def depthwise(bench: Bench) -> Iterator[Row]:
    """microseconds for a depthwise conv + bias + ReLU at batch 128, fp16, channels-last"""
    for layer in depthwise_layers():
        if bench.wants(layer.name):
            row = _measure(bench, layer, layer.name, all_peers=False)
            yield row | {"% of bandwidth": 100 * row["floor"] / row[OURS]}
