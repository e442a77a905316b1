"""The patterns of a training step: on the reference backend, on emulated kernels and on a GPU."""

import contextlib
import copy
import functools
import re

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.convnext import CNBlock
from torchvision.models.resnet import Bottleneck

from fusedconv import explain, fuse
from fusedconv.backends import reference
from fusedconv.backends.cuda.choice import APART, TORCH
from fusedconv.backends.cuda.conv import forcing
from fusedconv.backends.cuda.tuning import timed
from fusedconv.runtime import training
from fusedconv.torch_private import cudnn_benchmark
from tests.emulator.tuning import OURS, tuning
from tests.helpers import BFLOAT, needs_hopper, noise, relative_error
from tests.models import plans_of
from tests.test_fuse import twins
from tests.test_fuse_steps import assert_same, siamese


def unit(channels, filters, side, activation=nn.SiLU, **options):
    conv = nn.Conv2d(channels, filters, side, padding=side // 2, bias=False, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(filters), activation())


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Neck(nn.Module):
    """Splits, upsamples, concatenates and gates."""

    def __init__(self):
        super().__init__()
        self.first, self.down = unit(8, 32, 1), unit(16, 24, 1)
        self.gate, self.last = nn.Linear(56, 56), unit(56, 24, 1)

    def forward(self, x):
        left, right = self.first(x[:, :, :12]).chunk(2, 1)
        up = F.interpolate(self.down(F.avg_pool2d(right, 2)), scale_factor=2.0)
        y = torch.cat([left, up, right], 1)
        return self.last(y * self.gate(y.mean((2, 3))).sigmoid()[:, :, None, None])


class Growing(nn.Module):
    """Concatenates what it has saved, with a norm before each convolution."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(8, 16, 3, padding=1, bias=False)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 8, 1, bias=False))
            for width in (16, 24, 32)
        )

    def forward(self, x):
        parts = [self.first(x)]
        for layer in self.layers:
            parts.append(layer(torch.cat(parts, 1)))
        return torch.cat(parts, 1)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(c, 32, 3, padding=1) for c in (8, 32, 32))
        self.group, self.instance = nn.GroupNorm(4, 32), nn.InstanceNorm2d(32, affine=True)

    def forward(self, x):
        y = F.silu(self.group(self.a(x)))
        return self.c(F.leaky_relu(self.instance(self.b(y)) + y))


class ReadTwice(nn.Module):
    """A convolution's result goes to a norm and into a concatenation."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = unit(8, 16, 1), unit(16, 24, 1), unit(48, 8, 1)

    def forward(self, x):
        y = self.second[0](self.first(x))
        return self.last(torch.cat([y, self.second[2](self.second[1](y))], 1))


def bottlenecks():
    shortcut = unit(32, 64, 1, nn.Identity)
    blocks = Bottleneck(32, 16, downsample=shortcut), Bottleneck(64, 16)
    return nn.Sequential(unit(8, 32, 3, nn.ReLU), *blocks, unit(64, 8, 1))


def inverted_residual():
    excite = torchvision.ops.SqueezeExcitation(48, 8, nn.SiLU)
    return nn.Sequential(unit(8, 48, 1), unit(48, 48, 3, groups=48), excite, unit(48, 16, 1))


def deep():
    return nn.Sequential(unit(8, 24, 1), unit(24, 8, 3), *(unit(8, 8, 1) for _ in range(14)))


def deep_convnext():
    blocks = (CNBlock(16, 0.2, 0.0) for _ in range(12))
    return nn.Sequential(nn.Conv2d(8, 16, 1), *blocks)


SUMMED = "data gradient + norm terms + moments"
# Each network, and some of the steps that it must have.
NETWORKS = {
    "neck": (Neck, ["batch norm + swish + upsample_nearest2d"]),
    "narrow": (
        lambda: nn.Sequential(unit(8, 32, 3), Residual(unit(32, 24, 1), unit(24, 32, 3))),
        ["batch norm + swish + conv + moments", SUMMED],
    ),
    "grouped": (
        lambda: nn.Sequential(unit(8, 48, 1), Residual(unit(48, 48, 3, nn.GELU, groups=2))),
        [SUMMED],
    ),
    "depthwise": (
        lambda: nn.Sequential(
            unit(8, 24, 1, nn.Hardswish),
            Residual(unit(24, 24, 5, groups=24)),
            unit(24, 24, 3, groups=24, stride=2),
        ),
        [SUMMED],
    ),
    "deep": (deep, [SUMMED]),
    "read twice": (ReadTwice, ["batch norm + swish + conv + copy + moments"]),
    "bottlenecks": (bottlenecks, ["batch norm + relu + conv + moments", SUMMED]),
    "growing": (Growing, ["batch norm + relu + conv", SUMMED]),
    "group and instance norm": (Normed, ["conv + bias + moments", SUMMED, "norm gradient factors"]),
    "squeeze-excite": (
        inverted_residual,
        ["batch norm + swish + moments", "data gradient + batch norm + swish + mul + moments"],
    ),
    "convnext": (
        lambda: nn.Sequential(unit(8, 16, 1), CNBlock(16, 0.5, 0.0), CNBlock(16, 0.5, 0.0)),
        ["conv + bias + gelu", "data gradient + gelu gradient + moments", "layer norm gradient"],
    ),
    "deep convnext": (deep_convnext, ["conv + bias + gelu"]),
}
each_network = pytest.mark.parametrize("name", NETWORKS)


def step(model, x, dtype):
    x = x.clone().requires_grad_()
    with torch.autocast(x.device.type, BFLOAT, enabled=dtype == BFLOAT):
        y = model(x)
    (y * torch.linspace(-1, 2, y.numel(), device=x.device).sin().view(y.shape)).sum().backward()
    variances = [each.running_var for each in model.modules() if type(each) is nn.BatchNorm2d]
    gradients = [parameter.grad.flatten() for parameter in model.parameters()]
    return y, x.grad, torch.cat(gradients), torch.cat([x.new_ones(1), *variances])


def run_step(name, device, way):
    """Its errors are at most 1.5 times those of PyTorch. Returns the launches."""
    model, x = NETWORKS[name][0]().to(device), noise(4, 8, 13, 18, device=device)
    exact = step(copy.deepcopy(model).double(), x.double(), None)
    eager, fused = step(copy.deepcopy(model), x, BFLOAT), fuse(model)
    with way:
        ours = step(fused, x, BFLOAT)
    for mine, theirs, right in zip(ours, eager, exact, strict=True):
        assert relative_error(mine, right) <= 1.5 * relative_error(theirs, right)
    (plan,) = explain(fused).plans
    return plan.launches


def forced():
    return forcing(lambda choice: choice.kind in timed.KINDS, lambda _: True)


emulated = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")
on_hopper = pytest.param("cuda", marks=[pytest.mark.gpu, needs_hopper])


@each_network
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=emulated), on_hopper])
def test_our_kernels_run_a_step(monkeypatch, device, name):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    launches = run_step(name, device, tuning(OURS) if device == "cpu" else forced())
    operations = [each.operation for each in launches]
    assert device == "cuda" or set(NETWORKS[name][1]) <= set(operations), operations
    pattern = "conv|data gradient|moments|norm|aten.(cat|upsample)"
    steps = [each for each in launches if re.search(pattern, each.operation)]
    assert [each for each in steps if "PyTorch" in each.kernel or "cuDNN" in each.kernel] == []
    mirrors = [int(each.split()[1]) for each in operations if each.startswith("mirror")]
    assert name != "bottlenecks" or device == "cuda" or sum(mirrors) == 9 > 2 * len(mirrors)
    weights = [each.kernel for each in launches if each.operation == "weight gradient"]
    assert weights.count("grouped kernel") >= {"grouped": 1, "depthwise": 2}.get(name, 0)


