"""The values that describe each operation to a backend."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from fusedconv.activations import IDENTITY, Activation
from fusedconv.graph.layout import ALIGNED_CHANNELS, dense_strides, pitch_of, pitched_strides
from fusedconv.graph.ops import Pointwise, Sides, Window
from fusedconv.graph.values import TensorSpec

FORWARD, DATA_GRAD, WEIGHT_GRAD = range(3)  # Numbered as in csrc/conv_plan.h.


@dataclass(eq=False, slots=True)
class ConvProblem:
    """activation((conv(x, weight) * scale + bias + residual) * mask), already checked.

    The specs describe the tensors as the caller has them. A backend casts and copies as it needs.
    A gradient is such a problem too: the incoming gradient takes the place of the operand that is
    differentiated for, and the result has that operand's shape. A transposed convolution is a data
    gradient with any epilogue.
    """

    x: TensorSpec
    weight: TensorSpec
    bias: TensorSpec | None
    scale: TensorSpec | None
    residual: TensorSpec | None
    mask: TensorSpec | None
    stride: Sides
    padding: Sides
    dilation: Sides
    groups: int
    activation: Activation
    dtype: torch.dtype
    out_shape: tuple[int, ...]
    channels_last: bool
    direction: int = FORWARD
    mask_gates: bool = False  # The mask is a ReLU's output, and its gradient is to be applied.
    feeds_norm: bool = False  # A live one. The runner may return the result's moments beside it.
    is_mirror: bool = False  # A forward convolution that computes a data gradient.
    is_placed: bool = False  # It will be told where to write, and PyTorch's convolution must copy.
    is_transposed: bool = False
    padding_after: Sides | None = None  # If it is not `padding`.
    pitch: int = 0  # Of the result, if that is some channels of a wider tensor.
    from_end: bool = False  # As in `Conv`. The tuner makes no difference.
    # What runs it on CUDA under each of PyTorch's settings; plans are freed with the problem.
    runners: dict[Any, Any] = field(default_factory=dict, init=False)
    _derived: dict[Any, "ConvProblem"] = field(default_factory=dict, init=False)

    @property
    def specs(self) -> tuple[TensorSpec | None, ...]:
        return self.x, self.weight, self.bias, self.scale, self.residual, self.mask

    @property
    def result(self) -> TensorSpec:
        shape, pitch = self.out_shape, self.pitch
        strides = (
            pitched_strides(shape, pitch) if pitch else dense_strides(shape, self.channels_last)
        )
        return TensorSpec(shape, strides, self.dtype, self.x.device)

    def _pitch_to_read(self, spec: TensorSpec | None, shape: tuple[int, ...]) -> int:
        """Its own if a kernel can read it in place, and else that of a dense copy."""
        if spec and self.channels_last and (spec.shape, spec.dtype) == (shape, self.dtype):
            pitch = pitch_of(shape, spec.strides)
            if pitch and pitch % ALIGNED_CHANNELS == shape[1] % ALIGNED_CHANNELS == 0:
                return pitch if spec.span < 2**31 else shape[1]
        return shape[1]

    @property
    def x_pitch(self) -> int:
        return self._pitch_to_read(self.x, self.x.shape)

    @property
    def residual_pitch(self) -> int:
        return self._pitch_to_read(self.residual, self.out_shape)

    @property
    def has_slices(self) -> bool:
        pitches = self.x_pitch, self.residual_pitch, self.pitch
        return pitches != (self.x.shape[1], self.out_shape[1], 0)

    @property
    def filter_shape(self) -> tuple[int, ...]:
        return self.out_shape if self.direction == WEIGHT_GRAD else self.weight.shape

    @property
    def element_counts(self) -> list[int]:
        """Those of x, the weight and the result."""
        return [math.prod(shape) for shape in (self.x.shape, self.weight.shape, self.out_shape)]

    @property
    def has_epilogue(self) -> bool:
        return self.activation != IDENTITY or any(self.specs[2:])

    def without_epilogue(self, **changes: Any) -> "ConvProblem":
        absent: dict[str, Any] = dict.fromkeys(("bias", "scale", "residual", "mask"))
        absent |= {"activation": IDENTITY, "mask_gates": False, "feeds_norm": False}
        return replace(self, **absent, **changes)

    def gradient(self, direction: int, adds: bool = False, gates: bool = False) -> "ConvProblem":
        """The incoming gradient, the residual and the gate are dense, in the result's layout."""
        key = direction, adds, gates
        if key not in self._derived:
            name = "x" if direction == DATA_GRAD else "weight"
            changes = {name: self.result, "out_shape": getattr(self, name).shape}
            p = self.without_epilogue(direction=direction, **changes)
            p.residual = p.result if adds else None
            p.mask, p.mask_gates = p.result if gates else None, gates
            self._derived[key] = p
        return self._derived[key]


