"""What lies between convolutions: which steps a frozen model is left with, and its values.

Each model runs on the reference backend, on emulated kernels that the tuner chose, and on a GPU.
"""

import contextlib
import copy
import re
import weakref
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils._pytree import tree_leaves

from fusedconv import explain, freeze
from fusedconv.backends.cuda import problems
from fusedconv.backends.cuda.choice import APART, COMPOSED, TORCH
from fusedconv.backends.cuda.conv import forcing
from fusedconv.backends.cuda.tuning.trial import Trial
from tests.emulator.tuning import CUDNN, CUDNN_APART, OURS, tuning
from tests.helpers import BFLOAT, HALF, NHWC, assert_close, needs_hopper, noise, relative_error
from tests.models import check, having, with_random_norms

pytestmark = pytest.mark.filterwarnings("ignore:Using padding=")


class Case(NamedTuple):
    forward: object
    layers: object  # Makes those that it needs beside `Parts`.
    steps: list  # Without the copies at both ends.
    shape: tuple = (2, 8, 9, 11)

    def model(self):
        return with_random_norms(having(self.forward, **self.layers())).eval()


CASES = {}


def case(*steps, shape=(2, 8, 9, 11), **layers):
    def add(forward):
        def make():
            return copy.deepcopy(layers)

        CASES[forward.__name__] = Case(forward, make, list(steps), shape)

    return add


