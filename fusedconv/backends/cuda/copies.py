"""Copies to and from slices with the pointwise kernel. PyTorch's copy is not vectorised there."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from fusedconv.backends.cuda.jit.launch import Gpu
from fusedconv.backends.cuda.kernels.pointwise import PointwiseRunner
from fusedconv.graph import operators, ops
from fusedconv.graph.graph import Node
from fusedconv.graph.layout import ALIGNED_CHANNELS, is_dense, pitch_of
from fusedconv.graph.values import TensorSpec

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def _has_whole_pixels(spec: TensorSpec) -> bool:
    """Whether each pixel's channels lie side by side, in multiples of 16 bytes."""
    shape, strides, dtype, _ = spec
    if len(shape) < 3 or dtype not in _DTYPES or not spec.count or strides[1] != 1:
        return False
    others = (stride for size, stride in zip(shape, strides, strict=True) if size > 1)
    return all(n % ALIGNED_CHANNELS == 0 for n in (shape[1], *(s for s in others if s != 1)))


class SliceCopier:
    """Copies each of a node's inputs to the next channels of its result."""

    def __init__(self, gpu: Gpu, parts: Sequence[TensorSpec], y: TensorSpec) -> None:
        self._channels = [part.shape[1] for part in parts]
        self._starts = [0, *itertools.accumulate(self._channels)][:-1]
        self.runners = [
            PointwiseRunner(gpu, ops.copying(y.dtype), (part,), (y._replace(shape=part.shape),))
            for part in parts
        ]

    def __call__(self, operands: list[Any], places: list[Any]) -> list[Any]:
        parts = zip(self.runners, operands, self._starts, self._channels, strict=True)
        for runner, x, start, count in parts:
            runner([x], [places[0].narrow(1, start, count)])
        return places


def copier_for(gpu: Gpu, node: Node) -> SliceCopier | None:
    """For a `Copy` or a call of `cat`, if it moves whole pixels and is not one dense block."""
    op, y, parts = node.op, node.result.spec, [value.spec for value in node.inputs]
    if not all(_has_whole_pixels(spec) and spec.device == y.device for spec in (*parts, y)):
        return None
    if type(op) is ops.Call:
        suits = operators.arguments_of(op, node.inputs)[1] % len(y.shape) == 1
    else:
        suits = not (is_dense(*parts[0][:2]) and is_dense(*y[:2]))
    return SliceCopier(gpu, parts, y) if suits and pitch_of(*y[:2]) else None
