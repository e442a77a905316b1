"""Copies and concatenations that PyTorch does not vectorise: of slices, and between layouts."""

from collections.abc import Sequence
from typing import Any

import torch

from fusedconv.backends.cuda.jit.launch import Gpu, Launcher
from fusedconv.backends.cuda.kernels import transpose
from fusedconv.backends.cuda.kernels.elementwise import addresses
from fusedconv.backends.cuda.kernels.pointwise import PointwiseRunner
from fusedconv.graph import operators, ops
from fusedconv.graph.graph import Node
from fusedconv.graph.layout import ALIGNED_CHANNELS, is_dense, pitch_of
from fusedconv.graph.values import TensorSpec

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def _has_whole_pixels(spec: TensorSpec) -> bool:
    """Whether each pixel's channels lie side by side, in multiples of 16 bytes."""
    shape, strides, *_ = spec
    if len(shape) < 3 or strides[1] != 1:
        return False
    others = (stride for size, stride in zip(shape, strides, strict=True) if size > 1)
    return all(n % ALIGNED_CHANNELS == 0 for n in (shape[1], *(s for s in others if s != 1)))


class _Transposer:
    """Is used as a `PointwiseRunner` is."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def launcher(self, aligned: Any) -> Launcher:
        return self._launcher

    def __call__(self, operands: list[Any], places: list[Any]) -> None:
        self._launcher.launch(addresses(*operands, *places))


class Copier:
    """Copies each of a node's inputs to the next part of its result along `dim`."""

    def __init__(self, runners: Sequence[Any], parts: Sequence[TensorSpec], dim: int) -> None:
        self.runners, self._dim, self._lengths = runners, dim, [part.shape[dim] for part in parts]
        self.name = "transpose kernel" if type(runners[0]) is _Transposer else "pointwise kernel"

    def __call__(self, operands: list[Any], places: list[Any]) -> list[Any]:
        targets = places[0].split(self._lengths, self._dim) if operands[1:] else places
        for runner, x, target in zip(self.runners, operands, targets, strict=True):
            runner([x], [target])
        return places


def copier_for(gpu: Gpu, node: Node) -> Copier | None:
    """For a `Copy` or a call of `cat`. None if PyTorch's own kernels do as well."""
    op, y, parts = node.op, node.result.spec, [value.spec for value in node.inputs]
    if not all(x.device == y.device and x.dtype in _DTYPES and x.count > 1 for x in (*parts, y)):
        return None
    is_cat = type(op) is ops.Call
    dim = operators.arguments_of(op, node.inputs)[1] % len(y.shape) if is_cat else 0  # type: ignore[arg-type]
    pairs = [(part, y._replace(shape=part.shape)) for part in parts]
    if all(launches := [transpose.launch(*pair) for pair in pairs]):
        return Copier([_Transposer(Launcher(gpu, [each])) for each in launches if each], parts, dim)
    moves_slices = dim == 1 if is_cat else not (is_dense(*parts[0][:2]) and is_dense(*y[:2]))
    if not (moves_slices and all(map(_has_whole_pixels, (*parts, y))) and pitch_of(*y[:2])):
        return None
    runners = [PointwiseRunner(gpu, ops.copying(y.dtype), (x,), (place,)) for x, place in pairs]
    return Copier(runners, parts, dim)
