"""The memory in which a training call's saved values wait for its backward pass."""

import threading
import weakref

import torch

from fusedconv.runtime.workspace import Workspace, new_arena

_MOST_IDLE_CALLS = 64


class Frame:
    def __init__(self, size: int, device: torch.device, workspace: Workspace) -> None:
        self.memory, self.workspace = new_arena(size, device), workspace
        self.lease: weakref.ref[Lease] | None = None
        self.idle_calls = 0

    @property
    def is_free(self) -> bool:
        return self.lease is None or self.lease() is None


class Lease:
    """A call has its frame to itself for as long as this object lives."""

    def __init__(self, frame: Frame) -> None:
        self.frame, frame.lease, frame.idle_calls = frame, weakref.ref(self), 0


class Frames:
    """Those of one method, for all sizes. They are kept, as CUDA graphs need the same addresses."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._frames: list[Frame] = []

    def age(self) -> None:
        """Counts a call, and drops the frames that many calls have done without."""
        if self._frames:
            with self._lock:
                for frame in self._frames:
                    frame.idle_calls += frame.is_free
                self._frames = [f for f in self._frames if f.idle_calls <= _MOST_IDLE_CALLS]

    def lease(self, size: int, device: torch.device, workspace: Workspace) -> Lease:
        def is_available(frame: Frame) -> bool:
            return frame.is_free and frame.workspace is workspace

        with self._lock:
            found = next(
                (f for f in self._frames if is_available(f) and len(f.memory) >= size), None
            )
            if found is None:
                self._frames = [frame for frame in self._frames if not frame.is_free]
                self._frames.append(found := Frame(size, device, workspace))
            return Lease(found)
