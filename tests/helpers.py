import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch

from fusedconv.backends.cuda import conv as cuda_conv
from fusedconv.backends.cuda import native, nodes, problems
from fusedconv.backends.cuda.tuning import groups
from fusedconv.graph.graph import Node
from fusedconv.graph.values import Value, describe
from fusedconv.ops import conv, conv_checks

ROOT = Path(__file__).parents[1]
HALF, BFLOAT, FLOAT, DOUBLE = DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
NCHW, NHWC = LAYOUTS = torch.contiguous_format, torch.channels_last
# PyTorch 2.16 has these under no public name.
jit_script, jit_trace = torch.jit._script.script, torch.jit._trace.trace

# Relative L2 errors: about two roundings in half precision, and a long sum in the others.
TOLERANCES = {HALF: 1e-3, BFLOAT: 8e-3, FLOAT: 5e-6, DOUBLE: 1e-12}

needs_hopper = pytest.mark.skipif(
    "torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0)",
    reason="needs compute capability 9.0",
)


def noise(*shape, device="cpu", dtype=FLOAT, layout=NCHW, scale=1.0, grad=False):
    values = (torch.randn(shape, dtype=DOUBLE) * scale).to(device, dtype)
    return (values.to(memory_format=layout) if len(shape) == 4 else values).requires_grad_(grad)


def quarters(*shape, device, dtype=FLOAT, layout=NCHW):
    """Sums of their products are exact, so no slope depends on a rounding, and many are at 0."""
    values = (torch.randint(-3, 4, shape) / 4).to(device, dtype)
    return values.to(memory_format=layout) if len(shape) == 4 else values


def relative_error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def assert_close(actual, expected, dtype=None, slack=1):
    """Close on the whole and in every element, with NaN and Inf in the same places."""
    assert actual.shape == expected.shape
    tolerance = slack * TOLERANCES[dtype or actual.dtype]
    actual, expected = actual.detach().double(), expected.detach().double().to(actual.device)
    finite = expected.isfinite()
    torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True)
    if finite.any():
        actual, expected = actual[finite], expected[finite]
        # A few small values can be the result of cancellation among larger ones.
        assert (actual - expected).norm() <= tolerance * max(expected.norm(), 1)
        assert (actual - expected).abs().max() <= 4 * tolerance * max(expected.abs().max(), 1)


def assert_same_gradients(actual, expected, inputs, dtype=None, slack=1, dy=None):
    """Both results must have been computed from `inputs`."""
    if dy is None:
        dy = noise(*actual.shape, device=actual.device, dtype=actual.dtype)
    ours = torch.autograd.grad(actual, inputs, dy)
    with torch.backends.cudnn.flags(enabled=False):
        theirs = torch.autograd.grad(expected, inputs, dy.double())
    for tensor, mine, right in zip(inputs, ours, theirs, strict=True):
        assert mine.dtype == tensor.dtype
        assert_close(mine, right, dtype or actual.dtype, slack)


def misaligned(x):
    buffer = x.new_empty(x.numel() + 1)
    return buffer[1:].as_strided(x.shape, x.stride()).copy_(x)


def _sliced(x):
    dim = min(1, x.dim() - 1)
    return torch.cat([x, x], dim).narrow(dim, 1, x.shape[dim])


VIEWS = {
    "dense": lambda x: x,
    "misaligned": misaligned,
    "sliced": _sliced,
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "expanded": lambda x: x[:1].expand_as(x),
}


@contextlib.contextmanager
def poisoned_outputs():
    """Fills fresh memory with NaN, so that an element that nothing wrote shows."""

    def poisoning(allocate):
        def poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan if tensor.is_floating_point() else True)

        return poisoned

    with contextlib.ExitStack() as stack:
        for owner, names in (
            (native, ["_empty_here"]),
            (torch, ["empty_like", "empty_strided"]),
            (torch.Tensor, ["new_empty", "new_empty_strided"]),
        ):
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, poisoning(getattr(owner, name))))
        yield


def forget_plans():
    conv.known_calls.clear()
    conv_checks.check_cached.cache_clear()
    problems.conv_problem.cache_clear()
    problems.joined_problem.cache_clear()
    groups.known_problem.cache_clear()
    cuda_conv.shared_tuner.cache_clear()


def run_node(op, operands, likes):
    """Runs a node on the kernel that a plan would use. Each result is like a tensor, or None."""

    known = {id(t): Value(describe(t)) for t in operands if t is not None}
    results = tuple(None if like is None else Value(describe(like)) for like in likes)

    node = Node(op, tuple(known.get(id(t)) for t in operands), results)
    places = [value and value.spec.empty() for value in node.results]
    made = nodes.kernel_for(node, tune=False).run(list(operands), places)
    made = made if isinstance(made, tuple | list) else (made,)
    return [None if p is None else p.copy_(y) for p, y in zip(places, made, strict=True)]


def kernels_run_by(call):
    """The names of the GPU kernels that `call` launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return [event.name for event in events if not event.name.startswith(("Memset", "Memcpy"))]


def run_python(code, cwd=ROOT, **environment):
    """Runs `code` in a new process, which must exit with 0, and returns what it printed."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": paths} | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
