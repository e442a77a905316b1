"""Puts planned methods on a fused or frozen model's modules, which keep their classes.

The methods are entries of the instance's `__dict__` that only a lookup by name finds. Whatever
copies a module's attributes therefore gets none that would lead back to the original.

Pickled models name `restore`, `Options` and `Workspaces`, so those names and arguments are fixed.
"""

import copy
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedconv.capture.recorder import current
from fusedconv.runtime.planner import Executable, Planner
from fusedconv.runtime.workspace import Options

OWN_FORWARD = "_unplanned_forward"  # Where a forward that the instance had already is kept.
_clock = itertools.count()


class LastCall(NamedTuple):
    time: int
    # Each module that the outermost call reached from Python, with the method's name, and what ran
    # or an obstacle.
    events: dict[tuple[nn.Module, str, Executable | str], None]


class _Thread(threading.local):
    events: Any = None  # Those of the outermost call.
    casting: tuple[nn.Module, ...] = ()  # The models whose dtype has been applied.


_thread = _Thread()


class Attributes(dict[str, Any]):
    """The `__dict__` of a fused or frozen module."""

    def __init__(self, module: nn.Module, options: Options, dtype: torch.dtype | None) -> None:
        super().__init__(vars(module))
        self.options, self.dtype = options, dtype
        self.ours: dict[str, MethodType] = {}
        self.planners: dict[tuple[str, Any], Planner] = {}
        self.last_call: LastCall | None = None

    def copy(self) -> dict[str, Any]:
        return {k: v for k, v in dict.items(self) if k not in self.ours or self.ours[k] is not v}

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())


def attributes_of(module: nn.Module) -> Attributes | None:
    attributes = module.__dict__
    return attributes if type(attributes) is Attributes else None


def _first_tensor(values: Any) -> Tensor | None:
    for value in values:
        if isinstance(value, (tuple, list, dict)):
            value = _first_tensor(value.values() if isinstance(value, dict) else value)
        if isinstance(value, Tensor):
            return value
    return None


def run_under_autocast(module: nn.Module, dtype: Any, function: Any, args: Any, kwargs: Any) -> Any:
    if dtype is not None:
        tensor = (
            args[0] if args and isinstance(args[0], Tensor) else next(module.parameters(), None)
        )
        if tensor is not None and not tensor.is_meta:
            with torch.autocast(tensor.device.type, dtype):
                return function(*args, **kwargs)
    return function(*args, **kwargs)


def _run_python(module: nn.Module, name: str, dtype: Any, /, *args: Any, **kwargs: Any) -> Any:
    function = getattr(module, OWN_FORWARD, None) if name == "forward" else None
    if function is None:
        function = functools.partial(getattr(type(module), name), module)
    return run_under_autocast(module, dtype, function, args, kwargs)


def _call(module: nn.Module, name: str, dtype: Any, args: Any, kwargs: Any) -> Any:
    thread = _thread
    if dtype is None or module in thread.casting:
        return _call_planned(module, name, None, args, kwargs)
    before = thread.casting
    thread.casting = *before, module
    try:
        return _call_planned(module, name, dtype, args, kwargs)
    finally:
        thread.casting = before


def _call_planned(module: nn.Module, name: str, dtype: Any, args: Any, kwargs: Any) -> Any:
    attributes = attributes_of(module)
    if attributes is None or current.recorder or current.is_plain:
        return _run_python(module, name, dtype, *args, **kwargs)
    planner = attributes.planners.get((name, dtype))
    if planner is None:
        function = functools.partial(_run_python, module, name, dtype)
        planner = Planner(function, module, (name, OWN_FORWARD), attributes.options)
        attributes.planners[name, dtype] = planner
    outer = _thread.events
    events = _thread.events = {} if outer is None else outer
    try:
        result = planner.call(args, kwargs, lambda how: events.setdefault((module, name, how)))
    finally:
        _thread.events = outer
    attributes.last_call = LastCall(next(_clock), events)
    return result


