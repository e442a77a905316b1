"""Streams, CUDA graphs, threads, changing sizes, scarce memory and whole processes."""

import contextlib
import gc
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from fusedconv import bias_act, conv_bias_act, setup_filter, upfirdn2d
from fusedconv.backends.cuda.choice import FUSED
from fusedconv.backends.cuda.conv import forcing
from fusedconv.ops import conv_checks
from tests import oracle
from tests.helpers import HALF, NHWC, assert_close, forget_plans, noise, run_python
from tests.test_conv import check, layer

gpu = pytest.mark.gpu


def pipeline(x, weight, bias, f):
    return upfirdn2d(bias_act(conv_bias_act(x, weight, bias, 1, 1), bias, act="tanh"), f, 2, 1, 2)


def exact_pipeline(x, weight, bias, f):
    y = oracle.bias_act(oracle.conv_bias_act(x, weight, bias, 1, 1), bias, act="tanh")
    return oracle.upfirdn2d(y, f, 2, 1, 2)


def operands(device, **options):
    return *layer(device, **options), setup_filter([1, 3, 3, 1], device)


def selections(caplog):
    return [r.getMessage() for r in caplog.records if r.getMessage().endswith("ed)")]


@gpu
def test_work_runs_on_the_current_stream():
    x, *rest = operands("cuda")
    pipeline(x, *rest)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        y = pipeline(late.copy_(x), *rest)
    torch.cuda.synchronize()
    assert_close(y, exact_pipeline(x, *rest))


@gpu
@pytest.mark.parametrize("seen", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"c": 3}, {"c": 32, "k": 32, "layout": torch.contiguous_format}]
)
def test_capture_of_a_shape_seen_or_not(tuning, seen, options):
    x, *rest = operands("cuda", size=(21 + seen, 23), **options)
    if seen:
        pipeline(x, *rest)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = pipeline(x, *rest)
    x.normal_()
    graph.replay()
    assert_close(y, exact_pipeline(x, *rest))


@gpu
@pytest.mark.parametrize("groups", [4, 32])
def test_capture_of_a_new_grouped_convolution(tuning, groups):
    x, weight, bias = layer("cuda", c=32, k=32, groups=groups, size=(25, 23))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = conv_bias_act(x, weight, bias, groups=groups)
    graph.replay()
    assert_close(y, oracle.conv_bias_act(x, weight, bias, groups=groups))


@gpu
def test_a_captured_plan_outlives_the_caches():
    x, weight, bias = layer("cuda", c=32, k=32)
    graph = torch.cuda.CUDAGraph()
    with forcing(lambda choice: choice.kind == FUSED and choice.compiled), torch.cuda.graph(graph):
        y = conv_bias_act(x, weight, bias, act="swish")
    forget_plans()
    gc.collect()
    graph.replay()
    assert_close(y, oracle.conv_bias_act(x, weight, bias, act="swish"))


@gpu
def test_the_very_first_call_of_a_process_may_be_captured():
    run_python("""
        import torch
        from tests.test_processes import *
        x, *rest = operands("cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = pipeline(x, *rest)
        graph.replay()
        assert_close(y, exact_pipeline(x, *rest))
    """)


def test_eight_new_threads_with_shared_and_private_shapes(device, tuning):
    problems = [operands(device, size=(8 + i, 8)) for i in range(5)]
    barrier = threading.Barrier(8)

    def work(index):
        barrier.wait(60)
        return [(i, pipeline(*problems[i])) for i in (0, 1 + index % 4) * 10]

    with ThreadPoolExecutor(8) as pool:
        results = [pair for pairs in pool.map(work, range(8), timeout=120) for pair in pairs]
    expected = [exact_pipeline(*problem) for problem in problems]
    for index, y in results:
        assert_close(y, expected[index])


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu_than_the_current_one(tuning):
    arguments = operands("cuda:1")
    assert_close(pipeline(*arguments), exact_pipeline(*arguments))
    assert torch.cuda.current_device() == 0


