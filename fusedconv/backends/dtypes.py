"""Which dtype a computation runs in."""

import torch
from torch import Tensor


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast would cast `x` to, or None if it is off for its device."""
    kind = "cuda" if x.is_cuda else x.device.type
    # The compiler of PyTorch 2.8 cannot trace the question.
    has_autocast = kind in ("cuda", "cpu") or torch.amp.is_autocast_available(kind)
    is_on = has_autocast and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None
