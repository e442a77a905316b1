"""A fused model trains as the plain one does."""

import copy
import pickle

import pytest
import safetensors.torch
import timm.layers
import torch
import torchvision
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from fusedconv import explain, freeze, fuse, unfuse
from tests import test_freeze_models as freeze_models
from tests import test_freeze_patterns as freeze_patterns
from tests.helpers import BFLOAT, DOUBLE, HALF, LAYOUTS, assert_close, noise, relative_error
from tests.models import Block, having, image, with_random_norms


def two_blocks():
    return nn.Sequential(Block(), Block())


def twins(model, device, dtype=DOUBLE):
    plain = model.to(device, dtype)
    return fuse(copy.deepcopy(plain)), plain


def loss_of(model, x):
    outputs = [y for y in tree_leaves(model(x.clone())) if y is not None]
    return sum((y * y.detach().flip(-1).cos()).mean() for y in outputs)


def assert_same_step(fused, plain, x):
    """Compares the loss, every gradient and the state that one step leaves."""
    results = []
    for model in (fused, plain):
        model.zero_grad()
        given = x.detach().to(next(model.parameters()).dtype).requires_grad_()
        torch.manual_seed(1)
        loss = loss_of(model, given)
        loss.backward()
        grads = [p.grad for p in model.parameters()]
        results.append((loss, given.grad, grads, model.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-11)
    assert all(p.grad is None or p.grad.stride() == p.stride() for p in fused.parameters())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_block_in_training_and_in_eval_mode(device, layout):
    fused, plain = twins(two_blocks(), device)
    for mode in (True, False, True):
        assert_same_step(fused.train(mode), plain.train(mode), image(device, layout=layout))
        assert explain(fused).layers[1].pattern == "conv + batch norm + add + relu"
    fused[0].norm.eval(), plain[0].norm.eval()
    assert_same_step(fused, plain, image(device))


@pytest.mark.parametrize(
    "norm, is_fused",
    [
        (nn.BatchNorm2d(8, affine=False), True),
        (nn.BatchNorm2d(8, momentum=None), False),
        (nn.BatchNorm2d(8, track_running_stats=False), True),
        (timm.layers.BatchNormAct2d(8, act_layer=nn.SiLU), True),
        (torchvision.ops.FrozenBatchNorm2d(8), True),
        (nn.SyncBatchNorm(8), False),
        (freeze_patterns.Shifted(8), True),
    ],
)
def test_norms(device, norm, is_fused):
    layers = (
        nn.Conv2d(8, 8, 3, bias=False),
        copy.deepcopy(norm),
        nn.ReLU(),
        nn.Dropout(),
        nn.MaxPool2d(2),
    )
    fused, plain = twins(with_random_norms(nn.Sequential(*layers)), device)
    assert explain(fused).fused == is_fused
    for mode in (True, True, False):
        assert_same_step(fused.train(mode), plain.train(mode), image(device))


def one_norm_used_twice_out_of_order(self, x):
    a, b = self.conv(x), self.conv2(x)
    return self.norm(b) * self.norm(a)


def checkpointed(self, x):
    return checkpoint(self.body, self.first(x), use_reentrant=False)


def checkpointed_reentrantly(self, x):
    return checkpoint(self.body, self.first(x), use_reentrant=True)


@pytest.mark.parametrize(
    "forward",
    [
        freeze_patterns.conv_output_used_twice,
        freeze_patterns.norm_output_returned_too,
        freeze_patterns.one_module_called_twice,
        freeze_patterns.add_in_place_on_a_shared_value,
        freeze_patterns.both_summands_are_convolutions,
        freeze_patterns.residual_is_broadcast,
        freeze_patterns.residual_is_the_larger,
        freeze_patterns.residual_is_a_number,
        freeze_patterns.branches_on_training,
        freeze_patterns.partly_without_gradients,
        freeze_models.views_traceably,
        freeze_models.views_untraceably,
        one_norm_used_twice_out_of_order,
        checkpointed,
        checkpointed_reentrantly,
    ],
)
def test_unusual_forwards(device, forward):
    fused, plain = twins(having(forward, body=two_blocks()), device)
    for mode in (True, False):
        assert_same_step(fused.train(mode), plain.train(mode), image(device))


@pytest.mark.parametrize("change", sorted(freeze_models.CHANGES))
def test_the_next_step_follows_a_change(device, change):
    models = twins(two_blocks(), device)
    assert_same_step(*models, image(device))
    with torch.no_grad():
        for model in models:
            freeze_models.CHANGES[change](model)
            model[0].conv2.weight.data.mul_(2)
    assert_same_step(*models, image(device))


REMOVALS = {"None": lambda m: setattr(m, "extra", None), "deleted": lambda m: delattr(m, "extra")}


def assert_optional_tensor_may_go(fused, plain, removal, x):
    assert_same_step(fused, plain, x)
    for model in (fused, plain):
        REMOVALS[removal](model[0])
    assert_same_step(fused, plain, x)


def with_optional_tensor(kind):
    model = having(freeze_patterns.has_optional_parts, calls_extra=False)
    freeze_patterns.ADDITIONS[kind](model)
    return model


@pytest.mark.parametrize("kind", ["parameter", "buffer"])
@pytest.mark.parametrize("removal", REMOVALS)
def test_the_next_step_does_without_a_removed_tensor(device, kind, removal):
    models = twins(nn.Sequential(with_optional_tensor(kind)), device)
    assert_optional_tensor_may_go(*models, removal, image(device))


def test_a_hook_and_frozen_layers(device):
    models, recorders = twins(two_blocks(), device), [freeze_models.Recorder() for _ in range(2)]
    for model, recorder in zip(models, recorders, strict=True):
        model[1].conv.register_forward_hook(recorder)
        model[0].conv.requires_grad_(False)
        model[0].norm2.requires_grad_(False)
    assert_same_step(*models, image(device))
    assert_close(recorders[0].seen[0], recorders[1].seen[0])


def test_a_gradient_penalty(device):
    x, grads = image(device, dtype=DOUBLE, grad=True), []
    for model in twins(two_blocks(), device):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        grads.append(torch.autograd.grad(slope.square().sum(), list(model.parameters())))
    torch.testing.assert_close(*grads, rtol=1e-8, atol=1e-8)


def test_parameters_strides_and_keys_are_kept_and_unfuse_leaves_no_trace(device):
    model = two_blocks().to(device)
    before = [(name, id(p), p.stride()) for name, p in model.named_parameters()]
    attributes = [set(vars(module)) for module in model.modules()]
    assert fuse(fuse(model)) is model
    model(image(device)).sum().backward()
    assert before == [(name, id(p), p.stride()) for name, p in model.named_parameters()]
    two_blocks().load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert unfuse(model) is model
    assert attributes == [set(vars(module)) for module in model.modules()]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_such_as_an_ema_has_its_own_weights(device, clone):
    fused, plain = twins(two_blocks(), device)
    twin = clone(fused)
    nn.init.zeros_(fused[0].conv.weight)
    assert_same_step(twin, plain, image(device))
    x = image(device, dtype=DOUBLE)
    assert_close(freeze(twin)(x), plain.eval()(x), slack=10)


def test_fused_adam_that_stepped_before_fuse_with_accumulation(device):
    model, batches, states = (
        two_blocks().to(device, DOUBLE),
        [image(device).double() for _ in range(6)],
        [],
    )
    for is_fused in (True, False):
        network = copy.deepcopy(model)
        optimizer = torch.optim.Adam(network.parameters(), 0.01, eps=1e-4, fused=True)
        for step, x in enumerate(batches):
            if is_fused and step == 2:
                fuse(network)
            loss_of(network, x).backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        states.append(network.state_dict())
    torch.testing.assert_close(*states)


def test_an_overflow_skips_the_step(device):
    model = fuse(two_blocks().to(device))
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model[0].conv.weight.clone()
    for scale, is_skipped in ((2.0**40, True), (2.0**4, False)):
        scaler = torch.amp.GradScaler(device, init_scale=scale)
        optimizer.zero_grad()
        with torch.autocast(device, HALF):
            loss = loss_of(model, image(device)).float()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        assert torch.equal(model[0].conv.weight, before) == is_skipped


@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
def test_gradients_under_autocast_are_about_as_accurate_as_eagers(device, dtype):
    model, x = two_blocks().to(device), noise(8, 8, 24, 24, device=device)
    dy = torch.randn_like(x)

    def gradients(network, x):
        with torch.autocast(device, dtype):
            y = network(x)
        grads = torch.autograd.grad(y, list(network.parameters()), dy.to(y.dtype))
        return torch.cat([grad.flatten() for grad in grads])

    exact = gradients(copy.deepcopy(model).double(), x.double())
    eager = relative_error(gradients(model, x.to(dtype)), exact)
    assert relative_error(gradients(fuse(model), x.to(dtype)), exact) <= 1.5 * eager


def test_resnet18(device):
    fused, plain = twins(torchvision.models.resnet18(num_classes=10), device)
    assert_same_step(fused, plain, noise(4, 3, 48, 48, device=device))
    assert all("batch norm" in layer.pattern for layer in explain(fused).layers)


@pytest.mark.gpu
def test_a_captured_step():
    fused, plain = twins(two_blocks(), "cuda")
    x, graph = image("cuda", dtype=DOUBLE), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        assert_same_step(fused, plain, x)
    fused.zero_grad(), plain.zero_grad()
    with torch.cuda.graph(graph):
        loss_of(fused, x).backward()
    x.normal_()
    graph.replay()
    loss_of(plain, x).backward()
    states = [
        (model.state_dict(), [p.grad for p in model.parameters()]) for model in (fused, plain)
    ]
    torch.testing.assert_close(*states)
