"""What freeze fuses, and what it must leave as it is."""

import random

import pytest
import timm.layers
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import fusedconv
from fusedconv import explain, freeze
from tests.helpers import BFLOAT, DTYPES, FLOAT, HALF, NHWC, assert_close, kernels_run_by, noise
from tests.models import Block, Parts, assert_same_outputs, check, having, image, with_random_norms


def patterns(frozen):
    return [layer.pattern for layer in explain(frozen).layers]


def stack(*layers):
    return with_random_norms(nn.Sequential(*layers))


def test_a_residual_block(device):
    assert patterns(check(Block(), device)) == [
        "conv + bias + batch norm + relu",
        "conv + batch norm + add + relu",
    ]


@pytest.mark.parametrize(
    "activation, name",
    [
        (nn.ReLU(), "relu"),
        (nn.LeakyReLU(0.1, True), "leaky_relu"),
        (nn.ReLU6(), "relu6"),
        (nn.SiLU(), "swish"),
        (nn.GELU(), "gelu"),
        (nn.Tanh(), "tanh"),
        (nn.Sigmoid(), "sigmoid"),
        (nn.ELU(), "elu"),
        (nn.SELU(), "selu"),
        (nn.Softplus(), "softplus"),
        (nn.Hardswish(), "hardswish"),
        (nn.GELU("tanh"), None),
        (nn.ELU(0.5), None),
        (nn.Softplus(2), None),
        (nn.PReLU(), None),
    ],
)
def test_activation_layers(device, activation, name):
    frozen = check(stack(nn.Conv2d(8, 8, 3), activation), device, image(device, scale=4))
    assert patterns(frozen) == ["conv + bias" + (f" + {name}" if name else "")]


@pytest.mark.parametrize(
    "forward, name",
    [
        (lambda self, x: F.relu(self.conv(x), True), "relu"),
        (lambda self, x: self.conv(x).relu_(), "relu"),
        (lambda self, x: F.leaky_relu(self.conv(x)), "leaky_relu"),
        (
            lambda self, x: F.leaky_relu(self.conv(x), inplace=True, negative_slope=0.3),
            "leaky_relu",
        ),
        (lambda self, x: torch.add(x, self.conv(x)).sigmoid(), "add + sigmoid"),
        (lambda self, x: torch.add(self.conv(x), x, alpha=2), None),
        (lambda self, x: F.elu(self.conv(x), 2.0), None),
        (lambda self, x: F.gelu(self.conv(x), approximate="tanh"), None),
        (lambda self, x: self.conv(x) + 1, None),
    ],
)
def test_activation_functions(device, forward, name):
    assert patterns(check(having(forward), device))[0] == "conv + bias" + (
        f" + {name}" if name else ""
    )


def conv_output_used_twice(self, x):
    y = self.conv(x)
    return self.relu(self.norm(y)) + y


def norm_output_returned_too(self, x):
    y = self.norm(self.conv(x))
    return {"before": y, "after": [F.relu(y), None]}


def one_module_called_twice(self, x):
    return self.norm2(self.conv(self.first(x)))


def relu_in_place_on_a_shared_value(self, x):
    y = self.norm(self.conv(x))
    self.relu(y)
    return self.second(y) + y


def add_in_place_on_a_shared_value(self, x):
    y = alias = self.second(x)
    y += x
    return self.first(alias)


def add_in_place_on_the_input(self, x):
    x += self.second(x)
    return self.relu(x)


def input_modified_between_conv_and_add(self, x):
    y = self.second(x)
    return y + self.relu(x)


def both_summands_are_convolutions(self, x):
    return self.relu(self.second(x) + self.norm(self.conv(x)))


def residual_is_broadcast(self, x):
    return self.relu(self.second(x) + self.conv(x.mean((2, 3), keepdim=True)))


def residual_is_the_larger(self, x):
    return self.relu(self.conv(F.adaptive_avg_pool2d(x, 1)) + self.second(x))


