"""The cuDNN gate and the fallback, with old, missing and mismatched versions simulated."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import fusedconv
from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.cudnn import gate
from fusedconv.backends.cuda.jit import nvrtc
from fusedconv.cli import info
from tests import oracle
from tests.helpers import assert_close, forget_plans, run_python
from tests.test_conv import check, layer


@pytest.fixture
def machine(monkeypatch):
    """A sound installation on a made-up GPU, for a test to break."""
    state = SimpleNamespace(cudnn=91900, loaded=None, newest=1200, capability=(9, 0))
    kernels = SimpleNamespace()
    plans = SimpleNamespace(
        frontend_version=12800,
        runtime_version=lambda: state.loaded or state.cudnn,
        newest_device=lambda: state.newest,
    )
    monkeypatch.setitem(sys.modules, "fusedconv._kernels", kernels)
    monkeypatch.setitem(sys.modules, "fusedconv._cudnn", plans)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: state.capability)
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 0))
    monkeypatch.setattr(gate, "cudnn_version", lambda: state.cudnn)
    monkeypatch.setattr(native, "_warned", set())
    monkeypatch.delenv("FUSEDCONV_STRICT", raising=False)
    return state


@pytest.mark.parametrize(
    "found, required, message",
    [
        (8400, 8907, r"my op needs cuDNN 8\.9\.7 .* has cuDNN 8\.4\.0"),
        (8907, 90000, r"needs cuDNN 9\.0\.0 .* has cuDNN 8\.9\.7"),
        (90100, 91900, r"needs cuDNN 9\.19\.0 .* has cuDNN 9\.1\.0"),
        (None, 8400, r"needs cuDNN 8\.4\.0 .* no cuDNN"),
    ],
)
def test_the_check_warns_with_both_versions(machine, found, required, message):
    machine.cudnn = found
    with pytest.warns(UserWarning, match=message):
        assert fusedconv.check_cudnn_version_and_warn("my op", required) is False


@pytest.mark.filterwarnings("error")
def test_a_sound_installation_is_silent(machine):
    assert fusedconv.check_cudnn_version_and_warn("my op", 91900) is True
    assert native.PerDevice(native.load_cudnn)[0] is sys.modules["fusedconv._cudnn"]


@pytest.mark.parametrize(
    "setup, count",
    [
        ("torch.version.cuda = '13.0'; torch._C._cudnn = Library(getVersionInt=lambda: 8907)", 1),
        ("torch.version.cuda = '13.0'; torch._C._cudnn = Library()", 1),
        ("torch.version.cuda = None; torch._C._cudnn = Library()", 0),
    ],
)
def test_the_import_warns_once_unless_pytorch_is_for_cpus(setup, count):
    printed = run_python(f"""
        import warnings, torch
        from types import SimpleNamespace as Library
        {setup}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import fusedconv
        print([str(warning.message) for warning in caught])
    """)
    assert printed.count("needs cuDNN 9.0.0") == count


def lose_nvrtc(machine, patch):
    patch.setattr(torch.version, "cuda", "99.0")
    patch.setattr(nvrtc, "version", nvrtc._library.__wrapped__)


FAULTS = {
    "not built": (
        lambda m, patch: patch.setitem(sys.modules, "fusedconv._cudnn", None),
        "was not built.*reinstall",
    ),
    "no NVRTC": (lose_nvrtc, r"NVRTC does not load \(libnvrtc.so.99.*reinstall PyTorch"),
    "old GPU": (
        lambda m, patch: setattr(m, "capability", (7, 0)),
        "need compute capability 7.5 and this GPU has 7.0",
    ),
    "second cuDNN": (
        lambda m, patch: setattr(m, "loaded", 90100),
        "found cuDNN 9.1.0 and PyTorch 9.19.0",
    ),
    "next cuDNN": (
        lambda m, patch: setattr(m, "cudnn", 100000),
        "built for cuDNN 9 and PyTorch has 10.0.0",
    ),
    "GPU too new": (
        lambda m, patch: setattr(m, "newest", 860),
        "does not know compute capability 9.0",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fallback_warns_once_or_raises_if_strict(machine, monkeypatch, fault):
    cause, message = FAULTS[fault]
    cause(machine, monkeypatch)
    modules = native.PerDevice(native.load_cudnn)
    with pytest.warns(UserWarning, match=message) as caught:
        assert [modules[0], modules[0], modules[1]] == [None] * 3
    assert len(caught) == 1
    monkeypatch.setenv("FUSEDCONV_STRICT", "1")
    with pytest.raises(RuntimeError, match=f"FUSEDCONV_STRICT.*{message}"):
        modules[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("found", [8907, None])
def test_an_old_cudnn_keeps_the_kernels_and_does_not_warn_again(machine, monkeypatch, found):
    machine.cudnn = found
    assert native.PerDevice(native.load_kernels)[0] is sys.modules["fusedconv._kernels"]
    assert native.PerDevice(native.load_cudnn)[0] is None
    monkeypatch.setenv("FUSEDCONV_STRICT", "1")
    with pytest.raises(RuntimeError, match=r"needs cuDNN 9\.0\.0"):
        native.PerDevice(native.load_cudnn)[0]


def test_info_says_which_route_is_active_and_why(machine, monkeypatch):
    gpu = SimpleNamespace(name="A GPU", major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    assert info.describe()["convolutions on 0"] == "cuDNN graphs, frontend 12800"
    machine.cudnn = 8907
    facts = info.describe()
    assert facts["convolutions on 0"].startswith("plain PyTorch, because fusedconv needs cuDNN 9")
    assert facts["bias_act, upfirdn2d on 0"] == "CUDA kernels, compiled at first use"


@pytest.mark.gpu
def test_without_native_code_cuda_tensors_get_right_values_and_one_warning(monkeypatch):
    monkeypatch.delenv("FUSEDCONV_STRICT", raising=False)
    monkeypatch.setitem(sys.modules, "fusedconv._kernels", None)
    monkeypatch.setattr(native, "_warned", set())
    monkeypatch.setattr(native, "kernels", native.PerDevice(native.load_kernels))
    monkeypatch.setattr(native, "cudnn", native.PerDevice(native.load_cudnn))
    forget_plans()
    x, weight, bias = layer("cuda", k=16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(x, weight, bias)
        assert_close(fusedconv.bias_act(x, bias), oracle.bias_act(x, bias))
        assert_close(fusedconv.upfirdn2d(x, bias[:3]), oracle.upfirdn2d(x, bias[:3]))
    assert sum("was not built" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    "engine, is_forward, capability, version, crashes",
    [
        (58, True, 12, 92300, True),
        (63, False, 12, 92500, True),
        (58, False, 12, 92300, False),
        (58, True, 12, 92200, False),
        (58, True, 9, 92300, False),
        (5, True, 12, 92301, True),
        (5, True, 12, 92300, False),
        (5, True, 12, 92400, False),
    ],
)
def test_engines_that_crash_are_known(engine, is_forward, capability, version, crashes):
    assert gate.crashes(engine, is_forward, capability, version) == crashes
