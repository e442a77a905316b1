"""Gives the weight gradient of a first or last layer the 8 channels that our kernel needs."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from fusedconv.backends.cuda.jit.launch import ceil_div
from fusedconv.backends.cuda.kernels.depthwise import OCTET
from fusedconv.backends.problem import ConvProblem
from fusedconv.graph.layout import dense_strides
from fusedconv.graph.values import TensorSpec


class Widened(NamedTuple):
    """With x padded to 4 channels, two neighbouring pixels count as one of 8."""

    problem: ConvProblem
    channels: tuple[int, int] = 0, 0  # What x and dy are padded to, or 0.
    first_tap: int = 0  # In a row of the window, which begins with a whole pair.

    def narrowed(self, gradient: Tensor, shape: tuple[int, ...]) -> Tensor:
        """A view of the widened problem's result, with the layer's own `shape`."""
        size = self.channels[0] or shape[1]
        strides = gradient.stride(0), 1, gradient.stride(2), size
        return gradient.as_strided(shape, strides, self.first_tap * size)


def _image(p: ConvProblem, images: int, channels: int, *sides: int) -> TensorSpec:
    shape = images, max(channels, OCTET), *sides
    return TensorSpec(shape, dense_strides(shape, True), p.dtype, p.x.device)


def widen(p: ConvProblem) -> Widened:
    """For a weight gradient. Any but a thin one stays as it is."""
    if p.groups > 1 or len(p.out_shape) != 4 or min(p.out_shape[:2]) >= OCTET:
        return Widened(p)
    filters, channels, rows, taps = p.out_shape
    (*others, width), stride, padding, first_tap = p.x.shape, p.stride[1], p.padding[1], 0
    widths = [OCTET * (count < OCTET) for count in (channels, filters)]
    if channels <= OCTET // 2 and width % 2 == stride % 2 == 0 and p.dilation[1] == 1:
        widths[0], first_tap = OCTET // 2, padding % 2
        width, stride, padding = width // 2, stride // 2, ceil_div(padding, 2)
        taps = ceil_div(first_tap + taps, 2)
    problem = replace(
        p,
        x=_image(p, *others, width) if widths[0] else p.x,
        weight=_image(p, *p.weight.shape) if widths[1] else p.weight,
        stride=(p.stride[0], stride),
        padding=(p.padding[0], padding),
        out_shape=(max(filters, OCTET), max(channels, OCTET), rows, taps),
    )
    return Widened(problem, (widths[0], widths[1]), first_tap)