def residual_is_a_number(self, x):
    return self.relu(self.second(x) + x.size(0))


def output_added_to_itself(self, x):
    y = self.second(x)
    return y + y


@pytest.mark.parametrize(
    "forward",
    [
        conv_output_used_twice,
        norm_output_returned_too,
        one_module_called_twice,
        relu_in_place_on_a_shared_value,
        add_in_place_on_a_shared_value,
        add_in_place_on_the_input,
        input_modified_between_conv_and_add,
        both_summands_are_convolutions,
        residual_is_broadcast,
        residual_is_the_larger,
        residual_is_a_number,
        output_added_to_itself,
    ],
)
def test_shared_and_modified_values(device, forward):
    frozen = check(having(forward), device)
    assert not any("forward" in reason for reason in explain(frozen).skipped.values())


class Doubling(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Shifted(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) + 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "make, folds",
    [
        (lambda: Doubling(8, 8, 3), False),
        (lambda: timm.layers.Conv2dSame(8, 8, 3, 2), True),
        (lambda: nn.ConvTranspose2d(8, 8, 3), True),
        (lambda: nn.ConvTranspose2d(8, 8, 3, groups=2), False),
        (lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), True),
        (lambda: parametrizations.weight_norm(nn.Conv2d(8, 8, 3)), True),
        (lambda: parametrizations.spectral_norm(nn.Conv2d(8, 8, 3)), True),
        (lambda: nn.utils.weight_norm(nn.Conv2d(8, 8, 3)), False),
        (lambda: nn.utils.spectral_norm(nn.Conv2d(8, 8, 3)), False),
    ],
)
def test_unusual_convolutions_are_fused_rightly_or_left_alone(device, make, folds):
    model, x = stack(make(), nn.BatchNorm2d(8), nn.ReLU(), Block()).to(device), image(device)
    frozen = freeze(model)
    for _ in range(3):
        assert_close(frozen(x), model.eval()(x), slack=4)
    assert ["batch norm" in (found or "") for found in patterns(frozen)] == [folds, True, True]


@pytest.mark.parametrize(
    "norm, pattern",
    [
        (nn.BatchNorm2d(8, affine=False, eps=0.1), "conv + batch norm + relu"),
        (nn.BatchNorm2d(8, momentum=None), "conv + batch norm + relu"),
        (nn.SyncBatchNorm(8), "conv + batch norm + relu"),
        (torchvision.ops.FrozenBatchNorm2d(8, eps=0.1), "conv + batch norm + relu"),
        (timm.layers.BatchNormAct2d(8, act_layer=nn.SiLU), "conv + batch norm + swish"),
        (nn.BatchNorm2d(8, track_running_stats=False), "conv + batch norm + relu"),
        (Shifted(8), "conv + batch norm"),
        (nn.GroupNorm(2, 8), None),
    ],
)
def test_norms(device, norm, pattern):
    assert patterns(check(stack(nn.Conv2d(8, 8, 3, bias=False), norm, nn.ReLU()), device)) == [
        pattern
    ]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_other_convolutions_and_an_unbatched_input(device):
    model = stack(
        nn.Conv2d(8, 8, 2, padding="same", groups=4),
        nn.ReLU(),
        fusedconv.nn.ConvBiasAct2d(8, 8, 3, padding=2, dilation=2, act="lrelu", clamp=0.3),
        nn.Tanh(),
    )
    check(model, device, fused=2)
    check(model, device, image(device)[0], fused=2)


