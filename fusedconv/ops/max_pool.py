"""Max pooling of channels-last feature maps. For fused and frozen models alone."""

from typing import Any

import torch
from torch import Tensor

from fusedconv.backends import reference
from fusedconv.backends.cuda import images
from fusedconv.graph.ops import Window
from fusedconv.ops.routing import AUTOGRAD, DIRECT, choose_backward_route, choose_route

_MOST_TAPS = 256  # A maximum's place is saved in one byte.


def max_pool(x: Tensor, window: Window) -> Tensor:
    route = choose_route(x)
    fits = route is DIRECT or (
        route is AUTOGRAD and window.kernel[0] * window.kernel[1] <= _MOST_TAPS
    )
    if not fits or not images.can_pool(x, window):
        return torch.max_pool2d(
            x, window.kernel, window.stride, window.padding, 1, window.ceil_mode
        )
    return (
        images.max_pool(x, window, keep_taps=False)[0]
        if route is DIRECT
        else _Pool.apply(x, window)
    )


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: Window) -> Tensor:
        y, taps = images.max_pool(x, window, keep_taps=True)
        ctx.geometry = x.shape, window
        ctx.save_for_backward(taps)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:  # type: ignore[override]
        backend = images if choose_backward_route(dy) is DIRECT else reference
        return backend.max_pool_grad(dy, *ctx.saved_tensors, *ctx.geometry), None
