"""A convolution that takes in the nearest upsampling before it."""

import copy

import pytest
import torch
from torch import nn

from fusedconv import explain, freeze
from fusedconv.backends.cuda import nodes as cuda_nodes
from fusedconv.backends.cuda.kernels.folder import NativeFolder
from fusedconv.backends.folder import FoldJob
from fusedconv.graph.ops import Fold
from fusedconv.runtime import inference
from tests.emulator.tuning import CUDNN, OURS, tuning
from tests.helpers import BFLOAT, DOUBLE, HALF, NHWC, assert_close, noise, relative_error
from tests.models import check, with_random_norms


def decoder(upsampling=None, window=3, padding=1, **options):
    layers = (
        nn.Conv2d(8, 16, 1),
        upsampling or nn.Upsample(scale_factor=2),
        nn.Conv2d(16, 24, window, padding=padding, **options),
        nn.BatchNorm2d(24),
        nn.LeakyReLU(0.2),
    )
    return with_random_norms(nn.Sequential(*layers)).eval()


def is_absorbed(frozen):
    return "upsampling" in explain(frozen).layers[1].pattern


@pytest.fixture
def always(monkeypatch):
    backend = inference._BACKEND._replace(is_faster=lambda *_: True)
    monkeypatch.setattr(inference, "_BACKEND", backend)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 1, "padding": 0},
        {"window": (2, 5), "padding": (1, 0)},
        {"upsampling": nn.Upsample((12, 14), mode="nearest-exact")},
    ],
)
def test_any_window(always, device, options):
    assert is_absorbed(check(decoder(**options), device))


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2},
        {"dilation": 2},
        {"groups": 2},
        {"padding": 3},
        {"padding_mode": "reflect"},
        {"upsampling": nn.Upsample(scale_factor=2.1)},
        {"upsampling": nn.Upsample(scale_factor=(2, 3))},
        {"upsampling": nn.Upsample(scale_factor=2, mode="bilinear")},
    ],
)
def test_other_layers_stay_apart(always, device, options):
    assert not is_absorbed(check(decoder(**options), device))


@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
def test_half_precision_and_a_weight_that_changes(always, device, dtype):
    model = decoder().to(device)
    frozen, x = freeze(model, dtype), noise(2, 8, 9, 11, device=device, layout=NHWC)
    for _ in range(3):
        with torch.no_grad():
            exact = copy.deepcopy(model).double()(x.double())
            eager = copy.deepcopy(model).to(dtype)(x.to(dtype))
        assert relative_error(frozen(x), exact) <= 1.5 * relative_error(eager, exact)
        assert is_absorbed(frozen)
        for each in (model, frozen):
            each[2].weight.data.copy_(each[2].weight.flip(0, 3))


def test_taps_whose_sum_is_beyond_float16_stay_apart(always, device):
    model = decoder(bias=False)[:3].to(device)
    with torch.no_grad():
        model[0].weight.mul_(1e-3), model[0].bias.zero_(), model[2].weight.fill_(20000)
    frozen = freeze(model, HALF)
    assert frozen(noise(2, 8, 5, 6, device=device)).isfinite().all()


@pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")
@pytest.mark.parametrize("favourites, expected", [(OURS, False), (CUDNN, True)])
def test_the_tuner_decides(monkeypatch, favourites, expected):
    kernel_for = cuda_nodes._tuned_kernel_for

    def by_products(node):
        kernel = kernel_for(node)
        return kernel._replace(
            microseconds=kernel.microseconds * (4 if node.op.is_transposed else 9)
        )

    monkeypatch.setattr(cuda_nodes, "_tuned_kernel_for", by_products)
    model, x = decoder()[:4], noise(2, 8, 9, 11, layout=NHWC)
    with tuning(favourites), torch.no_grad():
        frozen = freeze(model, BFLOAT)
        assert relative_error(frozen(x), model(x)) < 0.01
    assert is_absorbed(frozen) == expected


def test_the_kernel_spreads_a_scaled_weight(gpu_like, monkeypatch):
    if gpu_like.device == "cpu":
        monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    weight, gamma = noise(5, 6, 3, 2, device=gpu_like.device), noise(5, device=gpu_like.device)
    spread = weight.new_empty((5, 6, 4, 3), dtype=DOUBLE).contiguous(memory_format=NHWC)
    job = FoldJob(Fold(spreads=True), [weight, None, gamma, None, None], spread)
    NativeFolder([job], [weight.view(-1), gamma]).update(force=True)
    flipped = (weight.double() * gamma.double().view(-1, 1, 1, 1)).flip(2, 3)
    pads = ((left, 1 - left, top, 1 - top) for top in (0, 1) for left in (0, 1))
    assert_close(spread, sum(nn.functional.pad(flipped, each) for each in pads))
