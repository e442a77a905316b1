"""The primitives in plain PyTorch, for any device. Each is differentiable as it stands.

With `in_place` they reuse their temporaries, which is faster, but not for autograd or vmap to see.
"""

import contextlib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedconv.activations import GRADIENT_PASSES_AT_LIMIT, IDENTITY, KINDS, RELU, Activation
from fusedconv.backends.dtypes import autocast_dtype, sum_dtype
from fusedconv.backends.problem import ConvProblem, Resampling
from fusedconv.graph.layout import is_channels_last
from fusedconv.graph.ops import Conv, Window

_CONVOLUTIONS = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}


def along(values: Tensor, dim: int, rank: int) -> Tensor:
    """`values`, shaped to broadcast along `dim` of a tensor of this rank."""
    return values.reshape([values.numel()] + [1] * (rank - dim - 1))


def sum_except(x: Tensor, dim: int) -> Tensor:
    others = [d for d in range(x.dim()) if d != dim]
    return (
        x.sum(others, dtype=sum_dtype(x.dtype)) if others else x.to(sum_dtype(x.dtype), copy=True)
    )


def activate(z: Tensor, activation: Activation, in_place: bool = False) -> Tensor:
    """With `in_place`, `z` may be overwritten."""
    kind, (_, alpha, gain, limit) = KINDS[activation.code], activation
    y = (kind.in_place if in_place and kind.in_place else kind.function)(z, alpha)
    if gain != 1:
        y = y.mul_(gain) if in_place else y * gain
    if limit is not None:
        y = y.clamp_(-limit, limit) if in_place else y.clamp(-limit, limit)
    return y


