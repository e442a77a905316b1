"""Residual blocks and chains: passes saved when training, joined kernels when frozen."""

import copy

import pytest
import torch
import torchvision
from torch import nn

from fusedconv import explain, freeze, fuse
from fusedconv.backends.cuda.choice import APART, FOLLOWER, FUSED, OWN, POOL, SHORTCUT, TORCH, WIDE
from fusedconv.backends.cuda.conv import forcing
from tests.helpers import (
    BFLOAT,
    DOUBLE,
    HALF,
    NHWC,
    assert_close,
    kernels_run_by,
    needs_hopper,
    noise,
    relative_error,
)
from tests.models import assert_same_outputs, plans_of, with_random_norms
from tests.test_fuse import assert_same_step, twins

NORMS = {"live": nn.BatchNorm2d, "frozen": torchvision.ops.FrozenBatchNorm2d}


def stage(norm, width=4):
    """A bottleneck with a strided projection, one without, a basic block and a plain chain."""
    resnet, wide = torchvision.models.resnet, 4 * width
    projection = nn.Sequential(nn.Conv2d(width, wide, 1, 2, bias=False), norm(wide))
    layers = [
        resnet.Bottleneck(width, width, 2, projection, norm_layer=norm),
        resnet.Bottleneck(wide, width, norm_layer=norm),
        *(nn.Conv2d(wide, width, 1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1), nn.ReLU()),
        resnet.BasicBlock(width, width, norm_layer=norm),
    ]
    return with_random_norms(nn.Sequential(*layers))


def functions_behind(tensor):
    seen, pending = set(), [tensor.grad_fn]
    for node in pending:
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return [type(node).__name__ for node in seen]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("training", [True, False])
def test_a_stage_is_two_segments_with_the_right_gradients(device, norm, training):
    fused, plain = twins(stage(NORMS[norm]).train(training), device)
    x = noise(3, 4, 9, 8, device=device, dtype=DOUBLE)
    for size in (9, 9, 9, 9, 7):
        assert_same_step(fused, plain, x[:, :, :size])
    assert functions_behind(fused(x)).count("_SegmentBackward") == 2
    assert all(layer.kernel for layer in explain(fused).layers)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("trained", ["0.downsample.0.weight", "1.conv2.weight", "4.bias"])
def test_only_one_parameter_needs_a_gradient(device, norm, trained):
    x, grads = noise(3, 4, 9, 8, device=device, dtype=DOUBLE), []
    for model in twins(stage(NORMS[norm]).requires_grad_(False), device):
        parameter = model.get_parameter(trained).requires_grad_()
        grads.append(torch.autograd.grad(model(x).square().sum(), parameter))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("norm", NORMS)
def test_second_order_and_batched_gradients(device, norm):
    x, results = noise(2, 4, 5, 4, device=device, dtype=DOUBLE, grad=True), []
    directions = noise(3, 2 * 4 * 3 * 2, device=device, dtype=DOUBLE).view(3, 2, 4, 3, 2)
    for model in twins(stage(NORMS[norm]), device):
        y = model(x)
        rows = torch.autograd.grad(y, x, directions, retain_graph=True, is_grads_batched=True)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        results.append((rows, torch.autograd.grad(slope.square().sum(), [*model.parameters()])))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("norm", NORMS)
def test_saved_tensors_may_come_back_in_another_layout(device, norm):
    fused, plain = twins(stage(NORMS[norm]), device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        assert_same_step(fused, plain, noise(3, 4, 9, 8, device=device, layout=NHWC))


def test_a_float32_residual_widens_the_sum_under_autocast(device):
    models = twins(torchvision.models.resnet.BasicBlock(4, 4), device, torch.float32)
    x = noise(3, 4, 9, 8, device=device)
    with torch.autocast(device, BFLOAT):
        ours, theirs = (model(x) for model in models)
    assert ours.dtype == theirs.dtype
    assert_close(ours, theirs, BFLOAT, slack=2)


def gradient_errors(model, x, dtype):
    """Each gradient's error against float64, for the plain model and then the fused one."""

    def gradients(network, x):
        with torch.autocast("cuda", dtype):
            y = network(x.requires_grad_())
        torch.manual_seed(1)
        dy = torch.randn(y.shape, device="cuda").to(dtype)
        return torch.autograd.grad(y, [x, *network.parameters()], dy.to(y.dtype))

    exact = gradients(copy.deepcopy(model).double(), x.double())
    for network in (copy.deepcopy(model), fuse(model)):
        yield torch.tensor(list(map(relative_error, gradients(network, x.to(dtype)), exact)))


@pytest.mark.gpu
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    "dtype, kinds",
    [(HALF, (FUSED,)), (BFLOAT, (TORCH,)), pytest.param(HALF, OWN, marks=needs_hopper)],
)
def test_gradients_on_each_kind_of_candidate(norm, dtype, kinds):
    def accepts(choice):
        return choice.kind in kinds and not choice.compiled

    model, x = stage(NORMS[norm], 64).cuda(), noise(16, 64, 40, 36, device="cuda").to(dtype)
    with forcing(accepts, or_else=lambda choice: choice.kind == TORCH):
        eager, ours = gradient_errors(model, x, dtype)
    assert (ours <= 1.5 * eager).all()


