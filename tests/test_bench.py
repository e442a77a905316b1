"""The benchmark's own logic. Nothing here needs a GPU or depends on a time."""

import fcntl
import json
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from functorch.compile import make_boxed_func

from fusedconv.cli import bench
from fusedconv.cli.bench import (
    charts,
    contest,
    convolutions,
    harness,
    networks,
    processes,
    startup,
    training,
    zoo,
)
from fusedconv.cli.bench.harness import FAILURE, OURS
from fusedconv.cli.errors import CommandError
from fusedconv.cli.main import main


def is_taken(path):
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_a_deep_random_network_is_neither_chaotic_nor_deaf():
    model, x = zoo.build("MobileNetV3-Large", batch=2, side=64)
    assert x.shape == (2, 3, 64, 64) and x.is_contiguous(memory_format=torch.channels_last)
    assert not any(module.training for module in model.modules())
    y = model(x)
    assert contest.error_of(model(x.half().float()), y) < 2e-3
    assert contest.error_of(model(torch.randn_like(x)), y) > 0.05


def test_the_depthwise_suite_has_each_large_layer_once():
    layers = [(x.channels, x.kernel, x.stride, x.size) for x in convolutions.depthwise_layers()]
    assert len(set(layers)) == len(layers)
    assert {(32, 3, 1, 112), (144, 5, 2, 56), (1152, 5, 1, 7), (72, 5, 2, 56)} <= set(layers)
    assert (200, 3, 1, 14) in layers and (184, 3, 1, 14) not in layers  # 20.1 and 18.5 MB.


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "segmentation_models_pytorch", None)
    with pytest.raises(CommandError, match=r"needs segmentation_models_pytorch.*\[bench\]"):
        zoo.build("U-Net")


def test_a_large_output_does_not_hide_a_wrong_small_one():
    boxes, scores, labels = torch.full((5, 4), 600.0), torch.ones(5, 2), torch.arange(5)
    expected = boxes[:2].double(), {"scores": scores[:2].double(), "labels": labels[:2]}
    assert contest.error_of((boxes, {"scores": scores, "labels": labels}), expected) == 0
    scores[-1] = 0
    assert contest.error_of((boxes, {"scores": scores, "labels": labels}), expected) > 0.4


@pytest.mark.parametrize(
    "ours, eager, culprit",
    [(1.4e-3, 1e-3, ""), (1.6e-3, 1e-3, OURS), (float("nan"), 1e-3, OURS), (1e-3, 0.5, "eager")],
)
def test_errors_are_judged(ours, eager, culprit):
    failure = contest.verdict({OURS: ours, "eager": eager}).get(FAILURE, "")
    assert failure.partition("'")[0] == culprit


def test_a_process_gets_its_arguments_and_environment():
    assert processes.call(os.getenv, "BENCH_TEST", BENCH_TEST="here") == "here"


@pytest.mark.parametrize(
    "function, argument, message", [(json.loads, "{", "JSONDecodeError"), (os._exit, 3, "status 3")]
)
def test_a_process_that_fails_says_how(function, argument, message):
    with pytest.raises(CommandError, match=message):
        processes.call(function, argument)


def test_the_turn_is_free_while_inductor_compiles_and_taken_when_its_code_runs(
    tmp_path, monkeypatch
):
    lock, seen = str(tmp_path / "lock"), []

    def one_graph(graph, *arguments, **options):
        seen.append(is_taken(lock))
        return make_boxed_func(lambda *inputs: seen.append(is_taken(lock)) or graph(*inputs))

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx_inner", one_graph)
    turn, x = processes.Turn(lock), torch.zeros(2, requires_grad=True)
    turn.take()
    contest.compiled_out_of_turn(lambda x: x.sin(), turn)(x).sum().backward()
    assert seen == [False, True] * 2 and x.grad.tolist() == [1, 1]


def test_a_failed_network_fails_the_run_and_loses_no_figures(tmp_path, monkeypatch, capsys):
    def call(function, name, batch, with_compile, lock, **environment):
        assert not with_compile and not os.listdir(environment["FUSEDCONV_CACHE_DIR"])
        if name == "U-Net":
            raise CommandError("it crashed")
        return {"plans": 2, "reasons": {"head": "it prints"}}

    def fake_bench(only, with_compile):
        ceilings = {"bytes_per_second": 1e12, "flops_per_second": 1e12}
        return SimpleNamespace(wants=lambda case: only in case, with_compile=False, **ceilings)

    monkeypatch.setattr(processes, "call", call)
    monkeypatch.setattr(bench, "Bench", fake_bench)
    monkeypatch.setattr(bench.info, "describe", dict)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    monkeypatch.setenv("FUSEDCONV_STRICT", "0")  # The benchmark sets it, and this undoes that.
    path = tmp_path / "figures.json"
    assert main(["bench", "networks", "--only", "U-Net", "--no-compile", "--json", str(path)]) == 1
    printed = capsys.readouterr()
    assert "3-D U-Net batch 1" in printed.out and "head stayed in Python: it prints" in printed.err
    assert printed.err.endswith("error: U-Net batch 16: it crashed\n")
    assert len(json.loads(path.read_text())["suites"]["networks"]) == 2


def test_every_network_has_a_case():
    cases = *networks.CASES, *training.NETWORKS
    assert {name for name, _ in cases} == zoo.NETWORKS.keys()


def test_a_graphs_private_pool_is_counted_once(monkeypatch):
    segments = [
        {"segment_pool_id": (0, 0), "total_size": 1000, "allocated_size": 100},
        {"segment_pool_id": (0, 1), "total_size": 50, "allocated_size": 20},
    ]
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: segments)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 120)
    assert harness._held_bytes() == 150


def test_no_image_size_comes_twice():
    assert len(set(startup.distinct_sizes(2000))) == 2000


def test_the_chart_shows_ours_from_python(tmp_path):
    rows = [
        {"case": "a model: graph replay, us", OURS: 1000.0, "eager": 3000.0},
        {"case": "a model: from Python, us", OURS: 1230.0, "eager": 5000.0},
    ]
    charts.draw({"models": rows}, "a GPU", tmp_path)
    chart = (tmp_path / "inference.svg").read_text()
    assert "fusedconv from Python" in chart and "1.23 ms" in chart


def test_the_chart_of_all_networks_shows_a_loss_too(tmp_path):
    models = [
        {"case": "a ResNet: graph replay, us", OURS: 900.0, "compile": 2500.0, "eager": 3000.0},
        {"case": "a ResNet: from Python, us", OURS: 1000.0, "compile": 9000.0, "eager": 5000.0},
    ]
    others = [{"case": "a decoder", "lead": 0.83}, {"case": "a broken one", FAILURE: "why"}]
    charts.draw({"models": models, "networks": others}, "a GPU", tmp_path)
    chart = (tmp_path / "networks.svg").read_text()
    assert all(text in chart for text in ("a ResNet", "2.50", "a decoder", "0.83"))
