"""Frozen models among other libraries' habits, and every way into them."""

import copy
import dataclasses
import inspect
import types

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import tv_tensors
from torchvision.models.feature_extraction import create_feature_extractor

from fusedconv import explain, freeze, unfuse
from tests.helpers import (
    BFLOAT,
    FLOAT,
    HALF,
    assert_close,
    assert_same_gradients,
    jit_script,
    noise,
    relative_error,
    run_python,
)
from tests.models import Block, Parts, having, image, with_random_norms
from tests.test_freeze_weights import agree, assert_follows, warmed


def stack(channels=8):
    layers = nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()
    return with_random_norms(nn.Sequential(*layers))


def runs_a_batch_norm(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return any("batch_norm" in event.name for event in profile.events())


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = stack(), Block()

    def encode(self, x):
        return self.encoder(x)

    def decode(self, z, gain=1):
        return self.decoder(z) * gain

    def forward(self, x):
        return self.decode(self.encode(x))

    def sample(self):
        return self.decoder(torch.ones_like(self.decoder.conv.weight))


@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
def test_other_methods_are_fused_and_in_the_models_dtype(device, dtype):
    model, z = Autoencoder().to(device).eval(), image(device).to(dtype)
    frozen, expected = freeze(model, dtype), model.decode(z.float())
    for _ in range(4):
        for y in (frozen.decode(z), frozen.decode(z.float()), -frozen.decode(z=z, gain=-1)):
            assert y.dtype == dtype and y.is_contiguous()
            assert_close(y, expected, slack=2)
        assert_close(frozen.encode(z), model.encode(z.float()), slack=2)
        assert_close(frozen(z), model(z.float()), slack=2)
    frozen.decode(z)
    report = explain(frozen)
    assert len(report.plans) == 1 and not report.in_python
    assert all("batch norm" in row.pattern for row in report.layers if "decoder" in row.name)


def test_children_and_methods_without_a_tensor_do_not_apply_the_dtype():
    model, x = Autoencoder().eval(), image("cpu")
    frozen = freeze(model, BFLOAT)
    for _ in range(3):
        assert frozen(x).dtype == BFLOAT
        assert frozen.decoder(x).dtype == frozen.sample().dtype == FLOAT


def test_other_methods_follow_changes(device):
    frozen, model, z = warmed(Autoencoder(), device)
    agree(frozen.decode, model.decode, z)
    for network in (frozen, model):
        network.decoder.conv.weight.data.neg_()
    agree(frozen.decode, model.decode, z)
    agree(frozen.decode, model.decode, z, gain=3)
    frozen.decoder.relu = model.decoder.relu = nn.Tanh()
    agree(frozen.decode, model.decode, z, gain=3)


def test_timms_forward_features():
    model = timm.create_model("resnet10t", channels=(8, 8, 16, 16), stem_width=8).eval()
    frozen, x = freeze(with_random_norms(model), BFLOAT), noise(1, 3, 32, 32)
    for _ in range(3):
        features = frozen.forward_features(x)
        assert features.dtype == BFLOAT
        assert_close(features, model.forward_features(x), slack=2)
    report = explain(frozen)
    assert report.fused == report.total and len(report.plans) == 1
    assert frozen.forward_head(features).dtype == BFLOAT


@pytest.mark.parametrize(
    "hold", [lambda y: [y], lambda y: {"a": (y,)}, lambda y: types.SimpleNamespace(maps=[y])]
)
def test_a_model_that_holds_computed_tensors_can_be_frozen(hold):
    model = stack()
    model[1].maps = hold(model(image("cpu")))
    frozen, _, _ = warmed(model, "cpu")
    assert type(frozen[1].maps) is type(model[1].maps)


def pad_around_x(self, x, weight, bias):
    x = F.pad(F.pad(x, (1, 1, 0, 0), "circular"), (0, 0, 1, 1))
    return F.conv2d(x, weight, bias, self.stride, 0, self.dilation, self.groups)


@pytest.mark.parametrize("calls_before", [0, 4])
@pytest.mark.parametrize("owner", ["instance", "class"])
def test_a_replaced_conv_forward_is_used(device, monkeypatch, owner, calls_before):
    model = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1, bias=False), nn.ReLU()).to(device)
    nn.init.ones_(model[0].weight)
    frozen, x = freeze(model), torch.ones(1, 1, 3, 3, device=device)
    for _ in range(calls_before):
        assert frozen(x)[0, 0, 1].round().tolist() == [6, 9, 6]
    if owner == "class":
        monkeypatch.setattr(nn.Conv2d, "_conv_forward", pad_around_x)
    else:
        frozen[0]._conv_forward = types.MethodType(pad_around_x, frozen[0])
    for _ in range(3):
        assert frozen(x)[0, 0, 1].round().tolist() == [9, 9, 9]


