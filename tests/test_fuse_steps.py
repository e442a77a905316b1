"""A fused model's steps: whose saved values are whose, and every way to ask for a gradient."""

import contextlib
import copy
import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusedconv import explain, fuse
from fusedconv.graph.ops import Copy, Folds
from fusedconv.runtime import frames, program
from fusedconv.runtime.workspace import Workspace
from tests.helpers import DOUBLE, HALF, kernels_run_by, noise
from tests.models import Block, having, image, plans_of
from tests.test_fuse import assert_same_step, loss_of, twins


def deep():
    """Three segments."""
    return nn.Sequential(*(Block() for _ in range(6)))


def frames_of(model):
    return [frame for planner in vars(model).planners.values() for frame in planner._frames._frames]


def assert_same(models, scenario, device, steps=4, plans=1):
    """Compares what the scenario returns, the gradients and the state, until it is replayed."""
    for step in range(steps):
        results, xs = [], [image(device, dtype=DOUBLE) for _ in range(2)]
        for model in models:
            model.zero_grad()
            torch.manual_seed(step)
            found = scenario(model, *(x.clone().requires_grad_() for x in xs))
            results.append((found, [p.grad for p in model.parameters()], model.state_dict()))
        torch.testing.assert_close(*results, rtol=1e-8, atol=1e-9)
    report = explain(models[0])
    assert len(report.plans) == plans and (plans != 1 or not report.in_python), report


def siamese(model, a, b):
    (model(a) - model(b)).square().mean().backward()
    return a.grad, b.grad


def backward_in_the_order_of_forward(model, a, b):
    for loss in [loss_of(model, x) for x in (a, b)]:
        loss.backward()


def one_forward_is_abandoned(model, a, b):
    kept = model(a)
    loss_of(model, b).backward()
    return kept


def retained(model, a, b):
    y = model(a)
    y.sum().backward(retain_graph=True)
    loss_of(model, b).backward()
    y.square().mean().backward()
    return a.grad


def only_the_last_layer(model, a, b):
    return torch.autograd.grad(loss_of(model, a), model[-1].conv2.weight)


def input_and_output_are_overwritten(model, a, b):
    x = a.clone()
    y = model(F.pad(x, (1, 1)))
    x.zero_()
    y.clone().relu_().mul(y).sum().backward()
    return a.grad


def penalty(model, a, b):
    y = model(a)
    (slope,) = torch.autograd.grad(y.sin().sum(), a, create_graph=True)
    (slope.square().mean() + y.mean()).backward()


def without_gradients_in_between(model, a, b):
    loss = loss_of(model, a)
    with torch.no_grad():
        other = model(b)
    loss.backward()
    return other


@pytest.mark.parametrize(
    "scenario",
    [
        siamese,
        backward_in_the_order_of_forward,
        one_forward_is_abandoned,
        retained,
        only_the_last_layer,
        input_and_output_are_overwritten,
        penalty,
        without_gradients_in_between,
    ],
)
def test_saved_values_belong_to_their_call(device, scenario):
    models = twins(deep(), device)
    assert_same(models, scenario, device)
    assert 1 <= len(frames_of(models[0])) <= 2


@pytest.mark.parametrize("scenario", [siamese, penalty])
def test_a_cpu_is_not_asked_for_the_weight_gradient_that_overruns_its_buffer(scenario):
    """That is the one of a narrow, strided 1×1 layer in channels-last."""
    models = twins(nn.Sequential(nn.Conv2d(8, 8, 1, (2, 3)), nn.Tanh(), nn.Conv2d(8, 8, 1)), "cpu")
    assert_same(models, scenario, "cpu")
    with torch.profiler.profile(record_shapes=True) as profile:
        scenario(models[0], *(image("cpu", dtype=DOUBLE).requires_grad_() for _ in range(2)))
    calls = (e.concrete_inputs for e in profile.events() if e.name == "aten::convolution_backward")
    assert {tuple(given[4]) for given in calls if given[-1][1]} == {(1, 1)}


def test_a_second_backward_pass_raises_as_pytorchs_does(device):
    loss = loss_of(fuse(deep().to(device)), image(device))
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_weight_that_changes_before_its_gradient_is_taken_raises(device):
    model = fuse(deep().to(device))
    loss = loss_of(model, image(device))
    nn.init.zeros_(model[0].conv2.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_loss_that_is_kept_does_not_keep_its_frame_and_idle_frames_go(device, monkeypatch):
    monkeypatch.setattr(frames, "_MOST_IDLE_CALLS", 3)
    model, x = fuse(deep().to(device)), image(device)
    losses = [loss_of(model, x) for _ in range(3)]
    sum(losses).backward()
    assert len(frames_of(model)) == 3
    for size in (7, 7, 5, 6, 7):
        losses.append(loss_of(model, x[..., :size]))
        losses[-1].backward()
    (frame,) = map(weakref.ref, frames_of(model))
    del model, losses
    gc.collect()
    assert frame() is None


def test_later_layers_have_their_gradients_before_the_earlier_ones_work(device, monkeypatch):
    model, events = fuse(torchvision.models.resnet34(num_classes=4).to(device)), []
    loss, run = loss_of(model, noise(2, 3, 33, 33, device=device)), program.Program.run
    monkeypatch.setattr(program.Program, "run", lambda *a: events.append("|") or run(*a))
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: events.append("w"))
    loss.backward()
    groups = "".join(events).split("|")[1:]
    assert len(groups) == explain(model).plans[0].segments == 4 and min(map(len, groups)) > 10


