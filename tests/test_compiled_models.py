"""Fused and frozen models under torch.compile."""

import copy

import pytest
import torch

from fusedconv import freeze, fuse
from tests import test_freeze_models as freeze_models
from tests import test_freeze_patterns as freeze_patterns
from tests.helpers import DOUBLE, assert_close, noise
from tests.models import assert_same_outputs, having, image
from tests.test_blocks import NORMS, functions_behind, stage
from tests.test_fuse import (
    REMOVALS,
    assert_optional_tensor_may_go,
    assert_same_step,
    twins,
    two_blocks,
    with_optional_tensor,
)


def compiled(model, backend="aot_eager", **options):
    """Compiles the model in place, and returns the list that each graph's operators will go to."""
    graphs = []

    def record(graph, examples):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return torch._dynamo.lookup_backend(backend)(graph, examples)

    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend=record, fullgraph=True, **options)
    return graphs


def wrapped(model):
    return torch.nn.Sequential(model)


@pytest.mark.parametrize("norm", NORMS)
def test_a_fused_model_trains_at_any_size_and_in_either_mode(device, norm):
    fused, plain = map(wrapped, twins(stage(NORMS[norm]), device))
    graphs = compiled(fused, dynamic=True)
    for mode, size in ((True, 9), (False, 9), (True, 11), (False, 13)):
        x = noise(3, 4, size, 14, device=device)
        with torch.compiler.set_stance("default" if size == 9 else "fail_on_recompile"):
            assert_same_step(fused.train(mode), plain.train(mode), x)
    assert {sum("conv2d" in name for name in graph) for graph in graphs} == {11}


def test_our_backend_trains_a_plain_model(device):
    plain = two_blocks().to(device, DOUBLE)
    ours = wrapped(copy.deepcopy(plain))
    compiled(ours, "fusedconv")
    for _ in range(4):
        assert_same_step(ours, wrapped(plain), image(device))
    assert functions_behind(ours(image(device).double())).count("_SegmentBackward") == 1


@pytest.mark.parametrize("rewrite", [fuse, freeze])
def test_a_models_own_forward_may_be_replaced_by_its_compiled_one(rewrite):
    model = two_blocks().eval()
    network = rewrite(copy.deepcopy(model))
    graphs = compiled(network, "eager")
    assert_same_outputs(network, model, image("cpu"))
    assert [sum("conv2d" in name for name in graph) for graph in graphs] == [4]


@pytest.mark.parametrize("change", sorted(freeze_models.CHANGES))
def test_the_next_call_follows_a_change(change):
    model = two_blocks()
    frozen, x = wrapped(freeze(model)), image("cpu")
    compiled(frozen, "eager")
    assert_same_outputs(frozen, model, x)
    with torch.no_grad():
        for changed in (frozen[0], model):
            freeze_models.CHANGES[change](changed)
    assert_same_outputs(frozen, model, x)


@pytest.mark.parametrize("addition", freeze_patterns.ADDITIONS)
def test_the_next_call_finds_a_new_optional_attribute(addition):
    model = having(freeze_patterns.has_optional_parts, calls_extra=False)
    frozen, x = wrapped(freeze(model)), image("cpu")
    compiled(frozen, "eager")
    assert_same_outputs(frozen, model, x)
    for changed in (frozen[0], model):
        freeze_patterns.ADDITIONS[addition](changed)
    assert_same_outputs(frozen, model, x)


@pytest.mark.parametrize("removal", REMOVALS)
def test_the_next_step_does_without_a_removed_tensor(removal):
    fused, plain = map(wrapped, twins(with_optional_tensor("parameter"), "cpu"))
    compiled(fused, "eager")
    assert_optional_tensor_may_go(fused, plain, removal, image("cpu"))


@pytest.mark.parametrize(
    "forward",
    [
        freeze_patterns.conv_output_used_twice,
        freeze_patterns.norm_output_returned_too,
        freeze_patterns.add_in_place_on_a_shared_value,
        freeze_patterns.both_summands_are_convolutions,
        freeze_patterns.residual_is_broadcast,
        freeze_patterns.residual_is_a_number,
        freeze_patterns.branches_on_training,
        freeze_models.views_traceably,
        freeze_models.views_untraceably,
    ],
)
def test_unusual_forwards(forward):
    fused, plain = map(wrapped, twins(having(forward, body=two_blocks()), "cpu"))
    compiled(fused, "eager")
    for mode in (True, False):
        assert_same_step(fused.train(mode), plain.train(mode), image("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("rewrite", [fuse, lambda model: freeze(model, torch.float16)])
def test_with_inductor_under_autocast(rewrite):
    model, x = two_blocks().cuda().eval(), image("cuda")
    network = wrapped(rewrite(copy.deepcopy(model)))
    compiled(network, "inductor")
    with torch.autocast("cuda", torch.float16):
        y = network(x)
    assert_close(y, model.to(DOUBLE)(x.double()), torch.float16, slack=3)
