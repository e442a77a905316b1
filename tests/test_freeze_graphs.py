"""Frozen models, their memory, and CUDA graphs."""

import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedconv import explain, freeze
from fusedconv.backends.cuda import native
from fusedconv.runtime.planner import MOST_PLANS
from tests.helpers import HALF, assert_close, noise
from tests.models import Block, assert_same_outputs, check, having, image, plans_of
from tests.test_freeze_patterns import (
    add_in_place_on_the_input,
    branches_on_an_option,
    branches_on_data,
    counts,
)
from tests.test_freeze_weights import Net, agree, warmed


def two_blocks():
    return nn.Sequential(Block(), Block())


def graph_launches(call):
    graphs, launched = native.kernels[0].CudaGraph, []
    replay = graphs.replay
    with mock.patch.object(graphs, "replay", lambda *given: launched.append(replay(*given))):
        call()
    return len(launched)


def test_a_bounded_number_of_sizes_is_kept_and_no_output_is_overwritten(device):
    model = two_blocks().to(device).eval()
    frozen, sizes = freeze(model), range(4, MOST_PLANS + 8)
    inputs = [noise(1, 8, 6, size, device=device) for size in (*sizes, 4) for _ in range(3)]
    outputs = [frozen(x) for x in inputs]
    assert len(plans_of(frozen)) == MOST_PLANS
    for x, y in zip(inputs, outputs, strict=True):
        assert_close(y, model(x), slack=4)


def test_other_arguments_select_other_plans(device):
    model = having(branches_on_an_option)
    frozen, x = check(model, device), image(device)
    for _ in range(3):
        assert_same_outputs(frozen, model, x, flip=True)
        assert_same_outputs(frozen, model, x, extra=-x)
    assert len(plans_of(frozen)) == 3


def test_an_argument_that_is_new_on_each_call_is_soon_left_to_python():
    model = having(lambda self, x, step: self.first(x) + step).eval()
    frozen, x = freeze(model), image("cpu")
    for step in range(60):
        agree(frozen, model, x, step, calls=1)
    assert len(plans_of(frozen)) < 20 and "other values" in explain(frozen).in_python[""]


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs, launches", [(None, 1), (True, 1), (False, 0)])
@pytest.mark.parametrize("make", [two_blocks, Net])
def test_a_warm_call_is_one_graph_launch(make, cuda_graphs, launches):
    frozen, _, x = warmed(make(), "cuda", cuda_graphs=cuda_graphs)
    assert graph_launches(lambda: frozen(x)) == launches


@pytest.mark.gpu
@pytest.mark.parametrize("forward", [branches_on_data, add_in_place_on_the_input, counts])
def test_code_that_cannot_be_recorded_runs_in_python_and_harms_nothing(forward):
    model = having(forward, calls=[])
    frozen = check(model, "cuda")
    for sign in (1, -1):
        assert_same_outputs(frozen, model, sign * image("cuda").abs())
    assert "" in explain(frozen).in_python
    assert len(frozen.calls) == (5 if forward is counts else 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "between, reason",
    [
        (lambda y: y.cpu().sin().cuda(), "more than one device"),
        (lambda y: y + torch.linalg.pinv(y[0, 0]).sum(), "capture failed"),
    ],
)
def test_a_plan_that_cannot_be_captured_runs_step_by_step_and_harms_nothing(between, reason):
    model = having(lambda self, x: self.second(between(self.first(self.first(x)))))
    frozen, x = freeze(model.cuda().eval()), image("cuda")
    for _ in range(4):
        assert_close(frozen(x), model(x), slack=200)
    assert reason in str(explain(frozen))
    assert torch.randn(1000, device="cuda").std() > 0.5
    frozen, _, x = warmed(two_blocks(), "cuda")
    assert graph_launches(lambda: frozen(x)) == 1


@pytest.mark.gpu
def test_nothing_is_captured_without_the_caching_allocator(monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    frozen, _, x = warmed(two_blocks(), "cuda")
    assert graph_launches(lambda: frozen(x)) == 0
    assert "PYTORCH_NO_CUDA_MEMORY_CACHING" in str(explain(frozen))


@pytest.mark.gpu
@pytest.mark.parametrize("make", [two_blocks, Net])
def test_replays_on_two_streams_do_not_mix(make):
    model = make()
    frozen, inputs = check(model, "cuda"), [image("cuda") for _ in range(12)]
    streams, outputs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for index, x in enumerate(inputs):
        with torch.cuda.stream(streams[index % 2]):
            torch.cuda._sleep(1_000_000)
            outputs.append(frozen(x))
    torch.cuda.synchronize()
    assert_close(torch.cat(outputs), model.eval()(torch.cat(inputs)), slack=4)


@pytest.mark.gpu
@pytest.mark.parametrize("calls_before", [0, 1, 4])
def test_the_caller_may_capture_it(calls_before):
    model, x = two_blocks().cuda().eval(), noise(3, 8, 5, 9 + calls_before, device="cuda")
    frozen, graph = freeze(model), torch.cuda.CUDAGraph()
    for _ in range(calls_before):
        frozen(x)
    with torch.cuda.graph(graph):
        y = frozen(x)
    for call_between in (False, True):
        for network in (model, frozen):
            network[0].conv.weight.data.mul_(-1)
        if call_between:
            agree(frozen.cuda(), model, noise(3, 8, 20, 20, device="cuda"))
        x.normal_()
        graph.replay()
        assert_close(y, model(x), slack=4)


@pytest.mark.gpu
def test_smaller_sizes_share_the_memory_of_a_larger_one():
    frozen = freeze(two_blocks().cuda(), HALF)

    def held_after(*sizes):
        for size in sizes:
            for _ in range(3):
                frozen(torch.ones(8, 8, size, size, device="cuda"))
        gc.collect()
        return torch.cuda.memory_allocated()

    assert held_after(128) == held_after(120, 124, 126)


def test_the_part_before_an_obstacle_leaves_nothing_in_the_models_memory(device):
    def forward(self, x):
        y = self.second(self.first(x))
        if self.gain is None:  # As a detector makes its anchors on the first call.
            self.gain = y.abs().max().item()
        return self.gain * y

    frozen, x = freeze(having(forward, gain=None).to(device), HALF), image(device)
    first = frozen(x)
    assert "only the part before an obstacle" in str(explain(frozen))
    workspace = vars(frozen).options.workspaces.current(x.device)
    assert not workspace.bindings and not workspace.folded and len(workspace.arena(0)) == 0
    assert_close(frozen(x), first, slack=4)
    assert len(workspace.bindings) == len(plans_of(frozen)) == 1


@pytest.mark.gpu
def test_a_model_that_is_moved_off_the_gpu_keeps_nothing_there():
    def held_after_a_visit():
        frozen = freeze(having(lambda self, x: F.relu(self.second(self.first(x)) + x)).cuda(), HALF)
        for _ in range(3):
            frozen(image("cuda"))
        frozen.cpu()
        gc.collect()
        return torch.cuda.memory_allocated(), frozen

    first, second = held_after_a_visit(), held_after_a_visit()
    assert first[0] == second[0]