def pyramid(self, x):
    fine = self.body(x)
    coarse = self.body2(fine)
    return fine, coarse, self.first(coarse).mean(), (fine * 0).sum().sqrt()


@pytest.mark.parametrize(
    "scenario",
    [
        lambda fine, coarse, score, _: (fine.mean() + coarse.std() + score).backward(),
        lambda fine, *_: fine.square().sum().backward(),
        lambda fine, coarse, score, _: torch.autograd.grad(score, (fine, coarse)),
        lambda fine, coarse, score, _: (fine.retain_grad(), score.backward(), fine.grad),
        lambda fine, coarse, score, _: [coarse.register_hook(torch.neg), score.backward()][1],
        lambda fine, coarse, score, _: torch.autograd.grad(
            torch.autograd.grad(score.exp(), coarse, create_graph=True)[0].square().sum(), fine
        ),
    ],
    ids=["all", "early", "by another", "retain_grad", "hook", "second order"],
)
def test_outputs_that_are_computed_on_and_one_with_no_finite_gradient(device, scenario):
    models = twins(having(pyramid, body=deep()[:3], body2=deep()[:3]), device)
    assert_same(models, lambda model, a, _: scenario(*model(a)), device)


@pytest.mark.parametrize(("blocks_before", "segments"), [(4, 4), (6, 4), (8, 5)])
def test_an_output_near_a_segments_end_takes_the_place_of_that_end(blocks_before, segments):
    def forward(self, x):
        early = self.body(x)
        return early, self.body2(early)

    blocks = nn.Sequential(*(Block() for _ in range(9)))
    models = twins(
        having(forward, body=blocks[:blocks_before], body2=blocks[blocks_before:]), "cpu"
    )
    assert_same(models, lambda model, a, _: sum(map(torch.sum, model(a))).backward(), "cpu", 1)
    assert explain(models[0]).plans[0].segments == segments


def test_unrelated_outputs_may_have_backward_passes_of_their_own(device):
    def forward(self, x):
        y = self.body(x)
        return y, self.body2(y.detach())

    models = twins(having(forward, body=Block(), body2=Block()), device)
    assert_same(models, lambda m, a, _: [y.sum().backward() for y in m(a)], device, plans=2)
    assert "nothing in common" in explain(models[0]).in_python[""]


@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout(0.3),
        nn.Dropout2d(0.5),
        torchvision.ops.StochasticDepth(0.5, "row"),
        having(lambda self, x: x + torch.randn_like(x) * torch.rand(8, 1, 1, device=x.device)),
        having(lambda self, x: torch.native_dropout(x, 0.25, True)[0]),
        having(
            lambda self, x: F.pad(torch.native_dropout(x[:, 1:], 0.25, True)[0], (0,) * 5 + (1,))
        ),
    ],
)
@pytest.mark.parametrize("scenario", [siamese, penalty])
def test_each_call_draws_what_the_plain_model_draws(device, layer, scenario):
    models = twins(nn.Sequential(Block(), copy.deepcopy(layer), Block()), device)
    assert_same(models, scenario, device)
    x = image(device, dtype=DOUBLE)
    assert len({float(models[0](x).detach().sum()) for _ in range(12)}) > 1


def drops_paths(self, x):
    for block in self.blocks:
        x = x + torchvision.ops.stochastic_depth(block(x), 0.5, "row")
    return x * torch.rand(8, device=x.device).view(8, 1, 1)


@pytest.mark.parametrize("scenario", [siamese, penalty])
def test_small_draws_enter_the_replayed_steps_in_one_copy(device, scenario):
    models = twins(having(drops_paths, blocks=nn.ModuleList(Block() for _ in range(3))), device)
    assert_same(models, scenario, device)
    (plan,) = plans_of(models[0])
    graph = plan.executable.graph
    draws = set(graph.inputs[1:])
    readers = [
        (type(node.op), len(node.results))
        for node in graph.nodes
        if not node.is_view and any(value and value.root in draws for value in node.inputs)
    ]
    assert readers == [(Folds, 3), (Copy, 1)]  # The last draw is read through a view.


def test_a_captured_step_copies_only_the_slots_that_python_uses(monkeypatch):
    def capture(launch, uses_cublas):
        return types.SimpleNamespace(replay=lambda stream: launch())

    monkeypatch.setattr(program.Program, "_why_uncaptured", lambda self, captures: None)
    monkeypatch.setattr(Workspace, "capturer", types.SimpleNamespace(capture=capture))
    models = twins(having(drops_paths, blocks=deep()), "cpu")
    assert_same(models, lambda model, a, _: loss_of(model, a).backward(), "cpu", steps=5)
    (frame,) = frames_of(models[0])
    bindings = [binding for binding, _ in frame.workspace.bindings[frame].values()]
    assert len(bindings) == 4
    for binding in bindings:
        copied, held = (
            [t for t in ts if t is not None] for ts in (binding.slots, binding.captured)
        )
        assert 0 < len(copied) < len(held) / 2


