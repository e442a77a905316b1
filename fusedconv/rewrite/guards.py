"""Records what a trace took for granted, and checks it cheaply on every call."""

import copy
import functools
from collections.abc import Iterator
from itertools import repeat
from operator import is_
from typing import Any

from torch import Tensor, nn

from fusedconv.rewrite.values import is_constant, is_plain_container
from fusedconv.runtime import methods
from fusedconv.torch_private import HOOK_TABLES


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [getattr(module, name) for name in HOOK_TABLES]


def has_our_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    function = forward.func if isinstance(forward, functools.partial) else None
    return getattr(function, "__module__", None) == "fusedconv.rewrite.runtime"


def has_foreign_forward(module: nn.Module) -> bool:
    if methods.is_planned(vars(module).get("forward")):
        return methods.OWN_FORWARD in vars(module)
    return "forward" in vars(module) and not has_our_forward(module)


class Guards:
    """The checks are kept as flat lists, so that each kind takes one loop in C."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, str]] = set()
        self._modules: list[nn.Module] = []
        self._types: list[type] = []
        self._empty_hooks: list[dict[int, Any]] = []
        self._filled_hooks: list[dict[int, Any]] = []
        self._tables: list[Any] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._tensor_tables: list[Any] = []
        self._tensor_keys: list[str] = []

    def _is_new(self, owner: object, name: str) -> bool:
        count = len(self._seen)
        self._seen.add((id(owner), name))
        return len(self._seen) > count

    def entry(self, table: dict[str, Any], key: str) -> Any:
        """Returns `table.get(key)`, which must stay the same object."""
        value = table.get(key)
        if self._is_new(table, key):
            self._tables.append(table)
            self._keys.append(key)
            self._values.append(value)
        return value

    def attribute(self, module: nn.Module, name: str) -> Any:
        value = self.entry(vars(module), name)
        if is_plain_container(value):
            self.contents(value)
        return value

    def contents(self, container: Any) -> None:
        if self._is_new(container, "<contents>"):
            self._containers.append(container)
            self._copies.append(copy.copy(container))

    def class_and_hooks(self, module: nn.Module) -> None:
        if self._is_new(module, "<call>"):
            self._modules.append(module)
            self._types.append(type(module))
            for table in hook_tables(module):
                (self._filled_hooks if table else self._empty_hooks).append(table)

    def call(self, module: nn.Module) -> bool:
        """Returns whether calling `module` does nothing but run its class's forward."""
        self.class_and_hooks(module)
        self.entry(vars(module), "forward")
        return not (
            any(hook_tables(module))
            or has_foreign_forward(module)
            or type(module).__call__ is not nn.Module.__call__
        )

    def tree(self, module: nn.Module) -> Iterator[nn.Module]:
        """Yields `module` and all below it, which must stay the same modules."""
        for member in module.modules():
            self.contents(member._modules)
            yield member

    def tensor(self, module: nn.Module, name: str) -> Any:
        """Returns a parameter or buffer, which must stay present or absent."""
        table: Any = module._buffers if name in module._buffers else module._parameters
        if table.get(name) is None:
            return self.entry(table, name)
        if self._is_new(table, f"<tensor {name}>"):
            self._tensor_tables.append(table)
            self._tensor_keys.append(name)
        return table[name]

    def state(self, module: nn.Module) -> None:
        """Guards every plain attribute, parameter and buffer of one module."""
        for name, value in vars(module).items():
            is_data = is_constant(value) or is_plain_container(value) or isinstance(value, Tensor)
            if is_data and "_hook" not in name and name not in ("_parameters", "_buffers"):
                self.attribute(module, name)
        for name in (*module._parameters, *module._buffers):
            self.tensor(module, name)

    def hold_when_traced(self) -> bool:
        """The checks of `hold` as plain Python, which makes them torch.compile's guards too."""
        for table, key, value in zip(self._tables, self._keys, self._values, strict=True):
            found = table.get(key)
            if isinstance(value, nn.Module):
                is_same = found is value
            elif is_constant(value):
                is_same = is_constant(found) and found == value
            else:
                is_same = type(found) is type(value)
            if not is_same:
                return False
        for table, key in zip(self._tensor_tables, self._tensor_keys, strict=True):
            if table.get(key) is None:
                return False
        for container, twin in zip(self._containers, self._copies, strict=True):
            is_tree = isinstance(twin, dict) and any(
                isinstance(v, nn.Module) for v in twin.values()
            )
            if list(container) != list(twin) or not (
                all(container[key] is twin[key] for key in twin) if is_tree else container == twin
            ):
                return False
        return all(len(table) == 0 for table in self._empty_hooks) and all(
            type(m) is cls for m, cls in zip(self._modules, self._types, strict=True)
        )

    def hold(self) -> bool:
        tensors = map(dict.get, self._tensor_tables, self._tensor_keys)
        try:
            return (
                not any(self._empty_hooks)
                and all(self._filled_hooks)
                and list(map(type, self._modules)) == self._types
                and all(map(is_, map(dict.get, self._tables, self._keys), self._values))
                and self._containers == self._copies
                and not any(map(is_, tensors, repeat(None)))
            )
        except (TypeError, RuntimeError):  # A constant became a tensor.
            return False
