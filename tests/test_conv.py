"""conv_bias_act's values, layouts and dtypes."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fusedconv
from fusedconv import conv_bias_act
from fusedconv.compat import apex
from fusedconv.graph.layout import suggests_channels_last
from tests import oracle
from tests.helpers import (
    BFLOAT,
    DOUBLE,
    DTYPES,
    FLOAT,
    HALF,
    LAYOUTS,
    NCHW,
    NHWC,
    VIEWS,
    assert_close,
    noise,
    relative_error,
)


def layer(
    device, c=16, k=24, r=3, size=(9, 11), n=2, groups=1, dtype=HALF, layout=NHWC, grad=False
):
    like = {"device": device, "dtype": dtype, "layout": layout, "grad": grad}
    weight = noise(k, c // groups, r, r, scale=(c // groups * r * r) ** -0.5, **like)
    return noise(n, c, *size, **like), weight, noise(k, **like)


def check(*args, **kwargs):
    y = conv_bias_act(*args, **kwargs)
    assert_close(y, oracle.conv_bias_act(*args, **kwargs))
    return y


@given(data=st.data())
def test_random_problems(device, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    def pair(low, high):
        return data.draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    torch.manual_seed(0)
    groups, dtype = pick(1, 1, 2, 4), pick(*DTYPES)
    c, k, n = groups * pick(1, 3, 8, 16), groups * pick(1, 5, 8, 16), pick(1, 2, 3)
    kernel, stride, padding, dilation = pair(1, 3), pair(1, 3), pair(0, 2), pair(1, 2)
    like = {"device": device, "dtype": dtype}
    x = noise(n, c, *pair(5, 12), layout=pick(*LAYOUTS), **like)
    deviation = (c // groups * math.prod(kernel)) ** -0.5
    weight = noise(k, c // groups, *kernel, scale=deviation, layout=pick(*LAYOUTS), **like)
    plain = F.conv2d(x, weight, None, stride, padding, dilation, groups)
    extras = {
        "scale": noise(*pick((k,), (k, 1, 1), (1, k, 1, 1)), **like),
        "residual": noise(
            *pick(plain.shape, plain.shape[1:], (n, 1, 1, 1)), layout=pick(*LAYOUTS), **like
        ),
        "mask": noise(*pick(plain.shape, plain.shape[2:]), layout=pick(*LAYOUTS), **like) > 0,
    }
    y = check(
        *(x, weight, pick(noise(k, **like), None), stride, padding, dilation, groups),
        act=pick("relu", *oracle.ACTIVATIONS),
        gain=pick(1.0, 1.0, 1.5),
        clamp=pick(None, None, 2.0),
        **{name: tensor for name, tensor in extras.items() if pick(False, True)},
    )
    assert y.dtype == dtype
    assert [y.is_contiguous(memory_format=f) for f in LAYOUTS] == [
        plain.is_contiguous(memory_format=f) for f in LAYOUTS
    ]


AWKWARD = {
    "3 to 64, 5x5": {"c": 3, "k": 64, "r": 5},
    "37 to 53": {"c": 37, "k": 53},
    "256 to 36": {"c": 256, "k": 36},
    "depthwise": {"c": 32, "k": 32, "groups": 32},
    "groups of 4": {"c": 32, "k": 32, "groups": 8},
    "one channel": {"c": 1},
    "one pixel": {"size": (1, 1), "r": 1},
}


@pytest.mark.parametrize("dtype", [HALF, BFLOAT, FLOAT])
@pytest.mark.parametrize("weight_layout", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_shapes_in_every_layout(device, name, layout, weight_layout, dtype):
    x, weight, bias = layer(device, dtype=dtype, layout=layout, **AWKWARD[name])
    weight = weight.clone(memory_format=weight_layout)
    geometry = 1, weight.shape[2] // 2, 1, x.shape[1] // weight.shape[1]
    y, plain = check(x, weight, bias, *geometry), F.conv2d(x, weight, bias, *geometry)
    assert y.is_contiguous() == plain.is_contiguous()


@given(
    st.permutations(range(4)), st.lists(st.integers(1, 3), min_size=4, max_size=4), st.booleans()
)
def test_strides_are_read_as_pytorch_reads_them(order, shape, expanded):
    x = torch.empty(shape).permute(order)
    x = x[:, :1].expand_as(x) if expanded else x
    assert suggests_channels_last(x.shape, x.stride()) == torch.ops.aten.is_strides_like_format(
        x, NHWC
    )


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["x", "weight", "bias", "scale", "residual", "mask"])
@pytest.mark.parametrize("with_all", [False, True])
def test_any_argument_may_be_an_odd_view(device, name, view, with_all):
    x, weight, bias = layer(device, k=16)
    others = (
        {"scale": bias.flip(0), "mask": x > -1} if with_all or name in ("scale", "mask") else {}
    )
    operands = {"x": x, "weight": weight, "bias": bias, "residual": x.flip(0).clone(), **others}
    check(**operands, padding=1)  # The plan for the dense tensor must not be reused.
    operands[name] = VIEWS[view](operands[name])
    before = {key: tensor.clone() for key, tensor in operands.items()}
    check(**operands, padding=1)
    assert all(torch.equal(operands[key], before[key]) for key in operands)


def test_one_shape_in_each_dtype_in_turn(device):
    for dtype in (HALF, BFLOAT, FLOAT, DOUBLE, HALF):
        assert check(*layer(device, dtype=dtype), 1, 1).dtype == dtype


@pytest.mark.gpu
@pytest.mark.parametrize("tuned", [False, True])
def test_tf32_is_used_only_while_allowed(tuned):
    operands = layer("cuda", c=128, k=128, size=(32, 32), n=8, dtype=FLOAT)
    expected = oracle.conv_bias_act(*operands)
    for allowed in (True, False, True):
        with torch.backends.cudnn.flags(enabled=True, benchmark=tuned, allow_tf32=allowed):
            error = relative_error(conv_bias_act(*operands), expected)
        assert 2e-5 < error < 1e-3 if allowed else error < 5e-6


@pytest.mark.parametrize("padding", ["same", "valid", [1, 2], (1,), 3])
@pytest.mark.parametrize("kernel", [3, 4])
@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_takes_what_conv2d_takes(device, padding, kernel, batched):
    x, weight, bias = layer(device, r=kernel)
    check(
        x if batched else x[0], weight, bias, [1, 1], padding, (1, 2), residual=bias[:, None, None]
    )


def test_an_empty_batch_gives_an_empty_output_and_zero_gradients(device):
    x, weight, bias = layer(device, n=0, grad=True)
    y = conv_bias_act(x, weight, bias, padding=1)
    assert y.shape == (0, 24, 9, 11)
    y.sum().backward()
    assert torch.equal(weight.grad, torch.zeros_like(weight))
    assert torch.equal(bias.grad, torch.zeros_like(bias))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int8, torch.int64, HALF, FLOAT, DOUBLE]
)
def test_a_mask_of_any_dtype(device, dtype):
    mask = (
        torch.randint(0, 3, (2, 24, 7, 9), device=device) * (100 if dtype == torch.uint8 else 1)
    ).to(dtype)
    check(*layer(device), mask=mask)


@pytest.mark.parametrize("wide", [FLOAT, DOUBLE, BFLOAT])
def test_bias_scale_and_residual_of_another_dtype(device, wide):
    x, weight, bias = layer(device, k=16)
    y = check(x, weight, bias.to(wide), 1, 1, scale=bias.flip(0).to(wide), residual=x.to(wide))
    assert y.dtype == HALF


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
def test_follows_autocast(device, dtype, grad):
    operands = layer(device, dtype=FLOAT, grad=grad)
    with torch.autocast(device, dtype):
        y = conv_bias_act(*operands, act="linear")
        assert conv_bias_act(*layer(device, dtype=DOUBLE)).dtype == DOUBLE
    assert y.dtype == dtype
    assert_close(y, oracle.conv_bias_act(*operands, act="linear"))
    assert conv_bias_act(*operands, act="linear").dtype == FLOAT


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("dtype, r", [(HALF, 3), (BFLOAT, 3), (FLOAT, 1)])
def test_nan_and_inf_come_out_where_pytorchs_do(device, dtype, r, tuned, value):
    x, weight, bias = layer(device, c=64, k=64, r=r, size=(16, 16), dtype=dtype)
    x[1, 5, 7, 8] = value
    with torch.backends.cudnn.flags(enabled=True, benchmark=tuned, allow_tf32=True):
        y = conv_bias_act(x, weight, bias)
    assert not y.isfinite().all()
    assert_close(y, oracle.conv_bias_act(x, weight, bias), HALF if dtype == FLOAT else dtype)


@pytest.mark.parametrize("dtype, bound", [(HALF, 1.5), (BFLOAT, 1.5), (FLOAT, 3)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tuned", [False, True])
def test_is_about_as_accurate_as_eager(device, dtype, bound, layout, tuned):
    torch.backends.cudnn.benchmark = tuned
    x, weight, bias = layer(device, c=64, k=64, size=(20, 20), dtype=dtype, layout=layout)
    exact = oracle.conv_bias_act(x, weight, bias, 1, 1, residual=x)
    eager = relative_error(F.relu(F.conv2d(x, weight, bias, 1, 1) + x), exact)
    assert relative_error(conv_bias_act(x, weight, bias, 1, 1, residual=x), exact) <= bound * eager


@pytest.mark.gpu
@pytest.mark.parametrize("n, c, k", [(70_000, 8, 8), (2, 70_000, 8), (2, 8, 70_000)])
def test_a_batch_or_channel_count_above_65535(n, c, k):
    check(*layer("cuda", n=n, c=c, k=k, r=1, size=(2, 2)))


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    x, weight, bias = layer("cuda", n=1, c=8, k=64, r=1, size=(256, 256))
    batch = x.repeat(520, 1, 1, 1).contiguous(memory_format=NHWC)
    batch[-1] *= -1
    y = conv_bias_act(batch, weight, bias)
    assert y.numel() > 2**31
    assert_close(y[-2:], oracle.conv_bias_act(batch[-2:], weight, bias))


@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize("home", [fusedconv, apex])
def test_apex_ops_take_padding_before_stride(device, home, suffix):
    def op(name):
        found = getattr(home, name + suffix)
        assert not suffix or issubclass(found, torch.autograd.Function)
        return found.apply if suffix else found

    x, weight, bias = layer(device, grad=True)
    bias = bias.detach().view(1, -1, 1, 1).requires_grad_()
    scale = noise(1, 24, 1, 1, device=device, dtype=HALF, grad=True)
    mask = torch.randint(0, 2, (2, 24, 5, 6), device=device, dtype=torch.int8)

    def right(**options):
        return oracle.conv_bias_act(x, weight, bias, 2, 1, **options)

    assert_close(op("ConvBias")(x, weight, bias, 1, 2), right(act="linear"))
    assert_close(op("ConvBiasReLU")(x, weight, bias, 1, 2), right())
    assert_close(op("ConvBiasMaskReLU")(x, weight, bias, mask, 1, 2), right(mask=mask))
    y = op("ConvFrozenScaleBiasReLU")(x, weight, scale, bias, 1, 2)
    assert_close(y, right(scale=scale))
    y.sum().backward()
    assert x.grad.any() and weight.grad.any()
    assert scale.grad is None and bias.grad is None


@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_the_module_shares_conv2ds_arguments_and_state(device, mode):
    options = {"stride": 2, "padding": 1, "groups": 2, "padding_mode": mode, "device": device}
    plain = torch.nn.Conv2d(4, 6, 3, **options)
    fused = fusedconv.nn.ConvBiasAct2d(4, 6, 3, act="lrelu", alpha=0.1, **options)
    fused.load_state_dict(plain.state_dict())
    x = noise(2, 4, 7, 7, device=device, layout=NCHW)
    assert_close(fused(x), F.leaky_relu(plain.double()(x.double()), 0.1))
