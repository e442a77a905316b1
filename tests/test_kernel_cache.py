"""The cache of compiled kernels, and what happens when one cannot be compiled."""

import copy
import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision

import fusedconv
from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.cache_folder import CacheFolder
from fusedconv.backends.cuda.jit import compiler, launch, nvrtc
from fusedconv.backends.cuda.jit.compiler import HOPPER, OLDEST, Variant
from fusedconv.backends.cuda.jit.kernel_cache import KernelCache
from fusedconv.backends.cuda.jit.nvrtc import Binary
from fusedconv.backends.cuda.kernels import elementwise
from fusedconv.cli.main import main
from tests import oracle
from tests.helpers import (
    FLOAT,
    HALF,
    LAYOUTS,
    assert_close,
    assert_same_gradients,
    noise,
    run_python,
)

needs_nvrtc = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")
KERNEL = Variant("launch.cuh", "tiny_kernel", "__global__ void tiny_kernel(int* x) { *x = 1; }\n")
BINARY = Binary("symbol", b"\x7fELF\n\0" * 200)


@pytest.fixture
def compilations(monkeypatch, tmp_path, caplog):
    """Calling it stands for a new process, and says how many kernels the last one compiled."""
    monkeypatch.setenv("FUSEDCONV_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "fusedconv")

    def restart():
        monkeypatch.setattr(compiler, "_jobs", {})
        count = caplog.text.count("compiling")
        caplog.clear()
        return count

    restart()
    return restart


@needs_nvrtc
def test_the_key_is_the_source_the_headers_the_compiler_and_the_gpu(compilations, monkeypatch):
    first = compiler.binary_of(KERNEL, HOPPER)
    assert compilations() == 1
    assert compiler.binary_of(KERNEL, HOPPER)[:2] == first[:2]
    assert compilations() == 0
    assert compiler.binary_of(KERNEL, OLDEST).image != first.image
    changed = KERNEL._replace(emitted=KERNEL.emitted.replace("1", "2"))
    assert compiler.binary_of(changed, HOPPER).image != first.image
    assert compilations() == 2
    monkeypatch.setattr(compiler, "_toolchain", compiler._toolchain.__wrapped__)
    monkeypatch.setitem(compiler._headers(), "fusedconv/launch.cuh", "// Edited.")
    compiler.binary_of(KERNEL, HOPPER)
    assert compilations() == 1
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    compiler.binary_of(KERNEL, HOPPER)
    assert compilations() == 1


@needs_nvrtc
@pytest.mark.parametrize("folder", ["", "a file/below"])
def test_without_a_folder_a_process_compiles_once(compilations, monkeypatch, tmp_path, folder):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("FUSEDCONV_CACHE_DIR", folder and str(tmp_path / folder))
    compiler.compile_ahead([KERNEL] * 3, HOPPER)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(compiler.binary_of, [KERNEL] * 8, [HOPPER] * 8))) == 1
    assert compilations() == 1


def test_kernels_compile_side_by_side(compilations, monkeypatch):
    meeting = threading.Barrier(2, timeout=60)
    monkeypatch.setattr(compiler, "_toolchain", str)
    monkeypatch.setattr(compiler, "_options", str)
    monkeypatch.setattr(compiler, "compile_variant", lambda *_: Binary(str(meeting.wait()), b""))
    other = KERNEL._replace(kernel="other")
    compiler.compile_ahead([KERNEL, other], HOPPER)
    assert {compiler.binary_of(each, HOPPER).symbol for each in (other, KERNEL)} == {"0", "1"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-1] + b"?",
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: bytes(len(content)),
    ],
)
def test_a_damaged_file_is_ignored_and_replaced(tmp_path, damage):
    cache = KernelCache(tmp_path)
    cache.store("key", BINARY)
    (file,) = cache.folder.files()
    file.write_bytes(damage(file.read_bytes()))
    assert cache.load("key") is None
    cache.store("key", BINARY)
    assert cache.load("key") == BINARY


def test_it_stays_within_its_size_and_drops_a_killed_writers_file(tmp_path):
    cache = KernelCache(tmp_path, most_bytes=10_000)
    cache.store("favourite", BINARY)
    (leftover := cache.folder.path / "killed.tmp").write_bytes(b"half a")
    for i in range(30):
        for file, status in cache.folder.files().items():
            os.utime(file, (0, status.st_mtime - 10))
        assert cache.load("favourite") == BINARY
        cache.store(str(i), BINARY)
        assert sum(status.st_size for status in cache.folder.files().values()) <= 10_000
    assert (cache.load("0"), cache.load("29"), leftover.exists()) == (None, BINARY, False)


def test_few_writes_list_the_folder_and_yet_it_stays_within_its_size(tmp_path, monkeypatch):
    files, listings = CacheFolder.files, []
    monkeypatch.setattr(CacheFolder, "files", lambda self: listings.append(1) or files(self))
    for i in range(1000):
        (folder := CacheFolder(tmp_path, ".entry", 640, lambda _: 1)).write(str(i), b"content")
        assert len(os.listdir(tmp_path)) <= 640
    assert len(listings) <= 100 and folder.read("999") == b"content"


def test_eight_ranks_at_once_see_whole_files_or_none(tmp_path):
    printed = run_python(f"""
        import multiprocessing, pathlib
        from fusedconv.backends.cuda.jit.kernel_cache import Binary, KernelCache
        def rank(number):
            cache, seen = KernelCache(pathlib.Path({str(tmp_path)!r}), 300_000), set()
            for i in range(100):
                cache.store(str(i % 7), Binary("name", bytes([i % 7]) * 50_000))
                found = cache.load(str(i % 5))
                seen.add(found and found.image == bytes([i % 5]) * 50_000)
            return seen
        with multiprocessing.get_context("fork").Pool(8) as pool:
            print(set().union(*pool.map(rank, range(8))) - {{None}})
    """)
    assert printed.strip() == "{True}"


