"""What a call's Python asked of PyTorch, and what it could tell from the answers.

Harmless Python that is given the same answers does the same again. So if it never asked for a size,
a recording at another size need not watch it, and only has to compare the answers.
"""

from typing import Any, NamedTuple

from torch import Tensor

from fusedconv.capture.reach import Reach


class Exchange(NamedTuple):
    function: Any
    layer: str | None
    answer: Any


class Transcript(NamedTuple):
    exchanges: list[Exchange]
    reach: Reach
    weights: list[Tensor]  # With those that it only asked about.


def answer_of(result: Any, args: Any, kwargs: Any) -> Any:
    """Of a tensor, Python can tell only whether it is one of the arguments."""
    if isinstance(result, Tensor):
        return [result is argument for argument in (*args, *kwargs.values())]
    if isinstance(result, tuple | list):
        return type(result), [answer_of(item, args, kwargs) for item in result]
    return result
