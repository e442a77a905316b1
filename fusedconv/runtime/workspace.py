"""The memory that a model's plans share."""

import threading
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.replay import Capturer
from fusedconv.runtime.weights import FoldedWeights

_MOST_STREAMS = 16
_GROWTH = 1.25  # A new arena costs every plan its CUDA graph, so that should be rare.


class Workspace:
    """For one stream. Hold the lock while a call's work is being queued."""

    def __init__(self, device: torch.device, stream: int) -> None:
        self._device, self.stream = device, stream
        self.lock = threading.RLock()
        self.folded: weakref.WeakValueDictionary[Hashable, FoldedWeights]
        self.folded = weakref.WeakValueDictionary()
        # For each plan or frame, what it has made that points into the arena.
        self.bindings: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._arena: Tensor | None = None
        self._capturer: Capturer | None = None

    def arena(self, size: int) -> Tensor:
        """A larger one ends all bindings."""
        if self._arena is None or len(self._arena) < size:
            before = 0 if self._arena is None else len(self._arena)
            self.bindings.clear()
            self._arena = self._capturer = None
            self._arena = new_arena(max(size, int(before * _GROWTH) // 256 * 256), self._device)
        return self._arena

    @property
    def capturer(self) -> Capturer:
        self._capturer = self._capturer or Capturer(self._device.index, self.stream)
        return self._capturer


def new_arena(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(size, dtype=torch.uint8, device=device)


class Workspaces:
    """One for each stream that a model runs on, as streams run side by side. Copies are empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_stream: dict[tuple[torch.device, int], Workspace] = {}
        # What the caller's own CUDA graphs point to. Those never say when they are done.
        self.captured: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Workspaces, ()

    def current(self, device: torch.device) -> Workspace:
        stream = native.current_stream(device.index) if device.type == "cuda" else 0
        if found := self._by_stream.get((device, stream)):
            return found
        with self._lock:
            if len(self._by_stream) == _MOST_STREAMS:
                del self._by_stream[next(iter(self._by_stream))]
            return self._by_stream.setdefault((device, stream), Workspace(device, stream))

    def find_folded(self, identity: Hashable) -> FoldedWeights | None:
        found = (each.folded.get(identity) for each in list(self._by_stream.values())[::-1])
        return next(filter(None, found), None)

    def clear(self) -> None:
        with self._lock:
            self._by_stream.clear()


class Options(NamedTuple):
    """What all the modules of a fused or frozen model have in common."""

    channels_last: bool
    captures: bool
    workspaces: Workspaces