@dataclass(eq=False, slots=True)
class JoinedProblem:
    """A convolution with a shortcut that makes its residual, one that follows it, or a max pool.

    The operands are x, weight, bias, the residual or the shortcut's input, the shortcut's weight,
    and the follower's weight and bias. With a follower there are two results.
    """

    main: ConvProblem
    shortcut: ConvProblem | None
    follower: ConvProblem | None
    window: Window | None
    runners: dict[Any, Any] = field(default_factory=dict, init=False)

    @property
    def parts(self) -> tuple[ConvProblem | None, ...]:
        return self.main, self.shortcut, self.follower

    @property
    def specs(self) -> tuple[TensorSpec | None, ...]:
        return (
            *self.main.specs[:3],
            *(self.shortcut.specs[:2] if self.shortcut else (self.main.residual, None)),
            *(self.follower.specs[1:3] if self.follower else (None, None)),
        )

    @property
    def dtype(self) -> torch.dtype:
        return self.main.dtype


class Fusion(NamedTuple):
    """A prologue or an epilogue. The kernel's own value comes before the `operands`.

    A prologue has one result. An epilogue's first may be summed. With two powers, a second result
    that is `unstored` is then summed in place of the first one's square.
    """

    op: Pointwise
    operands: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]

    @property
    def has_pair(self) -> bool:
        return len(self.results) > 1 and not is_stored(self.results[1])


def unstored(spec: TensorSpec) -> TensorSpec:
    """Stands for a result that is only summed, and takes no address."""
    return spec._replace(strides=(0,) * len(spec.shape))


def is_stored(spec: TensorSpec) -> bool:
    return any(spec.strides)


class FusedConv(NamedTuple):
    """epilogue(conv(prologue(x), weight)), where the padding stays zero.

    The weight is dense and channels-last. The results' size says how much padding comes after x.
    A data gradient's x is the incoming gradient, and its other fields are the forward layer's.
    A kernel takes the addresses of x, the weight, the prologue's operands, the epilogue's, the
    prologue's result if it stores that, the epilogue's results, and the moments.
    """

    x: TensorSpec
    weight: TensorSpec
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    prologue: Fusion | None
    epilogue: Fusion
    # With 1 it also sums the first result over each image, and with 2 its square too. These moments
    # are float64, of the shape (powers, images, parts, channels), and yet to be summed over parts.
    powers: int = 0
    sums_batch: bool = False  # The whole batch counts as one image there, as for a batch norm.
    eps: float | None = None  # With one, each pixel is normalised before the prologue.
    from_end: bool = False
    stores_prologue: bool = False

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.epilogue.results[0].shape


class Axis(NamedTuple):
    """One axis of upfirdn2d. The padding after the samples follows from the rest."""

    size: int
    out: int
    up: int
    down: int
    pad: int
    taps: int

    def transposed(self) -> "Axis":
        """The axis of the gradient, which is the same operation with the filter flipped."""
        return Axis(self.out, self.size, self.down, self.up, self.taps - 1 - self.pad, self.taps)


class Resampling(NamedTuple):
    """upfirdn2d's arguments, already checked."""

    rows: Axis
    columns: Axis
    correlate: bool
    gain: float

    def transposed(self) -> "Resampling":
        rows, columns = self.rows.transposed(), self.columns.transposed()
        return Resampling(rows, columns, not self.correlate, self.gain)
