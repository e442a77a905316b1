"""What a node can do. Each class says what the node's inputs are, of which some may be None."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusedconv.activations import IDENTITY, Activation
from fusedconv.graph.expression import OPERAND, Expression, Symbol
from fusedconv.graph.values import TensorSpec

Pair = tuple[int, int]
Sides = tuple[int, ...]  # A number for each dimension of an image or a volume.


class Window(NamedTuple):
    """A max pool without dilation."""

    kernel: Pair
    stride: Pair
    padding: Pair
    ceil_mode: bool

    def output_size(self, height: int, width: int) -> Pair:
        return self._count(0, height), self._count(1, width)

    def _count(self, axis: int, size: int) -> int:
        kernel, stride, padding = self.kernel[axis], self.stride[axis], self.padding[axis]
        count = (size + 2 * padding - kernel + (stride - 1 if self.ceil_mode else 0)) // stride + 1
        # The last window may not start in the padding.
        return count - 1 if (count - 1) * stride >= size + padding else count


STEM_POOL = Window((3, 3), (2, 2), (1, 1), False)


class Operand(NamedTuple):
    """Stands for the node's input with this index, among the arguments of a `Call`."""

    position: int


class Call(NamedTuple):
    """Any operator of PyTorch's dispatcher, as it was recorded."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    strides: tuple[tuple[int, ...], ...]  # Those that the inputs had in the plain model.
    name: str  # Such as "add_", without the overload.
    is_view: bool = False  # The results share the memory of the first input.
    written: tuple[int, ...] = ()  # The inputs that it writes to.

    def bind(self, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with `operands` in the places of the inputs."""

        def fill(argument: Any) -> Any:
            if type(argument) is Operand:
                return operands[argument.position]
            return [fill(item) for item in argument] if type(argument) is list else argument

        return [fill(a) for a in self.args], {key: fill(a) for key, a in self.kwargs.items()}

    def __str__(self) -> str:
        return str(self.target) if hasattr(self.target, "overloadpacket") else self.name


class Copy(NamedTuple):
    """(x,) in the dtype and strides of the result."""

    def __str__(self) -> str:
        return "copy"


class Draw(NamedTuple):
    """(): random numbers from this method of a tensor, or the mask of a dropout.

    That mask depends on how the dropout's input lay in memory, as given by `like` and `offset`.
    """

    method: str
    args: tuple[Any, ...]
    like: TensorSpec | None = None
    offset: int = 0

    def __str__(self) -> str:
        return self.method.removesuffix("_")


class Conv(NamedTuple):
    """(x, weight, bias, scale, residual, mask), as for `conv_bias_act`.

    One that `feeds_norm` may have a second result: partial sums for that norm's statistics. The
    weight's first dimension is always the result's channels, in a transposed one too.
    """

    stride: Sides
    padding: Sides
    dilation: Sides
    groups: int
    layer: str | None  # The module that it came from.
    activation: Activation = IDENTITY
    absorbed: tuple[str, ...] = ()  # In words, such as "batch norm".
    channels_last: bool = False
    feeds_norm: bool = False
    is_transposed: bool = False
    padding_after: Sides | None = None  # If it is not `padding`.
    from_end: bool = False  # It had better begin with its last pixel.

    def __str__(self) -> str:
        return " + ".join(("conv", *self.absorbed))


class Norm(NamedTuple):
    """(x, mean, gamma, variance, beta): a batch norm with fixed statistics. `fuse` removes it."""

    eps: float

    def __str__(self) -> str:
        return "batch norm"


class NormInputs(NamedTuple):
    x: Any
    gamma: Any
    beta: Any
    running_mean: Any
    running_variance: Any
    batches: Any = None  # The counter that it adds 1 to.
    moments: Any = None  # From the convolution.
    residual: Any = None
    residual_statistics: Any = None  # With these, the residual is yet to be normalised.


class LiveNorm(NamedTuple):
    """`NormInputs` -> (y, statistics, slopes): a batch norm with the statistics of its input.

    The statistics are four rows: the mean, the inverse deviation, the scale and the shift.
    """

    momentum: float
    eps: float
    activation: Activation = IDENTITY
    absorbed: tuple[str, ...] = ("batch norm",)

    def __str__(self) -> str:
        return " + ".join(self.absorbed)


class GroupNorm(NamedTuple):
    """(x, gamma, beta, residual) -> y, and the results of `NormFactors`.

    A group or instance norm in training, until it has been differentiated.
    """

    groups: int
    eps: float
    activation: Activation = IDENTITY
    absorbed: tuple[str, ...] = ("group norm",)

    def __str__(self) -> str:
        return " + ".join(self.absorbed)


