"""The checks that keep a recording true."""

from collections.abc import Callable, Container

from torch import Tensor

from fusedconv.capture.tensors import watch


class Guards:
    """The weights' values are not their concern.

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
        self._watch, self._pins_weights = watch(weights), pins_weights

    def hold(self) -> bool:
        tensors = self._watch
        return (
            self._python_holds()
            and tensors.are_alike()
            and (not self._pins_weights or tensors.are_in_place())
        )

    def may_hold_again(self, reachable_now: Container[int]) -> bool:
        """True after a switch such as `eval()`, and false once a weight has been replaced."""
        is_in_place = not self._pins_weights or self._watch.are_in_place()
        ours = filter(self._reachable.__contains__, map(id, self._weights))
        return all(map(reachable_now.__contains__, ours)) and is_in_place

    def knows_any(self, inputs: list[Tensor]) -> bool:
        """Whether the model holds one of them, which its code could tell."""
        return any(map(self._reachable.__contains__, map(id, inputs)))
