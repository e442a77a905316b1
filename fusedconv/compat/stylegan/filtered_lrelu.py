"""Stands in for `torch_utils.ops.filtered_lrelu`."""

import math
from collections.abc import Sequence

from torch import Tensor

from fusedconv.compat.stylegan.bias_act import _init
from fusedconv.ops.bias_act import bias_act
from fusedconv.ops.checks import as_int
from fusedconv.ops.upfirdn2d import upfirdn2d

__all__ = ["_init", "filtered_lrelu"]


def filtered_lrelu(
    x: Tensor,
    fu: Tensor | None = None,
    fd: Tensor | None = None,
    b: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: int | Sequence[int] = 0,
    gain: float = math.sqrt(2),
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    impl: str = "cuda",
) -> Tensor:
    """Adds `b`, upsamples with `fu`, applies leaky ReLU, and downsamples with `fd`.

    It is composed of `bias_act` and `upfirdn2d`, so the upsampled tensor does pass through memory.
    """
    if b is not None:
        x = bias_act(x, b, impl=impl)
    x = upfirdn2d(x, fu, up, 1, padding, flip_filter, as_int("up", up) ** 2, impl)
    x = bias_act(x, act="leaky_relu", alpha=slope, gain=gain, clamp=clamp, impl=impl)
    if fd is None and down == 1:
        return x
    return upfirdn2d(x, fd, 1, down, 0, flip_filter, 1, impl)
