"""Slopes in plain PyTorch, laid out as the kernels do, so that either may read the other's.

Elements go in their order in memory, eight to a pack if they have 16 bits and else four. A pack has
a bit for each that blocks the gradient, and then one for each that leaks. Eight elements
that cannot leak go without those.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedconv.activations import Activation
from fusedconv.backends import reference
from fusedconv.backends.dtypes import sum_dtype


def _layout(y: Tensor, activation: Activation) -> tuple[int, int]:
    """The elements in a pack, and the bits for each."""
    if y.dtype.itemsize > 2:
        return 4, 2
    return 8, 2 if activation.kind.name == "leaky_relu" else 1


def _order(y: Tensor) -> list[int]:
    return sorted(range(y.dim()), key=y.stride, reverse=True)


def _shifts(slopes: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=slopes.device)


def store(z: Tensor, activation: Activation, slopes: Tensor, y: Tensor) -> Tensor:
    """`z` is the activation's input, and `y` has the dtype and layout of its result."""
    lanes, bits = _layout(y, activation)
    z = z.permute(_order(y)).flatten()
    leaks = ~(z > 0) & (activation.kind.name == "leaky_relu")
    blocks = reference.bias_act_grad(torch.ones_like(z), z, None, 0, activation) == 0
    flags = F.pad(torch.stack([blocks, leaks][:bits]), (0, len(slopes) * 8 // bits - len(z)))
    packs = flags.view(bits, -1, lanes).transpose(0, 1).reshape(-1, 8)
    return slopes.copy_((packs.to(torch.uint8) << _shifts(slopes)).sum(1))


def apply(dy: Tensor, activation: Activation, slopes: Tensor, y: Tensor) -> Tensor:
    """The gradient before the activation, in the dtype of sums."""
    (lanes, bits), order = _layout(y, activation), _order(y)
    packs = (slopes[:, None] >> _shifts(slopes) & 1).bool().view(-1, bits, lanes)
    flags = packs.transpose(0, 1).reshape(bits, -1)[:, : dy.numel()]
    flags = flags.view(bits, *y.permute(order).shape)
    blocks, *leaks = (each.movedim(list(range(y.dim())), order) for each in flags)
    passed = dy.to(sum_dtype(dy.dtype)) * activation.gain
    if leaks:
        passed.copy_(torch.where(leaks[0], passed * activation.alpha, passed))
    return passed.masked_fill_(blocks, 0)


def blocked(slopes: Tensor, shape: torch.Size) -> Tensor:
    """1 where the gradient is blocked, for slopes of one bit and a channels-last map."""
    images, channels, *sides = shape
    return (slopes[:, None] >> _shifts(slopes) & 1).view(images, *sides, channels).movedim(-1, 1)
