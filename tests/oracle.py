"""The right answers: float64 compositions of PyTorch ops, written from the definitions."""

import math

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "linear": lambda x: x,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "relu6": F.relu6,
    "swish": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "elu": F.elu,
    "selu": F.selu,
    "softplus": F.softplus,
    "gelu": F.gelu,
    # On CUDA, PyTorch multiplies even float64 by a float32 sixth.
    "hardswish": lambda x: F.hardswish(x.cpu()).to(x.device),
}


def activate(z, act, alpha, gain, clamp):
    y = (
        F.leaky_relu(z, 0.2 if alpha is None else alpha)
        if act == "leaky_relu"
        else ACTIVATIONS[act](z)
    )
    return y * gain if clamp is None else (y * gain).clamp(-clamp, clamp)


def conv_bias_act(
    x,
    weight,
    bias=None,
    *geometry,
    act="relu",
    alpha=None,
    gain=1.0,
    clamp=None,
    scale=None,
    residual=None,
    mask=None,
    **options,
):
    with torch.backends.cudnn.flags(enabled=False):
        z = F.conv2d(x.double(), weight.double(), None, *geometry, **options)
    if scale is not None:
        z = z * scale.double().reshape(-1, 1, 1)
    if bias is not None:
        z = z + bias.double().reshape(-1, 1, 1)
    if residual is not None:
        z = z + residual.double()
    if mask is not None:
        z = z * mask.double()
    return activate(z, act, alpha, gain, clamp)


def bias_act(x, b=None, dim=1, act="linear", alpha=None, gain=None, clamp=None):
    z = x.double()
    if b is not None:
        z = (z.movedim(dim, -1) + b.double()).movedim(-1, dim)
    if gain is None:
        gain = math.sqrt(2) if act in ("relu", "leaky_relu", "swish") else 1
    return activate(z, act, alpha, gain, clamp)


def upfirdn2d(x, f, up=1, down=1, padding=0, flip_filter=False, gain=1):
    """A sum of shifted copies, one for each tap."""
    (up_x, up_y), (down_x, down_y) = ((v, v) if isinstance(v, int) else v for v in (up, down))
    pads = [padding] * 4 if isinstance(padding, int) else list(padding)
    x0, x1, y0, y1 = pads if len(pads) == 4 else (pads[0], pads[0], pads[1], pads[1])
    f = x.new_ones(1, 1).double() if f is None else f.double()
    f = torch.outer(f, f) if f.dim() == 1 else f
    f = f if flip_filter else f.flip(0, 1)

    n, c, h, w = x.shape
    spread = x.new_zeros(n, c, h * up_y, w * up_x, dtype=torch.float64)
    spread[:, :, ::up_y, ::up_x] = x.double()
    spread = F.pad(spread, [max(pad, 0) for pad in (x0, x1, y0, y1)])
    spread = F.pad(spread, [min(pad, 0) for pad in (x0, x1, y0, y1)])
    windows = spread.unfold(2, f.shape[0], down_y).unfold(3, f.shape[1], down_x)
    return gain * (windows * f).sum((4, 5))


def filtered_lrelu(
    x,
    fu=None,
    fd=None,
    b=None,
    up=1,
    down=1,
    padding=0,
    gain=None,
    slope=0.2,
    clamp=None,
    flip_filter=False,
):
    z = upfirdn2d(bias_act(x, b), fu, up, 1, padding, flip_filter, up**2)
    z = bias_act(z, act="leaky_relu", alpha=slope, gain=gain, clamp=clamp)
    return upfirdn2d(z, fd, 1, down, 0, flip_filter)
