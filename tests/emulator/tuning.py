"""Lets the real tuner choose among emulated kernels, on a CPU.

The clock is made up, and cuDNN is a stand-in that does in PyTorch what its graph describes. The
candidates, the runners and the check of each winner are the product's own.
"""

import contextlib
import ctypes
import types
from unittest import mock

import torch
import torch.nn.functional as F

from fusedconv.activations import KINDS
from fusedconv.backends.cuda import conv, foresight, native
from fusedconv.backends.cuda.choice import APART, FUSED, OWN, SPLIT
from fusedconv.backends.cuda.kernels.folder import NativeFolder
from fusedconv.backends.cuda.tuning import groups, joined, search, timed, trial
from fusedconv.backends.problem import DATA_GRAD, FORWARD
from fusedconv.graph.layout import dense_strides, pitched_strides
from fusedconv.runtime import weights
from tests.emulator import emulating
from tests.helpers import forget_plans

OURS, CUDNN, CUDNN_APART = (*OWN, *timed.KINDS), (FUSED, APART), (SPLIT, APART)
_DTYPES = {code: dtype for dtype, code in native.DTYPE_CODES.items()}
_FLAGS = "tensor_core", "nondeterministic", "compiled_at_run_time", "transforms", "narrows"


class _Plan:
    workspace_bytes = 0

    def __init__(self, graph, engine, knobs):
        self._graph = graph

    def _at(self, address, shape, pitch=0):
        g = self._graph
        assert address % 16 == 0 and 4 <= len(shape) <= 5
        strides = pitched_strides(shape, pitch) if pitch else dense_strides(shape, g.channels_last)
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        memory = (ctypes.c_char * (span * _DTYPES[g.dtype].itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=_DTYPES[g.dtype]).as_strided(shape, strides)

    def execute(self, stream, x, weight, scale, residual, bias, mask, y, workspace):
        g = self._graph
        x, weight = self._at(x, g.x, g.x_pitch).float(), self._at(weight, g.weight).float()
        zeros, per_channel = [0] * len(g.stride), (1, g.y[1], *[1] * len(g.stride))
        if g.direction == FORWARD:
            x = F.pad(
                x,
                [n for pair in zip(g.padding, g.padding_after, strict=True) for n in pair[::-1]][
                    ::-1
                ],
            )
            groups = g.x[1] // g.weight[1]
            z = torch.convolution(
                x, weight, None, g.stride, zeros, g.dilation, False, zeros, groups
            )
        else:
            is_data, like = g.direction == DATA_GRAD, torch.empty(g.y)
            dy, x, weight = (x, like, weight) if is_data else (weight, x, like)
            geometry = g.stride, g.padding, g.dilation, False, zeros, x.shape[1] // weight.shape[1]
            wanted = is_data, not is_data, False
            z = torch.ops.aten.convolution_backward(dy, x, weight, None, *geometry, wanted)[
                not is_data
            ]
        z = z * self._at(scale, per_channel) if g.scale else z
        z = z + self._at(residual, g.y, g.residual_pitch) if g.residual else z
        z = z + self._at(bias, per_channel) if g.bias else z
        self._at(y, g.y, g.y_pitch).copy_(KINDS[g.act].function(z, g.alpha))


_CUDNN = types.SimpleNamespace(
    ConvGraph=types.SimpleNamespace,
    ConvPlan=_Plan,
    Unsupported=type("Unsupported", (RuntimeError,), {}),
    suggest_engines=lambda graph: [
        types.SimpleNamespace(engine=0, knobs=(), **dict.fromkeys(_FLAGS, False))
    ],
)


def _tagging(build, favourites):
    """Of the favoured kinds, the candidate that takes in most seems fastest, and then the first."""

    def build_and_tag(self, choice):
        if runner := build(self, choice):
            self.built = getattr(self, "built", 0) + 1
            rank = (
                3 * (choice.kind not in favourites) - choice.pitched - choice.joins.bit_count() / 4
            )
            runner.microseconds = 2**rank + self.built / 1000
        return runner

    return build_and_tag


@contextlib.contextmanager
def tuning(favourites=OURS, capability=(9, 0)):
    """Yields the emulation. A favourite that the tuner finds wrong is an error."""

    def must_be_correct(self, runner, is_correct=trial.Trial.is_correct):
        assert is_correct(self, runner), "the tuner would reject this candidate"
        return True

    def microseconds(self, runner, *estimate):
        return runner.microseconds

    searches = search.ConvSearch, joined.JoinedSearch, groups.GroupSearch
    patches = [
        *(mock.patch.object(each, "build", _tagging(each.build, favourites)) for each in searches),
        *(mock.patch.object(module, "compile_ahead") for module in (search, groups, foresight)),
        mock.patch.multiple(
            trial.Trial, first_run=microseconds, time=microseconds, is_correct=must_be_correct
        ),
        mock.patch.multiple(
            torch.cuda,
            device=contextlib.nullcontext,
            is_current_stream_capturing=lambda: False,
            get_device_capability=lambda device: capability,
        ),
        mock.patch.object(native, "is_gpu", lambda device: True),
        mock.patch.object(weights, "Folder", NativeFolder),
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        mock.patch.dict(native.kernels, {None: True}),
        mock.patch.dict(native.cudnn, {None: _CUDNN}),
        mock.patch.object(search, "_environment", lambda device: "emulated"),
        mock.patch.object(conv, "default_folder", lambda: None),
        mock.patch("fusedconv.backends.cuda.tuning.tuner.FINALISTS", 1),
    ]
    with emulating(capability) as emulation, contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        forget_plans()
        stack.callback(forget_plans)
        yield emulation