@gpu
def test_two_thousand_sizes_are_tuned_a_few_times_and_memory_levels_off(tuning, caplog):
    _, weight, bias = layer("cuda", c=32, k=32)
    image = noise(1, 32, 100, 110, device="cuda", dtype=HALF)
    sizes = [(h, w) for h in range(60, 100) for w in range(60, 110)]
    used = []
    with caplog.at_level(logging.INFO, "fusedconv"):
        for count, (h, w) in enumerate(sizes):
            x = image[:, :, :h, :w].contiguous(memory_format=NHWC)
            (check if count % 100 == 0 else conv_bias_act)(x, weight, bias, act="swish")
            if count in (1200, 1999):
                used.append((psutil.Process().memory_info().rss, torch.cuda.memory_allocated()))
    assert sum(message.startswith("tuning") for message in caplog.messages) <= 4
    assert conv_checks.check_cached.cache_info().currsize == conv_checks.CACHED_PROBLEMS
    assert used[1][0] - used[0][0] < 32 * 2**20
    assert used[1][1] - used[0][1] < 2**20


@gpu
def test_scarce_memory_gives_a_result_or_an_error_and_harms_nothing(tuning):
    x, weight, bias = layer(
        "cuda", c=64, k=64, n=1, size=(128, 128), layout=torch.contiguous_format
    )
    x = x.repeat(64, 1, 1, 1)
    expected, outcomes = oracle.conv_bias_act(x[-1:], weight, bias, 1, 1), set()
    total = torch.cuda.get_device_properties(0).total_memory
    for outputs in (0.5, 1.5, 3.5, 20):
        gc.collect()
        torch.cuda.empty_cache()
        # Earlier tests may have left room in blocks that are partly in use.
        plugs, reserved = [], torch.cuda.memory_reserved()
        torch.cuda.set_per_process_memory_fraction(reserved / total)
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                plugs.append(torch.empty_like(x))
        limit = reserved + outputs * x.nbytes
        torch.cuda.set_per_process_memory_fraction(min(limit / total, 1.0))
        try:
            last = conv_bias_act(x, weight, bias, 1, 1)[-1:].cpu()
        except torch.OutOfMemoryError:
            last = None
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        outcomes.add(last is None)
        if last is not None:
            assert_close(last, expected)
    assert outcomes == {True, False}


@gpu
@pytest.mark.parametrize("switch", ["cudnn", "global"])
def test_deterministic_mode_ignores_timings_and_the_cache(tuning, caplog, switch):
    inputs = layer("cuda", c=64, k=64, size=(30, 30), grad=True)
    conv_bias_act(*inputs)  # Leaves a verdict in memory and on disk.
    results = []
    torch.backends.cudnn.deterministic = switch == "cudnn"
    torch.use_deterministic_algorithms(switch == "global")
    try:
        with caplog.at_level(logging.DEBUG, "fusedconv"):
            for _ in range(2):
                y = conv_bias_act(*inputs)
                results.append([y, *torch.autograd.grad(y, inputs, y)])
                forget_plans()
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, *results))
    assert [message.rpartition(" ")[2] for message in selections(caplog)] == ["(guessed)"] * 6


@gpu
def test_tuning_leaves_the_random_generator_alone(tuning):
    inputs, state = layer("cuda", size=(31, 13)), torch.cuda.get_rng_state()
    check(*inputs)
    assert torch.equal(torch.cuda.get_rng_state(), state)


@gpu
def test_the_next_process_reads_the_cache_and_exits_cleanly_with_one_cudnn(tmp_path):
    code = """
        import logging, sys, torch
        from tests.test_conv import check, layer
        logging.getLogger("fusedconv").addHandler(logging.StreamHandler(sys.stdout))
        logging.getLogger("fusedconv").setLevel("DEBUG")
        torch.backends.cudnn.benchmark = True
        check(*layer("cuda"))
        paths = {line.split()[-1] for line in open("/proc/self/maps") if "libcudnn.so" in line}
        assert len(paths) == 1, paths
    """
    outputs = [run_python(code, FUSEDCONV_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert "(tuned)" in outputs[0]
    assert "(cached)" in outputs[1] and "tuning" not in outputs[1]


def test_the_import_is_light_and_leaves_cuda_alone():
    run_python("""
        import os, sys, warnings
        import torch
        before = set(sys.modules)
        warnings.simplefilter("error")
        import fusedconv
        new = set(sys.modules) - before
        assert not new & {"triton", "torch._dynamo", "fusedconv._kernels", "fusedconv._cudnn"}, new
        assert not torch.cuda.is_initialized()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert not torch.cuda.is_available()
    """)
