"""Networks other than ResNets, each in a process of its own, so that they compile side by side."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from fusedconv.cli.bench import contest, harness, processes
from fusedconv.cli.bench.harness import FAILURE, Bench, Row
from fusedconv.cli.errors import CommandError

CASES = (
    ("YOLOv8s", 32),
    ("YOLOv8s", 1),
    ("U-Net", 16),
    ("DenseNet-121", 128),
    ("RetinaNet", 8),
    ("ESRGAN", 1),
    ("VAE decoder", 1),
    ("3-D U-Net", 1),
    ("EfficientNet-B0", 128),
    ("MobileNetV3-Large", 128),
    ("RegNetY-3.2GF", 128),
    ("ConvNeXt-T", 128),
)


def _run(
    case: str,
    measure: Callable[..., Row],
    with_compile: bool,
    lock: str,
    threads: int,
    name: str,
    batch: int,
) -> Row:
    try:
        with tempfile.TemporaryDirectory() as cache:
            figures = processes.call(
                measure,
                *(name, batch, with_compile, lock),
                FUSEDCONV_CACHE_DIR=cache,
                OMP_NUM_THREADS="1",
                TORCHINDUCTOR_COMPILE_THREADS=str(threads),
            )
    except CommandError as error:
        figures = {FAILURE: str(error)}
    return {"case": case, **figures}


def in_processes(
    bench: Bench, measure: Callable[..., Row], listed: Sequence[tuple[str, int]], with_compile: bool
) -> Iterator[Row]:
    """`measure` takes a listed name and batch, `with_compile`, and the path of the GPU's lock."""
    cases = {f"{name} batch {batch}": (name, batch) for name, batch in listed}
    wanted = [case for case in cases if bench.wants(case)]
    # A quarter of the cores stay free, so that compiling does not slow whoever is being timed.
    cores = max(len(os.sched_getaffinity(0)) * 3 // 4, 1)
    workers = max(min(len(wanted), cores), 1)
    with tempfile.NamedTemporaryFile() as lock:
        options = measure, with_compile, lock.name, cores // workers
        pool = ThreadPoolExecutor(workers)
        try:
            jobs = [pool.submit(_run, case, *options, *cases[case]) for case in wanted]
            for job in as_completed(jobs):
                row = job.result()
                print(harness.format_table([row]), file=sys.stderr)
                for module, reason in row.get("reasons", {}).items():
                    print(f"  {module or 'the model'} stayed in Python: {reason}", file=sys.stderr)
                yield row
        finally:
            pool.shutdown(cancel_futures=True)


def networks(bench: Bench) -> Iterator[Row]:
    """fp16 inference in microseconds; the lead is torch.compile's replay over ours from Python"""
    return in_processes(bench, contest.on_the_gpu, CASES, bench.with_compile)
