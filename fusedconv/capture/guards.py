"""The checks that keep a recording true."""

from collections.abc import Callable, Container

from torch import Tensor

from fusedconv import torch_private


class Guards:
    """Make and check them under the same modes. The weights' values are not their concern."""

    def __init__(
        self, python_holds: Callable[[], bool], reachable: Container[int], weights: list[Tensor]
    ) -> None:
        self._python_holds, self._reachable, self._weights = python_holds, reachable, weights
        self._look_alike = torch_private.guard_for(weights)
        self._addresses = list(map(Tensor.data_ptr, weights))

    def hold(self) -> bool:
        return (
            self._python_holds()
            and self._look_alike(*self._weights)
            and list(map(Tensor.data_ptr, self._weights)) == self._addresses
        )

    def knows_any(self, inputs: list[Tensor]) -> bool:
        """Whether the model holds one of them, which its code could tell."""
        return any(map(self._reachable.__contains__, map(id, inputs)))
