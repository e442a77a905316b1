"""The kernel for first layers against float64."""

import pytest
import torch

from fusedconv.backends.cuda.choice import IMAGE, Choice
from fusedconv.backends.cuda.jit.compiler import OLDEST
from fusedconv.backends.cuda.kernels import first_layer
from fusedconv.graph.layout import dense_strides
from tests import fused_convs
from tests.emulator import emulating
from tests.fused_convs import BARE, GATED, H100, drawn, problem, spec, spoil
from tests.helpers import BFLOAT, FLOAT, HALF

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")


def planar(*shape, dtype=HALF):
    return spec(shape, dtype)._replace(strides=dense_strides(shape, False))


def tiled(rows, filters, teams, team_size):
    return Choice(IMAGE, engine=0, knobs=tuple(enumerate((rows, filters, teams, team_size))))


def check(gpu_like, p, *choices):
    if gpu_like.gpu.capability < (8, 0):
        pytest.skip("needs compute capability 8.0")
    others = fused_convs.drawn_layer(p, gpu_like.device)
    choices = choices or list(first_layer.choices(gpu_like.gpu, p))
    assert choices
    for x in (drawn(p.x, gpu_like.device, start=1), spoil(drawn(p.x, gpu_like.device))):
        expected = fused_convs.expected_results(p, x.to(p.weight.dtype), *others)
        for choice in choices:
            launch = first_layer.launch(gpu_like.gpu, p, choice)
            fused_convs.assert_launch_gives(gpu_like, launch, p, [x, *others], expected, 0)


LAYERS = {
    "3x3, stride 2": problem(planar(2, 3, 21, 70, dtype=FLOAT), 32, 3, 2, 1, dtype=HALF),
    "3x3 into a slice": problem(spec((2, 3, 11, 35), BFLOAT), 72, 3, 1, 1, margin=8),
    "4x4 patches": problem(planar(3, 3, 22, 41), 96, 4, 4, epilogue=BARE),
    "5x5, same": problem(planar(2, 1, 10, 18), 16, 5, 2, 1, after=2, epilogue=GATED),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_choice(gpu_like, name):
    check(gpu_like, LAYERS[name])


# Every other column of a crop, with its rows and columns exchanged.
STEPPED = spec((2, 4, 13, 9), FLOAT)._replace(strides=(2000, 401, 1, 34))


@pytest.mark.parametrize(
    "p, tile",
    [
        (problem(STEPPED, 40, 6, 2, 2, dtype=BFLOAT), (4, 32, 2, 2)),
        (problem(planar(1, 3, 17, 19), 24, 7, 2, 3, epilogue=BARE), (8, 32, 1, 4)),
        (problem(spec((2, 7, 9, 33), margin=1), 13, 3, 1, 1, epilogue=GATED), (16, 16, 1, 4)),
        (problem(planar(1, 2, 12, 40), 200, (2, 3), (3, 1), (4, 0), (2, 3)), (2, 32, 4, 2)),
        (problem(planar(3, 3, 1, 1), 8, 1, margin=3), (2, 16, 1, 4)),
    ],
)
def test_other_images_windows_and_filters(gpu_like, p, tile):
    check(gpu_like, p, tiled(*tile))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_block_takes_several_tiles_in_either_order(reverse):
    p, choice = problem(planar(3, 3, 19, 40), 48, 3, 1, 1), tiled(4, 16, 3, 2)
    with emulating((8, 0), reverse) as emulation:
        emulation.gpu = emulation.gpu._replace(multiprocessors=1)
        check(emulation, p, choice)
    assert all(each.parameters.fixed.tiles > 2 * each.grid[0] for each in emulation.launched)


def test_what_it_cannot_take():
    p = problem(planar(2, 4, 32, 32), 32, 3)
    assert list(first_layer.choices(H100, p))
    assert not list(first_layer.choices(H100._replace(capability=OLDEST), p))
    for other in (
        problem(planar(2, 9, 32, 32), 32, 3),
        problem(p.x, 32, 3, groups=2),
        problem(p.x, 32, 16, 16),
        problem(p.x, 32, 3, dilation=12, stride=40),
        problem(p.x, 32, 3, dtype=BFLOAT),
        problem(p.x._replace(dtype=FLOAT), 32, 3),
        p._replace(x=p.x._replace(strides=(1, 2**30, 32, 2))),
        p._replace(x=planar(2, 4, 32), weight=spec((32, 4, 3))),
        p._replace(prologue=p.epilogue),
        p._replace(powers=1),
    ):
        assert not list(first_layer.choices(H100, other))


@pytest.mark.parametrize(
    "p",
    [
        problem(planar(32, 3, 640, 640, dtype=FLOAT), 32, 3, 2, 1, dtype=HALF),
        problem(spec((128, 3, 224, 224), BFLOAT), 96, 4, 4, epilogue=BARE),
        problem(planar(128, 3, 224, 224), 64, 7, 2, 3),
    ],
)
def test_it_compiles_without_spills(p):
    for gpu in fused_convs.gpus_from((8, 0)):
        launch = first_layer.launch(gpu, p, next(first_layer.choices(gpu, p)))
        fused_convs.assert_compiles_without_spills(launch, gpu)