class Epilogue(NamedTuple):
    """(x, bias, scale, residual) -> (y, slopes): what `Conv` does after its sum, by itself."""

    activation: Activation
    absorbed: tuple[str, ...]

    def __str__(self) -> str:
        return " + ".join(self.absorbed)


class Pointwise(NamedTuple):
    """Operands -> results of one shape and order, each element by the same expression.

    Operands broadcast as in PyTorch, except those with one value `per_channel`. Those in `bits`
    are slopes of one bit for each element of a channels-last map.
    """

    expression: Expression
    numbers: tuple[float, ...]
    precision: torch.dtype  # Of the arithmetic.
    per_channel: frozenset[int] = frozenset()
    absorbed: tuple[str, ...] = ()
    bits: frozenset[int] = frozenset()

    def broadcast(self, position: int, spec: TensorSpec, rank: int) -> tuple[int, ...]:
        """An operand's stride along each dimension of the results."""
        strides = [stride * (size > 1) for size, stride in zip(*spec[:2], strict=True)]
        if position in self.per_channel:
            return 0, max(strides, default=0), *[0] * (rank - 2)
        return *[0] * (rank - len(strides)), *strides

    def __str__(self) -> str:
        return " + ".join(self.absorbed)


def copying(dtype: torch.dtype) -> Pointwise:
    """The node whose result is its operand, which has this dtype."""
    precision = torch.promote_types(dtype, torch.float32)
    return Pointwise(Expression((), (Symbol(OPERAND, 0),)), (), precision, absorbed=("copy",))


class MaxPool(NamedTuple):
    """(x,) -> (y, taps): a maximum's place in its window as uint8, or in its image as int64."""

    window: Window

    def __str__(self) -> str:
        return "max pool"


class Concatenation(NamedTuple):
    """The parts -> all their channels. Each was written in its place, so this does nothing."""

    def __str__(self) -> str:
        return "concatenation"


class Moments(NamedTuple):
    """(x,) -> for each image and channel, the sum of x and maybe of its square.

    That is float64 of the shape (powers, images, parts, channels), yet to be summed over the parts.
    With a second input, the second sum is of that. A sum `over_batch` has one image.
    """

    over_batch: bool = False

    def __str__(self) -> str:
        return "moments"


class NormFactors(NamedTuple):
    """(moments, gamma, beta) -> each image's scale and shift for a group or instance norm.

    For its gradient there are two more results: the mean and the inverse deviation.
    """

    pixels: int
    groups: int
    eps: float

    def __str__(self) -> str:
        return "norm factors"


class Mean(NamedTuple):
    """(moments,) -> the average over each image. A second power's come after the first's."""

    pixels: int

    def __str__(self) -> str:
        return "mean"


class Excite(NamedTuple):
    """(moments, weight, bias, weight, bias) -> the gate of a squeeze-excite block.

    Each of its two small layers is followed by an expression of one operand.
    """

    pixels: int
    inner: Pointwise
    outer: Pointwise
    convolutions: tuple[str | None, ...]  # The modules of those layers that were convolutions.

    def __str__(self) -> str:
        return "squeeze-excite"


class LayerNorm(NamedTuple):
    """(x, gamma, beta): normalises each pixel over its channels."""

    eps: float

    def __str__(self) -> str:
        return "layer norm"


class Part(NamedTuple):
    """A node within a `Composite`, whose values are numbers."""

    op: Any
    inputs: tuple[int | None, ...]
    results: tuple[int | None, ...]


class Composite(NamedTuple):
    """Nodes that run as one kernel. See `composite.py`.

    The values are numbered: its inputs, its results, and then the `inner` ones.
    """

    parts: tuple[Part, ...]
    inner: tuple[TensorSpec, ...]
    choice: Any = None  # The backend's way to run it.

    def __str__(self) -> str:
        return " + ".join(getattr(part.op, "name", None) or str(part.op) for part in self.parts)


class Fold(NamedTuple):
    """(source, mean, gamma, variance, beta) for each `eps`, with channels along dimension 0.

    The result is the sum of their (source - mean) * gamma / sqrt(variance + eps) + beta.
    One that `spreads` first flips a 2-D window, and adds each tap to 2x2 taps of one a size larger.
    """

    eps: tuple[float, ...] = (0.0,)
    fill: float = 0.0  # Stands in for an absent source.
    spreads: bool = False

    def __str__(self) -> str:
        return "fold"


