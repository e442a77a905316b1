"""The checks that keep a recording true."""

from collections.abc import Callable, Container

from torch import Tensor

from fusedconv import torch_private


class Guards:
    """Make and check them under the same modes. The weights' values are not their concern.

    Unless `pins_weights`, the weights may move in memory, as FSDP's do between calls.
    """

    def __init__(
        self,
        python_holds: Callable[[], bool],
        reachable: Container[int],
        weights: list[Tensor],
        pins_weights: bool,
    ) -> None:
        self._python_holds, self._reachable, self._weights = python_holds, reachable, weights
        self._look_alike = torch_private.guard_for(weights)
        self._pinned = weights if pins_weights else []
        self._addresses = list(map(Tensor.data_ptr, self._pinned))

    def _are_in_place(self) -> bool:
        return list(map(Tensor.data_ptr, self._pinned)) == self._addresses

    def hold(self) -> bool:
        return self._python_holds() and self._look_alike(*self._weights) and self._are_in_place()

    def may_hold_again(self, reachable_now: Container[int]) -> bool:
        """True after a switch such as `eval()`, and false once a weight has been replaced."""
        ours = filter(self._reachable.__contains__, map(id, self._weights))
        return all(map(reachable_now.__contains__, ours)) and self._are_in_place()

    def knows_any(self, inputs: list[Tensor]) -> bool:
        """Whether the model holds one of them, which its code could tell."""
        return any(map(self._reachable.__contains__, map(id, inputs)))