@pytest.mark.parametrize("calls_before", [None, 0, 4], ids=["before freeze", "cold", "warm"])
@pytest.mark.parametrize("owner", [nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Sequential, Block])
def test_a_class_may_get_another_forward_and_lose_it(monkeypatch, owner, calls_before):
    model, x, original = nn.Sequential(Block()).eval(), image("cpu"), owner.forward
    before = model(x)
    if calls_before is not None:
        agree(frozen := freeze(model), model, x, calls=calls_before)
    with monkeypatch.context() as patch:
        patch.setattr(owner, "forward", lambda self, x: original(self, x) * 2 + 1)
        if calls_before is None:
            frozen = freeze(model)
        assert relative_error(agree(frozen, model, x), before) > 0.1
    agree(frozen, model, x)


def test_a_function_that_is_replaced_in_pytorch_is_used(monkeypatch):
    frozen, model, x = warmed(Block(), "cpu")
    monkeypatch.setattr(F, "relu", lambda x, inplace: x.tanh())
    assert agree(frozen, model, x).min() < 0


def test_a_layer_may_get_another_class():
    class Adapted(nn.Conv2d):
        def forward(self, x):
            return super().forward(x) + x

    assert_follows(lambda m: setattr(m.conv, "__class__", Adapted), *warmed(Block(), "cpu"))


@pytest.mark.parametrize(
    "write",
    [
        lambda y: y.flatten(1).relu_(),
        lambda y: y.reshape(2, 2, -1)[:, 1].zero_(),
        lambda y: y.contiguous().mul_(2),
        lambda y: y.ravel()[::3].neg_(),
        lambda y: y.detach().chunk(2, 1)[0].add_(1),
        lambda y: y.data.clamp_(min=0),
        # In the plain model these write to a copy.
        lambda y: y.permute(0, 2, 3, 1).reshape(2, -1).zero_(),
        lambda y: y.permute(0, 2, 3, 1).contiguous().zero_(),
    ],
)
def test_a_write_through_a_view_is_kept_and_one_to_a_copy_is_not(device, write):
    def forward(self, x):
        y = self.conv(x)
        write(y)
        return self.conv2(y)

    warmed(having(forward), device)


def features_and_score(self, x):
    features = self.first(x)
    return features, self.second(features).square().mean()


@pytest.mark.parametrize("needs_gradient", ["input", "weights"])
def test_the_gradient_of_one_output_by_another(device, needs_gradient):
    model = having(features_and_score).to(device).eval()
    frozen, x = freeze(model), image(device, grad=needs_gradient == "input")
    frozen.requires_grad_(needs_gradient == "weights")
    features, score = model(x)
    (expected,) = torch.autograd.grad(score, features)
    for _ in range(3):
        features, score = frozen(x)
        features.retain_grad()
        score.backward(retain_graph=True)
        assert relative_error(features.grad, expected) < 1e-5
        assert relative_error(torch.autograd.grad(score, features)[0], expected) < 1e-5


@dataclasses.dataclass
class Holder:
    features: torch.Tensor


@pytest.mark.parametrize(
    "put, get",
    [
        (lambda m, out, y: setattr(m, "features", y), lambda m, out, result: m.features),
        (lambda m, out, y: out.append(y), lambda m, out, result: out[0]),
        (lambda m, out, y: Holder(y), lambda m, out, result: result.features),
        (lambda m, out, y: types.SimpleNamespace(y=[y]), lambda m, out, result: result.y[0]),
        (lambda m, out, y: lambda: y, lambda m, out, result: result()),
    ],
    ids=["attribute", "argument", "dataclass", "object", "closure"],
)
def test_a_feature_map_that_gets_out_has_the_layout_it_had(device, put, get):
    model = having(lambda self, x, out: put(self, out, self.body(x)), body=Block()).to(device)
    frozen, kept = freeze(model), []
    for _ in range(4):
        x, out = image(device), []
        kept.append((get(frozen, out, frozen(x, out)), model.eval().body(x)))
    for features, expected in kept:
        assert_close(features.view(2, -1), expected.view(2, -1), slack=4)


