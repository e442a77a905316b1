"""`bench --model` and the sweep, on a CPU with made-up times."""

import functools
import json
import operator
import sys
from types import SimpleNamespace

import pytest
import timm
import torch
from torch.autograd import DeviceType

from fusedconv.cli.bench import contest, harness, named_models, own_model, profiles, sweep, training
from fusedconv.cli.bench.harness import FAILURE, OURS
from fusedconv.cli.bench.processes import Turn
from fusedconv.cli.main import main

NETWORKS = """
import torch
from torch import nn

def small():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Conv2d(8, 4, 1)
    return nn.Sequential(*layers)

class Inflexible(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.unused = nn.Conv2d(3, 8, 3), nn.Linear(2, 2)

    def forward(self, x):
        return {"flat": self.conv(x.float()).view(len(x), -1)}

def number():
    return 3

class Silent(nn.Module):
    def forward(self, x):
        pass
"""


def kernel(name, microseconds, **others):
    fields = {"device_type": DeviceType.CUDA, "is_user_annotation": False, "kernels": []}
    return SimpleNamespace(name=name, device_time=microseconds, **fields | others)


def host(name, *launched):
    kernels = [SimpleNamespace(duration=each) for each in launched]
    return kernel(name, sum(launched), device_type=DeviceType.CPU, kernels=kernels)


ONE_CALL = [
    kernel("void at::native::(anonymous namespace)::softmax", 20.0),
    kernel("fusedconv::conv", 30.0),
    kernel("fusedconv::conv", 30.0),
    kernel("a range", 80.0, is_user_annotation=True),
    host("aten::softmax"),
    host("aten::_softmax", 20.0),
    host("a Function of ours", 30.0),
]


@pytest.fixture
def own_networks(tmp_path, monkeypatch):
    (tmp_path / "own_networks.py").write_text(NETWORKS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("FUSEDCONV_STRICT", "0")  # The benchmark sets it, and this undoes that.
    yield
    sys.modules.pop("own_networks", None)


@pytest.fixture
def no_gpu_needed(monkeypatch, own_networks):
    def warm_up(build, x, run=operator.call):
        call = functools.partial(run, model := build(), x)
        call()
        return harness.Warm(model, call, 1.0, 64.0)

    def times(calls, *repeats, **options):
        return {name: 500.0 if name == OURS else 2000.0 for name in calls}

    monkeypatch.setattr(harness, "warm_up", warm_up)
    monkeypatch.setattr(harness, "loop_times", times)
    monkeypatch.setattr(harness, "replay_times", times)
    monkeypatch.setattr(harness, "wall_times", times)
    monkeypatch.setattr(harness, "compiled", functools.partial(harness.compiled, backend="eager"))
    monkeypatch.setattr(profiles, "_events", lambda call: ONE_CALL * profiles._CALLS)
    monkeypatch.setattr(own_model, "_on_the_gpu", lambda *given: given)


def measured(name, *flags):
    arguments = "bench", "--model", name, "--input", "4x3x16x16", "--json", "figures.json"
    assert main([*arguments, *flags]) == 0
    with open("figures.json") as file:
        return json.load(file)


@pytest.mark.parametrize(
    "flags, least, most",
    [((), 1e-5, 2e-3), (("--dtype", "bf16", "--compile"), 1e-3, 2e-2), (("--train",), 1e-4, 0.1)],
)
def test_an_own_model_is_compared_with_eager_and_float64(no_gpu_needed, capsys, flags, least, most):
    figures = measured("own_networks:small", *flags)
    peers = ["eager", "torch.compile"] if "--compile" in flags else ["eager"]
    assert [row["way"] for row in figures["ways"]] == [*peers, OURS]
    assert all(least < row["error"] < most for row in figures["ways"])
    assert (figures["ways"][-1]["ms"], figures["ways"][-1]["speed"]) == (0.5, 4)
    printed = capsys.readouterr()
    assert "2 of 2 convolutions" in printed.out and "fusedconv::conv" in printed.out
    assert "Planning and tuning" in printed.err


@pytest.mark.parametrize("flags", [(), ("--train",)])
def test_a_model_that_needs_float32_and_its_own_layout_is_measured(no_gpu_needed, capsys, flags):
    assert all(row["error"] < 0.02 for row in measured("own_networks:Inflexible", *flags)["ways"])
    assert "eager takes a slower form" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [(), ("--train",)])
