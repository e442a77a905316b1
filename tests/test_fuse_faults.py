"""Fused models in training among other libraries' habits, and forwards that are not pure."""

import copy
import inspect
import os
import random
import time
import types

import pytest
import timm
import torch
import transformers
from torch import nn
from torchvision import tv_tensors
from torchvision.models.feature_extraction import create_feature_extractor

from fusedconv import explain, fuse, unfuse
from tests import test_freeze_faults as frozen_faults
from tests.helpers import DOUBLE, assert_close, jit_script, noise
from tests.models import Block, having, image
from tests.test_fuse import assert_same_step, twins, two_blocks

SETTINGS = {"gain": 1.0}


def assert_same_steps(fused, plain, device="cpu"):
    for _ in range(4):
        assert_same_step(fused, plain, image(device))


def warmed(model, device="cpu"):
    assert_same_steps(*(models := twins(model, device)), device)
    return models


@pytest.mark.parametrize("owner", ["instance", "class"])
def test_a_replaced_conv_forward_is_used(device, monkeypatch, owner):
    models = warmed(Block(), device)
    for model in models:
        target, method = model.conv, types.MethodType(frozen_faults.pad_around_x, model.conv)
        monkeypatch.setattr(target, "_conv_forward", method) if owner == "instance" else None
    if owner == "class":
        original = nn.Conv2d._conv_forward
        monkeypatch.setattr(nn.Conv2d, "_conv_forward", lambda *args: original(*args).flip(3))
    assert_same_steps(*models, device)


@pytest.mark.parametrize("owner", [nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Sequential, Block])
def test_a_class_may_get_another_forward_and_lose_it(monkeypatch, owner):
    models, original = warmed(two_blocks()), owner.forward
    with monkeypatch.context() as patch:
        patch.setattr(owner, "forward", lambda self, x: original(self, x) * 2 + 1)
        assert_same_steps(*models)
    assert_same_steps(*models)


@pytest.mark.parametrize(
    "write",
    [
        lambda y: y.flatten(1).relu_(),
        lambda y: y.reshape(2, 2, -1)[:, 1].zero_(),
        lambda y: y.detach().chunk(2, 1)[0].add_(1),
        lambda y: y.data.clamp_(min=0),
        torch.no_grad()(lambda y: y.mul_(2)),
        lambda y: y.permute(0, 2, 3, 1).contiguous().zero_(),
    ],
)
def test_a_write_through_a_view_is_kept(device, write):
    def forward(self, x):
        y = self.conv(self.first(x))
        write(y)
        return self.conv2(y)

    warmed(having(forward), device)


def test_a_write_to_a_part_of_the_output_is_kept(device):
    def forward(self, x):
        y = self.conv2(self.first(x))
        y[:, :, 0] = 0.25
        return y

    warmed(having(forward), device)


def test_a_saved_view_of_a_slice_that_is_dense_only_in_the_plain_model(device):
    def forward(self, x):
        return self.second(self.first(x))[:, 2:].view(1, -1).tanh()

    fused, plain = twins(having(forward), device)
    for _ in range(3):
        assert_same_step(fused, plain, image(device)[:1])


def test_the_gradient_of_a_returned_view_by_the_view_that_it_came_from(device):
    def forward(self, x):
        half = self.second(self.first(x)).chunk(2, 1)[1]
        return half[:, 1:], half

    x = image(device, dtype=DOUBLE)
    outputs = [model(x) for model in warmed(having(forward), device)]
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), half) for y, half in outputs))


def test_a_feature_map_that_gets_out_has_its_layout_and_its_gradient(device):
    def forward(self, x):
        self.features = self.body(x)
        self.features.retain_grad()
        return self.second(self.features)

    models = warmed(having(forward, body=Block()), device)
    torch.testing.assert_close(*((m.features.view(2, -1), m.features.grad) for m in models))


def test_signatures_copies_and_attributes_on_a_twin():
    fused, plain = warmed(having(lambda self, x: self.first(x) * self.gain, gain=1))
    assert inspect.signature(fused.forward) == inspect.signature(plain.forward)
    twins_ = [copy.copy(model) for model in (fused, plain)]
    twins_[0].gain = twins_[1].gain = 3
    assert_same_steps(*twins_)
    average, expected = twins(having(type(plain).forward, gain=1), "cpu")
    for name, value in vars(fused).items():
        if not name.startswith("_"):
            setattr(average, name, value)
    assert_same_steps(average, expected)


@pytest.mark.filterwarnings("ignore")
def test_fx_feature_extraction_and_script():
    fused, plain = warmed(two_blocks())
    assert_same_steps(*(torch.fx.symbolic_trace(model) for model in (fused, plain)))
    assert_same_steps(*(create_feature_extractor(m, ["0.norm", "1.add"]) for m in (fused, plain)))
    with pytest.raises(Exception, match="unfuse"):
        jit_script(fused)
    assert_same_steps(jit_script(unfuse(fused)), plain)