def epilogue(
    x: Tensor,
    activation: Activation,
    bias: Tensor | None,
    scale: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    """What follows the convolution, in one precision and rounded once."""
    if activation == IDENTITY and all(t is None for t in (bias, scale, residual, mask)):
        return x
    z = x.to(sum_dtype(x.dtype))
    if scale is not None:
        z = z * along(scale, 1, z.dim()).to(z.dtype)
    if bias is not None:
        z = z + along(bias, 1, z.dim()).to(z.dtype)
    if residual is not None:
        z = z + residual.to(z.dtype)
    if mask is not None:
        z = z * mask.to(z.dtype)
    return activate(z, activation).to(x.dtype)


def _sampled(p: ConvProblem | Conv, x: Tensor, weight: Tensor) -> Tensor | None:
    """The pixels that a strided 1×1 convolution reads on a CPU, to be convolved with stride 1.

    Otherwise oneDNN's weight gradient overruns a buffer for a narrow channels-last input.
    """
    is_bare = p.padding_after is None and not any(p.padding)
    if not (x.is_cpu and is_bare and max(weight.shape[2:]) == 1 < max(p.stride)):
        return None
    steps = [slice(None, None, step) for step in p.stride]
    return x[:, :, *steps]


def convolve(p: ConvProblem | Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padding = p.padding
    if p.padding_after is not None:
        padding = tuple(map(min, p.padding, p.padding_after))
        sides = list(zip(p.padding, p.padding_after, padding, strict=True))[::-1]
        x = F.pad(x, [end - both for *ends, both in sides for end in ends])
    function = _CONVOLUTIONS[len(padding)]
    if weight.requires_grad and (sampled := _sampled(p, x, weight)) is not None:
        return function(sampled, weight, bias, groups=p.groups)
    return function(x, weight, bias, p.stride, padding, p.dilation, p.groups)


def bare_conv(problem: ConvProblem, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    p = problem
    if x.dtype != p.dtype or weight.dtype != p.dtype:
        x, weight = x.to(p.dtype), weight.to(p.dtype)
    return convolve(p, x, weight, bias)


def conv(
    problem: ConvProblem,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    in_place: bool = False,
) -> Tensor:
    if bias is not None and scale is None and bias.dtype == problem.dtype:
        y, bias = bare_conv(problem, x, weight, bias.reshape(-1)), None
    else:
        y = bare_conv(problem, x, weight, None)
    is_simple = problem.activation == RELU and bias is None and scale is None and mask is None
    if in_place and is_simple:
        return (y if residual is None else y.add_(residual)).relu_()
    return epilogue(y, problem.activation, bias, scale, residual, mask)


def epilogue_grad(
    dy: Tensor, y: Tensor | None, mask: Tensor | None, scale: Tensor | None, sum_bias: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the bare convolution, the bias and the residual. `y` is a ReLU's output."""
    grad = dy if y is None else torch.ops.aten.threshold_backward.default(dy, y, 0)
    grad = grad if mask is None else (grad * mask).to(dy.dtype)
    dconv = grad if scale is None else (grad * along(scale, 1, dy.dim())).to(dy.dtype)
    return dconv, sum_except(grad, 1) if sum_bias else None, grad


def conv_gradients(
    problem: ConvProblem | Conv,
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    needs_x: bool,
    needs_weight: bool,
) -> tuple[Tensor, Tensor]:
    p, zeros = problem, (0,) * len(problem.stride)

    def gradients(x: Tensor, stride: Sequence[int], *needs: bool) -> tuple[Tensor, Tensor]:
        geometry = stride, p.padding, p.dilation, False, zeros, p.groups
        return torch.ops.aten.convolution_backward.default(
            dy, x, weight, None, *geometry, (*needs, False)
        )[:2]

    if needs_weight and (sampled := _sampled(p, x, weight)) is not None:
        dx = gradients(x, p.stride, needs_x, False)[0]
        return dx, gradients(sampled, [1] * len(zeros), False, True)[1]
    return gradients(x, p.stride, needs_x, needs_weight)


def window_corners(y: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """The first row and column of the window behind each pixel of a pool's result."""
    top, left = (
        torch.arange(size, device=y.device) * stride - padding
        for size, stride, padding in zip(y.shape[2:], window.stride, window.padding, strict=True)
    )
    return top[:, None], left


def max_pool_grad(dy: Tensor, taps: Tensor, shape: tuple[int, ...], window: Window) -> Tensor:
    """`taps` holds each maximum's place in its window, row by row."""
    (top, left), kernel_w = window_corners(dy, window), window.kernel[1]
    pixels = (top + taps.long() // kernel_w) * shape[3] + left + taps.long() % kernel_w
    dx = dy.new_zeros(*shape[:2], shape[2] * shape[3])
    return dx.scatter_add(2, pixels.reshape(*shape[:2], -1), dy.reshape(*shape[:2], -1)).view(shape)


def add_bias(x: Tensor, b: Tensor | None, dim: int, in_place: bool = False) -> Tensor:
    """x + b in the dtype of sums. With `in_place` it is always a new tensor."""
    z = x.to(sum_dtype(x.dtype), copy=in_place and b is None)
    if b is None:
        return z
    b = along(b.to(z.dtype), dim, x.dim())
    return z.add_(b) if in_place and z is not x else z + b


def bias_act(x: Tensor, b: Tensor | None, dim: int, activation: Activation) -> Tensor:
    y = activate(add_bias(x, b, dim), activation).to(x.dtype)
    return y.clone() if y is x else y


def bias_act_grad(
    dy: Tensor, x: Tensor | None, b: Tensor | None, dim: int, activation: Activation
) -> Tensor:
    """The gradient at x + b, in the dtype of sums, always computed in place.

    A plain linear activation needs no `x`.
    """
    grad = dy.to(sum_dtype(dy.dtype), copy=True).mul_(activation.gain)
    if x is None:
        return grad
    z = add_bias(x, b, dim, in_place=True)
    if activation.clamp is not None:
        size = activate(z.clone(), activation._replace(clamp=None), in_place=True).abs_()
        # torch.where's result, at several times its speed on a CPU.
        passes = (size.le_ if GRADIENT_PASSES_AT_LIMIT else size.lt_)(activation.clamp)
        torch.ops.aten.threshold_backward.grad_input(grad, passes, 0, grad_input=grad)
    return KINDS[activation.code].backward(grad, z, activation.alpha)


def _upsampled_and_padded(x: Tensor, resampling: Resampling) -> Tensor:
    rows, columns = resampling.rows, resampling.columns
    n, c, h, w = x.shape
    if rows.up != 1 or columns.up != 1:
        gaps, height, width = (0, columns.up - 1, 0, 0, 0, rows.up - 1), h * rows.up, w * columns.up
        if is_channels_last(x):
            x = F.pad(x.permute(0, 2, 3, 1).reshape(n, h, 1, w, 1, c), (0, 0, *gaps))
            x = x.reshape(n, height, width, c).permute(0, 3, 1, 2)
        else:
            x = F.pad(x.reshape(n, c, h, 1, w, 1), gaps).reshape(n, c, height, width)
    spans = [(axis.out - 1) * axis.down + axis.taps for axis in (columns, rows)]
    pads = [
        amount
        for axis, span in zip((columns, rows), spans, strict=True)
        for amount in (axis.pad, span - axis.pad - axis.size * axis.up)
    ]
    if any(pad > 0 for pad in pads):
        x = F.pad(x, [max(pad, 0) for pad in pads])
    # Cropping comes second, as it may remove more than the image.
    left, top = max(-columns.pad, 0), max(-rows.pad, 0)
    return x[:, :, top : top + spans[1], left : left + spans[0]]


def upfirdn2d(x: Tensor, f: Tensor | None, resampling: Resampling) -> Tensor:
    rows, columns, correlate, gain = resampling
    n, c = x.shape[:2]
    if c == 0:
        return x.reshape(n, 0, rows.out, columns.out).clone()
    wide = sum_dtype(x.dtype)
    y = _upsampled_and_padded(x, resampling).to(wide)
    if f is None:
        y = y[:, :, :: rows.down, :: columns.down] * gain
    else:
        f = f.to(wide) if correlate else f.to(wide).flip(list(range(f.dim())))
        passes = [(f * gain, (rows.down, columns.down))]
        if f.dim() == 1:
            passes = [(f[None], (1, columns.down)), (f[:, None] * gain, (rows.down, 1))]
        is_cast = autocast_dtype(x) is not None
        with torch.autocast(x.device.type, enabled=False) if is_cast else contextlib.nullcontext():
            for taps, stride in passes:
                y = torch.conv2d(y, taps.expand(c, 1, -1, -1), None, stride, 0, 1, c)
    y = y.to(x.dtype)
    if is_channels_last(x):
        return y.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # vmap refuses memory_format.
    return y.contiguous()
