"""Describes a convolution to the cuDNN graph builder, and runs one of its plans."""

from typing import Any

import torch
from torch import Tensor

from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.choice import Choice
from fusedconv.backends.cuda.kernels import images
from fusedconv.backends.cuda.native import DTYPE_CODES, current_stream, empty
from fusedconv.backends.cuda.operands import Conformer, dense_specs, mask_dtype, pitched_specs
from fusedconv.backends.problem import FORWARD, ConvProblem
from fusedconv.graph.layout import dense_strides


def _shapes(p: ConvProblem, padded: bool) -> list[tuple[int, ...]]:
    """Those of the two operands and the result."""
    shapes = [p.x.shape, p.weight.shape, p.out_shape]
    for i in (0, 1 if p.direction == FORWARD else 2) if padded else ():
        shapes[i] = (shapes[i][0], images.PADDED_CHANNELS, *shapes[i][2:])
    return shapes


def describe_graph(problem: ConvProblem, padded: bool, pitched: bool = False) -> Any:
    """cuDNN takes a sequence as an image of one row."""
    p, row = problem, (1,) * (len(problem.stride) == 1)
    x, weight, y = (shape[:2] + row + shape[2:] for shape in _shapes(p, padded))
    return native.cudnn[p.x.device.index].ConvGraph(
        device=p.x.device.index,
        direction=p.direction,
        dtype=DTYPE_CODES[p.dtype],
        channels_last=p.channels_last,
        x=x,
        weight=weight,
        y=y,
        stride=row + p.stride,
        padding=(0,) * len(row) + p.padding,
        padding_after=(0,) * len(row) + (p.padding_after or p.padding),
        dilation=row + p.dilation,
        x_pitch=p.x_pitch if pitched and not padded else 0,
        residual_pitch=p.residual_pitch if pitched else 0,
        y_pitch=p.pitch if pitched else 0,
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
        graph = describe_graph(p, choice.padded, choice.pitched)
        plan = native.cudnn[self._device].ConvPlan(graph, choice.engine, choice.knobs)
        self._execute = plan.execute
        self.workspace_bytes: int = plan.workspace_bytes
        shape = _shapes(p, choice.padded)[2]
        self._result = shape, dense_strides(shape, p.channels_last), p.dtype, self._device
        self._slice, self._writes_slice = p.result if p.pitch else None, choice.pitched
        self._workspace = (self.workspace_bytes,), (1,), torch.uint8, self._device
        # How many of the operands are padded, and how many channels of the result are real.
        self._padded = padded = 0 if not choice.padded else 2 if p.direction == FORWARD else 1
        self._kept = p.out_shape[1]
        wanted = pitched_specs(p) if choice.pitched else dense_specs(p)
        self._addresses = Conformer(p.specs, [None] * padded + wanted[padded:]).addresses

    def __call__(self, *operands: Any, into: Tensor | None = None) -> Tensor:
        if self._slice is None:
            return self._run(operands, into)
        into = self._slice.empty() if into is None else into
        if self._writes_slice:
            return self._run(operands, into)
        return into.copy_(self._run(operands, None))

    def _run(self, operands: Any, into: Tensor | None) -> Tensor:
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
