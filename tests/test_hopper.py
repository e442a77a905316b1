"""Our own tensor-core kernels, each forced, against float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fusedconv import conv_bias_act
from fusedconv.backends.cuda import conv as cuda_conv
from fusedconv.backends.cuda.choice import (
    CLUSTER,
    FOLLOWER,
    HALO,
    POOL,
    SHORTCUT,
    STEM,
    TORCH,
    WIDE,
    Choice,
)
from fusedconv.backends.cuda.conv import forcing
from fusedconv.backends.cuda.jit.launch import gpu_of
from fusedconv.backends.cuda.kernels import batch_norm
from fusedconv.backends.cuda.kernels.hopper.runner import HopperRunner
from fusedconv.backends.cuda.tuning.joined import kernel_operands
from fusedconv.backends.cuda.tuning.search import ConvSearch, Settings
from fusedconv.backends.problem import JoinedProblem
from fusedconv.graph.ops import STEM_POOL, LiveNorm, NormInputs
from fusedconv.graph.values import describe
from fusedconv.ops.conv_checks import check_conv
from tests import oracle
from tests.helpers import (
    BFLOAT,
    FLOAT,
    HALF,
    NCHW,
    NHWC,
    VIEWS,
    assert_close,
    kernels_run_by,
    misaligned,
    needs_hopper,
    noise,
)
from tests.test_conv import check, layer

pytestmark = [pytest.mark.gpu, needs_hopper, pytest.mark.usefixtures("poison")]
halves = pytest.mark.parametrize("dtype", [HALF, BFLOAT])
TILES = [(WIDE, 64), (WIDE, 128), (WIDE, 256), *((CLUSTER, blocks) for blocks in (1, 2, 4, 8))]


def only(kind, engine=-1, joins=0):
    return forcing(lambda c: (c.kind, c.engine, c.joins) == (kind, engine, joins))


def spoil(x):
    """A NaN and an infinity, whose windows do not meet in the sizes used here."""
    x[0, 0, 0, 0], x[-1, -1, -1, -1] = torch.nan, torch.inf
    x[0, -1, x.shape[2] // 2, x.shape[3] // 2] = torch.nan
    return x


def check_epilogues(x, weight, bias, *geometry):
    y = check(x, weight, None, *geometry, act="linear")
    check(x, weight, bias, *geometry)
    check(spoil(x.clone()), weight, bias, *geometry, residual=torch.randn_like(y))
    check(*map(misaligned, (x, weight)), bias.float(), *geometry, residual=misaligned(y))


@halves
@pytest.mark.parametrize("kind, engine", TILES)
@pytest.mark.parametrize(
    "c, r, n, size, geometry",
    [
        (512, 1, 3, (9, 11), (1, 0)),
        (512, 1, 1, (1, 1), (1, 0)),
        (576, 1, 3, (13, 18), (2, 0)),
        (64, 3, 3, (9, 11), (1, 1)),
        (128, 3, 2, (17, 20), ((2, 3), (0, 2), (2, 1))),
    ],
)
def test_any_window(kind, engine, dtype, c, r, n, size, geometry):
    with only(kind, engine):
        check_epilogues(*layer("cuda", c, 256, r, size, n, dtype=dtype), *geometry)


@pytest.mark.parametrize("kind, engine", [(WIDE, 64), (WIDE, 256), (HALO, -1)])
def test_many_tiles_a_block_give_the_same_result_each_time(kind, engine):
    x, weight, bias = layer("cuda", 64, 256, 3, (61, 59), n=12)
    residual = torch.randn_like(conv_bias_act(x, weight, bias, 1, 1))
    with only(kind, engine):
        y = check(x, weight, bias, 1, 1, residual=residual)
        assert torch.equal(y, conv_bias_act(x, weight, bias, 1, 1, residual=residual))


@pytest.mark.parametrize("tile", [128, 256])
@pytest.mark.parametrize("dtype, c, r", [(HALF, 256, 3), (BFLOAT, 2176, 1)])
def test_long_sums_whose_tiles_are_stored_during_the_next(tile, dtype, c, r):
    x, weight, bias = layer("cuda", c, 512, r, (45, 43), n=5, dtype=dtype)
    residual, gate = noise(10, 512, 45, 43, device="cuda", dtype=dtype, layout=NHWC).chunk(2)
    problem = problem_of(spoil(x), weight, bias, residual, 1, r // 2)
    gated = replace(problem, mask=problem.result, mask_gates=True)
    with only(WIDE, tile):
        y = check(x, weight, bias, 1, r // 2, residual=residual)
        gated_y = cuda_conv.conv(gated, x, weight, bias, None, residual, gate)
    torch.testing.assert_close(gated_y, y.where(gate > 0, 0), rtol=0, atol=0, equal_nan=True)


@halves
@pytest.mark.parametrize("tile", [128, 256])
@pytest.mark.parametrize("c, r, n, size", [(64, 1, 5, (45, 43)), (256, 3, 3, (9, 11))])
def test_a_scale_and_each_kind_of_mask(dtype, tile, c, r, n, size):
    x, weight, bias = layer("cuda", c, 512, r, size, n, dtype=dtype)
    residual = noise(n, 512, *size, device="cuda", dtype=dtype, layout=NHWC)
    scale, factors = bias.flip(0), torch.randn_like(residual)
    every_byte = torch.empty_like(residual, dtype=torch.int8).random_(-128, 128)
    geometry = 1, r // 2
    with only(WIDE, tile):
        check(x, weight, None, *geometry, act="linear", scale=scale)
        check(x, weight, bias, *geometry, scale=misaligned(scale))
        check(x, weight, bias, *geometry, mask=(factors > 0)[:1, :1])
        for mask in (factors > 0, every_byte, factors):
            check(x, weight, bias, *geometry, act="linear", mask=misaligned(mask))
            check(
                spoil(x.clone()), weight, bias, *geometry, scale=scale, residual=residual, mask=mask
            )


@halves
@pytest.mark.parametrize("k, padding", [(64, 1), (192, (0, 2))])
@pytest.mark.parametrize("size", [(3, 3), (56, 56), (33, 71), (130, 5)])
def test_3x3_from_64_channels(dtype, k, padding, size):
    with only(HALO):
        check_epilogues(*layer("cuda", 64, k, 3, size, dtype=dtype), 1, padding)


def problem_of(x, weight, bias=None, residual=None, stride=1, padding=0, act="relu"):
    options = stride, padding, 1, 1, act, None, 1, None
    return check_conv((x, weight, bias, None, residual, None), options, cache=False).problem


@halves
@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize(
    "c, k, size, padding, layout, view",
    [
        (3, 64, (224, 224), 3, NHWC, "dense"),
        (3, 64, (45, 251), 3, NCHW, "misaligned"),
        (1, 128, (38, 122), (0, 5), NCHW, "stepped"),
        (2, 64, (1, 1), 3, NHWC, "dense"),
    ],
)
def test_the_stem_alone_and_with_its_pool(dtype, is_wide, c, k, size, padding, layout, view):
    x, weight, bias = layer("cuda", c, k, 7, size, n=3, dtype=dtype)
    weight = torch.empty_like(weight, memory_format=NHWC).copy_(weight)
    x = VIEWS[view](spoil(x).to(FLOAT if is_wide else dtype, memory_format=layout))
    for act in ("relu", "linear"):
        expected = oracle.conv_bias_act(x, weight, bias, 2, padding, act=act)
        with torch.autocast("cuda", dtype), only(STEM):
            assert_close(conv_bias_act(x, weight, bias, 2, padding, act=act), expected)
            stem = problem_of(x, weight, bias, None, 2, padding, act)
        with only(STEM, joins=POOL):
            joint = JoinedProblem(stem, None, None, STEM_POOL)
            y = cuda_conv.conv(joint, x, weight, bias, None, None, None, None)
        assert_close(y, F.max_pool2d(expected, 3, 2, 1))


@pytest.mark.parametrize("tunes", [False, True])
def test_the_tuner_trusts_the_stem_whichever_engine_pytorch_takes(tunes):
    problem = problem_of(*layer("cuda", 3, 64, 7, (224, 224 + tunes), n=1), None, 2, 3)
    search = ConvSearch(problem, Settings(True, False, False, True))
    with torch.backends.cudnn.flags(enabled=True, benchmark=tunes):
        assert search.trial.is_correct(search.build(Choice(STEM)))


@halves
@pytest.mark.parametrize("tile", [64, 128, 256])
@pytest.mark.parametrize(
    "k, r, n, size",
    [(256, 1, 2, (1, 1)), (768, 3, 3, (9, 11)), (512, 1, 7, (61, 59)), (8704, 1, 1, (13, 11))],
)
def test_moments_beside_the_result_when_the_mean_is_100_deviations(dtype, tile, k, r, n, size):
    x, weight, bias = layer("cuda", 64, k, r, size, n, dtype=dtype)
    bias[::2], bias[1] = 100, torch.nan
    problem = replace(problem_of(x, weight, bias, None, 1, r // 2, "linear"), feeds_norm=True)
    with only(WIDE, tile):
        y, moments = cuda_conv.conv(problem, x, weight, bias, None, None, None)
    assert_close(y, oracle.conv_bias_act(x, weight, bias, 1, r // 2, act="linear"))
    given = NormInputs(y, None, None, *torch.zeros(2, k, device="cuda"), moments=moments)
    batch_norm.forward(gpu_of(0), describe(y), LiveNorm(1.0, 1e-5), given, [None] * 3)
    variance, mean = torch.var_mean(y.double(), (0, 2, 3))
    assert_close(given.running_mean, mean)
    assert_close(given.running_variance, variance)


def test_the_stem_on_tall_strips():
    x, weight, bias = layer("cuda", 3, 64, 7, (150, 30), n=300)
    joint = JoinedProblem(problem_of(x, weight, bias, None, 2, 3), None, None, STEM_POOL)
    with only(STEM):
        y = check(x, weight, bias, 2, 3)
    with only(STEM, joins=POOL):
        pooled = cuda_conv.conv(joint, x, weight, bias, None, None, None, None)
    assert torch.equal(pooled, F.max_pool2d(y, 3, 2, 1))


def check_joined(choice, dtype, n, stride, next_filters):
    """`stride` is the shortcut's, or None for a plain residual."""
    x, weight, bias = layer("cuda", 256, 512, 1, (13, 10), n, dtype=dtype)
    other = noise(n, 512, 13, 10, device="cuda", dtype=dtype, layout=NHWC)
    main, summand = problem_of(spoil(x), weight, bias, other), other
    shortcut = follower = shortcut_weight = next_weight = next_bias = None
    if stride:
        size = 13 * stride, 10 * stride - stride // 2
        other, shortcut_weight, _ = layer("cuda", 320, 512, 1, size, n, dtype=dtype)
        shortcut = problem_of(other, shortcut_weight, stride=stride, act="linear")
        summand = oracle.conv_bias_act(other, shortcut_weight, None, stride, act="linear")
    if next_filters:
        like, next_weight, next_bias = layer("cuda", 512, next_filters, 1, (13, 10), n, dtype=dtype)
        follower = problem_of(like, next_weight, next_bias)

    joint = JoinedProblem(main, shortcut, follower, None)
    with forcing(lambda c: (c.kind, c.engine, c.joins) == choice or c.kind == TORCH):
        rest = shortcut_weight, next_weight, next_bias
        y = cuda_conv.conv(joint, x, weight, bias, other, *rest)
        if shortcut is None:
            spare = other.clone()
            runner = HopperRunner(main, Choice(choice[0], engine=choice[1]), None, follower)
            in_place = runner(*kernel_operands(FOLLOWER, x, weight, bias, spare, *rest), into=spare)
            assert in_place[0] is spare
            torch.testing.assert_close(in_place, y, rtol=0, atol=0, equal_nan=True)
    if follower:
        y, next_y = y
        assert_close(next_y, oracle.conv_bias_act(y, next_weight, next_bias))
    assert_close(y, oracle.conv_bias_act(x, weight, bias, residual=summand))


