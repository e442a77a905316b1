"""Every kind of candidate is right, not only the one that wins."""

import pytest
import torch

import fusedconv
from fusedconv import conv_bias_act
from fusedconv.backends.cuda.choice import FUSED, OWN, SPLIT, TORCH
from fusedconv.backends.cuda.conv import forcing
from fusedconv.backends.cuda.tuning.search import ConvSearch, Settings
from fusedconv.backends.problem import DATA_GRAD, WEIGHT_GRAD
from fusedconv.ops.conv_checks import check_conv
from tests import oracle
from tests.helpers import (
    BFLOAT,
    FLOAT,
    HALF,
    LAYOUTS,
    NCHW,
    NHWC,
    assert_close,
    kernels_run_by,
    misaligned,
    noise,
)
from tests.test_conv import check, layer

pytestmark = pytest.mark.gpu


def only(kind, padded=False):
    return forcing(lambda choice: (choice.kind, choice.padded) == (kind, padded))


@pytest.mark.parametrize("kind", [FUSED, SPLIT, TORCH])
@pytest.mark.parametrize("dtype", [HALF, BFLOAT, FLOAT])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("geometry", [(1, 1, 1, 1), ((2, 1), (0, 2), (1, 2), 2)])
def test_each_kind_with_a_residual(kind, dtype, layout, geometry):
    x, weight, bias = layer("cuda", c=32, k=32, groups=geometry[3], dtype=dtype, layout=layout)
    shape = oracle.conv_bias_act(x, weight, bias, *geometry).shape
    residual = noise(*shape, device="cuda", dtype=dtype, layout=layout)
    with only(kind):
        check(x, weight, bias, *geometry, residual=residual)
        check(*map(misaligned, (x, weight, bias)), *geometry, residual=misaligned(residual))


@pytest.mark.parametrize("kind", [FUSED, SPLIT])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("source, layout", [(HALF, NHWC), (FLOAT, NCHW), (BFLOAT, NCHW)])
def test_a_stem_padded_to_four_channels(kind, channels, source, layout):
    x, weight, bias = layer(
        "cuda", c=channels, k=64, r=7, size=(45, 38), dtype=source, layout=layout
    )
    weight = torch.empty_like(weight, memory_format=NHWC).copy_(weight)
    with only(kind, padded=True), torch.autocast("cuda", HALF):
        y = conv_bias_act(x, weight, bias, 2, 3)
    assert_close(y, oracle.conv_bias_act(x, weight, bias, 2, 3))


@pytest.mark.parametrize("act", sorted(oracle.ACTIVATIONS.keys() - {"selu", "hardswish", "relu6"}))
def test_cudnn_fuses_the_activation(act):
    x, weight, bias = layer("cuda", c=32, k=32)
    with only(FUSED):
        check(4 * x, weight, bias, act=act)


@pytest.mark.parametrize(
    "name", ["ConvBias", "ConvBiasReLU", "ConvBiasMaskReLU", "ConvFrozenScaleBiasReLU"]
)
def test_each_apex_op_runs_as_one_cudnn_graph(name):
    x, weight, bias = layer("cuda", c=64, k=64, size=(16, 16))
    mask, scale = x > 0, bias.flip(0)
    operands, options = {
        "ConvBias": ((bias,), {"act": "linear"}),
        "ConvBiasReLU": ((bias,), {}),
        "ConvBiasMaskReLU": ((bias, mask), {"mask": mask}),
        "ConvFrozenScaleBiasReLU": ((scale, bias), {"scale": scale}),
    }[name]
    results = []
    with only(FUSED):
        kernels = kernels_run_by(
            lambda: results.append(getattr(fusedconv, name)(x, weight, *operands, 1, 1))
        )
    assert_close(results[0], oracle.conv_bias_act(x, weight, bias, 1, 1, **options))
    assert kernels
    assert not [kernel for kernel in kernels if "fusedconv" in kernel or "at::" in kernel]


def unpadded_problem(operands, act):
    return check_conv(operands, (1, 0, 1, 1, act, None, 1, None), cache=False).problem