@pytest.mark.parametrize("name", ["forward", "decode", "decoder.forward"])
def test_methods_keep_their_signatures(name):
    path, _, method = name.rpartition(".")
    model = Autoencoder()
    ours, theirs = (getattr(m.get_submodule(path), method) for m in (freeze(model, HALF), model))
    assert inspect.signature(ours) == inspect.signature(theirs)


@pytest.mark.filterwarnings("ignore")
def test_export_with_dynamic_shapes_by_name():
    frozen, model, x = warmed(Block(), "cpu")
    exported = torch.export.export(frozen, (x,), dynamic_shapes={"x": {0: torch.export.Dim.AUTO}})
    agree(exported.module(), model, noise(5, 8, 6, 7), calls=1)


def test_a_shallow_copy_runs_with_its_own_attributes(device):
    frozen, model, x = warmed(having(lambda self, x: self.first(x) * self.gain, gain=1), device)
    twin = copy.copy(frozen)
    twin.gain = 3
    agree(twin, lambda x: model(x) * 3, x)
    agree(frozen, model, x)


@pytest.mark.parametrize("prepare", [freeze, copy.deepcopy])
def test_public_attributes_may_be_copied_onto_a_twin(device, prepare):
    frozen, _, x = warmed(Autoencoder(), device)
    other = Autoencoder().to(device).eval()
    twin = prepare(other)
    for name, value in vars(frozen).items():
        if not name.startswith("_"):
            setattr(twin, name, value)
    agree(twin, other, x)
    agree(twin.decode, other.decode, x)


@pytest.mark.parametrize("calls_before", [0, 4])
def test_fx_and_feature_extraction(calls_before):
    model, x = nn.Sequential(stack(), Block()).eval(), image("cpu")
    agree(frozen := freeze(model), model, x, calls=calls_before)
    agree(torch.fx.symbolic_trace(frozen), model, x)
    nodes = {"0.1": "normed", "1.add": "sum"}
    ours, theirs = (create_feature_extractor(m, nodes)(x) for m in (frozen, model))
    torch.testing.assert_close(ours, theirs)
    agree(frozen, model, x)


@pytest.mark.filterwarnings("ignore")
def test_script_says_to_unfuse_and_then_works():
    frozen, model, x = warmed(stack(), "cpu")
    with pytest.raises(Exception, match="unfuse"):
        jit_script(frozen)
    agree(jit_script(unfuse(frozen)), model, x)


def test_backward_through_a_group_norm_whose_input_needs_no_gradient():
    run_python("""
        import torch
        from torch import nn
        from fusedconv import freeze

        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3))
        frozen, x = freeze(model), torch.randn(2, 3, 9, 9)
        for network in (frozen, model):
            network[1].requires_grad_()
            for _ in range(3):
                network(x).square().mean().backward()
        torch.testing.assert_close(frozen[1].weight.grad, model[1].weight.grad)
    """)


def test_backward_through_an_instance_norm_of_one_image(device):
    """PyTorch gets this wrong if the gradient comes in channels-last."""
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8), nn.Conv2d(8, 8, 1)).to(device)
    x = noise(1, 8, 7, 6, device=device, grad=True)
    assert_same_gradients(freeze(model)(x), model(x).double(), [x], slack=4)


class ConvModule(nn.Module):
    """As in mmcv: the order of the layers is data, and the norm is looked up by name."""

    def __init__(self):
        super().__init__()
        self.order, self.norm_name = ("conv", "norm", "act"), "bn"
        self.conv, self.bn = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.activate = nn.ReLU(inplace=True)

    @property
    def norm(self):
        return getattr(self, self.norm_name) if self.norm_name else None

    def forward(self, x, activate=True, norm=True):
        index = 0
        while index < len(self.order):
            layer = self.order[index]
            if layer == "conv":
                x = self.conv(x)
            elif layer == "norm" and norm:
                x = self.norm(x)
            elif layer == "act" and activate:
                x = self.activate(x)
            index += 1
        return x