@halves
@pytest.mark.parametrize("kind, engine", TILES)
@pytest.mark.parametrize("stride, next_filters", [(1, None), (2, 512)])
def test_a_shortcut_inside_the_sum(dtype, kind, engine, stride, next_filters):
    check_joined((kind, engine, SHORTCUT), dtype, 3, stride, next_filters)


@halves
@pytest.mark.parametrize("next_filters", [64, 128, 256])
@pytest.mark.parametrize(
    "n, stride, joins", [(3, None, FOLLOWER), (3, 2, FOLLOWER), (3, 2, SHORTCUT | FOLLOWER)]
)
def test_the_next_layer_from_registers(dtype, next_filters, n, stride, joins):
    check_joined((WIDE, 128, joins), dtype, n, stride, next_filters)


def test_the_next_layer_over_many_tiles_a_block():
    check_joined((WIDE, 128, FOLLOWER), HALF, 300, None, 64)


def assert_hundreds_of_runs_agree(run):
    """A slot that is refilled before it has been read spoils a few values, now and then."""
    first = run()
    assert sum((run() != first).sum() for _ in range(400)) == 0


@pytest.mark.parametrize("next_filters", [64, 128, 256])
def test_hundreds_of_joined_runs_agree(next_filters):
    x, weight, bias = layer("cuda", 256, 1024, 1, (14, 14), n=64)
    residual, next_weight, next_bias = layer("cuda", 1024, next_filters, 1, (14, 14), n=64)
    parts = problem_of(x, weight, bias, residual), problem_of(residual, next_weight, next_bias)
    joint = JoinedProblem(parts[0], None, parts[1], None)
    operands = x, weight, bias, residual, None, next_weight, next_bias
    with only(WIDE, 128, FOLLOWER):
        assert_hundreds_of_runs_agree(lambda: torch.cat(cuda_conv.conv(joint, *operands), 1))