@pytest.mark.parametrize("dtype, r", [(HALF, 3), (BFLOAT, 1), (FLOAT, 1)])
def test_every_candidate_that_passes_the_tuners_check_is_right(dtype, r):
    x, weight, bias = layer("cuda", c=64, k=64, r=r, size=(17, 19), dtype=dtype)
    x[1, 3, 9, 9] = torch.nan
    operands = x, weight, bias, None, None, None
    problem = unpadded_problem(operands, "relu")
    search = ConvSearch(problem, Settings(True, False, dtype == FLOAT, True))
    expected, passed = oracle.conv_bias_act(x, weight, bias), []
    for choice in search.candidates():
        runner = search.build(choice)
        if runner is not None and search.trial.is_correct(runner):
            assert_close(runner(*operands), expected, HALF if dtype == FLOAT else dtype)
            passed.append(choice.kind)
    assert set(passed) >= {FUSED, SPLIT, TORCH}

    right = search.build(next(search.candidates()))
    assert not search.trial.is_correct(lambda *given: right(*given).nan_to_num(0, torch.inf))
    assert not search.trial.is_correct(lambda *given: right(*given).roll(1, 3))


def test_a_small_layer_on_one_pixel_has_few_plans_to_time():
    operands = *layer("cuda", c=96, k=24, r=1, size=(1, 1)), None, None, None
    search = ConvSearch(unpadded_problem(operands, "linear"), Settings(True, False, False, True))
    assert 0 < sum(choice.kind in (FUSED, SPLIT) for choice in search.candidates()) <= 8


@pytest.mark.parametrize("c, k, r", [(4, 8, 1), (64, 64, 3)])
def test_no_candidate_depends_on_what_its_results_memory_held(c, k, r):
    """cuDNN's fused engines for NCHW read that memory."""
    x, weight, bias = layer("cuda", c, k, r, (32, 32), layout=NCHW)
    operands = x, weight, bias, None, None, None
    problem = unpadded_problem(operands, "linear")
    search = ConvSearch(problem, Settings(True, False, False, True))
    runners = {choice: search.build(choice) for choice in search.candidates()}
    assert any(choice.kind == FUSED and runner for choice, runner in runners.items())
    for choice, runner in runners.items():
        if runner is not None:
            y = runner(*operands, into=problem.result.empty().fill_(torch.nan))
            assert y.isfinite().all(), choice


@pytest.mark.parametrize("direction", [DATA_GRAD, WEIGHT_GRAD])
@pytest.mark.parametrize(
    "c, k, r, geometry, layout",
    [
        (64, 64, 3, (1, 1, 1, 1), NHWC),
        (64, 128, 1, (2, 0, 1, 1), NHWC),
        (128, 64, 3, (1, (0, 3), (1, 2), 1), NHWC),
        (3, 64, 7, (2, 3, 1, 1), NHWC),
        (32, 36, 3, (1, 1, 1, 2), NCHW),
    ],
)
def test_every_candidate_for_a_gradient_is_right(direction, c, k, r, geometry, layout):
    x, weight, _ = layer("cuda", c, k, r, (17, 18), groups=geometry[3], layout=layout, grad=True)
    y = oracle.conv_bias_act(x, weight, None, *geometry, act="linear")
    dy = noise(*y.shape, device="cuda", dtype=HALF, layout=layout)
    dx, dweight = torch.autograd.grad(y, (x, weight), dy.double())
    options = *geometry, "linear", None, 1, None
    forward = check_conv((x, weight, None, None, None, None), options, cache=False).problem
    x, weight, earlier = x.detach(), weight.detach(), torch.randn_like(x)
    cases = [((False, False), (x, dy, None, None, None, None), dweight)]
    if direction == DATA_GRAD:
        cases = [
            ((False, False), (dy, weight, None, None, None, None), dx),
            ((True, False), (dy, weight, None, None, earlier, None), dx.double() + earlier),
            ((False, True), (dy, weight, None, None, None, x), dx * (x > 0)),
            ((True, True), (dy, weight, None, None, earlier, x), (dx.double() + earlier) * (x > 0)),
        ]
    for epilogue, operands, expected in cases:
        search = ConvSearch(
            forward.gradient(direction, *epilogue), Settings(True, False, False, True)
        )
        built = {choice: search.build(choice) for choice in search.candidates()}
        trusted = [c for c, runner in built.items() if runner and search.trial.is_correct(runner)]
        assert len(trusted) > 1 and {c for c in built if c.kind in OWN} <= set(trusted)
        for choice in trusted:
            assert_close(built[choice](*operands), expected)