FOLD_TERM = 5  # Inputs of a `Fold` for each term.


class Folds(NamedTuple):
    """The inputs of each job in turn, and a result for each: many small tensors in few launches."""

    jobs: tuple[Fold, ...]

    def split(self, operands: Sequence[Any]) -> list[Sequence[Any]]:
        return [operands[i : i + FOLD_TERM] for i in range(0, len(operands), FOLD_TERM)]

    def __str__(self) -> str:
        return f"cast {len(self.jobs)} tensors"


class Joined(NamedTuple):
    """A convolution in one kernel with its shortcut, the 1x1 convolution after it, or a max pool.

    The inputs are (x, weight, bias, the residual or the shortcut's input, the shortcut's weight,
    the follower's weight, its bias). With a follower there are two results.
    """

    main: Conv
    shortcut: Conv | None
    follower: Conv | None
    window: Window | None
    size: Pair  # Of the convolution's result, before any pooling.
    choice: Any = None  # The backend's way to run it.

    def __str__(self) -> str:
        parts = self.shortcut, self.main, self.follower, self.window and "max pool"
        return ", ".join(str(part) for part in parts if part)


class DataGrad(NamedTuple):
    """(dy, weight, addend, gate): the gradient of a convolution's input, plus the addend.

    The gate is that input, if a ReLU made it. The result is then the gradient before the ReLU.
    """

    conv: Conv
    unmirrored: TensorSpec | None = None  # With this, it is given the mirror of such a weight.

    def __str__(self) -> str:
        return "data gradient"


class Mirrors(NamedTuple):
    """Weights -> each with its groups' filters and channels exchanged, and its window flipped.

    With those, a data gradient of stride 1 is a forward convolution.
    """

    groups: tuple[int, ...]

    def __str__(self) -> str:
        return f"mirror {len(self.groups)} weights"


class WeightGrad(NamedTuple):
    """(x, dy)"""

    conv: Conv

    def __str__(self) -> str:
        return "weight gradient"


class EpilogueGrad(NamedTuple):
    """(dy, a ReLU's output, mask, scale) -> the gradients of the sum, the bias and the residual."""

    def __str__(self) -> str:
        return "epilogue gradient"


class ActivationGrad(NamedTuple):
    """(dy, the slopes or a smooth activation's input) -> (dx, its sum for each channel)"""

    activation: Activation

    def __str__(self) -> str:
        return f"{self.activation.kind.name} gradient"


class NormGrad(NamedTuple):
    """(dy, x, statistics, slopes, sums) -> the gradients of x, gamma, beta and the residual.

    Without a residual, a ReLU or a smooth activation needs no slopes: its input follows from x.
    With g the gradient before the activation, the sums are the `Moments` of g and of
    g * (x - mean), if an earlier node has taken them.
    """

    activation: Activation

    def __str__(self) -> str:
        return "batch norm gradient"


class GradientFactors(NamedTuple):
    """(sums, mean, inverse deviation, gamma) -> a factor, a constant, dgamma and dbeta.

    For a group norm, with g the gradient before its activation. The sums are those of g for each
    image, and then of g * (x - mean). Its input's gradient is scale * g + factor * x + constant.
    """

    pixels: int
    groups: int

    def __str__(self) -> str:
        return "norm gradient factors"


class LayerNormGrad(NamedTuple):
    """(dy, x, gamma) -> dx, and moments whose two images add up to dgamma and dbeta."""

    eps: float

    def __str__(self) -> str:
        return "layer norm gradient"


class MaxPoolGrad(NamedTuple):
    """(dy, taps)"""

    window: Window

    def __str__(self) -> str:
        return "max pool gradient"


def slopes_size(count: int, dtype: torch.dtype, activation: Activation) -> int:
    """Slopes say on which piece of a piecewise-linear activation each element fell.

    This is their size in bytes: one bit an element of 16 bits, unless it leaks, and else two.
    """
    is_gate = dtype.itemsize == 2 and activation.kind.name != "leaky_relu"
    return (count + 7) // 8 * (1 if is_gate else 2)


Forward = Call | Copy | Draw | Conv | Norm | LiveNorm | Epilogue | MaxPool | Fold | Folds | Joined
Backward = DataGrad | WeightGrad | EpilogueGrad | ActivationGrad | NormGrad | MaxPoolGrad
Norms = GroupNorm | Moments | NormFactors | GradientFactors | LayerNorm | LayerNormGrad
Op = Forward | Backward | Norms | Pointwise | Concatenation | Mean | Excite | Composite | Mirrors
