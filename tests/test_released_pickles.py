"""Models that an earlier release pickled still open and run.

released_pickles.json holds protocol 0 pickles made by commit 3065be5 under PyTorch 2.11. Each is
`make_model()` on the meta device, and so without weights, after:

    frozen          freeze(model)
    bfloat16        freeze(model, torch.bfloat16)
    cuda_graphs     freeze(model, cuda_graphs=True)
    channels_first  freeze(model, channels_last=False)
    own_forward     model.forward = partial(nn.Sequential.forward, model[0])
                    freeze(model, torch.bfloat16)
    fused           fuse(model)
"""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from fusedconv import explain, freeze, unfuse
from tests.helpers import BFLOAT, FLOAT, assert_close
from tests.models import image, with_random_norms

PICKLES = json.loads(Path(__file__).with_name("released_pickles.json").read_text())
FROZEN = [name for name in PICKLES if name != "fused"]


def make_model():
    return nn.Sequential(nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)), nn.ReLU())


def opened(name, device):
    """The pickled model and a plain one, with the same weights."""
    loaded = pickle.loads(PICKLES[name].encode())
    model = with_random_norms(make_model()).to(device).train(loaded.training)
    loaded.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return loaded, model


def assert_runs_as_pickled(name, loaded, model, device):
    for _ in range(4):
        x = image(device)
        y, expected = loaded(x), model[0](x) if name == "own_forward" else model(x)
        assert y.dtype == (BFLOAT if name in ("bfloat16", "own_forward") else FLOAT)
        assert y.stride() == expected.stride()
        assert_close(y, expected, slack=2)


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_model_runs_as_one_plan_and_follows_its_weights(device, name):
    loaded, model = opened(name, device)
    assert isinstance(loaded, nn.Sequential) and not loaded.training
    assert_runs_as_pickled(name, loaded, model, device)
    report = explain(loaded)
    assert len(report.plans) == 1 and "batch norm" in report.layers[0].pattern
    for network in (loaded, model):
        network[0][0].weight.data.neg_()
    assert_runs_as_pickled(name, loaded, model, device)


@pytest.mark.parametrize("name", PICKLES)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_it_can_be_copied_and_pickled_again(name, clone):
    loaded, model = opened(name, "cpu")
    assert_runs_as_pickled(name, loaded, model, "cpu")
    twin = clone(loaded)
    loaded[0][0].weight.detach().zero_()
    assert_runs_as_pickled(name, twin, model, "cpu")


@pytest.mark.parametrize("convert", [unfuse, freeze])
@pytest.mark.parametrize("name", ["bfloat16", "own_forward", "fused"])
def test_it_can_be_unfused_or_frozen_anew(name, convert):
    loaded, model = opened(name, "cpu")
    converted, x = convert(loaded).eval(), image("cpu")
    y, expected = converted(x), (model[0] if name == "own_forward" else model).eval()(x)
    assert y.dtype == FLOAT
    assert_close(y, expected, slack=4)


def test_a_fused_model_trains(device):
    loaded, model = opened("fused", device)
    for _ in range(3):
        x = image(device)
        for network in (loaded, model):
            network(x).square().mean().backward()
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (loaded, model)))
    assert explain(loaded).fused == 1
