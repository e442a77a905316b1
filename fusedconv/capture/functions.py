"""Judges each call of PyTorch's Python interface before it runs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusedconv.capture import purity
from fusedconv.capture.purity import CONSTANTS
from fusedconv.graph.obstacle import Obstacle


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SIZE_QUERIES = _names("shape size numel nelement __len__ stride is_contiguous nbytes")
# They answer from what a plan's signature and guards cover, and never from a tensor's values.
_QUERIES = SIZE_QUERIES | _names(
    "dim ndim ndimension dtype type device get_device layout is_cuda is_cpu is_meta is_mps is_xpu "
    "is_xla is_sparse is_nested is_mkldnn is_quantized is_neg is_conj is_floating_point is_complex "
    "element_size itemsize names requires_grad result_type promote_types"
)
_MODE_SWITCHES = _names("_set_grad_enabled _enter_autocast _exit_autocast")
CASTS = _names("to type type_as float double half bfloat16")
# Python's spellings of operators that the dispatcher knows by other names.
_SPELLINGS = CASTS | _names(
    "T H mT mH data cpu cuda bool byte char short int long new new_tensor tensor as_tensor asarray "
    "_assert __getitem__ __setitem__ __iter__ __reversed__ __neg__ __pos__ __abs__ "
    "__invert__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__"
)
_SPELLINGS |= {
    f"__{side}{name}__"
    for side in ("", "r", "i")
    for name in _names("add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift")
}
# The dispatcher has these names, and yet they do more than what it is shown.
_HIDDEN_EFFECTS = _names(
    "backward requires_grad_ retain_grad detach_ record_stream pin_memory set_ resize_ resize_as_ "
    "_pack_padded_sequence _pad_packed_sequence as_strided_copy as_strided_scatter"
)
_FROM_DATA = _names("tensor as_tensor asarray new_tensor new")
_PYTHON_OPERATORS = ("torch.nn.functional", "torch.functional")


@functools.lru_cache(4096)
def name_of(function: Any) -> str:
    """Raises unless all that the function does is for the dispatcher to see."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        owner = function.__self__
        attribute = getattr(owner, "__name__", None) or owner.fget.__name__
        if name != "__get__":
            raise Obstacle(f"sets a tensor's {attribute}")
        name = attribute
    is_known = (
        name in _QUERIES | _MODE_SWITCHES | _SPELLINGS
        or getattr(function, "__module__", None) in _PYTHON_OPERATORS
        or purity.is_inert(type(function))
        or (name[:2] != "__" and hasattr(torch.ops.aten, name))
    )
    if not is_known or name in _HIDDEN_EFFECTS:
        is_read = name in _names("__bool__ __int__ __float__ __index__ tolist numpy __array__")
        raise Obstacle("reads a tensor's value" if is_read else f"uses {name}")
    return name


def _tensors_in(values: Any, depth: int) -> Iterator[tuple[Tensor, int]]:
    for value in values:
        cls = type(value)
        if cls in CONSTANTS:
            continue
        if isinstance(value, Tensor):
            yield value, depth
        elif issubclass(cls, tuple | list):
            yield from _tensors_in(value, depth + 1 + (cls is list))
        elif cls is slice:
            yield from _tensors_in((value.start, value.stop, value.step), depth)
        elif not (issubclass(cls, type) or purity.is_inert(cls)):
            raise Obstacle(f"gives PyTorch a {purity.full_name(cls)}")


def check_arguments(name: str, args: Any, kwargs: Any, touch: Callable[[Tensor], Any]) -> None:
    if name in _MODE_SWITCHES:
        return
    found = list(_tensors_in((*args, *kwargs.values()), 0))
    for tensor, _ in found:
        touch(tensor)
    # PyTorch reads these tensors' values without telling the dispatcher.
    deepest = max((depth for _, depth in found), default=0)
    if (
        (name in _FROM_DATA and deepest > 0)
        or (name in ("__getitem__", "__setitem__") and deepest > 1)
        or (name in ("tensor_split", "tensordot") and len(found) > 1 + (name == "tensordot"))
    ):
        raise Obstacle("reads a tensor's value")


def check_result(name: str, result: Any) -> None:
    if type(result) is Tensor:
        return
    items = result if isinstance(result, tuple | list) else (result,)
    is_tensors = all(item is None or isinstance(item, Tensor) for item in items)
    if not is_tensors and name not in _QUERIES and name not in _MODE_SWITCHES:
        raise Obstacle(f"uses {name}")
