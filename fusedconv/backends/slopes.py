"""Slopes in plain PyTorch. They are as large as the kernels' own, but in another order."""

import torch
from torch import Tensor

from fusedconv.activations import Activation
from fusedconv.backends import reference


def _shifts(slopes: Tensor, count: int) -> tuple[Tensor, int]:
    bits = len(slopes) // ((count + 7) // 8)
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=slopes.device), bits


def store(z: Tensor, activation: Activation, slopes: Tensor) -> Tensor:
    """Notes for each element whether the gradient is blocked (0), passes (1) or leaks (2)."""
    derivative = reference.bias_act_grad(torch.ones_like(z), z, None, 1, activation)
    codes = torch.where(derivative == activation.gain, 1, 2 * (derivative != 0)).flatten()
    shifts, _ = _shifts(slopes, len(codes))
    padded = torch.nn.functional.pad(codes, (0, len(slopes) * len(shifts) - len(codes)))
    return slopes.copy_((padded.view(len(slopes), -1) << shifts).sum(1))


def apply(dy: Tensor, activation: Activation, slopes: Tensor) -> Tensor:
    shifts, bits = _shifts(slopes, dy.numel())
    codes = (slopes[:, None] >> shifts & 2**bits - 1).flatten()[: dy.numel()].view(dy.shape)
    passed = dy * activation.gain
    leaked = torch.where(codes == 2, passed * activation.alpha, 0)
    return passed.copy_(torch.where(codes == 1, passed, leaked))
