"""A frozen model raises what the plain one does, and works afterwards."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedconv import explain, freeze
from tests.models import Block, having, image
from tests.test_freeze_weights import agree, warmed


class Refusal(Exception):
    pass


def may_refuse(self, x, mode=None):
    y = self.first(x)
    if mode == "raise" or self.refuses:
        raise Refusal(f"not for {tuple(y.shape)}")
    torch._assert(mode != "assert", "no such mode")
    if mode == "view":
        return y.permute(0, 2, 3, 1).view(2, -1)
    return F.max_pool2d(self.second(y) + (y[:, :3] if mode == "broadcast" else y), 2)


BAD_CALLS = {
    "raise": lambda m, x: m(x, "raise"),
    "assert": lambda m, x: m(x, mode="assert"),
    "view": lambda m, x: m(x, "view"),
    "broadcast": lambda m, x: m(x, "broadcast"),
    "channels": lambda m, x: m(x[:, :5]),
    "rank 2": lambda m, x: m(x[0, 0]),
    "rank 3": lambda m, x: m(x[0]),
    "too small": lambda m, x: m(x[..., :1]),
    "float64": lambda m, x: m(x.double()),
    "integers": lambda m, x: m(x.long()),
    "none": lambda m, x: m(None),
    "list": lambda m, x: m([x]),
    "no argument": lambda m, x: m(),
    "unknown keyword": lambda m, x: m(x, size=3),
}


def assert_same_error(call, frozen, model, x):
    with pytest.raises((RuntimeError, TypeError, ValueError, AssertionError, Refusal)) as expected:
        call(model, x)
    for _ in range(3):
        with pytest.raises(expected.type) as actual:
            call(frozen, x)
        assert (actual.type, str(actual.value)) == (expected.type, str(expected.value))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled(x.device.type)


@pytest.mark.parametrize("call", BAD_CALLS)
def test_an_error_is_the_plain_models_and_harms_no_later_call(device, call):
    model, x = having(may_refuse, refuses=False).to(device).eval(), image(device)
    frozen = freeze(model)
    for _ in range(2):
        assert_same_error(BAD_CALLS[call], frozen, model, x)
        agree(frozen, model, x)
    assert explain(frozen).fused == 2 and len(explain(frozen).plans) == 1


def test_a_warm_child_may_begin_to_raise_and_stop(device):
    frozen, model, x = warmed(nn.Sequential(Block(), having(may_refuse, refuses=False)), device)
    frozen[1].refuses = model[1].refuses = True
    assert_same_error(lambda m, x: m(x), frozen, model, x)
    frozen[1].refuses = model[1].refuses = False
    agree(frozen, model, x)


def test_a_forward_may_catch_a_layers_error(device):
    def forward(self, x):
        try:
            return self.second(self.first(x)[:, :3])
        except RuntimeError:
            return self.first(-x)

    warmed(having(forward), device)
