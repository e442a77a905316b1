"""Frozen models and CUDA graphs."""

import pytest
import torch
from fusedconv.rewrite.graphs import MOST_SHAPES

from fusedconv import freeze
from fusedconv.rewrite.runtime import plan_of
from tests.helpers import assert_close, noise
from tests.models import Block, assert_same_outputs, check, having, image
from tests.test_freeze_patterns import (
    add_in_place_on_the_input,
    branches_on_an_option,
    branches_on_data,
    counts,
)

pytestmark = pytest.mark.gpu


def test_a_bounded_number_of_shapes_is_captured_and_no_output_is_overwritten():
    model = Block().cuda().eval()
    frozen = freeze(model, cuda_graphs=True)
    inputs = [noise(1, 8, 6, 4 + i % (MOST_SHAPES + 2), device="cuda") for i in range(30)]
    outputs = [frozen(x) for x in inputs]
    assert len(plan_of(frozen).graphs) == MOST_SHAPES
    for x, y in zip(inputs, outputs, strict=True):
        assert_close(y, model(x), slack=4)


def test_other_arguments_select_other_graphs():
    model = having(branches_on_an_option)
    frozen, x = check(model, "cuda", cuda_graphs=True), image("cuda")
    for _ in range(2):
        assert_same_outputs(frozen, model, x, flip=True)
        assert_same_outputs(frozen, model, x, extra=-x)
    assert len(plan_of(frozen).graphs) == 3


@pytest.mark.parametrize("forward", [branches_on_data, add_in_place_on_the_input, counts])
def test_code_that_cannot_be_captured_runs_uncaptured_and_harms_nothing(forward):
    model = having(forward, calls=[])
    frozen = check(model, "cuda", cuda_graphs=True)
    for sign in (1, -1):
        assert_same_outputs(frozen, model, sign * image("cuda").abs())
    assert len(plan_of(frozen).graphs) == 0
    assert len(frozen.calls) == (4 if forward is counts else 0)
    assert torch.randn(1000, device="cuda").std() > 0.5
    assert len(plan_of(check(Block(), "cuda", cuda_graphs=True)).graphs) == 1


def test_replays_on_two_streams_do_not_mix():
    model = Block()
    frozen, inputs = check(model, "cuda", cuda_graphs=True), [image("cuda") for _ in range(6)]
    streams, outputs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for index, x in enumerate(inputs):
        with torch.cuda.stream(streams[index % 2]):
            torch.cuda._sleep(1_000_000)
            outputs.append(frozen(x))
    torch.cuda.synchronize()
    assert_close(torch.cat(outputs), model.eval()(torch.cat(inputs)), slack=4)


@pytest.mark.parametrize("warmed_up", [True, False])
def test_the_caller_may_capture_it(warmed_up):
    model, x = Block().cuda().eval(), noise(3, 8, 5, 9 + warmed_up, device="cuda")
    frozen, graph = freeze(model), torch.cuda.CUDAGraph()
    if warmed_up:
        frozen(x)
    with torch.cuda.graph(graph):
        y = frozen(x)
    for network in (model, frozen):
        network.conv.weight.detach().mul_(-1)
    assert_close(frozen(x), model(x), slack=4)
    x.normal_()
    graph.replay()
    assert_close(y, model(x), slack=4)