def test_the_command_line_shows_and_clears_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FUSEDCONV_CACHE_DIR", str(tmp_path))
    KernelCache(tmp_path).store("key", BINARY)
    (bystander := tmp_path / "kernels-v1" / "notes.txt").touch()
    assert main(["info"]) == 0
    assert f"{tmp_path / 'kernels-v1'}, 1 files" in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0
    assert KernelCache(tmp_path).load("key") is None and bystander.exists()


@needs_nvrtc
def test_a_failure_names_its_cause_once_or_raises_if_strict(compilations, monkeypatch):
    monkeypatch.setattr(native, "_warned", set())
    monkeypatch.delenv("FUSEDCONV_STRICT", raising=False)
    broken = launch.Launch(KERNEL._replace(emitted="nonsense\n"), None, (1,), (1,))
    gpu = launch.Gpu(0, HOPPER, 132)
    attempt = native.or_else(lambda: "plain")(lambda: launch._loaded(broken.variant, gpu))
    with pytest.warns(UserWarning, match="tiny_kernel.*error.*reinstall PyTorch") as caught:
        assert [attempt(), attempt()] == ["plain"] * 2
    assert len(caught) == 1
    monkeypatch.setenv("FUSEDCONV_STRICT", "1")
    with pytest.raises(RuntimeError, match=r"FUSEDCONV_STRICT.*tiny_kernel"):
        attempt()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [HALF, FLOAT])
@pytest.mark.parametrize("act", ["linear", "relu", "leaky_relu", "gelu"])
def test_pytorch_takes_the_place_of_bias_acts_kernels(monkeypatch, act, dtype, layout):
    def fail(device):
        raise native.KernelFailure

    monkeypatch.setattr(sys.modules["fusedconv.ops.bias_act"], "has_kernels", lambda x: True)
    monkeypatch.setattr(elementwise, "gpu_of", fail)
    x, b = (noise(*s, dtype=dtype, layout=layout, grad=True) for s in ((2, 5, 3, 7), (5,)))
    actual, expected = (each.bias_act(x, b, act=act, clamp=1.0) for each in (fusedconv, oracle))
    assert_close(actual, expected)
    assert_same_gradients(actual, expected, (x, b))


def all_results():
    """Of the operations and of two models, forward and backward."""
    torch.manual_seed(0)
    x, weight, bias = (
        (torch.randn(shape, device="cuda") / 8).half().requires_grad_()
        for shape in ((2, 64, 9, 9), (64, 64, 3, 3), (64,))
    )
    y = fusedconv.conv_bias_act(x.to(memory_format=torch.channels_last), weight, bias, padding=1)
    y = fusedconv.bias_act(y, bias, act="leaky_relu", clamp=1)
    y = fusedconv.upsample2d(y, fusedconv.setup_filter([1, 3, 3, 1], "cuda"))
    results = [y, *torch.autograd.grad(y.float().square().sum(), (x, weight, bias))]
    layers = list(torchvision.models.resnet18().children())[:5]
    model = torch.nn.Sequential(*layers, torch.nn.Mish(), torch.nn.Conv2d(64, 8, 1)).cuda()
    images = torch.randn(8, 3, 64, 64, device="cuda")
    frozen = fusedconv.freeze(copy.deepcopy(model), torch.float16)
    results.append([frozen(images) for _ in range(4)][-1])
    fusedconv.fuse(model)
    for _ in range(4):
        gradients = torch.autograd.grad(model(images).square().mean(), model.parameters())
    return [each.float().cpu() for each in (*results, torch.cat([g.flatten() for g in gradients]))]


@pytest.mark.gpu
@pytest.mark.parametrize("failing", ["", "Grad", "epilogue_kernel"])
def test_kernels_that_fail_to_compile_give_one_warning_and_right_values(tmp_path, failing):
    printed = run_python(
        f"""
        import warnings, torch
        from fusedconv.backends.cuda.jit import compiler
        from tests.test_kernel_cache import all_results
        torch.backends.cudnn.allow_tf32, working = False, compiler.binary_of
        def binary_of(variant, capability):
            if {failing!r} in variant.kernel:
                raise compiler.CompileError("error: made up")
            return working(variant, capability)
        compiler.binary_of = binary_of
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.save(all_results(), {str(tmp_path / "results.pt")!r})
        print([str(warning.message) for warning in caught])
        """,
        FUSEDCONV_STRICT="0",
    )
    assert printed.count("fusedconv is") == printed.count("made up") == 1
    for actual, expected in zip(torch.load(tmp_path / "results.pt"), all_results(), strict=True):
        assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.gpu
def test_the_first_use_of_a_kernel_may_be_inside_a_capture(tmp_path):
    run_python(
        """
        import torch, fusedconv
        from tests import oracle
        from tests.helpers import assert_close
        x = torch.zeros(2, 8, 16, 16, device="cuda", dtype=torch.float16)
        bias, f = torch.randn(8, device="cuda").half(), torch.randn(4, 4, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = fusedconv.bias_act(x, bias, act="gelu")
            z = fusedconv.upfirdn2d(x, f)
        x.normal_()
        graph.replay()
        assert_close(y, oracle.bias_act(x, bias, act="gelu"))
        assert_close(z, oracle.upfirdn2d(x, f))
        """,
        FUSEDCONV_CACHE_DIR=str(tmp_path),
    )
    assert len(KernelCache(tmp_path).folder.files()) == 2
