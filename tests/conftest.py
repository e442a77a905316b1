import os
import tempfile
from pathlib import Path

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FUSEDCONV_TEST_EXAMPLES", "100")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

_cache = tempfile.TemporaryDirectory(prefix="fusedconv-tests-")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Each tunes for itself, and all share the first process's compiled kernels.
    (_kernels := Path(os.environ["FUSEDCONV_CACHE_DIR"], "kernels-v1")).mkdir(exist_ok=True)
    Path(_cache.name, _kernels.name).symlink_to(_kernels)
os.environ["FUSEDCONV_CACHE_DIR"] = _cache.name


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu_like(request):
    """The `gpu` that runs our kernels, and the `device` for their tensors."""
    from fusedconv.backends.cuda.jit.launch import gpu_of
    from tests.emulator import GpuLike, emulating

    if request.param == "cuda":
        yield GpuLike(gpu_of(torch.cuda.current_device()), "cuda")
        return
    if torch.version.cuda is None:
        pytest.skip("this PyTorch has no NVRTC")
    with emulating() as emulation:
        yield emulation


@pytest.fixture(autouse=True)
def known_settings():
    """Seeds each test, and turns TF32 off so that float32 can be held to its own precision."""
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def spare_memory_returned():
    """Workers share the GPU, and each would keep the tens of gigabytes of its largest test."""
    yield
    if torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()


@pytest.fixture
def tuning():
    """Turns tuning on, and forgets what earlier tests left in memory."""
    from tests.helpers import forget_plans

    forget_plans()
    torch.backends.cudnn.benchmark = True


@pytest.fixture
def poison():
    """initcheck needs this too: it does not see the copy engine's stores."""
    from tests.helpers import poisoned_outputs

    with poisoned_outputs():
        yield
