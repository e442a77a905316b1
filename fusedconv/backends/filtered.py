"""filtered_lrelu as a problem, and in plain PyTorch with its slopes laid out as the kernel's are.

An upsampled value has two bits: 1 if it leaks, and 2 if the clamp blocks its gradient. A word holds
those of 16 rows in one column.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedconv.activations import Activation
from fusedconv.backends import reference, slabs
from fusedconv.backends.problem import Resampling

BLOCK_ROWS = 16
_LEAKS, _BLOCKED = 1, 2


class FilteredProblem(NamedTuple):
    """filtered_lrelu's arguments, already checked."""

    up: Resampling
    down: Resampling
    activation: Activation

    def transposed(self) -> "FilteredProblem":
        """The gradient's, which exchanges the filters and reads the slopes."""
        return FilteredProblem(self.down.transposed(), self.up.transposed(), self.activation)


def slopes_shape(x: Tensor, problem: FilteredProblem) -> tuple[int, ...]:
    rows, columns = problem.up.rows.out, problem.up.columns.out
    return x.shape[0], x.shape[1], (rows + BLOCK_ROWS - 1) // BLOCK_ROWS, columns


def _shifts(slopes: Tensor) -> Tensor:
    return torch.arange(0, 2 * BLOCK_ROWS, 2, dtype=torch.int32, device=slopes.device)[:, None]


def _write_slopes(z: Tensor, activation: Activation, slopes: Tensor) -> None:
    bits = (~(z > 0)).int() * _LEAKS
    if activation.clamp is not None:
        passed = reference.bias_act_grad(torch.ones_like(z), z, None, 0, activation)
        bits += (passed == 0) * _BLOCKED
    blocks = F.pad(bits, (0, 0, 0, -z.shape[2] % BLOCK_ROWS)).unflatten(2, (-1, BLOCK_ROWS))
    slopes.copy_((blocks << _shifts(slopes)).sum(3, dtype=torch.int32))


def _times_slopes(z: Tensor, activation: Activation, slopes: Tensor) -> Tensor:
    bits = (slopes[:, :, :, None] >> _shifts(slopes)).flatten(2, 3)[:, :, : z.shape[2]]
    passed = z * activation.gain
    passed.copy_(torch.where(bits & _LEAKS != 0, passed * activation.alpha, passed))
    return passed.masked_fill_(bits & _BLOCKED != 0, 0)


def run(
    x: Tensor,
    fu: Tensor | None,
    fd: Tensor | None,
    b: Tensor | None,
    slopes: Tensor | None,
    problem: FilteredProblem,
    is_gradient: bool,
) -> Tensor:
    """A gradient reads `slopes`, and the forward pass fills them if they are given."""
    z = slabs.upfirdn2d(reference.add_bias(x, b, 1), fu, problem.up)
    if slopes is not None and is_gradient:
        z = _times_slopes(z, problem.activation, slopes)
    else:
        if slopes is not None:
            _write_slopes(z, problem.activation, slopes)
        z = reference.activate(z, problem.activation, in_place=True)
    return slabs.upfirdn2d(z, fd, problem.down).to(x.dtype)
