"""Squeeze-excite's two layers and the global average pool, from moments, against float64."""

import pytest
import torch
import torch.nn.functional as F

from fusedconv.backends.cuda.kernels import squeeze
from fusedconv.graph.expression import NUMBER, OPERAND, Builder, Symbol
from fusedconv.graph.ops import Pointwise
from fusedconv.graph.values import describe
from tests.feature_maps import Fused, assert_compile_without_spills, plant_extremes, run, unwritten
from tests.helpers import BFLOAT, DOUBLE, FLOAT, HALF, assert_close, noise

PIXELS, SLOPE = 7, 0.25


def applying(name, *others, numbers=()):
    builder = Builder()
    return Pointwise(builder.expression(builder(name, Symbol(OPERAND, 0), *others)), numbers, FLOAT)


INNER, OUTER = applying("leaky_relu", Symbol(NUMBER, 0), numbers=(SLOPE,)), applying("sigmoid")


def moments_for(images, parts, channels, device="cpu", powers=1):
    shape = powers, images, parts, channels
    return noise(*shape, dtype=DOUBLE, device=device, scale=PIXELS * parts**-0.5)


def tensors_for(images, channels, hidden, dtype, bias_dtype, device="cpu"):
    """Each layer's weight and bias, and the result."""
    tensors = []
    for rows, columns in ((hidden, channels), (channels, hidden)):
        tensors.append(noise(rows, columns, dtype=dtype, device=device, scale=columns**-0.5))
        tensors.append(bias_dtype and noise(rows, dtype=bias_dtype, device=device))
    return [*tensors, unwritten(images, channels, dtype=dtype, device=device)]


def described(tensors, inner=INNER):
    specs = [None if each is None else describe(each) for each in tensors]
    return *specs[:2], inner, *specs[2:4], OUTER, specs[4]


def check(gpu_like, gpu, moments, tensors):
    assert squeeze.suits(*described(tensors))
    launch = squeeze.launch(gpu, describe(moments), PIXELS, *described(tensors))
    run(gpu_like, launch, moments, *tensors)
    wide = [None if each is None else each.double() for each in tensors]
    hidden = F.leaky_relu(F.linear(moments[0].sum(1) / PIXELS, *wide[:2]), SLOPE)
    assert_close(tensors[4], F.linear(hidden, *wide[2:4]).sigmoid())
    return launch


@pytest.mark.parametrize("multiprocessors", [1, 132], ids=["alone", "in clusters"])
@pytest.mark.parametrize(
    "images, parts, channels, hidden, dtype, bias_dtype",
    [
        (5, 2, 1152, 48, HALF, HALF),
        (1, 1601, 16, 4, HALF, HALF),
        (6, 3, 232, 58, BFLOAT, FLOAT),
        (2, 1, 104, 378, BFLOAT, FLOAT),
        (3, 40, 51, 7, FLOAT, None),
        (3, 1, 6000, 2, FLOAT, None),
    ],
)
def test_both_layers(gpu_like, multiprocessors, images, parts, channels, hidden, dtype, bias_dtype):
    gpu = gpu_like.gpu._replace(multiprocessors=multiprocessors)
    tensors = tensors_for(images, channels, hidden, dtype, bias_dtype, gpu_like.device)
    launch = check(gpu_like, gpu, moments_for(images, parts, channels, gpu_like.device, 2), tensors)
    assert (launch.cluster > 1) == (multiprocessors > 1 and gpu.capability >= (9, 0))


def test_a_nan_or_an_inf_stays_in_its_image(gpu_like):
    moments = moments_for(6, 2, 24, gpu_like.device)
    moments[0, 1, 0, 0], moments[0, 4, 1, 23] = torch.nan, torch.inf
    tensors = tensors_for(6, 24, 4, HALF, HALF, gpu_like.device)
    check(gpu_like, gpu_like.gpu, moments, tensors)
    assert tensors[4][[0, 2, 3, 5]].isfinite().all()


@pytest.mark.parametrize(
    "images, parts, channels, dtype, is_busy",
    [(3, 1, 520, HALF, False), (2, 1601, 16, HALF, False), (3, 9, 75, FLOAT, True)],
)
def test_the_mean(gpu_like, images, parts, channels, dtype, is_busy):
    moments = plant_extremes(moments_for(images, parts, channels, gpu_like.device))
    after = Fused((images, channels), dtype, gpu_like.device, is_busy, margin=8)
    launch = squeeze.mean_launch(gpu_like.gpu, describe(moments), PIXELS, after.fusion)
    run(gpu_like, launch, moments, *after.operands, *after.results)
    after.assert_stored(moments[0].sum(1) / PIXELS)


def test_what_the_kernel_cannot_do_is_refused():
    tensors = tensors_for(2, 16, 4, HALF, FLOAT)
    first, _, second, bias, result = tensors
    assert squeeze.suits(*described([first[..., None, None], *tensors[1:]]))
    for position, other in (
        (0, first.float()),
        (2, second.t().contiguous().t()),
        (3, bias[:8]),
        (4, result.repeat(1, 2)[:, :16]),
    ):
        assert not squeeze.suits(*described([*tensors[:position], other, *tensors[position + 1 :]]))
    assert not squeeze.suits(*described(tensors, applying("add", Symbol(OPERAND, 1))))
    assert not squeeze.suits(*described(tensors_for(1, 2**14, 4, HALF, None)))


def test_both_kernels_compile():
    def launches_on(gpu):
        moments = describe(moments_for(2, 1, 24))
        for hidden, dtype in ((6, BFLOAT), (8, FLOAT)):
            layers = described(tensors_for(2, 24, hidden, dtype, FLOAT))
            yield squeeze.launch(gpu, moments, PIXELS, *layers)
        yield squeeze.mean_launch(gpu, moments, PIXELS, Fused((2, 24), HALF, is_busy=True).fusion)

    assert_compile_without_spills(launches_on)