def conv(channels, filters, side=1, **options):
    return nn.Conv2d(channels, filters, side, padding=side // 2, **options)


FIRST, SECOND = "conv + bias + batch norm + relu", "conv + batch norm"
CAT, BIASED = "concatenation", "conv + bias"


@case(
    BIASED + " + swish",
    BIASED + " + swish + add",
    CAT,
    BIASED,
    a=conv(8, 32),
    b=conv(16, 16, 3),
    c=conv(48, 8),
)
def split_and_concatenated(self, x):
    first, second = F.silu(self.a(x)).chunk(2, 1)
    return self.c(torch.cat([first, second, second + F.silu(self.b(second))], 1))


@case(
    *(FIRST, BIASED + " + leaky_relu", CAT, BIASED + " + leaky_relu", CAT, BIASED + " + mul + add"),
    **{"a": conv(8, 16, 3), "b": conv(24, 16, 3), "c": conv(40, 8, 3)},
)
def growing(self, x):
    x = self.first(x)
    a = F.leaky_relu(self.a(x), 0.2)
    b = F.leaky_relu(self.b(torch.cat([x, a], 1)), 0.2)
    return self.c(torch.cat([x, a, b], 1)) * 0.2 + x


@case(
    *(FIRST, SECOND + " + copy", CAT, "batch norm + relu + conv + bias", CAT, BIASED),
    **{"wide": nn.BatchNorm2d(24), "a": conv(24, 16, 3), "b": conv(40, 8)},
)
def nested_with_a_repeated_part_and_a_norm_before_a_convolution(self, x):
    y = self.first(x)
    z = self.second(y)
    inner = torch.cat([z, y, z], 1)
    return self.b(torch.cat([self.a(F.relu(self.wide(inner))), inner], 1))


@case(
    FIRST,
    "max pool",
    SECOND,
    "upsample_bilinear2d",
    CAT,
    BIASED,
    shape=(2, 8, 10, 12),
    a=conv(16, 3, 3),
)
def u_net(self, x):
    skip = self.first(x)
    deep = F.interpolate(self.second(F.max_pool2d(skip, 2)), scale_factor=2.0, mode="bilinear")
    return self.a(torch.cat([deep, skip], 1))


@case(
    BIASED,
    "pixel_shuffle",
    "mish + avg_pool2d + _prelu_kernel",
    SECOND,
    a=conv(8, 32),
    p=nn.PReLU(8),
)
def shuffled_and_pooled(self, x):
    y = F.pixel_shuffle(self.a(x), 2)
    return self.second(self.p(F.avg_pool2d(F.mish(y), 2))), y


@case(FIRST + " + sigmoid", SECOND + " + add")
def a_second_output(self, x):
    y = self.first(x)
    gate = torch.sigmoid(y)
    return self.second(gate) + y, gate


@case(
    BIASED + " + relu", BIASED, a=nn.Conv2d(8, 16, 3, 2), b=nn.Conv2d(16, 8, (2, 4), padding="same")
)
def padded_unevenly(self, x):
    return self.b(F.relu(self.a(F.pad(x, (0, 1, 0, 1)))))


@case(
    *(BIASED + " + moments", "norm factors", "addcmul + silu + conv + bias + moments"),
    *("norm factors", "addcmul + leaky_relu + conv + bias"),
    **{"a": conv(8, 32, 3), "b": conv(32, 32, 3), "c": conv(32, 8)},
    **{"group": nn.GroupNorm(4, 32), "instance": nn.InstanceNorm2d(32, affine=True)},
)
def group_and_instance_norm(self, x):
    return self.c(F.leaky_relu(self.instance(self.b(F.silu(self.group(self.a(x)))))))


@case(
    *(BIASED, FIRST, FIRST, CAT, BIASED),
    shape=(1, 8, 4, 6, 8),
    a=nn.Sequential(nn.Conv3d(8, 16, 3, 2, 1), nn.BatchNorm3d(16), nn.ReLU()),
    b=nn.Sequential(nn.ConvTranspose3d(16, 8, 3, 2, 1, 1), nn.BatchNorm3d(8), nn.ReLU()),
    c=nn.Conv3d(16, 2, 1),
    d=nn.Conv3d(8, 8, 1),
)
def volumes_and_a_transposed_convolution(self, x):
    skip = self.d(x)
    return self.c(torch.cat([skip, self.b(self.a(skip))], 1))


@case(
    *("conv + bias + batch norm + gelu", BIASED + " + add + tanh", BIASED),
    shape=(2, 8, 37),
    a=nn.Sequential(nn.Conv1d(8, 16, 5, 2, 4, 2), nn.BatchNorm1d(16), nn.GELU()),
    b=nn.Conv1d(16, 16, 3, padding=1, groups=16),
    c=nn.ConvTranspose1d(16, 4, 4, 2),
)
def sequences(self, x):
    y = self.a(x)
    return self.c(torch.tanh(self.b(y) + y))


@case(
    *("conv + bias + swish + conv + bias + swish + moments", "squeeze-excite", "mul + conv + bias"),
    **{"a": conv(8, 48), "b": conv(48, 48, 5, groups=48), "c": conv(48, 8)},
    excite=torchvision.ops.SqueezeExcitation(48, 6, nn.SiLU),
)
def inverted_residual(self, x):
    return self.c(self.excite(F.silu(self.b(F.silu(self.a(x))))))


@case(
    *(BIASED + " + relu", BIASED + " + relu + moments", "squeeze-excite", "mul + conv + bias"),
    **{"a": conv(8, 48), "b": conv(48, 48, 3, groups=2), "c": conv(48, 8)},
    gate=nn.Sequential(nn.Linear(48, 4, bias=False), nn.ReLU(), nn.Linear(4, 48), nn.Hardsigmoid()),
)
def groups_and_a_gate_of_linear_layers(self, x):
    y = F.relu(self.b(F.relu(self.a(x))))
    return self.c(y * self.gate(y.mean((2, 3))).view(2, 48, 1, 1))


@case(
    *(FIRST, BIASED, "layer norm + conv + bias + gelu", BIASED + " + scale + add + copy"),
    block=torchvision.models.convnext.CNBlock(8, 0.5, 0.0),
)
def convnext(self, x):
    return self.block(self.first(x))


@case(
    BIASED + " + hardswish",
    BIASED + " + moments",
    "mean",
    shape=(2, 3, 27, 24),
    a=conv(3, 16, 3, stride=2),
    b=conv(16, 24),
)
def first_layer_and_global_pool(self, x):
    return self.b(F.hardswish(self.a(x))).mean((2, 3))


@case(FIRST, SECOND, CAT, "tanh")
def a_concatenation_seen_in_another_order(self, x):
    y = self.first(x)
    return torch.cat([y, self.second(y)], 1).transpose(1, 3).tanh()


@case(FIRST, SECOND + " + tanh + add + add", BIASED, a=conv(8, 8))
def a_sum_of_stacked_maps(self, x):
    y = self.first(x)
    z = self.second(y)
    return self.a(torch.stack([z.tanh(), y, z]).sum(0))


def run_frozen(name, dtype, device="cpu"):
    """Its error is at most 1.5 times that of PyTorch in the same dtype."""
    model = CASES[name].model().to(device)
    x = noise(*CASES[name].shape, device=device, layout=NHWC)
    frozen = freeze(model, dtype)
    with torch.no_grad():
        exact = tree_leaves(copy.deepcopy(model).double()(x.double()))
        eager = tree_leaves(copy.deepcopy(model).to(dtype)(x.to(dtype)))
    for _ in range(3 if device == "cuda" else 1):
        for ours, theirs, right in zip(tree_leaves(frozen(x)), eager, exact, strict=True):
            assert relative_error(ours, right) <= 1.5 * relative_error(theirs, right)
    (plan,) = explain(frozen).plans
    inner = [i for i, launch in enumerate(plan.launches) if launch.operation != "copy"]
    # A part that is needed twice has a step of its own if a GPU's tuner prefers that.
    twice = sum(step.endswith("+ copy") for step in CASES[name].steps) if device == "cuda" else 0
    assert inner[-1] + 1 - inner[0] - len(inner) <= twice, "a map is copied between two steps"
    return plan.launches[inner[0] : inner[-1] + 1]


def steps_of(launches):
    return [re.sub(r"aten\.(\w+)\.\w+", r"\1", launch.operation) for launch in launches]


each_case = pytest.mark.parametrize("name", CASES)
emulated = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")


@each_case
def test_the_steps_that_are_left(name):
    assert steps_of(run_frozen(name, BFLOAT)) == CASES[name].steps


@each_case
@pytest.mark.parametrize("channels_last", [True, False])
def test_float32_gives_the_plain_models_values(name, device, channels_last):
    x = noise(*CASES[name].shape, device=device)
    check(CASES[name].model(), device, x, channels_last=channels_last)


def changed_before_the_sum(y, z):
    stack = torch.stack([y, z])
    y[:, 0] = 7
    stack[1, :, 1] = 5
    return stack.sum(0), y


@pytest.mark.parametrize(
    "total",
    [
        lambda y, z: torch.stack([y, z, y], -1).sum(4),
        lambda y, z: torch.stack([y, z], 1).sum(1).view(-1),
        lambda y, z: torch.stack([y, z], 1).sum(0),
        lambda y, z: torch.stack([y, z]).sum((0, 1)),
        lambda y, z: torch.stack([y, z]).sum(0, keepdim=True),
        lambda y, z: torch.stack([y, z]).sum(0, dtype=torch.float64),
        lambda y, z: torch.stack([y, z.transpose(2, 3)]).sum(0),
        lambda y, z: torch.stack([y[:, ::2], z[:, 1::2]]).sum(0),
        lambda y, z: torch.stack([y > 0.5, z > 0.5]).sum(0).float(),
        lambda y, z: torch.stack([y]).sum(0).add_(z) * y,
        lambda y, z: (stack := torch.stack([y, z]), stack.sum(0).mul_(2), y),
        changed_before_the_sum,
    ],
)
def test_any_sum_over_a_stack_gives_the_plain_models_values(total, device):
    model = having(lambda self, x: total(y := self.first(x), self.second(y)))
    check(model.eval(), device, noise(2, 8, 6, 6, device=device))


@emulated
@each_case
def test_our_kernels_run_every_step(name):
    with tuning(OURS):
        launches = run_frozen(name, BFLOAT)
    assert steps_of(launches) == CASES[name].steps
    others = [each for each in launches if "PyTorch" in each.kernel or "cuDNN" in each.kernel]
    assert len(others) == (name in ("sequences", "volumes_and_a_transposed_convolution"))


@emulated
@pytest.mark.parametrize("favourites", [CUDNN, CUDNN_APART, (TORCH, APART)])
@pytest.mark.parametrize(
    "name", ["growing", "padded_unevenly", "volumes_and_a_transposed_convolution", "sequences"]
)
def test_other_gpus_have_cudnn_with_our_kernels_between(name, favourites):
    with tuning(favourites, (8, 6)):
        launches = run_frozen(name, BFLOAT)
    expected = "PyTorch convolution" if TORCH in favourites else "cuDNN"
    assert all(expected in each.kernel for each in launches if each.operation.startswith("conv "))


@pytest.mark.gpu
@each_case
@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
@pytest.mark.parametrize("way", ["tuned", pytest.param("ours", marks=needs_hopper), "slices"])
def test_on_a_gpu(name, dtype, way):
    accepts = {"ours": lambda c: c.kind in COMPOSED, "slices": lambda c: c.pitched}.get(way)
    with forcing(accepts, lambda _: True) if accepts else contextlib.nullcontext():
        run_frozen(name, dtype, "cuda")


@emulated
@pytest.mark.parametrize("where", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("channels, filters, bias", [(64, 123, True), (8, 75, False)])
def test_an_odd_number_of_filters_is_padded(where, channels, filters, bias, monkeypatch):
    monkeypatch.setattr(problems, "_MOST_ROUNDED_ELEMENTS", 1)  # As few images as stay aligned.
    device = "cuda" if where == "cuda" else "cpu"
    model = nn.Sequential(nn.Conv2d(channels, filters, 3, bias=bias), nn.ReLU()).to(device)
    x, frozen = noise(8, channels, 8, 12, device=device, layout=NHWC), freeze(model, BFLOAT)
    with tuning() if device == "cpu" else contextlib.nullcontext(), forcing(lambda c: c.rounded):
        y = frozen(x)
    assert any("pad the filters" in each.kernel for each in explain(frozen).plans[0].launches)
    assert_close(y, copy.deepcopy(model).to(BFLOAT).double()(x.to(BFLOAT).double()).detach())


@emulated
def test_a_joined_layers_parts_are_tuned_before_its_own_trial_takes_memory(monkeypatch):
    alive, counts, make = weakref.WeakSet(), [], Trial.__init__

    def counted(self, *arguments, **options):
        make(self, *arguments, **options)
        alive.add(self)
        counts.append(len(alive))

    def really_run(self, runner):
        self._run(runner)
        return runner.microseconds

    monkeypatch.setattr(Trial, "__init__", counted)
    model = nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    with tuning(OURS), torch.no_grad(), mock.patch.object(Trial, "first_run", really_run):
        (frozen := freeze(model, BFLOAT))(noise(1, 3, 32, 32, layout=NHWC))
    (plan,) = explain(frozen).plans
    assert any("max pool" in each.kernel for each in plan.launches)
    assert set(counts) == {1}
