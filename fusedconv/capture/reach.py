"""Finds all the state that the lines that ran could have read, and takes a snapshot of it.

Python code gets at an object only through a name: a global, a closure, a default or an attribute.
So this follows the attributes that some line has named, and containers in full. It stops with an
`Obstacle` at anything that it cannot see into, before the line that names it runs.
"""

import collections
import functools
import gc
import types
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from fusedconv.capture import purity
from fusedconv.capture.purity import CONSTANTS, full_name
from fusedconv.capture.snapshot import ABSENT, Snapshot
from fusedconv.graph.obstacle import Obstacle

_MOST_OBJECTS = 100_000
_NATIVE_METHODS = (types.BuiltinFunctionType, types.MethodWrapperType)
_UNBOUND_NATIVE_METHODS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
# The fields of native classes that lead to other objects.
_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
    collections.defaultdict: ("default_factory",),
    slice: ("start", "stop", "step"),
}


class Reach:
    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self.objects: dict[int, Any] = {}  # By `id`.
        self.names: set[str] = set()
        self.follows_all = False  # Some line computes an attribute's name.
        self.lines: set[Any] = set()  # Those that the watcher has reported.
        self._unnamed: dict[str, list[dict[str, Any]]] = {}  # The namespaces that have each name.
        self._functions: dict[int, list[types.FunctionType]] = {}  # By their code, until it runs.
        self._ran: dict[int, types.CodeType] = {}
        self._inert: dict[type, bool] = {}
        self._python_module: types.ModuleType | None = None
        self._pending: list[Any] = []

    def copy(self) -> "Reach":
        """For a later recording to start from, while the snapshot still holds."""
        twin = Reach()
        twin.snapshot, twin.objects = self.snapshot.copy(), self.objects.copy()
        twin.names, twin.lines, twin._ran = self.names.copy(), self.lines.copy(), self._ran.copy()
        twin.follows_all, twin._python_module = self.follows_all, self._python_module
        twin._unnamed = {name: tables.copy() for name, tables in self._unnamed.items()}
        twin._functions = {code: found.copy() for code, found in self._functions.items()}
        return twin

    def add(self, *objects: Any) -> None:
        pending = self._pending
        pending += objects
        while pending:
            value = pending.pop()
            if type(value) not in CONSTANTS and id(value) not in self.objects:
                self.objects[id(value)] = value
                self._open(value)
                if len(self.objects) + len(pending) > _MOST_OBJECTS:
                    raise Obstacle(f"can reach more than {_MOST_OBJECTS} objects")
        if self.follows_all and self._python_module:
            raise Obstacle(f"may look up anything in the module {self._python_module.__name__}")

    def add_names(self, names: Iterable[str]) -> None:
        for name in names:
            self.names.add(name)
            for table in self._unnamed.pop(name, ()):
                self._pending.append(self.snapshot.entry(table, name))
        self.add()

    def add_all_names(self) -> None:
        self.follows_all = True
        self.add_names(list(self._unnamed))

    def add_global(self, frame: types.FrameType, name: str, *attributes: str) -> None:
        value = self.snapshot.entry(frame.f_globals, name)
        if value is ABSENT:
            value = self.snapshot.entry(frame.f_builtins, name)
        # Of a Python module, only what this very line takes from it.
        while attributes and issubclass(type(value), types.ModuleType):
            member = self.snapshot.entry(vars(value), attributes[0])
            if member is ABSENT:
                break
            value, attributes = member, attributes[1:]
        self.add(value)
        self.add_names(attributes)

    def add_code(self, code: types.CodeType) -> None:
        """A function's defaults and closure count only once it runs."""
        if id(code) not in self._ran:
            self._ran[id(code)] = code
            for function in self._functions.pop(id(code), ()):
                self._open_running(function)
            self.add()

    def add_signature(self, function: Any) -> None:
        """What `inspect.signature` reads."""
        function = function.__func__ if type(function) is types.MethodType else function
        if type(function) is not types.FunctionType or vars(function):
            raise Obstacle("asks for the signature of something other than a plain function")
        self._open_running(function)
        self.add(function, self.snapshot.attribute(function, "__annotations__"))

    def _open_running(self, function: types.FunctionType) -> None:
        read = self.snapshot.attribute
        self._pending += read(function, "__defaults__"), read(function, "__kwdefaults__")
        self._pending += [read(cell, "cell_contents") for cell in function.__closure__ or ()]
        read(function, "__code__")

    def _open_namespace(self, table: dict[str, Any], is_class: bool = False) -> None:
        names, unnamed = self.names, self._unnamed
        for key in self.snapshot.keys(table):
            # Python calls a class's special methods without naming them.
            is_special = is_class and key[:2] == "__" and callable(table.get(key))
            if key in names or is_special or self.follows_all:
                self._pending.append(self.snapshot.entry(table, key))
            elif key in unnamed:
                unnamed[key].append(table)
            else:
                unnamed[key] = [table]

    def _open_class(self, cls: type) -> None:
        if purity.is_native(cls):
            if not purity.is_pure_class(cls):
                raise Obstacle(f"uses {full_name(cls)}, which is native code")
        elif cls.__module__ != "typing":
            self._pending += type(cls), *self.snapshot.attribute(cls, "__mro__")
            self._open_namespace(gc.get_referents(vars(cls))[0], is_class=True)

    def _open_native_function(self, function: Any) -> None:
        if id(function) in purity.NAME_LOOKUPS:
            self.add_all_names()
        elif not purity.is_pure_function(function):
            owner = function.__self__
            if owner is None or issubclass(type(owner), types.ModuleType):
                raise Obstacle(f"calls {full_name(function)}")
            self._pending.append(owner)

    def _open(self, value: Any) -> None:
        cls, pending = type(value), self._pending
        if cls is dict or cls is collections.OrderedDict:
            self._open_dict(value)
        elif cls is tuple:
            pending += value
        elif cls is types.FunctionType:
            if id(value.__code__) in self._ran:
                self._open_running(value)
            else:
                self._functions.setdefault(id(value.__code__), []).append(value)
            self._open_namespace(vars(value))
        elif issubclass(cls, type):
            self._open_class(value)
        elif cls in _NATIVE_METHODS:
            self._open_native_function(value)
        elif cls in _UNBOUND_NATIVE_METHODS:
            pending.append(value.__objclass__)
        elif cls is weakref.ref:
            pending.append(value())
        elif cls is types.MappingProxyType:
            pending += gc.get_referents(value)
        elif cls in (types.MethodType, slice):
            pending += [getattr(value, name) for name in _FIELDS[cls]]
        elif not self._is_inert(cls):
            self._open_instance(value, cls)

    def _is_inert(self, cls: type) -> bool:
        """Raises for a class with instances that are neither inert nor transparent."""
        if cls not in self._inert:
            self._inert[cls] = purity.is_inert(cls)
            for base in () if self._inert[cls] else cls.__mro__:
                is_known = base in purity.TRANSPARENT_CLASSES or base.__module__ == "typing"
                if not is_known and purity.is_native(base):
                    raise Obstacle(f"uses a {full_name(cls)}, whose state cannot be watched")
        return self._inert[cls]

    def _open_dict(self, table: dict[Any, Any]) -> None:
        for key in self.snapshot.keys(table):
            self._pending += key, self.snapshot.entry(table, key)
        if dict.__len__(table) > 1 and isinstance(table, collections.OrderedDict):
            self.snapshot.items(collections.OrderedDict.keys(table))

    def _open_instance(self, value: Any, cls: type) -> None:
        pending, read = self._pending, self.snapshot.attribute
        pending.append(cls)
        if issubclass(cls, torch.Tensor):
            # The recorder guards the rest of a tensor, if the call touches it.
            self._open_namespace(vars(value))
            return
        read(value, "__class__")
        if (table := read(value, "__dict__")) is not ABSENT:
            self._open_namespace(table)
        for base in cls.__mro__:
            if base is dict:
                self._open_dict(value)
            elif base in (list, set, collections.deque, tuple, frozenset):
                if cls.__iter__ is not base.__iter__:  # type: ignore[attr-defined]
                    raise Obstacle(f"uses a {full_name(cls)}, whose items cannot be watched")
                pending += self.snapshot.items(value)
            elif base is types.ModuleType:
                self._python_module = value
            elif base in _FIELDS:
                pending += [read(value, name) for name in _FIELDS[base]]
            elif "__slots__" in vars(base):
                slots = [k for k, v in vars(base).items() if type(v) is types.MemberDescriptorType]
                pending += [read(value, name) for name in slots]
