"""Turns a choice into a callable that takes a problem's six operands and returns its result.

It also takes `into`, aligned memory with the result's strides. That may yet come back elsewhere.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedconv.backends import pointwise, reference
from fusedconv.backends.cuda import composed
from fusedconv.backends.cuda.choice import COMPOSED, FUSED, GROUPED, OWN, TORCH, Choice
from fusedconv.backends.cuda.cudnn.plans import CudnnRunner
from fusedconv.backends.cuda.jit.launch import Gpu, Launcher, gpu_of
from fusedconv.backends.cuda.kernels import elementwise, grouped_gradient, images, weights
from fusedconv.backends.cuda.kernels.hopper.runner import HopperRunner
from fusedconv.backends.cuda.kernels.pointwise import PointwiseRunner
from fusedconv.backends.cuda.native import empty, or_else
from fusedconv.backends.cuda.operands import Conformer, dense_specs
from fusedconv.backends.cuda.thin_layers import Widened, widen
from fusedconv.backends.problem import DATA_GRAD, FORWARD, ConvProblem
from fusedconv.graph.layout import restrided

Runner = Callable[..., Any]


def _on_torch(p: ConvProblem, first: Tensor, second: Tensor, *_: None, into: Any) -> Tensor:
    if p.direction == FORWARD:
        return reference.bare_conv(p, first, second, None)
    like = empty(*p.result[:3], p.x.device.index)  # PyTorch reads its shape and layout.
    if p.direction == DATA_GRAD:
        return reference.conv_gradients(p, first, like, second, True, False)[0]
    return reference.conv_gradients(p, second, first, like, False, True)[1]


class SplitRunner:
    """A bare convolution, then the epilogue kernel over its result."""

    def __init__(self, problem: ConvProblem, choice: Choice) -> None:
        # A copy, because a problem owns its runners and a cycle would delay freeing their plans.
        bare = problem.without_epilogue(pitch=0)
        self._activation = problem.activation if problem.has_epilogue else None
        self._gates, self._strides = problem.mask_gates, problem.result.strides
        self._place = problem.result if problem.is_placed else None
        self._convolve: Runner = functools.partial(_on_torch, bare)
        self.workspace_bytes = 0
        if choice.kind != TORCH:
            self._convolve = CudnnRunner(bare, choice)
            self.workspace_bytes = self._convolve.workspace_bytes
        self._on_slices = SlicePass(problem) if needs_slice_pass(problem) else None

    def __call__(self, x: Tensor, weight: Tensor, *epilogue: Any, into: Any = None) -> Tensor:
        into = self._place.empty() if into is None and self._place else into
        if self._on_slices:
            return self._on_slices(
                self._convolve(x, weight, *[None] * 4, into=None), epilogue, into
            )
        bare = self._convolve(x, weight, None, None, None, None, into=into)
        if into is None:
            into = bare = restrided(bare, self._strides)
        if self._activation is None:
            return into if bare is into else into.copy_(bare)
        return elementwise.epilogue(
            bare, into, self._activation, 1, *epilogue, mask_gates=self._gates
        )  # type: ignore[misc]


def needs_slice_pass(p: ConvProblem) -> bool:
    has_slices = p.pitch or p.residual_pitch != p.out_shape[1]
    return bool(has_slices and p.is_placed and not p.mask)


class SlicePass:
    """The epilogue as a pointwise kernel, since the epilogue kernel takes no slices."""

    def __init__(self, p: ConvProblem, gpu: Gpu | None = None, pitch: int = 0) -> None:
        """`pitch` is that of the sums."""
        inputs, y, builder = composed.own_epilogue(p)
        op, operands, results = builder.fusion([y])
        self._sums = p.without_epilogue(pitch=pitch).result
        self._others = [inputs.index(value) - 2 for value in builder.operands]
        specs = (self._sums, *operands), results
        self.kernel = PointwiseRunner(gpu or gpu_of(p.x.device.index), op, *specs)
        self._run = or_else(functools.partial(pointwise.run, op))(self.kernel)

    def __call__(self, sums: Tensor, epilogue: Sequence[Any], into: Tensor) -> Tensor:
        operands = [restrided(sums, self._sums.strides), *(epilogue[i] for i in self._others)]
        return self._run(operands, [into])[0]


class MirroredRunner:
    """A data gradient, by a runner of its `mirror_of`."""

    def __init__(self, forward: Any, groups: int) -> None:
        self.forward, self.workspace_bytes = forward, forward.workspace_bytes
        self._groups = groups

    def __call__(self, dy: Tensor, weight: Tensor, *epilogue: Any, into: Any = None) -> Tensor:
        mirrored = weights.mirrored(weight, dy.dtype, self._groups)
        return self.forward(dy, mirrored, *epilogue, into=into)


def unpadding(p: ConvProblem, rounded: ConvProblem, gpu: Gpu | None = None) -> SlicePass:
    images, filters = rounded.out_shape[:2]
    return SlicePass(p.without_epilogue(out_shape=(images, *p.out_shape[1:])), gpu, filters)


class RoundedRunner:
    """A convolution, by a runner of its `rounded_of`."""

    def __init__(self, forward: Any, p: ConvProblem, rounded: ConvProblem) -> None:
        self._forward, self._padded, self._result = forward, rounded.specs[1:3], p.result
        self._images, self._copy = rounded.out_shape[0], unpadding(p, rounded)
        self.workspace_bytes = forward.workspace_bytes + rounded.result.nbytes

    def __call__(self, x: Tensor, weight: Tensor, bias: Any, *_: None, into: Any = None) -> Tensor:
        padded = [spec and spec.empty().zero_() for spec in self._padded]
        for target, source in zip(padded, (weight, bias), strict=True):
            if target is not None:
                target[: len(weight)] = source.reshape_as(target[: len(weight)])
        into = self._result.empty() if into is None else into
        for part, place in zip(x.split(self._images), into.split(self._images), strict=True):
            self._copy(self._forward(part, *padded, None, None, None)[:, : len(weight)], (), place)
        return into


class GroupedRunner:
    """A weight gradient on our kernel. Making one waits for that to compile."""

    def __init__(self, p: ConvProblem, choice: Choice) -> None:
        gpu = gpu_of(p.x.device.index)
        launches, self.workspace_bytes = grouped_gradient.launches(gpu, p, choice)
        self._launcher, self._result = Launcher(gpu, launches), p.result
        self._launcher.load()
        self._addresses = Conformer(p.specs[:2], dense_specs(p)[:2]).addresses

    def __call__(self, x: Tensor, dy: Tensor, *_: None, into: Any = None) -> Tensor:
        addresses, _copies = self._addresses((x, dy))
        into = self._result.empty() if into is None else into
        scratch = empty((self.workspace_bytes,), (1,), torch.uint8, self._result.device.index)
        self._launcher.launch(addresses + elementwise.addresses(into, scratch))
        return into


class WidenedRunner:
    """That of a thin layer, on copies with more channels."""

    def __init__(self, p: ConvProblem, widened: Widened, choice: Choice) -> None:
        self._widened, self._shape, self._dtype = widened, p.out_shape, p.dtype
        self._run = GroupedRunner(widened.problem, choice)
        pairs = zip(widened.problem.element_counts, widened.channels, strict=False)
        copied = sum(count for count, channels in pairs if channels) * p.dtype.itemsize
        self.workspace_bytes = self._run.workspace_bytes + copied

    def __call__(self, x: Tensor, dy: Tensor, *_: None, into: Any = None) -> Tensor:
        x, dy = (
            images.pad_channels(each, self._dtype, channels) if channels else each
            for each, channels in zip((x, dy), self._widened.channels, strict=True)
        )
        return self._widened.narrowed(self._run(x, dy), self._shape)


def build_runner(problem: ConvProblem, choice: Choice) -> Any:
    if choice.kind in OWN:
        return HopperRunner(problem, choice)
    if choice.kind == GROUPED:
        if any((widened := widen(problem)).channels):
            return WidenedRunner(problem, widened, choice)
        return GroupedRunner(problem, choice)
    if choice.kind in COMPOSED:
        return composed.ComposedRunner(gpu_of(problem.x.device.index), problem, choice)
    return (CudnnRunner if choice.kind == FUSED else SplitRunner)(problem, choice)
