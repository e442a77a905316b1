"""Pools, upsamplings, pixel shuffle and padding between two expressions, against float64."""

import pytest
import torch

from fusedconv.backends.cuda.kernels import resizing
from fusedconv.graph.operators import call_of
from fusedconv.graph.ops import MaxPool, Window
from fusedconv.graph.values import Value, describe
from tests.feature_maps import (
    Fused,
    assert_compile_without_spills,
    feature_map,
    plant_extremes,
    run,
)
from tests.helpers import BFLOAT, DOUBLE, FLOAT, HALF

aten = torch.ops.aten
MAX, AVERAGE = aten.max_pool2d.default, aten.avg_pool2d.default
NEAREST, EXACT = aten.upsample_nearest2d.default, aten._upsample_nearest_exact2d.default
BILINEAR, SHUFFLE = aten.upsample_bilinear2d.default, aten.pixel_shuffle.default
PAD = aten.constant_pad_nd.default


def sampling_of(x, target, *arguments):
    op = call_of(target, (Value(describe(x)),), *arguments)
    if target is MAX:
        kernel, stride, padding, _, ceil_mode = arguments
        op = MaxPool(Window(kernel, stride, padding, ceil_mode))
    return resizing.sampling_of(op, describe(x))


def prepared(gpu, x, call, has_prologue=False, is_busy=False, margin=0):
    sampling = sampling_of(x, *call)
    shape = len(x), sampling.channels, sampling.rows.out, sampling.columns.out
    before = Fused(x.shape, x.dtype, x.device, has_prologue, is_prologue=True)
    after = Fused(shape, x.dtype, x.device, is_busy, margin)
    prologue = before.fusion if has_prologue else None
    return resizing.launch(gpu, sampling, describe(x), prologue, after.fusion), before, after


def check(gpu_like, x, call, **options):
    launch, before, after = prepared(gpu_like.gpu, x, call, **options)
    run(gpu_like, launch, x, *before.operands, *after.operands, *after.results)
    after.assert_stored(call[0](before.expected(x.double())[0].contiguous(), *call[1:]))


@pytest.mark.parametrize(
    "dtype, call",
    [
        (HALF, (MAX, (2, 2), (2, 2), (0, 0), 1, True)),
        (BFLOAT, (MAX, (3, 3), (2, 2), (1, 1), 1, False)),
        (FLOAT, (MAX, (5, 3), (1, 2), (2, 0), 1, False)),
        (HALF, (MAX, (9, 6), (1, 2), (4, 1), 1, True)),
        (HALF, (AVERAGE, [2])),
        (BFLOAT, (AVERAGE, [3, 3], [1, 1], [1, 1], False, False)),
        (FLOAT, (AVERAGE, [3, 4], [2, 3], [1, 2], True, True)),
        (FLOAT, (AVERAGE, [3, 4], [2, 3], [1, 2], True, False)),
        (FLOAT, (AVERAGE, [3, 4], [2, 3], [0, 1], True, True, -5)),
        (HALF, (AVERAGE, [7, 6], [3, 2], [2, 3], True, True)),
        (HALF, (NEAREST, [18, 20], 2.0, 2.0)),
        (HALF, (NEAREST, [36, 20])),
        (HALF, (aten.upsample_nearest2d.vec, None, [2.0, 2.0])),
        (BFLOAT, (NEAREST, [15, 7], 1.7, 0.77)),
        (BFLOAT, (EXACT, [13, 23])),
        (HALF, (BILINEAR, [18, 20], False)),
        (HALF, (BILINEAR, [18, 20], True)),
        (HALF, (BILINEAR, [36, 20], False, 4.0, 2.0)),
        (FLOAT, (BILINEAR, [15, 7], False, 1.7, 0.77)),
        (FLOAT, (BILINEAR, [1, 23], True)),
        (FLOAT, (aten.upsample_bilinear2d.vec, [4, 27], False, None)),
        (BFLOAT, (BILINEAR, [9, 10], True)),
        (HALF, (PAD, [0, 1, 0, 1])),
        (HALF, (PAD, [2, -3, -1, 4, 0, 0], -torch.inf)),
        (HALF, (PAD, [-2, 1], 0.5)),
    ],
)
def test_each_method_on_slices(gpu_like, dtype, call):
    x = feature_map((2, 24, 9, 10), dtype, gpu_like.device, 8)
    is_copy = call[:2] == (BILINEAR, [9, 10])  # On a CPU, PyTorch spreads an Inf even then.
    check(gpu_like, x if is_copy else plant_extremes(x), call, margin=16)


