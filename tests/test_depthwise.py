"""The depthwise kernel against float64."""

import pytest
import torch

from fusedconv.backends.cuda.choice import DEPTHWISE, Choice
from fusedconv.backends.cuda.jit.compiler import OLDEST
from fusedconv.backends.cuda.kernels import depthwise
from fusedconv.graph.layout import dense_strides
from tests.emulator import emulating
from tests.feature_maps import run, unwritten
from tests.fused_convs import (
    BARE,
    GATED,
    H100,
    SILU,
    assert_compiles_without_spills,
    assert_launch_gives,
    drawn,
    drawn_layer,
    expected_results,
    gpus_from,
    problem,
    spec,
    spoil,
)
from tests.helpers import BFLOAT, DOUBLE, FLOAT, HALF, assert_close

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")


def layer(shape, window, *geometry, dtype=HALF, group_size=1, margin=0, **more):
    x, groups = spec(shape, dtype, margin), shape[1] // group_size
    return problem(x, shape[1], window, *geometry, groups=groups, margin=margin, **more)


def tiled(octets, rows, panels):
    return Choice(DEPTHWISE, engine=0, knobs=((0, octets), (1, rows), (2, panels)))


def check(gpu_like, p, *choices):
    gpu, x = gpu_like.gpu, drawn(p.x, gpu_like.device)
    others = drawn_layer(p, gpu_like.device)
    choices = choices or list(depthwise.choices(gpu, p))
    assert choices
    for inputs in ([x, *others], [spoil(drawn(p.x, gpu_like.device)), *others]):
        expected = expected_results(p, *inputs)
        for choice in choices:
            launch, parts = depthwise.launch(gpu, p, choice), depthwise.moment_parts(gpu, p, choice)
            assert_launch_gives(gpu_like, launch, p, inputs, expected, parts)


