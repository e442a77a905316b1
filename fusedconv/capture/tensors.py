"""Whether a model's tensors are still as they were, apart from their values."""

import contextlib
from collections.abc import Callable

from torch import Tensor

from fusedconv import torch_private
from fusedconv.graph.values import describe


class PythonWatch:
    """What csrc/tensor_watch.h does, for an installation without native code."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._facts, self._addresses = self._facts_now(), list(map(Tensor.data_ptr, tensors))

    def _facts_now(self) -> list[object]:
        return [(type(each), describe(each), each.requires_grad) for each in self._tensors]

    def are_alike(self) -> bool:
        return self._facts_now() == self._facts

    def are_in_place(self) -> bool:
        return list(map(Tensor.data_ptr, self._tensors)) == self._addresses

    def writes(self) -> int:
        """It grows with each write that PyTorch counts. An inference tensor has no count."""
        return sum(map(torch_private.version_of, self._tensors))


def _native_watch(tensors: list[Tensor]) -> PythonWatch:
    return TensorWatch(torch_private.tensor_getters(), tensors)


watch: Callable[[list[Tensor]], PythonWatch] = PythonWatch
with contextlib.suppress(ImportError):
    from fusedconv._guards import TensorWatch  # type: ignore[import-not-found]

    watch = _native_watch
