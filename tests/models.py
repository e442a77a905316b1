"""Small models for the tests of freeze, and the comparison that they all go through."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fusedconv import explain, freeze
from fusedconv.runtime.planner import Plan
from tests.helpers import FLOAT, assert_close, noise


@torch.no_grad()
def with_random_norms(model):
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.running_var.uniform_(0.5, 2)
            module.running_mean.normal_(0, 0.2)
            if module.weight is not None:
                module.weight.uniform_(0.3, 1)
                module.bias.normal_(0, 0.2)
    return model


class Parts(nn.Module):
    """Layers for a subclass's forward to combine."""

    def __init__(self, **others):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.conv2, self.norm2 = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)
        self.relu = nn.ReLU(inplace=True)
        for name, value in others.items():
            setattr(self, name, value)
        with_random_norms(self)

    def first(self, x):
        return self.relu(self.norm(self.conv(x)))

    def second(self, x):
        return self.norm2(self.conv2(x))


class Block(Parts):
    def forward(self, x):
        out = self.second(self.first(x))
        out += x
        return self.relu(out)


def having(forward, **attributes):
    """A model made of Parts, with this function as its class's forward."""
    return type("Model", (Parts,), {"forward": forward})(**attributes)


def image(device, **options):
    return noise(2, 8, 6, 7, device=device, **options)


def assert_same_outputs(frozen, model, *args, slack=4, **kwargs):
    """Compares values, layouts, and what happened to the arguments."""
    plain = copy.deepcopy(model).eval()
    ours, theirs = copy.deepcopy((args, kwargs)), copy.deepcopy((args, kwargs))
    with torch.no_grad():
        actual = tree_leaves((frozen(*ours[0], **ours[1]), ours))
        expected = tree_leaves((plain(*theirs[0], **theirs[1]), theirs))
    for mine, right in zip(actual, expected, strict=True):
        if isinstance(right, torch.Tensor):
            assert mine.dtype == right.dtype
            assert mine.is_contiguous() == right.is_contiguous()
            assert_close(mine, right, FLOAT, slack)
        else:
            assert mine == right


def plans_of(frozen):
    """Those that the model itself keeps, for any method and size."""
    known = (each for planner in vars(frozen).planners.values() for each in planner._known.values())
    return [each for variants in known for each in variants if type(each) is Plan]


def check(model, device, *args, fused=None, **options):
    """Freezes `model`, compares enough calls to reach a replay, and returns the frozen model."""
    frozen = freeze(model.to(device), **options)
    for _ in range(3):
        assert_same_outputs(frozen, model, *(args or (image(device),)))
    assert fused is None or explain(frozen).fused == fused
    return frozen