@pytest.mark.gpu
@pytest.mark.parametrize("norm", NORMS)
def test_gradients_of_a_stem_and_of_layers_outside_blocks(norm):
    layers = [
        nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        NORMS[norm](64),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
    ]
    for act in (nn.SiLU(), nn.LeakyReLU()):
        layers += nn.Conv2d(64, 64, 3, bias=False), NORMS[norm](64), act
    model = with_random_norms(nn.Sequential(*layers)).cuda()
    eager, ours = gradient_errors(model, noise(16, 3, 96, 80, device="cuda").half(), HALF)
    assert (ours <= 1.5 * eager).all()


@pytest.mark.gpu
@needs_hopper
def test_a_frozen_norms_block_takes_no_pass_of_its_own_backward():
    block = torchvision.models.resnet.Bottleneck(256, 64, norm_layer=NORMS["frozen"])
    model = nn.Sequential(block, nn.Conv2d(256, 64, 1, bias=False)).cuda().requires_grad_(False)
    x = noise(4, 256, 14, 14, device="cuda", dtype=HALF, layout=NHWC, grad=True)
    with forcing(lambda choice: choice.kind in OWN, or_else=lambda choice: choice.kind == FUSED):
        with torch.autocast("cuda", HALF):
            y = fuse(model)(x)
        names = kernels_run_by(lambda: torch.autograd.grad(y, x, y))
    passes = [name for name in names if "copy" not in name]
    assert len(passes) == 4 and all("_conv_kernel" in name for name in passes)


@pytest.mark.gpu
@needs_hopper
def test_a_live_block_takes_no_pass_for_statistics_or_for_its_shortcut():
    block = fuse(stage(nn.BatchNorm2d, 64)[0].cuda())
    x = noise(4, 64, 14, 14, device="cuda", dtype=HALF, layout=NHWC)
    wide = forcing(lambda choice: choice.kind == WIDE, or_else=lambda choice: choice.kind == TORCH)
    with wide, torch.autocast("cuda", HALF):
        block(x)
        names = kernels_run_by(lambda: block(x))
    assert not any("Moments" in name for name in names)
    assert sum("epilogue_kernel" in name for name in names) == 3


def test_a_frozen_norms_block_is_fused_to_its_end_and_returns_float32_under_autocast(device):
    fused, plain = twins(stage(NORMS["frozen"]), device, torch.float32)
    x = noise(3, 4, 9, 8, device=device)
    with torch.autocast(device, BFLOAT):
        ours, theirs = fused(x), plain(x)
    assert ours.dtype == theirs.dtype == torch.float32
    assert explain(fused).layers[-1].pattern == "conv + batch norm + add + relu"


def test_a_relu_before_a_max_pool_saves_nothing_of_its_own(device):
    layers = nn.Conv2d(8, 8, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, 1)
    fused, plain = twins(nn.Sequential(*layers), device)
    for _ in range(3):
        assert_same_step(fused, plain, noise(2, 8, 13, 14, device=device))
    (plan,) = plans_of(fused)
    assert (2, 8, 11, 12) not in [value.spec.shape for value in plan.executable.graph.kept]


def test_neighbours_that_could_be_joined_give_the_same_outputs(device):
    model = stage(nn.BatchNorm2d).to(device)
    assert_same_outputs(freeze(model), model, noise(3, 4, 9, 8, device=device))


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
@pytest.mark.parametrize("joins", [0, SHORTCUT | POOL, FOLLOWER, SHORTCUT | FOLLOWER | POOL])
def test_a_frozen_resnet_with_its_layers_joined(name, joins):
    model = with_random_norms(torchvision.models.get_model(name)).cuda().eval()
    x = noise(3, 3, 97, 130, device="cuda")
    exact = copy.deepcopy(model).double()(x.double())
    with torch.autocast("cuda", HALF):
        eager = relative_error(model(x), exact)
    frozen = freeze(model, HALF)
    with forcing(
        lambda choice: choice.kind in OWN and choice.joins & ~joins == 0,
        or_else=lambda choice: choice.kind in (APART, TORCH),
    ):
        assert relative_error(frozen(x), exact) <= 1.5 * eager
        launched = sum("_conv_kernel" in kernel for kernel in kernels_run_by(lambda: frozen(x)))
    shortcuts, followers = (3, 0) if name == "resnet18" else (4, 12)
    saved = shortcuts * bool(joins & SHORTCUT) + followers * bool(joins & FOLLOWER)
    assert launched == explain(frozen).total - saved


class Tapped(nn.Module):
    """Three bottlenecks whose second one's residual may be wanted afterwards."""

    def __init__(self, returns_it):
        super().__init__()
        self.blocks = nn.ModuleList(torchvision.models.resnet.Bottleneck(256, 64) for _ in range(3))
        self.returns_it = returns_it

    def forward(self, x):
        tap = self.blocks[0](x)
        y = self.blocks[2](self.blocks[1](tap))
        return (y, tap) if self.returns_it else (y,)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("returns_it", [False, True])
def test_only_a_residual_that_nothing_else_needs_is_overwritten(returns_it):
    model = with_random_norms(Tapped(returns_it)).cuda().eval()
    x = noise(4, 256, 32, 32, device="cuda", dtype=HALF, layout=NHWC)
    frozen, before, exact = freeze(model, HALF), x.clone(), model.double()(x.double())
    with forcing(lambda choice: choice.kind in OWN):
        for ours, right in zip(frozen(x), exact, strict=True):
            assert_close(ours, right, slack=2)
    assert torch.equal(x, before)