@emulated
@each_network
@pytest.mark.parametrize("is_tuned", [False, True])
def test_other_gpus_have_our_kernels_between_convolutions(monkeypatch, name, is_tuned):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", is_tuned)
    launches = run_step(name, "cpu", tuning((TORCH, APART), (8, 6)))
    assert [
        each for each in launches if "norm" in each.operation and "PyTorch" in each.kernel
    ] == []


@emulated
def test_pytorch_times_no_gradient_that_a_kernel_of_ours_can_run(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    gradients, seen = reference.conv_gradients, set()

    def watched(p, *others):
        seen.add((p.groups > 1, torch.backends.cudnn.benchmark, cudnn_benchmark()))
        return gradients(p, *others)

    monkeypatch.setattr(reference, "conv_gradients", watched)
    run_step("depthwise", "cpu", tuning(OURS))
    assert {each[1:] for each in seen if each[0]} == {(False, True)}
    assert torch.backends.cudnn.benchmark


def test_every_segments_kernels_start_to_compile_before_any_is_chosen(monkeypatch):
    events = []
    backend = training._BACKEND._replace(
        foresee=lambda *_: events.append("foresee"),
        choose_parts=lambda group, _: events.append("choose") or (None, group),
    )
    monkeypatch.setattr(training, "_BACKEND", backend)
    model = fuse(torchvision.models.resnet18())
    step(model, noise(2, 3, 32, 32), BFLOAT)
    (plan,) = plans_of(model)
    assert events.index("choose") == len(plan.executable.usual) > 1


@each_network
@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_step_is_as_accurate_as_pytorchs(monkeypatch, device, name, is_tuned):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", is_tuned)
    run_step(name, device, contextlib.nullcontext())


@each_network
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=emulated), on_hopper])
def test_an_inf_reaches_the_gradients_that_it_does_in_pytorch(monkeypatch, device, name):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model, x = NETWORKS[name][0]().to(device), noise(4, 8, 13, 18, device=device)

    def spoilt(model):
        with torch.autocast(device, BFLOAT):
            y = model(x)
        dy = torch.ones_like(y)
        dy[1, :, 2, 3] = torch.inf
        return [
            not each.isfinite().all() for each in torch.autograd.grad(y, [*model.parameters()], dy)
        ]

    expected = spoilt(copy.deepcopy(model))
    with tuning(OURS) if device == "cpu" else forced():
        assert spoilt(fuse(model)) == expected and any(expected)