POOLS = [
    nn.MaxPool2d(3, 2, 1),
    nn.MaxPool2d(2),
    nn.MaxPool2d(3, 2, ceil_mode=True),
    nn.MaxPool2d((2, 5), (3, 1), (1, 2), ceil_mode=True),
    nn.MaxPool2d(2, dilation=2),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("channels", [3, 16])
def test_max_pooling_is_exact(device, pool, dtype, channels):
    x = noise(3, channels, 14, 17, device=device, dtype=dtype, layout=NHWC)
    x[0, 1, 3, 3], x[1, :, :4] = torch.nan, -torch.inf
    torch.testing.assert_close(
        freeze(pool)(x), pool(x), rtol=0, atol=0, equal_nan=True, check_stride=True
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_max_pooling_breaks_ties_as_pytorch_does(device, pool, dtype, create_graph):
    x = noise(2, 16, 9, 11, device=device, dtype=dtype, layout=NHWC).round().requires_grad_()
    y = freeze(pool)(x)
    dy = torch.randint(8, y.shape, device=device).to(dtype).requires_grad_()
    ours, theirs = (
        torch.autograd.grad(z, x, dy, create_graph=create_graph)[0] for z in (y, pool(x))
    )
    assert torch.equal(ours, theirs)
    if create_graph:
        assert torch.equal(torch.autograd.grad(ours, dy, x)[0], y)


@pytest.mark.gpu
def test_max_pooling_uses_our_kernel():
    frozen, x = freeze(nn.MaxPool2d(3, 2, 1)), image("cuda", layout=NHWC)
    frozen(x)
    (name,) = kernels_run_by(lambda: frozen(x))
    assert "fusedconv" in name


def branches_on_training(self, x):
    return self.second(x) if self.training else self.first(x)


def branches_on_shape(self, x):
    return self.second(x) if x.shape[2] > 6 else self.first(x)


def branches_on_data(self, x):
    return self.second(x) if x.sum() > 0 else self.first(x)


def branches_on_an_option(self, x, extra=None, flip=False):
    y = self.first(x) if extra is None else self.second(x) + extra
    return -y if flip else y


def test_branches_are_not_baked_in(device):
    x = image(device).abs()
    assert patterns(check(having(branches_on_training), device))[0].endswith("relu")
    for forward in (branches_on_shape, branches_on_data, branches_on_an_option):
        model = having(forward).to(device)
        frozen = freeze(model)
        for given in (x, -x, x.repeat(1, 1, 2, 1)):
            assert_same_outputs(frozen, model, given)
    assert_same_outputs(frozen, model, x, x)
    assert_same_outputs(frozen, model, x=x, flip=True)


class SometimesNone(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else None


def asks_whether_a_result_is_none(self, x):
    extra = self.child(x)
    return self.first(x) if extra is None else self.second(extra)


def asks_for_a_results_type(self, x):
    return self.first(x) if isinstance(self.child(x), torch.Tensor) else self.second(x)


def matches_on_a_type(self, x):
    match x:
        case torch.Tensor():
            return self.first(x)
    return self.second(x)


def reads_a_class_name(self, x):
    return self.first(x) if self.conv.__class__.__name__ == "Conv2d" else self.second(x)


@pytest.mark.parametrize(
    "forward",
    [asks_whether_a_result_is_none, asks_for_a_results_type, matches_on_a_type, reads_a_class_name],
)
def test_types_and_a_childs_results_are_not_assumed(device, forward):
    for sign in (1, -1):
        check(having(forward, child=SometimesNone()), device, sign * image(device).abs())


def has_optional_parts(self, x):
    x = self.first(x)
    extra = getattr(self, "extra", None)
    if extra is None:
        return x
    return extra(x) if self.calls_extra else x * extra


ADDITIONS = {
    "child": lambda m: (setattr(m, "extra", nn.Tanh()), setattr(m, "calls_extra", True)),
    "number": lambda m: setattr(m, "extra", 3),
    "parameter": lambda m: setattr(m, "extra", nn.Parameter(torch.tensor(3.0), False)),
    "buffer": lambda m: m.register_buffer("extra", torch.tensor(3.0)),
}


@pytest.mark.parametrize("addition", ADDITIONS)
def test_an_optional_attribute_may_come_and_go(device, addition):
    model = having(has_optional_parts, calls_extra=False)
    frozen = check(model, device, fused=1)
    for change in (ADDITIONS[addition], lambda m: delattr(m, "extra")):
        change(model), change(frozen)
        assert_same_outputs(frozen, model, image(device))
        assert patterns(frozen)[0] == "conv + bias + batch norm + relu"


def test_getattr_tells_none_from_absent(device):
    model = having(lambda self, x: self.first(x) * (getattr(self, "gain", 2) or 3), gain=None)
    frozen = check(model, device)
    del model.gain, frozen.gain
    assert_same_outputs(frozen, model, image(device))


def test_getattr_finds_what_a_class_computes(device):
    class Computed(Parts):
        def __getattr__(self, name):
            return 2 if name == "gain" else super().__getattr__(name)

        def forward(self, x):
            return self.first(x) * (getattr(self, "gain", None) or 3)

    check(Computed(), device)


def test_getattr_without_a_default_still_raises():
    frozen = freeze(having(lambda self, x: (self.first(x), getattr(self, self.key)), key="lost"))
    with pytest.raises(AttributeError, match="lost"):
        frozen(image("cpu"))


@pytest.mark.parametrize("options", [{}, {"stride": 2, "aa_layer": "avg"}])
def test_timms_conv_norm_act(device, options):
    model = with_random_norms(timm.layers.ConvNormAct(8, 8, 3, **options))
    assert patterns(check(model, device)) == ["conv + batch norm + relu"]


def test_a_module_list_is_not_blamed_for_its_owners_forward():
    layers = nn.ModuleList([nn.Conv2d(8, 8, 1, bias=False)])
    model = having(lambda self, x: self.layers[0](x).relu() * x.sum().item(), layers=layers)
    report = explain(model)
    assert report.skipped["layers.0"] == "the model ran in Python"
    assert list(report.in_python) == [""] and "reads a tensor's value" in report.in_python[""]


CALLS = []


def appends_to_a_global(self, x):
    CALLS.append(1)
    return self.first(x)


def appends_to_an_attribute(self, x):
    self.calls.append(1)
    return self.first(x)


def counts(self, x):
    self.calls = [*self.calls, 1]
    return self.first(x)


@pytest.mark.parametrize("forward", [appends_to_a_global, appends_to_an_attribute, counts])
def test_side_effects_happen_once_a_call(device, forward):
    CALLS.clear()
    frozen = freeze(nn.Sequential(having(forward, calls=[])).to(device))
    explain(frozen)
    for _ in range(3):
        frozen(image(device))
    assert CALLS + frozen[0].calls == [1] * 3


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.first(x) + random.random(),
        lambda self, x: self.first(x) + torch.rand(()),
        lambda self, x: F.dropout(self.first(x), 0.5, True),
    ],
)
def test_random_numbers_stay_random(device, forward):
    frozen, x = freeze(having(forward).to(device)), image(device)
    assert not torch.equal(frozen(x), frozen(x))


def partly_without_gradients(self, x):
    with torch.no_grad():
        y = self.first(x)
    return y, checkpoint(self.second, x, use_reentrant=False)


def partly_without_autocast(self, x):
    with torch.autocast(x.device.type, enabled=False):
        y = self.first(x)
    return y, self.second(x)


def test_contexts_in_a_forward_still_apply(device):
    frozen = check(having(partly_without_gradients), device)
    assert [y.requires_grad for y in frozen(image(device, grad=True))] == [False, True]
    frozen = freeze(having(partly_without_autocast).to(device), BFLOAT)
    assert [y.dtype for y in frozen(image(device))] == [FLOAT, BFLOAT]


def test_a_folded_weight_too_large_for_float16_is_not_folded(device):
    model = stack(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)).to(device).eval()
    with torch.no_grad():
        model[0].weight.normal_(0, 1000)
        model[1].running_var.fill_(1e-5)
        model[1].running_mean.zero_()
    x = image(device, scale=0.002)
    assert_close(freeze(model, HALF)(x), model(x), slack=2)


def test_layers_that_a_forward_never_calls_are_listed():
    assert explain(freeze(Parts())).skipped.keys() == {"conv2"}
