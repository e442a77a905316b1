"""The native code and the libraries that are known to be harmless. Everything else is not."""

import builtins
import collections
import functools
import itertools
import math
import operator
import types
from typing import Any

import torch

from fusedconv import torch_private

# They cannot change, and lead to no other object.
CONSTANTS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
)
_INERT = CONSTANTS | {object, types.CodeType, types.GenericAlias, types.UnionType, torch.finfo}
_INERT |= {types.GetSetDescriptorType, types.MemberDescriptorType, operator.itemgetter}
_INERT_NAMES = {
    *("_abc._abc_data", "re.Pattern", "_collections._tuplegetter", "collections._tuplegetter"),
    *("numpy.ufunc", "numpy._ArrayFunctionDispatcher", "PyCapsule"),
}

# The native classes whose instances `Reach` can read in full, and so those of their subclasses.
TRANSPARENT_CLASSES = frozenset(
    {object, type, tuple, frozenset, list, set, dict, types.SimpleNamespace, types.ModuleType}
    | {collections.OrderedDict, collections.defaultdict, collections.deque, functools.partial}
    | {property, staticmethod, classmethod, *CONSTANTS, *torch_private.NATIVE_BASES}
)
_PURE_CLASSES = TRANSPARENT_CLASSES | {
    *_INERT,
    *(enumerate, filter, map, reversed, slice, super, zip, operator.itemgetter),
    *(torch.finfo, torch.iinfo, types.FunctionType, types.MethodType),
    *(value for value in vars(itertools).values() if isinstance(value, type)),
}

_BUILTINS = (
    "abs all any bin callable chr divmod format getattr hasattr hex isinstance issubclass iter len "
    "max min next ord pow repr round setattr delattr sorted sum"
)
_PURE_FUNCTIONS = {
    id(function): function
    for function in (
        *(getattr(builtins, name) for name in _BUILTINS.split()),
        *vars(math).values(),
        *vars(operator).values(),
        functools.reduce,
        *(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype),
        *(torch.is_autocast_enabled, torch.get_autocast_dtype, torch.get_autocast_gpu_dtype),
        *torch_private.PURE_FUNCTIONS,
        # The recorder sees each call of these, and judges it then.
        *(
            getattr(space, name)
            for space in torch_private.OPERATOR_NAMESPACES
            for name in dir(space)
            if not name.startswith(("__", "from"))
        ),
    )
}
# They read attributes whose names need not stand in the code.
NAME_LOOKUPS = {id(function) for function in (getattr, hasattr, setattr, delattr)}

# Their functions are pure, or hand themselves to the recorder, and call no code of the user's.
_TRUSTED_MODULES = (
    *("torch.nn.functional", "torch.functional", "torch._tensor", "torch.overrides", "torch._ops"),
    *("torch._jit_internal", "torch.autograd.grad_mode", "torch.amp.autocast_mode"),
    *("torch.cuda.amp.autocast_mode", "torch.utils._device", "torch._functorch.utils"),
    "torch._dynamo.mutation_guard",  # Once the compiler has run, it notes each new module.
    *("abc", "typing", "fusedconv.activations", "fusedconv.torch_private"),
)
_TRUSTED_PACKAGES = ("fusedconv.ops.", "fusedconv.capture.")


def is_trusted(module: str, code: types.CodeType) -> bool:
    is_decorator = code.co_name.startswith("decorate_")
    return not is_decorator and (module in _TRUSTED_MODULES or module.startswith(_TRUSTED_PACKAGES))


def full_name(thing: Any) -> str:
    module = getattr(thing, "__module__", None)
    name = getattr(thing, "__qualname__", None) or type(thing).__name__
    return name if module in (None, "builtins") else f"{module}.{name}"


def _is_numpy_number(cls: type) -> bool:
    return any(full_name(base) in ("numpy.number", "numpy.bool") for base in cls.__mro__[:6])


def is_inert(cls: type) -> bool:
    """Whether its instances have no state that a forward could tell from one call to the next."""
    return (
        cls in _INERT
        or full_name(cls) in _INERT_NAMES
        or cls.__module__ == "typing"
        or issubclass(cls, (types.GenericAlias, *torch_private.OPERATOR_TYPES))
        or (is_native(cls) and _is_numpy_number(cls))
    )


def is_native(cls: type) -> bool:
    """Whether the class itself is written in C or C++, and so may hide state."""
    is_heap_type = cls.__flags__ & (1 << 9)
    if not is_heap_type or type(cls).__name__ == "pybind11_type":
        return True
    native_methods = types.WrapperDescriptorType, types.MethodDescriptorType
    return any(
        (isinstance(value, native_methods) and value.__objclass__ is cls)
        or (type(value) is types.BuiltinFunctionType and value.__self__ is cls)
        for value in vars(cls).values()
    )


def is_pure_class(cls: type) -> bool:
    """Whether making and using an instance of this native class is harmless."""
    return (
        cls in _PURE_CLASSES
        or issubclass(cls, BaseException)
        or full_name(cls) in ("numpy.ndarray", "typing.Generic")
        or _is_numpy_number(cls)
    )


def is_pure_function(function: Any) -> bool:
    return id(function) in _PURE_FUNCTIONS
