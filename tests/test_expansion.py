"""The kernel that joins a 1x1 expansion with a depthwise convolution, against float64."""

import pytest
import torch

from fusedconv.backends.cuda.jit.compiler import OLDEST
from fusedconv.backends.cuda.kernels import expansion
from tests import fused_convs
from tests.emulator import emulating
from tests.fused_convs import BARE, GATED, H100, SILU, drawn, drawn_layer, problem, spec, spoil
from tests.helpers import BFLOAT, FLOAT, HALF
from tests.test_depthwise import assert_moments_fit, layer, tiled

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")


def layers(shape, channels, *geometry, dtype=HALF, margin=0, activation=SILU, **more):
    first = problem(spec(shape, dtype, margin), channels, 1, epilogue=activation)
    return first, layer(first.out_shape, *geometry, dtype=dtype, margin=margin, **more)


def check(gpu_like, first, second, *choices):
    gpu, device = gpu_like.gpu, gpu_like.device
    if gpu.capability < (8, 0):
        pytest.skip("needs compute capability 8.0")
    ones, others = drawn_layer(first, device), drawn_layer(second, device)
    choices = choices or list(expansion.choices(gpu, first, second))
    assert choices
    for x in (drawn(first.x, device), spoil(drawn(first.x, device))):
        (expanded,) = fused_convs.expected_results(first, x, *ones)
        expected = fused_convs.expected_results(second, expanded.to(x.dtype), *others)
        for choice in choices:
            launch = expansion.launch(gpu, first, second, choice)
            parts = expansion.moment_parts(gpu, first, second, choice)
            inputs = [x, *ones, *others]
            fused_convs.assert_launch_gives(gpu_like, launch, second, inputs, expected, parts)


LAYERS = {
    "3x3, stride 2": layers((2, 16, 21, 37), 88, 3, 2, 1, powers=1),
    "5x5 on a slice": layers((3, 24, 9, 7), 72, 5, 1, 2, dtype=BFLOAT, margin=8, epilogue=GATED),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_choice(gpu_like, name):
    check(gpu_like, *LAYERS[name])


def test_more_channels_come_in_than_a_block_makes(gpu_like):
    check(gpu_like, *layers((1, 96, 10, 19), 24, 3, 1, 2, 2, activation=BARE), tiled(2, 4, 1))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_block_takes_several_tiles_in_either_order(reverse):
    with emulating((8, 0), reverse) as emulation:
        emulation.gpu = emulation.gpu._replace(multiprocessors=1)
        check(emulation, *layers((3, 8, 15, 18), 40, 3, 1, 1, powers=1), tiled(4, 4, 2))
    assert all(each.parameters.fixed.strips > each.grid[1] for each in emulation.launched)


def test_it_sums_a_batch_and_its_squares():
    first, second = layers((3, 8, 9, 10), 24, 3, 1, 1, powers=2)
    second = second._replace(sums_batch=True)
    x, ones, others = drawn(first.x, "cpu"), drawn_layer(first, "cpu"), drawn_layer(second, "cpu")
    (expanded,) = fused_convs.expected_results(first, x, *ones)
    expected = fused_convs.expected_results(second, expanded.to(x.dtype), *others)
    with emulating() as emulation:
        chosen = emulation.gpu, first, second, tiled(2, 4, 2)
        launch, parts = expansion.launch(*chosen), expansion.moment_parts(*chosen)
        assert_moments_fit(emulation, launch, second, [x, *ones, *others], expected, parts)


def test_what_it_cannot_take():
    first, second = layers((2, 16, 9, 9), 32, 3)
    assert list(expansion.choices(H100, first, second))
    assert not list(expansion.choices(H100._replace(capability=OLDEST), first, second))
    per_pixel = first.epilogue._replace(operands=first.epilogue.results)
    in_float = first.epilogue._replace(results=(spec(first.out_shape, FLOAT),))
    for other in (
        problem(spec((2, 12, 9, 9)), 32, 1),
        problem(spec((2, 256, 9, 9)), 32, 1),
        problem(spec((2, 16, 9, 9), BFLOAT), 32, 1),
        problem(spec((2, 16, 18, 18)), 32, 1, 2),
        problem(spec((2, 16, 8, 8)), 32, 1, after=1),
        problem(first.x, 32, 3, 1, 1),
        problem(first.x, 32, 1, groups=2),
        problem(first.x, 32, 1, epilogue=GATED),
        first._replace(epilogue=per_pixel),
        first._replace(epilogue=in_float),
        first._replace(powers=1),
    ):
        assert not list(expansion.choices(H100, other, second))
    assert not list(expansion.choices(H100, first, problem(second.x, 32, 3)))


@pytest.mark.parametrize(
    "first, second",
    [
        layers((128, 16, 112, 112), 96, 3, 2, 1, powers=1),
        layers((128, 40, 28, 28), 240, 5, 1, 2, dtype=BFLOAT, powers=1),
    ],
)
def test_it_compiles_without_spills(first, second):
    for gpu in fused_convs.gpus_from((8, 0)):
        launch = expansion.launch(gpu, first, second, next(expansion.choices(gpu, first, second)))
        fused_convs.assert_compiles_without_spills(launch, gpu)