def checkpointed(model, a, b):
    return siamese(functools.partial(checkpoint, model, use_reentrant=False), a, b)


def retained(model, a, _):
    loss = model(a).sin().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return a.grad


def penalised(model, a, _):
    (slope,) = torch.autograd.grad(model(a).sin().sum(), a, create_graph=True)
    slope.square().mean().backward()
    return a.grad


@each_network
@pytest.mark.parametrize("scenario", [siamese, checkpointed, retained, penalised])
def test_float64_gives_the_plain_models_gradients(name, scenario):
    def on_even_sides(model, *images):
        return scenario(model, *(x.detach()[..., :6].requires_grad_() for x in images))

    assert_same(twins(NETWORKS[name][0](), "cpu"), on_even_sides, "cpu", steps=2)


def test_what_only_a_product_would_save_is_computed_again():
    fused = fuse(inverted_residual())
    step(fused, noise(4, 8, 13, 18), BFLOAT)
    forward = explain(fused).plans[0].graph.split("\n\n")[0]
    # Each norm's input, and that of each convolution after one.
    assert len(re.findall(r"\[4, 48, 13, 18\][^=:]* of the frame", forward)) == 4


@pytest.mark.parametrize(("layers", "saved"), [(11, 2), (12, 1)])
def test_a_deep_network_computes_its_first_norm_again(layers, saved):
    fused = fuse(deep()[:layers])
    step(fused, noise(4, 8, 13, 18), BFLOAT)
    graph = explain(fused).plans[0].graph
    assert len(re.findall(r"received r\d+: bfloat16\[4, 24, 13, 18\]", graph)) == saved


@pytest.mark.parametrize(("blocks", "saved"), [(11, 22), (12, 23)])
def test_a_deep_network_computes_its_first_activation_again(blocks, saved):
    fused = fuse(deep_convnext()[: 1 + blocks])
    step(fused, noise(4, 8, 13, 18), BFLOAT)
    graph = explain(fused).plans[0].graph
    assert len(re.findall(r"received r\d+: bfloat16\[4, 64, 13, 18\]", graph)) == saved


@pytest.mark.parametrize(("batch", "saved"), [(1, 1), (2, 2), (4, 3)])
def test_norms_are_computed_again_until_the_weights_gradients_have_room(batch, saved):
    wide = [unit(8, 24, 1), *(unit(24, 24, 1) for _ in range(3)), unit(24, 8, 1)]
    model = nn.Sequential(*wide, *(unit(8, 8, 1) for _ in range(43)))
    # The weights take 23 kB, and each of the four wide maps 8 kB an image.
    step(fused := fuse(model), noise(batch, 8, 12, 14), BFLOAT)
    graph = explain(fused).plans[0].graph
    assert len(re.findall(rf"received r\d+: bfloat16\[{batch}, 24, 12, 14\]", graph)) == 4 + saved


@emulated
def test_explain_names_the_pass_after_a_convolution_that_is_not_tuned():
    convs = (nn.Conv2d(8, 8, 3, bias=False) for _ in range(2))
    fused = fuse(nn.Sequential(next(convs), nn.SiLU(), next(convs), nn.GroupNorm(2, 8), nn.Mish()))
    with tuning((TORCH, APART), (8, 6)):
        step(fused, noise(2, 8, 9, 9), BFLOAT)
    assert [each.pattern for each in explain(fused).layers] == [
        "conv + swish",
        "conv + group norm + mish",
    ]