def _planned(name: str, dtype: torch.dtype | None) -> Callable[..., Any]:
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if name != "forward" and _first_tensor((*args, *kwargs.values())) is None:
            return _run_python(self, name, None, *args, **kwargs)
        if is_dynamo_compiling():
            return _run_python(self, name, dtype, *args, **kwargs)
        return _call(self, name, dtype, args, kwargs)

    return method


def _public_methods(module: nn.Module) -> Iterator[tuple[str, Any]]:
    seen = {"forward", *vars(module), *vars(nn.Module)}
    for cls in type(module).__mro__:
        for name, value in vars(cls).items():
            is_public = name not in seen and name[0] != "_" and type(value) is FunctionType
            is_torchs = cls.__module__.startswith("torch.")
            if is_public and not is_torchs and not inspect.isgeneratorfunction(value):
                yield name, value
        seen.update(vars(cls))


def install(module: nn.Module, options: Options, dtype: torch.dtype | None) -> None:
    is_method = type(inspect.getattr_static(module, "forward")) is FunctionType
    if "forward" in vars(module) or not is_method:
        vars(module)[OWN_FORWARD] = module.forward
    functions: dict[str, Any] = {
        name: functools.wraps(function)(_planned(name, dtype))
        for name, function in (("forward", type(module).forward), *_public_methods(module))
    }
    if hasattr(type(module), "__deepcopy__"):
        functions["__deepcopy__"] = _deepcopy
    attributes = Attributes(module, options, dtype)
    attributes.ours = {name: MethodType(f, module) for name, f in (functions | _HELPERS).items()}
    attributes.update(attributes.ours)
    object.__setattr__(module, "__dict__", attributes)


def uninstall(module: nn.Module) -> None:
    if (attributes := attributes_of(module)) is not None:
        object.__setattr__(module, "__dict__", attributes.copy())
        if OWN_FORWARD in vars(module):
            vars(module).setdefault("forward", vars(module).pop(OWN_FORWARD))


def restore(options: Options, dtype: Any, create: Callable[..., nn.Module], args: Any) -> nn.Module:
    """Makes the empty module that pickle and copy then give its state."""
    module = create(*args)
    uninstall(module)
    install(module, options, dtype)
    return module


def _reduce(module: Any, protocol: Any) -> Any:
    cls: Any = type(module)
    create, args, *rest = cls.__reduce_ex__(module, max(protocol, 2))
    return restore, (vars(module).options, vars(module).dtype, create, args), *rest


def _deepcopy(module: Any, memo: dict[int, Any]) -> nn.Module:
    """For a class that has its own way to copy."""
    twin = type(module).__deepcopy__(module, memo)
    return restore(copy.deepcopy(vars(module).options, memo), vars(module).dtype, lambda: twin, ())


def _replicate(module: Any) -> nn.Module:
    """A replica lives for one call, so it gets the dtype and no plans."""
    replica, dtype = type(module)._replicate_for_data_parallel(module), vars(module).dtype
    if dtype is not None or OWN_FORWARD in vars(replica):
        vars(replica)["forward"] = MethodType(_planned("forward", dtype), replica)
    return replica


def _apply(module: Any, *args: Any, **kwargs: Any) -> Any:
    """`to` and its kin come through here, and the plans must not keep the old tensors' memory."""

    def kinds() -> list[Any]:
        return [(t.device, t.dtype) for t in (*module.parameters(), *module.buffers())]

    attributes, before = vars(module), kinds()
    result = type(module)._apply(module, *args, **kwargs)
    if kinds() != before:
        attributes.planners, attributes.last_call = {}, None
        attributes.options.workspaces.clear()
    return result


def _refuse_script(module: nn.Module) -> NoReturn:
    raise TypeError(
        "torch.jit.script cannot take a fused or frozen model; call fusedconv.unfuse on it first"
    )


_HELPERS: dict[str, Any] = {
    "__reduce_ex__": _reduce,
    "__prepare_scriptable__": _refuse_script,
    "_replicate_for_data_parallel": _replicate,
    "_apply": _apply,
}
