"""What a frozen model keeps of the original, and how it follows later changes."""

import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusedconv import explain, freeze
from fusedconv.graph.ops import Conv
from tests.helpers import (
    BFLOAT,
    HALF,
    LAYOUTS,
    NCHW,
    NHWC,
    assert_close,
    assert_same_gradients,
    jit_trace,
)
from tests.models import Block, assert_same_outputs, check, having, image, plans_of


def two_blocks():
    return nn.Sequential(Block(), Block())


def test_the_argument_is_untouched_and_the_copy_looks_like_it(device):
    model = two_blocks().to(device)
    model.note = "kept"
    before = copy.deepcopy(model.state_dict())
    frozen = check(model, device, fused=4)
    assert model.training and all(p.requires_grad for p in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())
    assert (type(frozen), frozen.note, frozen.training) == (nn.Sequential, "kept", False)
    assert repr(frozen) == repr(model)
    for state in (
        model.state_dict(),
        safetensors.torch.load(safetensors.torch.save(frozen.state_dict())),
    ):
        torch.testing.assert_close(state, before, rtol=0, atol=0, check_device=False)
    x = image(device)
    assert_close(frozen[0].first(x), model.eval()[0].first(x), slack=4)


@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_dtype_means_autocast(device, dtype, layout):
    model, x = two_blocks().to(device).eval(), image(device, layout=layout)
    y = freeze(model, dtype)(x)
    assert y.dtype == dtype and y.is_contiguous(memory_format=layout)
    assert_close(y, model(x), slack=2)


def saved_and_loaded(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded, freeze])
@pytest.mark.parametrize("cuda_graphs", [False, None])
def test_a_copy_is_fused_and_has_its_own_weights(device, clone, cuda_graphs):
    model = two_blocks()
    frozen = check(model, device, cuda_graphs=cuda_graphs)
    twin = clone(frozen)
    frozen[0].conv.weight.zero_()
    assert_same_outputs(twin, model, image(device))
    assert explain(twin).fused == 4


def test_a_pickle_holds_only_settings_under_fixed_names():
    frozen = freeze(Block(), BFLOAT)
    frozen(image("cpu"))
    stored = pickle.dumps(frozen, protocol=0).decode("latin1").split("\n")
    names = {
        (line.rpartition("cfusedconv")[2], stored[i + 1])
        for i, line in enumerate(stored)
        if "cfusedconv" in line
    }
    assert names == {
        (".runtime.methods", "restore"),
        (".runtime.workspace", "Options"),
        (".runtime.workspace", "Workspaces"),
    }


CHANGES = {
    "child replaced": lambda m: setattr(m[0], "relu", nn.Tanh()),
    "child appended": lambda m: m.append(nn.Sigmoid()),
    "attribute changed": lambda m: setattr(m[1].norm, "eps", 0.5),
    "geometry changed": lambda m: vars(m[0].conv).update(padding=(2, 2), dilation=(2, 2)),
    "bias removed": lambda m: setattr(m[0].conv, "bias", None),
    "weight changed in place": lambda m: m[1].conv2.weight.mul_(-2),
    "weight's data replaced": lambda m: setattr(m[1].conv.weight, "data", m[1].conv.weight * 3),
    "state loaded": lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}),
    "forward replaced": lambda m: setattr(m[0].norm, "forward", torch.sin),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("cuda_graphs", [False, None])
def test_the_next_call_follows_a_change(device, change, cuda_graphs):
    model = two_blocks()
    frozen = check(model, device, cuda_graphs=cuda_graphs)
    with torch.no_grad():
        CHANGES[change](model), CHANGES[change](frozen)
    for _ in range(2):
        assert_same_outputs(frozen, model, image(device))


def test_a_new_weight_is_noticed_even_if_the_old_ones_memory_was_freed_first(device):
    model = two_blocks()
    frozen, x = check(model, device), image(device)
    for factor in range(10):
        frozen[0].conv.weight = None
        frozen[0].conv.weight = nn.Parameter(model[0].conv.weight * factor, requires_grad=False)
        expected = torch.func.functional_call(model.eval(), dict(frozen.named_parameters()), x)
        assert_close(frozen(x), expected, slack=4)


def test_an_attribute_that_changes_on_every_call_is_followed(device):
    model = having(lambda self, x: self.first(x) * self.factors[0], factors=[1])
    frozen, x = check(model, device), image(device)
    for factor in range(40):
        model.factors[0] = frozen.factors[0] = factor
        assert_same_outputs(frozen, model, x)


def test_moving_casting_and_training_afterwards(device):
    model = two_blocks()
    frozen = check(model, "cpu")
    with torch.inference_mode():
        assert_same_outputs(frozen.to(device), copy.deepcopy(model).to(device), image(device))
    model.to(device)
    frozen = freeze(model).double()
    x = image(device).double()
    assert_close(frozen(x), model.double().eval()(x))
    assert_close(frozen.train()(x), model.train()(x))


def test_gradients_reach_the_input_and_unfrozen_weights(device):
    model, x = two_blocks().to(device).eval(), image(device, grad=True)
    frozen = freeze(model)
    with torch.inference_mode():
        frozen(x.detach())
    assert_same_gradients(frozen(x), model(x).double(), [x], slack=4)
    frozen.requires_grad_()(x).sum().backward()
    assert all(parameter.grad is not None for parameter in frozen.parameters())


class Recorder:
    def __init__(self):
        self.seen = []

    def __call__(self, module, inputs, output):
        self.seen.append(output.view(len(output), -1).clone())