def test_an_own_model_is_measured_on_a_gpu(own_networks, flags):
    with torch.cuda.stream(torch.cuda.current_stream()):  # The benchmark changes it.
        figures = measured("own_networks:small", *flags)
    assert all(row["error"] < 0.1 and row["peak MiB"] > 0 for row in figures["ways"])
    assert any("fusedconv::" in row["kernel"] for row in figures["kernels"])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--model resnet_18", "has a model 'resnet_18'; did you mean resnet18?"),
        ("--model ???", "name your own as package.module:callable"),
        ("--model resnet10t.nothing", "timm cannot make resnet10t.nothing"),
        ("--model nowhere:build", "from nowhere:build: No module named 'nowhere'"),
        ("--model own_networks:large", "has no attribute 'large'"),
        ("--model own_networks:number", "must return a torch.nn.Module, got int"),
        ("--model own_networks:Silent --input 1x2", "returns no floating-point tensor"),
        ("--model torch.nn:ReLU --input 1x2 --train", "--train needs a parameter"),
        ("--model own_networks:small --input 2x5x8x8", "does not run on --input 2x5x8x8: "),
        ("--model squeezenet1_1 --input 2x3x4x4", "does not run on --input 2x3x4x4: "),
        ("--model resnet18 --input 0x3x8x8", "sizes above 0, such as 32x3x224x224, got '0x3x8x8'"),
        ("--train", "--train needs --model"),
        ("layers --model resnet18", "--model takes no suite"),
        ("--model resnet18 --compile --no-compile", "contradict"),
    ],
)
def test_a_mistake_gets_one_sentence(no_gpu_needed, capsys, arguments, message):
    assert main(["bench", *arguments.split()]) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("error: ") and message in last


def test_a_name_is_torchvisions_first_and_downloads_nothing(monkeypatch):
    monkeypatch.delattr(torch.hub, "download_url_to_file")
    for name, library in (
        ("resnet18", "torchvision"),
        ("timm/resnet18", "timm"),
        ("lraspp_mobilenet_v3_large", "torchvision"),
    ):
        model, x = named_models.load(name, (2, 3, 32, 32))
        assert type(model).__module__.startswith(library) and x.shape == (2, 3, 32, 32)


@torch.no_grad()
def test_no_branch_of_a_named_model_is_silent():
    model, x = named_models.load("test_resnet", None, batch=2)
    assert x.shape == (2, *model.pretrained_cfg["input_size"])
    before = model(x)
    model.layer1[0].conv1.weight.data.neg_()
    assert contest.error_of(model(x), before) > 1e-3


def test_kernels_are_summed_by_name_and_counted_once(no_gpu_needed):
    assert profiles.longest_kernels(None, 2) == [
        {"kernel": "fusedconv::conv", "launches": 2, "us": 60, "%": 75},
        {"kernel": "at::native::softmax", "launches": 1, "us": 20, "%": 25},
    ]


def test_the_sweep_names_sixty_models_that_timm_has():
    assert len(set(sweep.ARCHITECTURES) & set(timm.list_models())) == 60


def test_a_row_of_the_training_suites(no_gpu_needed, tmp_path):
    model, x = named_models.load("test_resnet", (4, 3, 32, 32))
    turn = Turn(str(tmp_path / "lock"))
    row = training.measure(model.train(), x, training._regression_step, False, turn)
    assert (row["eager / ours"], row["ours / own replay"], row["plans"]) == (4, 1, 1)
    assert 0 < row["ours error"] <= 1.5 * row["eager error"] and FAILURE not in row


def test_a_row_of_the_sweep_needs_no_cuda_graph(no_gpu_needed, monkeypatch, tmp_path):
    monkeypatch.delattr(harness, "replay_times")
    model, x = named_models.load("test_resnet", (2, 3, 64, 64))
    row = sweep.measure(model, x.half(), Turn(str(tmp_path / "lock")))
    assert (row["eager / ours"], row["% in PyTorch"], row["plans"]) == (4, 25, 1)
    assert 0 < row["ours error"] <= 1.5 * row["eager error"] and FAILURE not in row
