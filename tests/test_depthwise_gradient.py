"""The data gradient of a depthwise convolution against float64."""

import itertools

import pytest
import torch

from fusedconv.backends.cuda.jit.compiler import OLDEST
from fusedconv.backends.cuda.kernels import depthwise_gradient
from fusedconv.backends.problem import Fusion
from tests import fused_convs
from tests.emulator import emulating
from tests.feature_maps import NormTerms, run, unwritten
from tests.fused_convs import BARE, GATED, H100, SILU, drawn, drawn_layer, spec, spoil
from tests.helpers import BFLOAT, DOUBLE, FLOAT
from tests.test_depthwise import layer, tiled

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")


def gradient(*arguments, epilogue=BARE, **more):
    """Of the layer that these arguments describe."""
    p = layer(*arguments, **more)
    operands = tuple(spec(each, p.x.dtype) for each in epilogue.operand_shapes(*p.x.shape))
    results = (p.x,) * len(epilogue.op.expression.results)
    return p._replace(x=p.epilogue.results[0], epilogue=Fusion(epilogue.op, operands, results))


def expected_results(p, *inputs):
    """Each pixel of dy is scattered over its window."""
    dy, weight, *operands = (t.cpu().double() for t in inputs)
    dx, size = torch.zeros(p.out_shape, dtype=DOUBLE), weight.shape[1]
    for tap in itertools.product(*map(range, weight.shape[2:])):
        matrices = weight[..., tap[0], tap[1]].reshape(p.groups, size, size, 1, 1)
        terms = (dy.unflatten(1, (p.groups, size, 1)) * matrices).sum(2).flatten(1, 2)
        axes = zip(dy.shape[2:], p.stride, tap, p.dilation, p.padding, strict=True)
        for dim, (count, stride, index, step, pad) in enumerate(axes, 2):
            places = torch.arange(count) * stride + index * step - pad
            is_inside = (places >= 0) & (places < dx.shape[dim])
            spread = terms.new_zeros(*terms.shape[:dim], dx.shape[dim], *terms.shape[dim + 1 :])
            inside = terms.index_select(dim, is_inside.nonzero()[:, 0])
            terms = spread.index_copy(dim, places[is_inside], inside)
        dx += terms
    (epilogue,) = (each for each in (BARE, SILU, GATED) if each.op == p.epilogue.op)
    return epilogue.reference(dx, *operands)


def check(gpu_like, p, *choices):
    gpu, others = gpu_like.gpu, drawn_layer(p, gpu_like.device)
    choices = choices or list(depthwise_gradient.choices(gpu, p))
    assert choices
    for dy in (drawn(p.x, gpu_like.device), spoil(drawn(p.x, gpu_like.device))):
        expected = expected_results(p, dy, *others)
        for choice in choices:
            launch = depthwise_gradient.launch(gpu, p, choice)
            parts = depthwise_gradient.moment_parts(gpu, p, choice)
            fused_convs.assert_launch_gives(gpu_like, launch, p, [dy, *others], expected, parts)


def test_the_expected_results_are_pytorchs():
    p = gradient((2, 16, 10, 13), (3, 4), (2, 1), (1, 2), (1, 2), group_size=4)
    dy, weight = (drawn(each, "cpu").double() for each in (p.x, p.weight))
    geometry = p.stride, p.padding, p.dilation, p.groups
    theirs = torch.nn.grad.conv2d_input(p.out_shape, weight, dy, *geometry)
    torch.testing.assert_close(expected_results(p, dy, weight), [theirs])


@pytest.mark.parametrize(
    "p",
    [
        gradient((3, 40, 22, 19), 3, 2, 1),
        gradient((2, 24, 13, 20), 5, 2, 2, dtype=BFLOAT, margin=8, epilogue=GATED),
    ],
)
def test_each_choice(gpu_like, p):
    check(gpu_like, p)


@pytest.mark.parametrize(
    "p, tile",
    [
        (gradient((1, 16, 9, 17), 7, 1, 3), (2, 7, 1)),
        (gradient((2, 16, 12, 18), 3, 2, 0, after=1, powers=1), (2, 4, 1)),
        (gradient((3, 8, 8, 10), (1, 4), 2, (1, 0)), (1, 2, 2)),
        (gradient((1, 16, 9, 20), 3, (1, 2), (2, 1), (2, 1), group_size=4), (2, 4, 2)),
    ],
)
def test_other_windows_and_groups(gpu_like, p, tile):
    check(gpu_like, p, tiled(*tile))


@pytest.mark.parametrize("capability", [(9, 0), OLDEST])
def test_several_tiles_in_the_other_order_and_on_the_oldest_gpu(capability):
    with emulating(capability, reverse=True) as emulation:
        emulation.gpu = emulation.gpu._replace(multiprocessors=1)
        check(emulation, gradient((5, 40, 15, 18), 3, 2, 1), tiled(4, 4, 2))
    assert all(each.parameters.fixed.strips > each.grid[1] for each in emulation.launched)


@pytest.mark.parametrize("stride, stores, sums_batch", [(1, True, True), (2, False, False)])
def test_the_sums_of_a_norms_gradient(gpu_like, stride, stores, sums_batch):
    bare, gpu, device = gradient((3, 40, 14, 19), 3, stride, 1), gpu_like.gpu, gpu_like.device
    inputs = drawn(bare.x, device), *drawn_layer(bare, device)
    own = expected_results(bare, *inputs)[0].to(device)
    terms = NormTerms(bare.out_shape, bare.x.dtype, device, stores, margin=8)
    p = bare._replace(epilogue=terms.fusion, powers=2, sums_batch=sums_batch)
    choices = list(depthwise_gradient.choices(gpu, p))
    assert choices
    for choice in choices:
        shape = 2, 1 if sums_batch else 3, depthwise_gradient.moment_parts(gpu, p, choice), 40
        moments = unwritten(*shape, dtype=DOUBLE, device=device)
        launch = depthwise_gradient.launch(gpu, p, choice)
        run(gpu_like, launch, *inputs, *terms.operands, *terms.results, moments)
        terms.assert_summed(own, moments)


def test_what_it_cannot_take():
    p = gradient((2, 32, 14, 14), 3, 2, 1)
    assert depthwise_gradient.can_run(H100, p, tiled(4, 8, 1))
    assert not depthwise_gradient.can_run(H100, p, tiled(4, 7, 1))
    for other in (
        gradient((2, 32, 14, 14), 3, 3),
        gradient((2, 32, 14, 14), 3, 2, 2, 2),
        gradient((2, 36, 14, 14), 3, 2),
        gradient((2, 32, 14, 14), 3, 2, dtype=FLOAT),
        gradient((2, 32, 14, 14), 3, 2, group_size=16),
        p._replace(x=spec((2, 32, 7)), weight=spec((32, 1, 3)), stride=(2,), dilation=(1,)),
    ):
        assert not list(depthwise_gradient.choices(H100, other))


def test_it_compiles_without_spills():
    p = gradient((64, 144, 56, 56), 5, 2, 2, dtype=BFLOAT, epilogue=GATED)
    for gpu in fused_convs.gpus_from(OLDEST):
        launch = depthwise_gradient.launch(gpu, p, next(depthwise_gradient.choices(gpu, p)))
        fused_convs.assert_compiles_without_spills(launch, gpu)