@pytest.mark.parametrize("name", ["", "1", "1.conv", "1.norm2", "0.relu"])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("cuda_graphs", [False, None])
def test_a_hook_fires_with_the_real_tensor_and_may_view_it(device, name, when, cuda_graphs):
    model, x, ours, theirs = two_blocks().to(device).eval(), image(device), Recorder(), Recorder()
    if when == "before":
        with model.get_submodule(name).register_forward_hook(ours):
            frozen = freeze(model, cuda_graphs=cuda_graphs)
    else:
        frozen = check(model, device, cuda_graphs=cuda_graphs)
        frozen.get_submodule(name).register_forward_hook(ours)
    model.get_submodule(name).register_forward_hook(theirs)
    for _ in range(2):
        assert_close(frozen(x), model(x), slack=4)
    assert len(ours.seen) == len(theirs.seen) > 0
    for mine, right in zip(ours.seen, theirs.seen, strict=True):
        assert_close(mine, right, slack=4)
    other_block = "1." if name == "0.relu" else "0."
    assert all("batch norm" in r.pattern for r in explain(frozen).layers if other_block in r.name)


def test_a_global_hook_sees_every_layer(device):
    model, ours, theirs = two_blocks(), Recorder(), Recorder()
    for network, recorder in ((check(model, device), ours), (model, theirs)):
        with nn.modules.module.register_module_forward_hook(recorder):
            network(image(device))
    assert len(ours.seen) == len(theirs.seen)


def flatten_by_view(x):
    return x.view(len(x), -1)


def views_traceably(self, x):
    x = self.body(x)
    return x.view(x.size(0), -1)


def views_untraceably(self, x):
    x = self.body(x)
    return x.view(2, -1) if x.dim() == 4 else x


def views_in_a_helper(self, x):
    return flatten_by_view(self.body(x))


def writes_through_a_view(self, x):
    x = self.body(x)
    self.relu(x.view(2, -1).add_(-1))
    return x


def counts_on_channels_last(self, x):
    return (
        self.body(x.contiguous(memory_format=torch.channels_last)).permute(0, 2, 3, 1).view(2, -1)
    )


@pytest.mark.parametrize(
    "forward",
    [
        views_traceably,
        views_untraceably,
        views_in_a_helper,
        writes_through_a_view,
        counts_on_channels_last,
    ],
)
def test_view_works_on_a_feature_map(device, forward):
    check(nn.Sequential(Block(), having(forward, body=two_blocks())), device)


def test_channels_last_false_keeps_a_deeply_hidden_view_working(device):
    model = having(
        lambda self, x: self.hidden[0](self.body(x)), body=two_blocks(), hidden=[flatten_by_view]
    )
    check(model, device, channels_last=False)


def test_a_checkpoint_recomputes_in_the_layout_that_it_first_saw(device):
    body = nn.Sequential(nn.Conv2d(8, 8, 3), nn.LeakyReLU())
    model = having(
        lambda self, x: self.second(checkpoint(self.body, x, use_reentrant=False)), body=body
    )
    x = image(device, grad=True)
    assert_same_gradients(freeze(model.to(device))(x), model.eval()(x).double(), [x], slack=4)


@pytest.mark.parametrize("channels_last, layout", [(True, NHWC), (False, NCHW)])
def test_feature_maps_between_layers_are_channels_last(device, channels_last, layout):
    (plan,) = plans_of(check(two_blocks(), device, channels_last=channels_last))
    maps = [node.result.spec for node in plan.executable.graph.nodes if type(node.op) is Conv]
    assert [spec.strides for spec in maps] == [image("cpu", layout=layout).stride()] * 4


@pytest.mark.parametrize("weights", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_caller_gets_the_layout_it_got_before(device, layout, weights):
    model = having(lambda self, x: (self.second(self.first(x)), F.relu(x))).to(
        memory_format=weights
    )
    check(model, device, image(device, layout=layout))


@pytest.mark.parametrize("cuda_graphs", [False, None])
def test_eight_threads_share_a_model_from_its_first_call(device, cuda_graphs):
    model = two_blocks().to(device).eval()
    frozen, barrier = freeze(model, cuda_graphs=cuda_graphs), threading.Barrier(8)
    inputs = [image(device)[: 1 + i % 2] for i in range(8)]

    def work(x):
        barrier.wait(60)
        return [frozen(x) for _ in range(10)]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, inputs, timeout=120))
    for x, outputs in zip(inputs, results, strict=True):
        assert_close(torch.stack(outputs), model(x).expand(10, *x.shape), slack=4)


def test_a_data_parallel_replica_uses_its_own_weights():
    frozen = freeze(nn.Conv2d(8, 8, 1), BFLOAT)
    replica = frozen._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros_like(frozen.weight), torch.ones(8)
    y = replica(image("cpu"))
    assert y.dtype == BFLOAT and y.eq(1).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: jit_trace(model, x),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
    ],
    ids=["jit", "export", "compile"],
)
def test_pytorchs_tracers_take_a_frozen_model(device, convert):
    model = two_blocks()
    assert_same_outputs(convert(check(model, device), image(device)), model, image(device))


def test_explain_of_a_plain_model_says_what_would_be_fused(device, tuning):
    model = nn.Sequential(Block(), nn.Conv2d(8, 8, 1, bias=False)).to(device)
    report = explain(model)
    assert (report.total, report.fused, list(report.skipped)) == (3, 2, ["1"])
    assert model.training
    table = str(explain(check(model, device))).splitlines()
    assert "conv + batch norm + add + relu" in table[2] and "not fused" in table[3]
    assert table[1].endswith(" us" if device == "cuda" else "plain PyTorch")
    assert table[-1] == "2 of 3 convolutions fused"
