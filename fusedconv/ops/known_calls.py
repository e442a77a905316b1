"""Lets a call skip routing and checks if one just like it went before.

Reading a tensor's properties from Python costs more than launching a kernel. The guard that
torch.compile uses compares them all in C++: class, dispatch keys with the thread's modes (autocast,
tracing, transforms), dtype, device, requires_grad, sizes and strides.
"""

import functools
from collections.abc import Sequence
from typing import Any

from fusedconv.torch_private import gradient_modes, guard_for

_KEYS = 1024
_CALLS_PER_KEY = 8


class KnownCalls:
    """`options` must hold all else that decides a call, such as which tensors are absent."""

    def __init__(self) -> None:
        self._calls: Any = functools.lru_cache(_KEYS, typed=True)(lambda *_: [])
        self.clear = self._calls.cache_clear

    def _like(self, tensors: Sequence[Any], options: Sequence[Any]) -> list[Any]:
        try:
            return self._calls(tensors[0].shape, *gradient_modes(), *options)
        except (TypeError, AttributeError, RuntimeError):  # The checks will say what is wrong.
            return []

    def recall(self, tensors: Sequence[Any], options: Sequence[Any]) -> Any:
        for fits, run in self._like(tensors, options):
            if fits(*tensors):
                return run
        return None

    def remember(self, tensors: Sequence[Any], options: Sequence[Any], run: Any) -> None:
        fits = guard_for(tensors)
        if fits(*tensors):
            calls = self._like(tensors, options)
            calls[:] = [(fits, run), *calls[: _CALLS_PER_KEY - 1]]
