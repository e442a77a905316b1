"""Runs one of our tensor-core kernels on tensors."""

from typing import Any

import torch
from torch import Tensor

from fusedconv.backends.cuda.choice import POOL, STEM, Choice
from fusedconv.backends.cuda.jit.launch import Launcher, gpu_of
from fusedconv.backends.cuda.kernels import elementwise
from fusedconv.backends.cuda.kernels.hopper.launches import Convolution
from fusedconv.backends.cuda.native import current_stream, empty
from fusedconv.backends.cuda.operands import Conformer, pitched_specs
from fusedconv.backends.problem import ConvProblem
from fusedconv.graph.layout import pitched_strides
from fusedconv.graph.ops import STEM_POOL
from fusedconv.graph.values import TensorSpec


class HopperRunner:
    """Takes the problem's six operands.

    With a shortcut or a follower it takes four more: the shortcut's input and weight, and the
    follower's weight and bias. With a follower it returns both results, and before a live norm the
    wide kernel returns its result's moments too. Making one waits for its kernel to compile.
    """

    workspace_bytes = 0

    def __init__(
        self,
        p: ConvProblem,
        choice: Choice,
        shortcut: ConvProblem | None = None,
        follower: ConvProblem | None = None,
    ) -> None:
        self._device = device = p.x.device.index
        (n, filters, *size), is_pooled = p.out_shape, bool(choice.joins & POOL)
        convolution = Convolution(gpu_of(device), p, choice, shortcut, follower)
        self._launch = Launcher(convolution.gpu, [convolution.launch()]).load()

        given, wanted = list(p.specs), pitched_specs(p)
        if choice.kind == STEM:
            wanted[0] = None
        if shortcut:
            wanted[4] = None
        self._absent = [] if shortcut or follower else [0] * 4
        if shortcut or follower:
            for part, which in ((shortcut, slice(0, 2)), (follower, slice(1, 3))):
                given += part.specs[which] if part else (None, None)
                wanted += pitched_specs(part)[which] if part else (None, None)
        self._addresses = Conformer(given, wanted).addresses

        def result(shape: tuple[int, ...], pitch: int) -> tuple[Any, ...]:
            return shape, pitched_strides(shape, pitch or shape[1]), p.dtype, device

        shape = n, filters, *(STEM_POOL.output_size(*size) if is_pooled else size)
        self._y = result(shape, p.pitch)
        self._next_y = result(follower.out_shape, follower.pitch) if follower else None
        self.moments: TensorSpec | None = None
        if rows := convolution.moment_rows:
            strides = rows * filters, filters, 1
            self.moments = TensorSpec((2, rows, filters), strides, torch.float64, p.x.device)

    def __call__(
        self, *operands: Tensor | None, into: Tensor | None = None, next_into: Tensor | None = None
    ) -> Any:
        """`into` takes the result, and may be the residual. `next_into` takes any second one."""
        addresses, _copies = self._addresses(operands)
        y = empty(*self._y) if into is None else into
        next_y = next_into if self._next_y else None
        if self._next_y and next_y is None:
            next_y = empty(*self._next_y)
        moments = self.moments and (self.moments.empty() if next_into is None else next_into)
        results = elementwise.addresses(y, next_y, moments)
        self._launch(current_stream(self._device), addresses + self._absent + results)
        if moments is not None:
            return y, moments
        return y if next_y is None else (y, next_y)