class ConvWithNorm(nn.Conv2d):
    """As in detectron2."""

    def __init__(self):
        super().__init__(8, 8, 3, padding=1, bias=False)
        self.norm, self.activation = nn.BatchNorm2d(8), F.relu_

    def forward(self, x):
        if not torch.jit.is_scripting() and x.numel() == 0 and self.training:
            assert not isinstance(self.norm, nn.SyncBatchNorm)
        x = F.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation)
        if self.norm is not None:
            x = self.norm(x)
        return x if self.activation is None else self.activation(x)


@pytest.mark.parametrize("layer", [ConvModule, ConvWithNorm])
def test_detection_libraries_layers_are_fused(device, layer):
    report = explain(warmed(with_random_norms(nn.Sequential(layer(), layer())), device)[0])
    assert [row.pattern for row in report.layers] == ["conv + batch norm + relu"] * 2
    assert len(report.plans) == 1


@pytest.mark.parametrize("name", ["res2net50_48w_2s", "mixnet_s"])
def test_networks_that_split_their_channels_are_fused(name):
    model = with_random_norms(timm.create_model(name))
    report = explain(warmed(model, "cpu", noise(1, 3, 32, 32))[0])
    assert report.total > 50 and not report.skipped and len(report.plans) == 1


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("wrap", [tv_tensors.Image, lambda x: x.as_subclass(Tagged)])
def test_explain_tells_that_a_tensor_subclass_ran_unfused(device, wrap):
    frozen, model, x = warmed(stack(), device)
    for _ in range(3):
        assert type(frozen(wrap(x))) is type(agree(frozen, model, wrap(x), calls=1))
    report = explain(frozen)
    assert (report.total, report.fused) == (1, 0) and report.skipped["0"]
    agree(frozen, model, x)
    assert explain(frozen).fused == 1


def test_explain_tells_that_a_hooked_norm_ran_apart():
    frozen, model, x = warmed(stack(), "cpu")
    seen = []
    with frozen[1].register_forward_hook(lambda module, inputs, y: seen.append(y)):
        agree(frozen, model, x)
        report = explain(frozen)
    assert "batch norm" not in (report.layers[0].pattern or "") and "hook" in str(report)
    agree(frozen, model, x)
    assert not runs_a_batch_norm(lambda: frozen(x)) and runs_a_batch_norm(lambda: model(x))
    assert "batch norm" in explain(frozen).layers[0].pattern and len(seen) == 3


def test_autocast_that_pytorchs_quick_check_misses_as_it_does_on_apples_gpus(monkeypatch):
    frozen, model, x = warmed(Block(), "cpu")
    monkeypatch.setattr(torch._C, "_is_any_autocast_enabled", lambda: False)
    for given in (x, x.bfloat16()) * 3:
        with torch.autocast("cpu", BFLOAT):
            y = frozen(given)
        assert y.dtype == BFLOAT
        assert_close(y, model(x), slack=2)


@pytest.fixture
def compiled():
    torch.compiler.reset()
    with torch.no_grad():
        yield lambda model, **options: torch.compile(model, backend="fusedconv", **options)
    torch.compiler.reset()


def test_the_compiler_backend_follows_weights_and_sizes(device, compiled):
    model, x = Block().to(device).eval(), image(device)
    fast = compiled(model, fullgraph=True)
    first, expected = fast(x), agree(fast, model, x)
    assert first.stride() == expected.stride() and not runs_a_batch_norm(lambda: fast(x))
    model.conv.weight.data.neg_(), model.norm2.running_var.mul_(2)
    for given in (x, noise(2, 8, 9, 5, device=device), noise(3, 8, 4, 4, device=device), -x):
        agree(fast, model, given)
    assert_close(first, expected, slack=4)


def test_the_compiler_backend_with_a_graph_break_and_autocast(compiled):
    class Branching(Parts):
        def forward(self, x):
            y = self.first(x)
            return self.second(y) if x.sum() > 0 else -y

    model, x = Branching().eval(), image("cpu").abs()
    fast = compiled(model)
    for given in (x, -x, x):
        expected = agree(fast, model, given)
    with torch.autocast("cpu", BFLOAT):
        y = fast(x)
    assert y.dtype == BFLOAT
    assert_close(y, expected, slack=2)
