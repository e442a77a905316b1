"""The weight gradient of depthwise and grouped convolutions against float64."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from fusedconv.activations import IDENTITY
from fusedconv.backends.cuda.choice import KINDS
from fusedconv.backends.cuda.jit.compiler import OLDEST
from fusedconv.backends.cuda.jit.launch import Launcher
from fusedconv.backends.cuda.kernels import grouped_gradient
from fusedconv.backends.cuda.kernels.elementwise import addresses
from fusedconv.backends.cuda.kernels.grouped_gradient import Tile
from fusedconv.backends.cuda.thin_layers import widen
from fusedconv.backends.cuda.tuning import timed
from fusedconv.backends.cuda.tuning.runners import build_runner
from fusedconv.backends.problem import DATA_GRAD, WEIGHT_GRAD, ConvProblem
from fusedconv.graph.values import describe
from tests import fused_convs
from tests.emulator import emulating
from tests.feature_maps import unwritten
from tests.fused_convs import BESIDE, H100, drawn, filled, problem, spec, spoil
from tests.helpers import BFLOAT, FLOAT, assert_close
from tests.test_depthwise import layer, tiled

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")


def gradient(*arguments, **more):
    """Of the layer that these arguments describe."""
    return gradient_of(layer(*arguments, **more))


def gradient_of(p):
    geometry, absent = (p.stride, p.padding, p.dilation, p.groups), [None] * 4
    forward = ConvProblem(p.x, p.weight, *absent, *geometry, IDENTITY, p.x.dtype, p.out_shape, True)
    return forward.gradient(WEIGHT_GRAD)


def expected_gradient(p, x, dy):
    x, dy = x.cpu().double(), dy.cpu().double()
    window = p.out_shape[2:]
    axes = zip(dy.shape[2:], p.stride, p.dilation, window, strict=True)
    down, across = ((out - 1) * s + d * (k - 1) + 1 for out, s, d, k in axes)
    padded = F.pad(x, (p.padding[1], across, p.padding[0], down))[..., :down, :across]
    windows = F.unfold(padded, window, p.dilation, 0, p.stride).unflatten(1, (p.groups, -1))
    products = dy.flatten(2).unflatten(1, (p.groups, -1)) @ windows.mT
    return products.sum(0).view(p.out_shape)


def computed_gradient(gpu_like, p, choice, x, dy):
    launches, scratch_bytes = grouped_gradient.launches(gpu_like.gpu, p, choice)
    scratch = unwritten(scratch_bytes // 4, dtype=FLOAT, device=gpu_like.device)
    result, buffer = filled(p.result, BESIDE, gpu_like.device)
    Launcher(gpu_like.gpu, launches).launch(addresses(x, dy, result.fill_(torch.nan), scratch))
    found = result.cpu().clone()
    result.fill_(BESIDE)
    assert (buffer == BESIDE).all()
    return found


def spoiled_weights(p, x, dy):
    """Those whose filter or channel has a NaN or an Inf."""
    channels, filters = (~t.cpu().isfinite().all(0).flatten(1).all(1) for t in (x, dy))
    pairs = filters.view(p.groups, -1, 1) | channels.view(p.groups, 1, -1)
    return pairs.view(*p.out_shape[:2], 1, 1).expand(p.out_shape)


def check(gpu_like, p, *tiles):
    gpu = gpu_like.gpu
    if p.dtype == BFLOAT and gpu.capability < (8, 0):
        pytest.skip("needs compute capability 8.0")
    choices = [Tile(*tile).choice for tile in tiles] or grouped_gradient.choices(gpu, p)
    assert choices
    x, dy = (drawn(each, gpu_like.device) for each in (p.x, p.weight))
    expected = expected_gradient(p, x, dy)
    for choice in choices:
        assert grouped_gradient.can_run(gpu, p, choice)
        assert_close(computed_gradient(gpu_like, p, choice, x, dy), expected)
    spoil(x), spoil(dy[:, 1:-1])
    expected, others = expected_gradient(p, x, dy), ~spoiled_weights(p, x, dy)
    for choice in choices:
        found = computed_gradient(gpu_like, p, choice, x, dy)
        assert not found[~expected.isfinite()].isfinite().any()
        assert_close(found[others], expected[others])


LAYERS = {
    "3x3": gradient((3, 40, 23, 19), 3, 1, 1),
    "5x5, stride 2": gradient((3, 24, 13, 20), 5, 2, 2, dtype=BFLOAT),
    "groups of 24": gradient((2, 72, 9, 11), 3, 2, 1, group_size=24),
    "fewer filters": gradient_of(problem(spec((2, 40, 9, 19)), 16, 3, 1, 1)),
    "more filters, in groups": gradient_of(problem(spec((2, 24, 9, 11)), 72, 3, 2, 1, groups=3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_choice(gpu_like, name):
    check(gpu_like, LAYERS[name])


@pytest.mark.parametrize(
    "p, tile",
    [
        (gradient((2, 24, 9, 17), 7, 1, 3), (2, 1, 1, 1, 1, 4, 1, 2)),
        (gradient((5, 8, 1, 1), 3, 1, 1, group_size=2), (1, 1, 1, 1, 1, 2, 2, 3)),
        (
            gradient((2, 16, 9, 37), (2, 5), (1, 3), 2, (2, 3), group_size=4),
            (2, 1, 1, 1, 1, 2, 1, 3),
        ),
        (gradient((3, 24, 8, 8), 3, 2, 0, after=1, group_size=8), (3, 1, 1, 1, 1, 4, 2, 2)),
        (gradient((3, 48, 7, 7), 3, 1, 1, group_size=16), (2, 2, 2, 2, 2, 7, 2, 2)),
        (gradient((2, 112, 5, 9), 3, 1, 1, group_size=56), (1, 4, 4, 2, 2, 2, 1, 3)),
        (gradient((1, 64, 6, 5), 3, 2, 1, group_size=64, dtype=BFLOAT), (1, 8, 4, 2, 4, 2, 2, 2)),
    ],
)
def test_other_windows_and_groups(gpu_like, p, tile):
    check(gpu_like, p, tile)


@pytest.mark.parametrize(
    "x, filters, geometry, channels",
    [
        (spec((2, 3, 18, 22)), 64, (7, 2, 3), (4, 0)),
        (spec((2, 4, 12, 20), BFLOAT), 24, (4, 4, 0), (4, 0)),
        (spec((2, 1, 9, 12)), 5, ((2, 3), (1, 2), (0, 2)), (4, 8)),
        (spec((2, 3, 9, 21)), 16, (3, 2, 1), (8, 0)),
        (spec((2, 7, 9, 12)), 16, (3, 1, 2, 2), (8, 0)),
        (spec((2, 16, 9, 12)), 1, (3, 1, 1), (0, 8)),
    ],
)
def test_a_first_or_last_layer(gpu_like, x, filters, geometry, channels):
    p = gradient_of(problem(x, filters, *geometry))
    assert widen(p).channels == channels
    x, dy = (drawn(each, gpu_like.device) for each in (p.x, p.weight))
    p = dataclasses.replace(p, x=describe(x), weight=describe(dy))
    runner = build_runner(p, timed.choices(gpu_like.gpu, p)[0])
    assert_close(runner(x, dy).cpu(), expected_gradient(p, x, dy))


def test_many_parts_are_summed(gpu_like):
    gpu_like.gpu = gpu_like.gpu._replace(multiprocessors=45)
    p, tile = gradient((45, 8, 20, 3), 3, 1, 1), Tile(1, 1, 1, 1, 1, 2, 1, 2)
    (_, summing), _ = grouped_gradient.launches(gpu_like.gpu, p, tile.choice)
    assert summing.parameters.count > summing.block[1] > 2
    check(gpu_like, p, tile)


@pytest.mark.parametrize("capability, stages", [((9, 0), 2), ((9, 0), 3), (OLDEST, 3)])
def test_several_tiles_in_the_other_order_and_on_the_oldest_gpu(capability, stages):
    with emulating(capability, reverse=True) as emulation:
        emulation.gpu = emulation.gpu._replace(multiprocessors=1)
        check(emulation, gradient((7, 40, 15, 18), 3, 1, 1), (4, 1, 1, 1, 1, 2, 2, stages))
    first, _ = emulation.launched[:2]
    assert first.parameters.tiles > stages * first.grid[1]


def test_what_it_cannot_take():
    p = gradient((2, 32, 9, 9), 3, dtype=BFLOAT)
    choice = grouped_gradient.choices(H100, p)[0]
    assert choice.kind in KINDS and str(choice) == "grouped kernel"
    assert grouped_gradient.can_run(H100, gradient((9, 32, 50, 3), 3), choice)
    assert not grouped_gradient.can_run(H100, gradient((2, 32, 9, 9), 3, group_size=16), choice)
    assert not grouped_gradient.can_run(H100, p, tiled(4, 4, 1))
    assert not grouped_gradient.choices(H100._replace(capability=OLDEST), p)
    for other in (
        gradient((2, 36, 9, 9), 3),
        gradient((0, 32, 9, 9), 3),
        gradient((2, 32, 9, 9), 3, dtype=FLOAT),
        gradient((2, 48, 9, 9), 3, group_size=12),
        gradient((2, 256, 9, 9), 3, group_size=128),
        gradient((2, 32, 19, 19), 9),
        dataclasses.replace(p, weight=spec((2, 64, 7, 7), BFLOAT), out_shape=(64, 1, 3, 3)),
        dataclasses.replace(p, channels_last=False),
        dataclasses.replace(p, direction=DATA_GRAD),
    ):
        assert not grouped_gradient.choices(H100, other)
        assert not grouped_gradient.can_run(H100, other, choice)


@pytest.mark.parametrize(
    "p",
    [
        gradient((64, 96, 56, 56), 7, 1, 3),
        gradient((64, 448, 28, 28), 3, 2, 1, group_size=56),
        widen(gradient_of(problem(spec((128, 3, 224, 224)), 64, 7, 2, 3))).problem,
    ],
)
def test_it_compiles_without_spills_and_needs_little_scratch(p):
    for gpu in fused_convs.gpus_from(OLDEST):
        choice = grouped_gradient.choices(gpu, p)[0]
        launches, scratch_bytes = grouped_gradient.launches(gpu, p, choice)
        assert scratch_bytes < 8 * 2**20
        for launch in launches:
            fused_convs.assert_compiles_without_spills(launch, gpu)
