"""Our own tensor-core convolutions: where each applies, and how to launch it."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedconv.activations import IDENTITY, RELU
from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.choice import CLUSTER, HALO, POOL, STEM, WIDE, Choice
from fusedconv.backends.cuda.kernels import elementwise
from fusedconv.backends.cuda.native import DTYPE_CODES, current_stream, empty
from fusedconv.backends.cuda.operands import Conformer, dense_specs
from fusedconv.backends.problem import FORWARD, ConvProblem
from fusedconv.graph.layout import dense_strides
from fusedconv.graph.ops import STEM_POOL, Pair
from fusedconv.graph.values import TensorSpec

_BLOCK = 64  # Channels in a step of the sum, and the side of the cluster kernel's tile.
_WIDE_TILES = (64, 128, 256)
_SCALING_TILES = (128, 256)
_JOINING_TILE = 128
_CLUSTERS = (1, 2, 4, 8)
_MOST_CLUSTER_BLOCKS = 2048  # Beyond a few waves, latency is no longer what matters.
_GATE, _HALVES, _BYTES = range(3)  # hopper::Masking


class _Source(NamedTuple):
    """hopper::Source: the input and the window of one convolution, by default an absent one."""

    channels: int = 0
    size: tuple[int, ...] = (0, 0)
    window: tuple[int, ...] = (0, 0)
    stride: Pair = (0, 0)
    padding: Pair = (0, 0)
    dilation: Pair = (0, 0)


@functools.cache
def is_hopper(device: int) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0)


def _masking(p: ConvProblem) -> int | None:
    """None for a mask that no kernel takes."""
    if p.mask is None or p.mask_gates:
        return _GATE
    return {p.dtype: _HALVES, torch.bool: _BYTES, torch.int8: _BYTES}.get(p.mask.dtype)


def _is_scaled(p: ConvProblem) -> bool:
    return p.scale is not None or _masking(p) != _GATE


def _is_simple(p: ConvProblem) -> bool:
    """What all the kernels need. The window's limits are those of the copy engine."""
    spans = [(size - 1) * step for size, step in zip(p.weight.shape[2:], p.dilation, strict=True)]
    return (
        p.direction == FORWARD
        and p.dtype in (torch.float16, torch.bfloat16)
        and p.channels_last
        and p.groups == 1
        and p.out_shape[1] % _BLOCK == 0
        and p.activation in (IDENTITY, RELU)
        and (p.residual is None or p.residual.dtype == p.dtype)
        and max(p.stride) <= 8
        and max(*p.padding, *spans) < 128
        and max(p.element_counts) < 2**31
    )


def _is_deep(p: ConvProblem) -> bool:
    return _is_simple(p) and p.x.shape[1] % _BLOCK == 0


def _has_window(p: ConvProblem, side: int, stride: int) -> bool:
    return (*p.weight.shape[2:], *p.stride, *p.dilation) == (side, side, stride, stride, 1, 1)


def _is_stem(p: ConvProblem) -> bool:
    return (
        _is_simple(p)
        and _has_window(p, 7, 2)
        and p.x.shape[1] <= 3
        and p.x.dtype in (p.dtype, torch.float32)
        and p.x.span < 2**31
        and max(p.x.strides) < 2**31
        and p.residual is None
        and p.mask is None
    )


def choices(
    p: ConvProblem, shortcut: ConvProblem | None = None, follower: ConvProblem | None = None
) -> Iterator[Choice]:
    """The kernels that can run all of these at once."""
    if not is_hopper(p.x.device.index):
        return
    if any(_is_scaled(part) for part in (p, shortcut, follower) if part):
        is_alone = shortcut is None and follower is None and not (p.mask_gates or p.feeds_norm)
        if is_alone and _is_deep(p) and _masking(p) is not None:
            yield from (Choice(WIDE, engine=t) for t in _SCALING_TILES if p.out_shape[1] % t == 0)
        return
    if shortcut is None and follower is None and _is_stem(p):
        yield Choice(STEM)
    if not all(_is_deep(part) for part in (p, shortcut, follower) if part):
        return
    n, filters, h, w = p.out_shape
    if follower:
        is_pointwise = _has_window(follower, 1, 1) and follower.padding == (0, 0)
        if is_pointwise and follower.out_shape[1] in _WIDE_TILES and filters % _JOINING_TILE == 0:
            yield Choice(WIDE, engine=_JOINING_TILE)
        return
    has_both = p.residual is not None and p.mask is not None
    if shortcut is None and p.x.shape[1] == _BLOCK and _has_window(p, 3, 1) and not has_both:
        yield Choice(HALO)
    yield from (Choice(WIDE, engine=tile) for tile in _WIDE_TILES if filters % tile == 0)
    tiles = math.ceil(n * h * w / _BLOCK) * filters // _BLOCK
    steps = sum(math.prod(part.weight.shape[1:]) for part in (p, shortcut) if part) // _BLOCK
    for blocks in _CLUSTERS:
        if p.mask is None and blocks <= steps and tiles * blocks <= _MOST_CLUSTER_BLOCKS:
            yield Choice(CLUSTER, engine=blocks)


def _source(p: ConvProblem) -> _Source:
    return _Source(p.x.shape[1], p.x.shape[2:], p.weight.shape[2:], p.stride, p.padding, p.dilation)


class HopperRunner:
    """Takes the problem's six operands.

    With a shortcut or a follower it takes four more: the shortcut's input and weight, and the
    follower's weight and bias. With a follower it returns both results, and before a live norm the
    wide kernel returns its result's moments too.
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
        kernels, is_pooled = native.kernels[device], bool(choice.joins & POOL)
        n, filters, *size = p.out_shape
        description = kernels.HopperConv(
            dtype=DTYPE_CODES[p.dtype],
            batch=n,
            filters=filters,
            size=size,
            main=_source(p),
            shortcut=_source(shortcut) if shortcut else _Source(),
            relu=p.activation == RELU,
            masking=_masking(p),
            next_filters=follower.out_shape[1] if follower else 0,
            next_relu=follower is not None and follower.activation == RELU,
            tiling=choice.engine,
            # The pass before a layer ends at the last pixel. The one after a gradient starts there.
            from_start=p.is_mirror,
            x_dtype=DTYPE_CODES[p.x.dtype],
            x_strides=p.x.strides if choice.kind == STEM else (0,) * 4,
            pooled=is_pooled,
        )
        launch = getattr(kernels, f"{choice.kind}_conv")
        self._launch = functools.partial(launch, device, description)

        given, wanted = list(p.specs), dense_specs(p)
        if choice.kind == STEM:
            wanted[0] = None
        if shortcut:
            wanted[4] = None
        self._absent = [] if shortcut or follower else [0] * 4
        if shortcut or follower:
            for part, which in ((shortcut, slice(0, 2)), (follower, slice(1, 3))):
                given += part.specs[which] if part else (None, None)
                wanted += dense_specs(part)[which] if part else (None, None)
        self._addresses = Conformer(given, wanted).addresses

        def result(shape: tuple[int, ...]) -> tuple[Any, ...]:
            return shape, dense_strides(shape, True), p.dtype, device

        self._y = result((n, filters, *(STEM_POOL.output_size(*size) if is_pooled else size)))
        self._next_y = result(follower.out_shape) if follower else None
        self.moments: TensorSpec | None = None
        if p.feeds_norm and choice.kind == WIDE:
            rows = kernels.wide_moment_rows(device, description)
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
