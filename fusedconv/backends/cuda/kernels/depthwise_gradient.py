"""The data gradient of what depthwise.py convolves. See include/fusedconv/depthwise.cuh.

A `FusedConv` is read as a transposed convolution here. Its x is the incoming gradient, its weight
and geometry are the forward layer's, and its results have the shape of that layer's input.
"""

from collections.abc import Iterator

from fusedconv.backends.cuda.choice import Choice
from fusedconv.backends.cuda.jit.compiler import instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, ceil_div
from fusedconv.backends.cuda.kernels import depthwise
from fusedconv.backends.cuda.kernels.depthwise import COLUMNS, OCTET, Tile, Walk
from fusedconv.backends.problem import FusedConv


def _padding_and_lags(p: FusedConv) -> tuple[tuple[int, ...], ...]:
    """The mirrored window's padding, in whole pixels of x and the zeros that remain."""
    axes = zip(p.weight.shape[2:], p.dilation, p.padding, p.stride, strict=True)
    divided = (divmod(step * (taps - 1) - pad, stride) for taps, step, pad, stride in axes)
    return tuple(zip(*divided, strict=True))


def _mirrored(p: FusedConv) -> FusedConv:
    return p._replace(stride=(1, 1), padding=_padding_and_lags(p)[0])


def _takes(gpu: Gpu, p: FusedConv) -> bool:
    axes = zip(p.stride, p.dilation, strict=True)
    return (
        depthwise.has_whole_octets(p)
        and p.weight.shape[1] <= OCTET
        and all(stride == 1 or (stride, step) == (2, 1) for stride, step in axes)
        and depthwise.takes(gpu, _mirrored(p))
    )


def _tiles(p: FusedConv) -> list[Tile]:
    return [tile for tile in depthwise.tiles(p) if tile.rows % p.stride[0] == 0]


def _walk(gpu: Gpu, p: FusedConv, tile: Tile) -> Walk:
    mirrored, lags = _mirrored(p), _padding_and_lags(p)[1]
    rows, columns = tile.input_size(mirrored)
    if p.stride[0] == 2:
        rows = ceil_div(rows - lags[0], 2)
    if p.stride[1] == 2:
        columns = COLUMNS // 2 + tile.panels * (ceil_div(p.weight.shape[3], 2) - lags[1])
    return Walk(gpu, p.x, mirrored, tile, depthwise.demands(mirrored, tile, (rows, columns)))


def choices(gpu: Gpu, p: FusedConv) -> Iterator[Choice]:
    if _takes(gpu, p):
        yield from depthwise.best_choices({tile: _walk(gpu, p, tile) for tile in _tiles(p)})


def can_run(gpu: Gpu, p: FusedConv, choice: Choice) -> bool:
    """Also for a choice that was made for another size."""
    tile = Tile.of(choice)
    return _takes(gpu, p) and tile in _tiles(p) and _walk(gpu, p, tile).resident > 0


def moment_parts(gpu: Gpu, p: FusedConv, choice: Choice) -> int:
    return _walk(gpu, p, Tile.of(choice)).parts


def launch(gpu: Gpu, p: FusedConv, choice: Choice) -> Launch:
    _, group_size, *size = p.weight.shape
    arguments = *size, *p.stride, *_padding_and_lags(p)[1], group_size
    window = instance("fusedconv::depthwise::TransposedWindow", *arguments)
    return depthwise.launch_of(_walk(gpu, p, Tile.of(choice)), window, p)
