"""Moments, and a group norm's small tables from them, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from fusedconv.backends.cuda.kernels import group_norm
from fusedconv.backends.cuda.kernels import moments as summing
from fusedconv.backends.problem import Fusion, unstored
from fusedconv.graph.moments import moment_parts
from fusedconv.graph.ops import copying
from fusedconv.graph.values import describe
from tests.feature_maps import (
    Fused,
    NormTerms,
    assert_compile_without_spills,
    feature_map,
    plant_extremes,
    run,
    unwritten,
)
from tests.helpers import BFLOAT, DOUBLE, FLOAT, HALF, assert_close, noise


def only_summed(x):
    return Fusion(copying(FLOAT), (), (unstored(describe(x)),))


def moments_of(gpu_like, x, powers, parts, terms=None, images=None):
    shape = powers, images or len(x), parts, x.shape[1]
    moments = unwritten(*shape, dtype=DOUBLE, device=x.device)
    assert summing.suits(describe(x))
    fusion, others = (
        (terms.fusion, terms.operands + terms.results) if terms else (only_summed(x), [])
    )
    run(
        gpu_like,
        summing.launch(gpu_like.gpu, describe(x), fusion, describe(moments)),
        x,
        *others,
        moments,
    )
    return moments


def factors_of(gpu_like, moments, pixels, groups, gamma=None, beta=None, saves=False):
    _, images, _, channels = moments.shape
    results = [
        unwritten(images, channels, dtype=FLOAT, device=moments.device)
        for _ in range(2 + 2 * saves)
    ]
    affine = (None if each is None else describe(each) for each in (gamma, beta))
    launch = group_norm.factors_launch(
        gpu_like.gpu, describe(moments), pixels, groups, 1e-5, *affine, saves
    )
    run(gpu_like, launch, moments, gamma, beta, *results)
    return results


@pytest.mark.parametrize(
    "dtype, shape, powers, parts",
    [
        (HALF, (2, 8, 37, 61), 2, 2),
        (HALF, (3, 24, 701), 2, 1),
        (HALF, (2, 264, 9, 11), 2, 3),
        (HALF, (2, 16, 5), 2, 7),
        (BFLOAT, (2, 256, 3, 4, 5), 1, 1),
        (BFLOAT, (3, 600, 1, 1), 1, 1),
        (FLOAT, (2, 96, 13, 15), 2, 2),
    ],
)
def test_the_moments_of_a_slice(gpu_like, dtype, shape, powers, parts):
    x = plant_extremes(feature_map(shape, dtype, gpu_like.device, 8))
    for power, sums in enumerate(moments_of(gpu_like, x, powers, parts), 1):
        assert_close(sums.sum(1), x.double().flatten(2).pow(power).sum(2), FLOAT)


@pytest.mark.parametrize("dtype, shape", [(HALF, (3, 40, 19, 23)), (FLOAT, (2, 264, 5, 7))])
def test_an_expression_is_summed_as_it_is_stored(gpu_like, dtype, shape):
    x = plant_extremes(feature_map(shape, dtype, gpu_like.device, 8))
    terms = Fused(shape, dtype, x.device, is_busy=True, margin=16)
    for power, sums in enumerate(moments_of(gpu_like, x, 2, 3, terms), 1):
        assert_close(sums.sum(1), terms.results[0].double().pow(power).sum((2, 3)), FLOAT)
    terms.assert_stored(x.double())


@pytest.mark.parametrize("images", [1, 3])
@pytest.mark.parametrize(
    "dtype, shape, stores", [(BFLOAT, (3, 24, 17, 21), True), (FLOAT, (3, 272, 3, 5), False)]
)
def test_a_pair_of_terms_over_each_image_or_the_batch(gpu_like, dtype, shape, stores, images):
    dy = plant_extremes(feature_map(shape, dtype, gpu_like.device, 8))
    terms = NormTerms(shape, dtype, dy.device, stores, margin=8)
    terms.assert_summed(dy.double(), moments_of(gpu_like, dy, 2, 4, terms, images))


@pytest.mark.parametrize("dtype", [HALF, FLOAT])
def test_a_large_mean_does_not_spoil_the_variance(gpu_like, dtype):
    x = feature_map((2, 16, 40, 50), dtype, gpu_like.device).add_(1000)
    moments = moments_of(gpu_like, x, 2, moment_parts(x.shape))
    scale, shift = factors_of(gpu_like, moments, 40 * 50, 16)
    variance, mean = torch.var_mean(x.double(), (2, 3), correction=0)
    assert_close(scale, (variance + 1e-5).rsqrt())
    assert_close(shift, -mean * (variance + 1e-5).rsqrt())


@pytest.mark.parametrize(
    "images, channels, groups, parts, gamma_dtype, beta_dtype",
    [
        (3, 100, 100, 1, None, None),
        (3, 30, 5, 3, HALF, DOUBLE),
        (3, 30, 3, 21, HALF, DOUBLE),
        (2, 6, 2, 1601, None, BFLOAT),
        (2, 1100, 1, 2, FLOAT, None),
    ],
)
def test_the_scale_and_shift(gpu_like, images, channels, groups, parts, gamma_dtype, beta_dtype):
    x = noise(images, channels, parts, 3, dtype=DOUBLE, device=gpu_like.device) + 2
    x[0, 0, 0, 0] = torch.inf
    moments = torch.stack([x.sum(3), x.square().sum(3)]).transpose(2, 3).contiguous()
    gamma, beta = (
        dtype and noise(2 * channels, dtype=dtype, device=x.device)[::2]
        for dtype in (gamma_dtype, beta_dtype)
    )
    scale, shift = factors_of(gpu_like, moments, 3 * parts, groups, gamma, beta)
    expected = F.group_norm(x, groups)
    expected = expected if gamma is None else expected * gamma.view(-1, 1, 1)
    expected = expected if beta is None else expected + beta.view(-1, 1, 1)
    assert_close(x * scale[..., None, None] + shift[..., None, None], expected, FLOAT)


@pytest.mark.parametrize(
    "images, channels, groups, gamma_dtype",
    [(3, 40, 40, None), (37, 24, 3, HALF), (2, 200, 2, FLOAT)],
)
def test_the_gradient_from_its_factors(gpu_like, images, channels, groups, gamma_dtype):
    x, dy = (noise(images, channels, 5, dtype=DOUBLE, device=gpu_like.device) + 2 for _ in "ab")
    gamma = gamma_dtype and noise(2 * channels, dtype=gamma_dtype, device=x.device)[::2]
    moments = torch.stack([x.sum(2), x.square().sum(2)])[:, :, None]
    scale, _, mean, inverse = factors_of(gpu_like, moments, 5, groups, gamma, saves=True)
    sums = torch.stack([dy.sum(2), (dy * (x - mean[..., None])).sum(2)]).float()
    shapes = mean.shape, mean.shape, (channels,), (channels,)
    results = [unwritten(*shape, dtype=FLOAT, device=x.device) for shape in shapes]
    described = describe(mean), 5, groups, gamma_dtype and describe(gamma)
    launch = group_norm.gradient_factors_launch(gpu_like.gpu, *described)
    run(gpu_like, launch, sums, mean, inverse, gamma, *results)

    weight = x.new_ones(channels) if gamma is None else gamma.double()
    leaves = [each.clone().requires_grad_() for each in (x, weight, weight)]
    expected = torch.autograd.grad(F.group_norm(leaves[0], groups, *leaves[1:]), leaves, dy)
    dx = scale[..., None] * dy + results[0][..., None] * x + results[1][..., None]
    for ours, right in zip((dx, *results[2:]), expected, strict=True):
        assert_close(ours, right, FLOAT)


def test_parts_fill_a_gpu_and_are_few_in_a_large_batch():
    assert moment_parts((1, 128, 256, 256)) >= 132
    assert moment_parts((128, 96, 56, 56)) <= 4
    for shape in ((1, 8, 3), (1, 4096, 1, 1), (4096, 64, 8, 8, 8)):
        assert 1 <= moment_parts(shape) <= math.prod(shape[2:])


def test_what_the_kernel_cannot_read_is_refused():
    x = feature_map((2, 16, 3, 3), HALF)
    for other in (x.contiguous(), x[:, :12], x.double(), x[:, :, 0, 0]):
        assert not summing.suits(describe(other))


def test_they_compile():
    def launches_on(gpu):
        for dtype, powers in ((HALF, 1), (BFLOAT, 2), (FLOAT, 2)):
            x, moments = feature_map((2, 16, 9), dtype), noise(powers, 2, 1, 16, dtype=DOUBLE)
            fusions = [only_summed(x), Fused(x.shape, dtype, is_busy=True).fusion]
            for fusion in fusions + [NormTerms(x.shape, dtype).fusion] * (powers == 2):
                yield summing.launch(gpu, describe(x), fusion, describe(moments))
        gamma = describe(noise(16).half())
        yield group_norm.factors_launch(gpu, describe(moments), 9, 2, 1e-5, gamma, None)
        yield group_norm.gradient_factors_launch(gpu, describe(noise(2, 16)), 9, 2, gamma)

    assert_compile_without_spills(launches_on)
