"""Turns a choice into a callable that takes a problem's six operands and returns its result.

It also takes `into`, dense and aligned memory for the result, which may yet come back elsewhere.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedconv.backends import reference
from fusedconv.backends.cuda import elementwise, hopper, images, native, weights
from fusedconv.backends.cuda.choice import FUSED, OWN, TORCH, Choice
from fusedconv.backends.cuda.native import DTYPE_CODES, current_stream, empty
from fusedconv.backends.cuda.operands import Conformer, dense_specs, mask_dtype
from fusedconv.backends.problem import DATA_GRAD, FORWARD, ConvProblem
from fusedconv.graph.layout import dense_strides, restrided

Runner = Callable[..., Any]


def _shapes(p: ConvProblem, padded: bool) -> list[tuple[int, ...]]:
    """Those of the two operands and the result."""
    shapes = [p.x.shape, p.weight.shape, p.out_shape]
    for i in (0, 1 if p.direction == FORWARD else 2) if padded else ():
        shapes[i] = (shapes[i][0], images.PADDED_CHANNELS, *shapes[i][2:])
    return shapes


def describe_graph(problem: ConvProblem, padded: bool) -> Any:
    p = problem
    x, weight, y = _shapes(p, padded)
    return native.cudnn[p.x.device.index].ConvGraph(
        device=p.x.device.index,
        direction=p.direction,
        dtype=DTYPE_CODES[p.dtype],
        channels_last=p.channels_last,
        x=x,
        weight=weight,
        y=y,
        stride=p.stride,
        padding=p.padding,
        dilation=p.dilation,
        scale=p.scale is not None,
        residual=p.residual is not None,
        bias=p.bias is not None,
        mask=None if p.mask is None else DTYPE_CODES[mask_dtype(p.mask, p.dtype)],
        act=p.activation.code,
        alpha=p.activation.alpha,
    )


class CudnnRunner:
    def __init__(self, problem: ConvProblem, choice: Choice) -> None:
        p = problem
        self._device, self._dtype = p.x.device.index, p.dtype
        graph = describe_graph(p, choice.padded)
        plan = native.cudnn[self._device].ConvPlan(graph, choice.engine, choice.knobs)
        self._execute = plan.execute
        self.workspace_bytes: int = plan.workspace_bytes
        shape = _shapes(p, choice.padded)[2]
        self._result = shape, dense_strides(shape, p.channels_last), p.dtype, self._device
        self._workspace = (self.workspace_bytes,), (1,), torch.uint8, self._device
        # How many of the operands are padded, and how many channels of the result are real.
        self._padded = padded = 0 if not choice.padded else 2 if p.direction == FORWARD else 1
        self._kept = p.out_shape[1]
        self._addresses = Conformer(p.specs, [None] * padded + dense_specs(p)[padded:]).addresses

    def __call__(self, *operands: Any, into: Tensor | None = None) -> Tensor:
        if padded := self._padded:
            wider = (images.pad_channels(t, self._dtype) for t in operands[:padded])
            operands = (*wider, *operands[padded:])
        (x, weight, bias, scale, residual, mask), _copies = self._addresses(operands)
        y, scratch = empty(*self._result) if into is None or padded == 1 else into, 0
        if self.workspace_bytes:
            workspace = empty(*self._workspace)
            scratch = workspace.data_ptr()
        stream = current_stream(self._device)
        self._execute(stream, x, weight, scale, residual, bias, mask, y.data_ptr(), scratch)
        return y[:, : self._kept] if padded == 1 else y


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
        bare = problem.without_epilogue()
        self._activation = problem.activation if problem.has_epilogue else None
        self._gates, self._strides = problem.mask_gates, problem.result.strides
        self._place = problem.result if problem.is_placed else None
        self._convolve: Runner = functools.partial(_on_torch, bare)
        self.workspace_bytes = 0
        if choice.kind != TORCH:
            self._convolve = CudnnRunner(bare, choice)
            self.workspace_bytes = self._convolve.workspace_bytes

    def __call__(self, x: Tensor, weight: Tensor, *epilogue: Any, into: Any = None) -> Tensor:
        into = self._place.empty() if into is None and self._place else into
        bare = self._convolve(x, weight, None, None, None, None, into=into)
        if into is None:
            into = bare = restrided(bare, self._strides)
        if self._activation is None:
            return into if bare is into else into.copy_(bare)
        return elementwise.epilogue(
            bare, into, self._activation, 1, *epilogue, mask_gates=self._gates
        )  # type: ignore[misc]


def mirror_of(p: ConvProblem) -> ConvProblem | None:
    """The forward convolution that computes this data gradient, if there is one."""
    k, c, *window = p.weight.shape
    rows, columns = (
        d * (r - 1) - pad for r, d, pad in zip(window, p.dilation, p.padding, strict=True)
    )
    is_plain = p.direction == DATA_GRAD and p.stride == (1, 1) and p.groups == 1
    if not is_plain or not p.channels_last or min(rows, columns) < 0:
        return None
    shape = (c, k, *window)
    weight = p.weight._replace(shape=shape, strides=dense_strides(shape, True), dtype=p.dtype)
    return dataclasses.replace(
        p, weight=weight, padding=(rows, columns), direction=FORWARD, is_mirror=True
    )


def mirrored(
    forward: Runner, dy: Tensor, weight: Tensor, *epilogue: Any, into: Any = None
) -> Tensor:
    return forward(dy, weights.mirrored(weight, dy.dtype), *epilogue, into=into)


def build_runner(problem: ConvProblem, choice: Choice) -> Any:
    if choice.kind in OWN:
        return hopper.HopperRunner(problem, choice)
    return (CudnnRunner if choice.kind == FUSED else SplitRunner)(problem, choice)