def test_a_group_norm_after_a_convolution_without_gradients():
    layers = nn.Conv2d(8, 8, 3).requires_grad_(False), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3)
    models, x = twins(nn.Sequential(*layers), "cpu"), image("cpu", dtype=DOUBLE)
    for create_graph in (False, True):
        found = [
            torch.autograd.grad(m(x).square().sum(), m[1].weight, create_graph=create_graph)
            for m in models
        ]
        torch.testing.assert_close(*found)


@pytest.mark.parametrize("layer", [frozen_faults.ConvModule, frozen_faults.ConvWithNorm])
def test_detection_libraries_layers_are_fused(device, layer):
    report = explain(warmed(nn.Sequential(layer(), layer()), device)[0])
    assert [row.pattern for row in report.layers] == ["conv + batch norm + relu"] * 2


@pytest.mark.parametrize("name", ["res2net50_48w_2s", "mixnet_s"])
def test_networks_that_split_their_channels_are_fused(name):
    fused = fuse(timm.create_model(name))
    fused(noise(2, 3, 32, 32)).sum().backward()
    report = explain(fused)
    assert report.total > 50 and len(report.plans) == 1 and not report.in_python
    assert report.fused == report.total


def test_explain_tells_what_a_subclass_and_a_hook_kept_apart():
    fused, _ = warmed(frozen_faults.stack())
    x = image("cpu", dtype=DOUBLE)
    fused(tv_tensors.Image(x))
    assert explain(fused).fused == 0 and "subclass" in str(explain(fused))
    with fused[1].register_forward_hook(lambda *_: None):
        fused(x)
    assert "batch norm" not in explain(fused).layers[0].pattern and "hook" in str(explain(fused))


@pytest.mark.parametrize("where", ["layer", "backward", "global"])
def test_a_hook_that_comes_after_many_steps_gets_the_real_tensor(device, where):
    models, seen = warmed(two_blocks(), device), {}

    def hook(module, inputs, output):
        seen[module] = output[0].clone()

    for model in models:
        model[1].relu.inplace = False
    register = "register_full_backward_hook" if where == "backward" else "register_forward_hook"
    handles = [getattr(model[1].norm, register)(hook) for model in models if where != "global"]
    handles = handles or [nn.modules.module.register_module_forward_hook(hook)]
    try:
        assert_same_steps(*models, device)
    finally:
        for handle in handles:
            handle.remove()
    torch.testing.assert_close(*(seen[model[1].norm] for model in models))


def test_the_next_step_reads_a_new_global_and_a_new_environment(monkeypatch):
    def forward(self, x):
        return self.first(x) * SETTINGS["gain"] + float(os.environ.get("FUSEDCONV_TEST_SHIFT", 0))

    models = warmed(having(forward))
    monkeypatch.setitem(SETTINGS, "gain", 2.0)
    assert_same_steps(*models)
    monkeypatch.setenv("FUSEDCONV_TEST_SHIFT", "3")
    assert_same_steps(*models)


@pytest.mark.parametrize("source", [random.random, time.perf_counter_ns])
def test_what_is_not_pure_runs_on_every_step(source):
    def forward(self, x):
        self.seen.append(source())
        return self.body(x)

    fused, _ = warmed(having(forward, seen=[], body=Block()))
    assert len(set(fused.seen)) == 4 and explain(fused).plans[0].method == "body.forward"


def test_transformers_trainer(tmp_path):
    pytest.importorskip("accelerate")
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=3
    )
    models = twins(transformers.ResNetForImageClassification(config), "cpu")
    data = [
        {"pixel_values": noise(3, 16, 16, dtype=DOUBLE), "labels": i % 3, "name": "dropped"}
        for i in range(16)
    ]
    options = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    for model in models:
        arguments = transformers.TrainingArguments(
            tmp_path, num_train_epochs=4, learning_rate=0.01, adam_epsilon=1e-4, **options
        )
        transformers.Trainer(model, arguments, train_dataset=data).train()
    torch.testing.assert_close(*(model.state_dict() for model in models))
    report = explain(models[0])
    assert report.fused == report.total and all(plan.segments for plan in report.plans)


@pytest.mark.parametrize("of_weight", [False, True])
def test_the_gradient_by_a_returned_view_of_what_the_model_was_given(device, of_weight):
    def forward(self, x):
        view = self.conv2.weight.flatten(1) if of_weight else x[:, :, 1:]
        y = self.first(x) * view.sum() if of_weight else self.first(view)
        return self.conv(y), view

    model, gradients = having(forward).to(device), []
    for network in (fuse(copy.deepcopy(model)), model):
        for _ in range(2):
            y, view = network(torch.ones(2, 8, 6, 7, device=device).cumsum(3).requires_grad_())
        gradients += torch.autograd.grad(y.square().sum(), view)
    assert_close(*gradients, slack=20)