@pytest.mark.parametrize(
    "dtype, channels, factor", [(HALF, 64, 2), (HALF, 24, 2), (BFLOAT, 72, 3), (FLOAT, 48, 4)]
)
def test_pixel_shuffle(gpu_like, dtype, channels, factor):
    x = plant_extremes(feature_map((2, channels, 5, 7), dtype, gpu_like.device, 8))
    check(gpu_like, x, (SHUFFLE, factor), margin=8)


@pytest.mark.parametrize("aligns_corners", [False, True])
@pytest.mark.parametrize("height, width", [(1, 1), (1, 3), (2, 1)])
def test_doubling_the_smallest_images(gpu_like, height, width, aligns_corners):
    x = feature_map((3, 8, height, width), HALF, gpu_like.device)
    check(gpu_like, x, (BILINEAR, [2 * height, 2 * width], aligns_corners))


FUSED = [
    (HALF, (AVERAGE, [2, 2], [2, 2], [1, 1])),
    (BFLOAT, (MAX, (2, 2), (2, 2), (1, 0), 1, True)),
    (FLOAT, (NEAREST, [10, 14])),
    (HALF, (BILINEAR, [10, 14], False)),
    (HALF, (SHUFFLE, 2)),
    (FLOAT, (PAD, [1, 2, 3, -1], 1.5)),
]


@pytest.mark.parametrize("dtype, call", FUSED)
def test_a_prologue_and_an_epilogue(gpu_like, dtype, call):
    x = feature_map((3, 40, 5, 7), dtype, gpu_like.device, 8)
    check(gpu_like, x, call, has_prologue=True, is_busy=True, margin=8)


def test_a_prologue_is_taken_where_each_input_is_read_once():
    x = feature_map((1, 16, 6, 6), HALF)
    once = (AVERAGE, [2]), (NEAREST, [12, 12]), (SHUFFLE, 2), (PAD, [1, 1])
    often = (AVERAGE, [3], [2]), (NEAREST, [24, 24]), (NEAREST, [9, 9]), (BILINEAR, [12, 12], True)
    assert all(resizing.takes_prologue(sampling_of(x, *call)) for call in once)
    assert not any(
        resizing.takes_prologue(sampling_of(x, *call)) for call in (*often, (SHUFFLE, 4))
    )


def test_what_the_kernel_cannot_do_is_refused():
    x = feature_map((1, 64, 6, 6), HALF)
    for other in (x.contiguous(), x[:, :12], x.to(DOUBLE), x[:0], x[0], x[:, :, :, :3]):
        assert sampling_of(other, AVERAGE, [2]) is None
    for call in [
        (PAD, [1, 1, 1, 1, 8, 0]),
        (PAD, [-3, -3]),
        (SHUFFLE, 8),
        (NEAREST, [2**13, 2**13]),
        (NEAREST, [12, 12], 2.1, 2.1),
        (aten.upsample_bicubic2d.default, [12, 12], False),
    ]:
        assert sampling_of(x, *call) is None


def test_each_method_compiles():
    def launches_on(gpu):
        x = feature_map((2, 128, 5, 7), BFLOAT)
        yield prepared(gpu, x, FUSED[0][1], has_prologue=True, is_busy=True)[0]
        others = (MAX, (5, 5), (1, 1), (2, 2), 1, False), (AVERAGE, [5, 7]), (SHUFFLE, 4)
        for call in (*others, FUSED[3][1]):
            yield prepared(gpu, x, call)[0]

    assert_compile_without_spills(launches_on)