@pytest.mark.parametrize("tile", [128, 256])
@pytest.mark.parametrize("dtype", [torch.bool, HALF])
def test_hundreds_of_masked_runs_agree(tile, dtype):
    x, weight, bias = layer("cuda", 256, 1024, 1, (14, 14), n=64)
    mask = (F.conv2d(x, weight) > 0).to(dtype)
    with only(WIDE, tile):
        assert_hundreds_of_runs_agree(lambda: conv_bias_act(x, weight, bias, mask=mask))


@pytest.mark.parametrize(
    "kind, engine, c, r, is_gated",
    [
        *((WIDE, tile, 256, r, True) for tile in (64, 128, 256) for r in (1, 3)),
        (HALO, -1, 64, 3, False),
        (CLUSTER, 2, 256, 3, False),
    ],
)
def test_hundreds_of_runs_agree(kind, engine, c, r, is_gated):
    x, weight, bias = layer("cuda", c, 1024, r, (14, 14), n=64 if kind != CLUSTER else 16)
    residual, gate = (torch.randn_like(F.conv2d(x, weight, padding=r // 2)) for _ in range(2))
    problem = problem_of(x, weight, bias, residual, 1, r // 2)
    if is_gated:
        problem = replace(problem, mask=problem.result, mask_gates=True)
    operands = x, weight, bias, None, residual, gate if is_gated else None
    with only(kind, engine):
        assert_hundreds_of_runs_agree(lambda: cuda_conv.conv(problem, *operands))


@pytest.mark.parametrize("kind, engine", [(WIDE, 64), (CLUSTER, 4), (HALO, -1)])
def test_a_layer_is_one_kernel(kind, engine):
    operands = layer("cuda", 64, 64)
    with only(kind, engine):
        _poisoning, name = kernels_run_by(lambda: conv_bias_act(*operands))
    assert f"{kind}_conv_kernel" in name