def reads_a_value_late(self, x):
    y = F.dropout(self.body(x), 0.2)
    return self.second(y) / y.detach().abs().max().item()


def test_an_obstacle_late_in_the_first_call_repeats_no_draw_and_no_update(device):
    assert_same(twins(having(reads_a_value_late, body=Block()), device), siamese, device, 1, 2)


@pytest.mark.parametrize("inner", [deep, lambda: having(reads_a_value_late, body=Block())])
@pytest.mark.parametrize("way", ["checkpoint", "reentrant", "on the CPU"])
def test_hooks_on_saved_tensors(device, inner, way):
    def scenario(model, a, b):
        if way == "on the CPU":
            with torch.autograd.graph.save_on_cpu():
                return siamese(model, a, b)
        ys = [checkpoint(model, x, use_reentrant=way == "reentrant") for x in (a, b)]
        (ys[0] * ys[1]).sum().backward()
        return a.grad, b.grad

    plans = 1 if inner is deep else 2 * (way == "reentrant")
    models = twins(inner(), device)
    assert_same(models, scenario, device, plans=plans)
    assert way == "reentrant" or not frames_of(models[0])


def test_switches_between_steps_keep_their_plans(device):
    fused, plain = twins(deep(), device)
    for step in range(24):
        for model in (fused, plain):
            model.train(step % 2 == 0)[0].requires_grad_(step % 4 < 2)
        assert_same_step(fused, plain, image(device))
        if step == 3:
            before = set(plans_of(fused))
    assert set(plans_of(fused)) == before and len(before) == 4


def test_evaluation_gets_the_inference_plan_and_the_newest_weights(device):
    models = twins(deep(), device)
    optimizers = [torch.optim.AdamW(m.parameters(), 0.01, eps=1e-4, fused=True) for m in models]
    for _ in range(4):
        x, results = image(device, dtype=DOUBLE), []
        for model, optimizer in zip(models, optimizers, strict=True):
            loss_of(model.train(), x).backward()
            optimizer.step()
            with torch.no_grad():
                results.append(model.eval()(x))
        torch.testing.assert_close(*results)
    (plan,) = explain(models[0]).plans
    assert not plan.segments and sum("conv + " in each.operation for each in plan.launches) == 12


@pytest.mark.parametrize("calls_before", [0, 1, 2, 3])
def test_running_out_of_memory_in_a_step_harms_no_later_one(device, monkeypatch, calls_before):
    fused, plain = twins(deep().eval(), device)
    assert_same_step(fused, plain, image(device))
    before, run, calls = copy.deepcopy(fused.state_dict()), program.Program.run, []

    def failing(*args):
        calls.append(run(*args))
        if len(calls) > calls_before:
            raise torch.OutOfMemoryError("planted")
        return calls[-1]

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(program.Program, "run", failing)
        assert_same_step(fused, plain, image(device))
    torch.testing.assert_close(fused.state_dict(), before, rtol=0, atol=0)
    for _ in range(3):
        assert_same_step(fused, plain, image(device))


@pytest.mark.parametrize(
    "name", ["efficientnet_b0", "densenet121", "convnext_tiny", "shufflenet_v2_x0_5"]
)
def test_other_networks_are_one_plan(device, name):
    fused, plain = twins(torchvision.models.get_model(name, num_classes=4), device)
    x, results = noise(3, 3, 64, 64, device=device, dtype=DOUBLE), []
    for model in (fused, plain):
        for _ in range(3 if device == "cuda" else 1):
            torch.manual_seed(0)
            grads = torch.autograd.grad(loss_of(model, x), list(model.parameters()))
        results.append((grads, model.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-8)
    report = explain(fused)
    assert len(report.plans) == 1 and not report.in_python


@pytest.mark.gpu
@pytest.mark.parametrize(
    "stream", [contextlib.nullcontext, lambda: torch.cuda.stream(torch.cuda.Stream())]
)
def test_a_warm_step_is_replayed_and_gives_the_same_bits(stream):
    model, x = fuse(deep().cuda()), image("cuda")
    torch.backends.cudnn.deterministic = True

    def step():
        with torch.autocast("cuda", HALF):
            return torch.autograd.grad(loss_of(model, x), list(model.parameters()))

    torch.cuda.synchronize()
    with stream():
        first, *others = (step() for _ in range(5))
        assert all(all(map(torch.equal, first, other)) for other in others)
        assert any("batch_norm" in name or "NormGrad" in name for name in kernels_run_by(step))
    (frame,) = frames_of(model)
    bindings = frame.workspace.bindings[frame].values()
    assert [binding.cuda_graph is not None for binding, _ in bindings] == [True] * 4
