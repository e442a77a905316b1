"""Modules are made and initialised as torch.nn's are, and the drop-ins have what forks look for."""

import pytest
import torch

from fusedconv import nn, setup_filter
from fusedconv.compat import imaginaire, mmcv, rosinality
from fusedconv.compat.stylegan import bias_act, filtered_lrelu, upfirdn2d

MODULES = {
    "BiasAct": lambda: nn.BiasAct(4),
    "UpFirDn2d": lambda: nn.UpFirDn2d((1, 2, 5)),
    "separable": lambda: nn.UpFirDn2d(range(1, 9), normalize=False),
    "Blur": imaginaire.Blur,
    "BlurUpsample": imaginaire.BlurUpsample,
    "BlurDownsample": imaginaire.BlurDownsample,
    "FusedNonlinearity": lambda: imaginaire.FusedNonlinearity("relu", 4),
    "FusedBiasLeakyReLU": lambda: mmcv.FusedBiasLeakyReLU(4),
    "FusedLeakyReLU": lambda: rosinality.FusedLeakyReLU(4),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_follows_the_default_device_and_can_be_initialised_later(device, name):
    with torch.device(device):
        expected = MODULES[name]().state_dict()
    with torch.device("meta"):
        module = MODULES[name]()
    assert {tensor.device.type for tensor in module.state_dict().values()} == {"meta"}
    for tensor in module.to_empty(device=device).state_dict().values():
        tensor.fill_(torch.nan)
    module.reset_parameters()
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)


def test_skip_init_and_a_filter_under_another_default_device():
    module = torch.nn.utils.skip_init(nn.UpFirDn2d, (1, 1))
    module.reset_parameters()
    with torch.device("meta"):
        taps = setup_filter([1, 1])
    assert module.kernel.tolist() == taps.tolist() == [[0.25, 0.25]] * 2


def test_what_forks_of_stylegan_and_users_of_mmcv_look_for():
    assert all(module._init() is True for module in (bias_act, upfirdn2d, filtered_lrelu))
    specs = [bias_act.activation_funcs[name] for name in ("linear", "lrelu", "tanh", "swish")]
    assert [spec.ref for spec in specs] == ["", "y", "y", "x"]
    assert [spec["has_2nd_grad"] for spec in specs] == [False, False, True, True]
    x, weight = torch.ones(1, 1, 2, 2), torch.ones(1, 1, 2, 2)
    assert (
        mmcv.conv_transpose2d(mmcv.conv2d(input=x, weight=weight), weight).tolist()
        == (4 * x).tolist()
    )
