"""Holds what autograd saves during a recording, which it needs only if the recording fails.

A placeholder's memory is let go, so that a recording takes less than the plain model's step would.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusedconv import torch_private
from fusedconv.graph.values import Value


class _Saved:
    def __init__(self, tensor: Tensor) -> None:
        self.alias: Any = tensor.detach()  # It shares the version, even once its data is swapped.
        self.version = torch_private.version_of(tensor)
        self.geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.unpack: Callable[[], Tensor] | None = None  # If the caller's own hooks have it.

    def hand_to(self, hooks: Any) -> None:
        pack, unpack = hooks
        packed, self.alias = pack(self.alias), None
        self.unpack = lambda: unpack(packed)

    def tensor(self) -> Tensor:
        if self.unpack:
            return self.unpack()
        torch_private.check_version(self.alias, self.version)
        return self.alias


class SavedTensors:
    """`placeholder_in` gives the root of a tensor whose values are not yet the true ones."""

    def __init__(self, placeholder_in: Callable[[Tensor], Value | None]) -> None:
        self._placeholder_in = placeholder_in
        self._callers_hooks = torch_private.saved_tensor_hooks()
        self._all: list[_Saved] = []
        self._emptied: dict[Value, list[_Saved]] = defaultdict(list)

    @property
    def hooks(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        return self._pack, _Saved.tensor

    def _pack(self, tensor: Tensor) -> _Saved:
        with torch_private.unrecorded():
            self._all.append(saved := _Saved(tensor))
            if (root := self._placeholder_in(tensor)) is not None:
                saved.alias.data = tensor.new_empty(0)
                self._emptied[root].append(saved)
        return saved

    def has(self, root: Value) -> bool:
        return root in self._emptied

    def fill(self, root: Value, storage: Any) -> None:
        for saved in self._emptied.pop(root, ()):
            saved.alias.data = saved.alias.new_empty(0).set_(storage, *saved.geometry)

    def close(self, is_needed: bool) -> None:
        """If autograd will use them, the caller's hooks now see them, as they would have."""
        saved, self._all = self._all, []
        self._emptied.clear()
        self._placeholder_in = lambda _: None
        for each in saved if is_needed and self._callers_hooks else ():
            each.hand_to(self._callers_hooks)