LAYERS = {
    "3x3": layer((3, 40, 23, 19), 3, 1, 1, powers=1),
    "3x3, stride 2, same": layer((2, 24, 20, 38), 3, 2, 0, after=1, dtype=BFLOAT, powers=1),
    "5x5 on a slice": layer((3, 88, 7, 7), 5, 1, 2, margin=8, epilogue=GATED, powers=1),
    "5x5, stride 2": layer((1, 16, 29, 14), 5, 2, 2, epilogue=BARE),
    "7x7": layer((2, 32, 14, 17), 7, 1, 3, dtype=BFLOAT, epilogue=BARE),
    "dilated": layer((2, 16, 19, 37), 3, (1, 2), (2, 3), (2, 3), powers=1),
    "groups of 4": layer((2, 48, 9, 11), 3, 1, 1, group_size=4),
    "groups of 24": layer((2, 120, 15, 14), 3, 1, 1, group_size=24, margin=8, powers=1),
    "groups of 16, stride 2": layer((3, 48, 13, 21), 3, 2, 1, group_size=16, dtype=BFLOAT),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_choice(gpu_like, name):
    check(gpu_like, LAYERS[name])


@pytest.mark.parametrize(
    "p, tile",
    [
        (layer((5, 8, 1, 1), 3, 1, 1, powers=1), (1, 2, 2)),
        (layer((1, 72, 5, 20), (1, 7), 1, (0, 3)), (9, 4, 1)),
        (layer((2, 16, 17, 5), (7, 1), 1, (3, 0), dtype=BFLOAT), (2, 8, 2)),
        (layer((1, 16, 12, 18), 9, 1, 4, epilogue=BARE), (2, 7, 1)),
        (layer((1, 16, 20, 70), (2, 4), (4, 3), (3, 0), after=(9, -2), powers=1), (2, 2, 1)),
        (layer((2, 16, 5, 6), 3, 1, 12, 12, powers=1), (2, 2, 2)),
        (layer((3, 24, 9, 9), 3, 2, 1, group_size=2, dtype=BFLOAT), (2, 4, 2)),
        (layer((1, 16, 9, 9), 3, 1, 1, group_size=8), (2, 7, 1)),
        (layer((2, 96, 9, 18), 3, 1, 2, 2, group_size=32, epilogue=GATED), (8, 4, 2)),
        (layer((1, 72, 11, 35), (2, 3), 2, 1, group_size=24, powers=1), (9, 4, 1)),
    ],
)
def test_other_windows_and_groups(gpu_like, p, tile):
    check(gpu_like, p, tiled(*tile))


def test_a_result_of_float32_that_is_stored_lane_by_lane(gpu_like):
    p = problem(spec((2, 16, 6, 9)), 16, 3, groups=16, epilogue=BARE, powers=1)
    epilogue = p.epilogue._replace(results=(spec(p.out_shape, FLOAT, margin=3),))
    check(gpu_like, p._replace(epilogue=epilogue), tiled(2, 4, 1))


@pytest.mark.parametrize("tile", [(4, 14, 1), (6, 7, 2)])
def test_a_block_walks_several_strips_of_several_tiles(gpu_like, tile):
    gpu_like.gpu = gpu_like.gpu._replace(multiprocessors=1)
    p = layer((7, 56, 27, 20), 3, 1, 1, powers=1)
    launch = depthwise.launch(gpu_like.gpu, p, tiled(*tile))
    assert launch.parameters.fixed.rows.length > tile[1]
    assert launch.parameters.fixed.strips > launch.grid[1]
    check(gpu_like, p, tiled(*tile))


@pytest.mark.parametrize("capability, dtype", [((9, 0), HALF), (OLDEST, HALF), (OLDEST, BFLOAT)])
def test_in_the_other_order_and_on_the_oldest_gpu(capability, dtype):
    with emulating(capability, reverse=True) as emulation:
        emulation.gpu = emulation.gpu._replace(multiprocessors=1)
        check(emulation, layer((5, 40, 15, 18), 3, 1, 1, dtype=dtype, powers=1), tiled(4, 4, 2))


def assert_moments_fit(gpu_like, launch, p, inputs, expected, parts):
    """The last input is the bias, and a large one must not cost the variance its digits."""
    images, channels = 1 if p.sums_batch else p.out_shape[0], p.out_shape[1]
    y = drawn(p.epilogue.results[0], gpu_like.device)
    moments = unwritten(p.powers, images, parts, channels, dtype=DOUBLE, device=gpu_like.device)
    run(gpu_like, launch, *inputs, y, moments)
    assert_close(y, *expected)
    y = y.double().transpose(0, 1).reshape(channels, images, -1).transpose(0, 1)
    means = moments.sum(2) / y.shape[2]
    assert_close(means[0], y.mean(2), FLOAT)
    if p.powers == 2:
        assert_close(means[1] - means[0] ** 2, y.var(2, correction=0), FLOAT)


def check_moments(gpu_like, p, *choices):
    gpu, (weight, bias) = gpu_like.gpu, drawn_layer(p, gpu_like.device)
    bias[:, ::2] = 1000
    choices = choices or list(depthwise.choices(gpu, p))
    assert choices
    for x in (drawn(p.x, gpu_like.device), spoil(drawn(p.x, gpu_like.device))):
        expected = expected_results(p, x, weight, bias)
        for choice in choices:
            launch, parts = depthwise.launch(gpu, p, choice), depthwise.moment_parts(gpu, p, choice)
            assert_moments_fit(gpu_like, launch, p, [x, weight, bias], expected, parts)


def before_batch_norm(*arguments, powers=2, **more):
    return layer(*arguments, powers=powers, **more)._replace(sums_batch=True)


@pytest.mark.parametrize(
    "p",
    [
        before_batch_norm((5, 24, 13, 19), 3, 1, 1),
        before_batch_norm((3, 16, 13, 13), 5, 2, 2, dtype=BFLOAT),
        before_batch_norm((3, 16, 5, 9), 3, 1, 1, powers=1),
        layer((3, 16, 17, 7), 3, 1, 1, powers=2),
        before_batch_norm((3, 48, 9, 7), 3, 1, 1, group_size=24),
    ],
)
def test_the_moments_of_each_choice(gpu_like, p):
    check_moments(gpu_like, p)


@pytest.mark.parametrize("reverse, sums_batch", [(False, True), (True, True), (True, False)])
def test_the_moments_of_several_strips_in_either_order(reverse, sums_batch):
    p = layer((7, 56, 9, 17), 3, 1, 1, powers=2)._replace(sums_batch=sums_batch)
    with emulating(reverse=reverse) as emulation:
        emulation.gpu = emulation.gpu._replace(multiprocessors=2)
        check_moments(emulation, p, tiled(6, 4, 2))
    assert all(each.parameters.fixed.strips > each.grid[1] > 1 for each in emulation.launched)


def test_a_larger_batch_has_no_more_parts():
    for images in (64, 4096):
        p = before_batch_norm((images, 240, 28, 28), 5, 1, 2)
        parts = depthwise.moment_parts(H100, p, next(depthwise.choices(H100, p)))
        assert parts <= H100.multiprocessors


def test_what_it_cannot_take():
    p = layer((2, 32, 9, 9), 3)
    assert list(depthwise.choices(H100, p))
    wide = layer((2, 32, 9, 9), 3, group_size=16, dtype=BFLOAT)
    assert not list(depthwise.choices(H100._replace(capability=OLDEST), wide))
    for other in (
        layer((2, 36, 9, 9), 3),
        layer((2, 32, 9, 9), 3, margin=2),
        layer((2, 32, 9, 9), 3, dtype=FLOAT),
        layer((2, 32, 9, 9), 5, group_size=16),
        layer((2, 80, 9, 9), 3, group_size=40),
        layer((2, 32, 19, 19), 11),
        problem(p.x, 64, 3, groups=32),
        p._replace(x=p.x._replace(strides=dense_strides(p.x.shape, False))),
        p._replace(x=spec((2, 32, 9)), weight=spec((32, 1, 3))),
        p._replace(prologue=p.epilogue),
    ):
        assert not list(depthwise.choices(H100, other))


@pytest.mark.parametrize("channels, side", [(32, 112), (240, 28), (672, 14)])
def test_one_image_is_shared_among_most_multiprocessors(channels, side):
    p = layer((1, channels, side, side), 3, 1, 1)
    slabs, walkers = depthwise.launch(H100, p, next(depthwise.choices(H100, p))).grid
    assert slabs * walkers > H100.multiprocessors / 2


@pytest.mark.parametrize(
    "p",
    [
        layer((128, 96, 112, 112), 3, 2, 1, epilogue=SILU, powers=1),
        layer((128, 240, 28, 28), 5, 1, 2, epilogue=GATED, dtype=BFLOAT, powers=1),
        layer((128, 96, 56, 56), 7, 1, 3, epilogue=BARE),
        before_batch_norm((64, 672, 14, 14), 5, 1, 2, epilogue=BARE, dtype=BFLOAT),
        layer((128, 576, 14, 14), 3, 1, 1, group_size=24, powers=1),
    ],
)
def test_it_compiles_without_spills(p):
    for gpu in gpus_from(OLDEST):
        launch = depthwise.launch(gpu, p, next(depthwise.choices(gpu, p)))
        assert_compiles_without_spills(launch, gpu)
