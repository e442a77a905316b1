"""A training step on the kernels that take any epilogue, emulated or on a GPU."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedconv import explain, fuse
from fusedconv.backends.cuda.conv import forcing
from fusedconv.backends.cuda.tuning import timed
from tests.emulator.tuning import OURS, tuning
from tests.helpers import BFLOAT, needs_hopper, noise, relative_error

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")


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


NETWORKS = {
    "neck": Neck,
    "narrow": lambda: nn.Sequential(unit(8, 32, 3), Residual(unit(32, 24, 1), unit(24, 32, 3))),
    "grouped": lambda: nn.Sequential(unit(8, 48, 1), Residual(unit(48, 48, 3, nn.GELU, groups=2))),
    "depthwise": lambda: nn.Sequential(
        unit(8, 24, 1, nn.Hardswish),
        Residual(unit(24, 24, 5, groups=24)),
        unit(24, 24, 3, groups=24, stride=2),
    ),
}


def step(model, x, dtype):
    x = x.clone().requires_grad_()
    with torch.autocast(x.device.type, BFLOAT, enabled=dtype == BFLOAT):
        y = model(x)
    (y * torch.linspace(-1, 2, y.numel(), device=x.device).sin().view(y.shape)).sum().backward()
    variances = [each.running_var for each in model.modules() if type(each) is nn.BatchNorm2d]
    gradients = [parameter.grad.flatten() for parameter in model.parameters()]
    return y, x.grad, torch.cat(gradients), torch.cat(variances)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_hopper])]
)
def test_a_step_is_as_accurate_as_pytorchs(monkeypatch, device, name):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model, x = NETWORKS[name]().to(device), noise(4, 8, 13, 18, device=device)
    exact = step(copy.deepcopy(model).double(), x.double(), None)
    eager, fused = step(copy.deepcopy(model), x, BFLOAT), fuse(model)
    with (
        tuning(OURS)
        if device == "cpu"
        else forcing(lambda c: c.kind in timed.KINDS, lambda _: True)
    ):
        ours = step(fused, x, BFLOAT)
    for mine, theirs, right in zip(ours, eager, exact, strict=True):
        assert relative_error(mine, right) <= 1.5 * relative_error(theirs, right)

    (plan,) = explain(fused).plans
    steps = [each for each in plan.launches if each.operation in ("conv", "data gradient")]
    assert [each for each in steps if "PyTorch" in each.kernel or "cuDNN" in each.kernel] == []
    assert not [each for each in plan.launches if each.operation.endswith("swish gradient")]
    weights = [each.kernel for each in plan.launches if each.operation == "weight gradient"]
    assert weights.count("grouped kernel") >= {"grouped": 1, "depthwise": 2}.get(name, 0)
    moves = [each for each in plan.launches if re.search("aten.(cat|upsample)", each.operation)]
    assert len(moves) == 4 * (name == "neck") and all(
        "PyTorch" not in each.kernel for each in moves
    )
