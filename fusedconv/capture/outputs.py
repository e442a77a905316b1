"""Builds a call's result anew around other tensors."""

import types
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping
from typing import Any

from torch import Tensor

from fusedconv.capture import purity
from fusedconv.capture.purity import full_name
from fusedconv.graph.obstacle import Obstacle

# Takes a call's tensors, and adds each object that it makes, so that parts can be shared.
Step = Callable[[list[Any]], Any]
_BASES = (tuple, list, OrderedDict, dict, types.SimpleNamespace, object)


class Template:
    """`tensor_step` says how to get a tensor. Objects in `kept` outlive the call, and stay."""

    def __init__(
        self,
        result: Any,
        tensor_step: Callable[[Tensor], Step],
        kept: Mapping[int, Any],
        given: Container[int],
    ) -> None:
        self._steps: list[Step] = []
        places: dict[int, int | None] = {}

        def visit(value: Any) -> int:
            if id(value) not in places:
                places[id(value)] = None
                if id(value) in given:
                    raise Obstacle("returns a list or dict that it was given")
                if id(value) in kept or purity.is_inert(type(value)):
                    self._steps.append(lambda _: value)
                elif isinstance(value, Tensor):
                    self._steps.append(tensor_step(value))
                else:
                    self._steps.append(_object_step(value, visit))
                places[id(value)] = len(self._steps)
            place = places[id(value)]
            if place is None:
                raise Obstacle("returns an object that contains itself")
            return place

        visit(result)
        # It refers to itself, and would keep the recorded tensors for the collector.
        visit = None  # type: ignore[assignment]

    def build(self, tensors: list[Tensor]) -> Any:
        made: list[Any] = [tensors]
        for step in self._steps:
            made.append(step(made))
        return made[-1]


def _object_step(value: Any, visit: Callable[[Any], int]) -> Step:
    cls = type(value)
    base: Any = next(base for base in cls.__mro__ if purity.is_native(base))
    has_slots = any(vars(each).get("__slots__") for each in cls.__mro__)
    is_named_result = cls.__module__ == "torch.return_types"
    if not is_named_result and (base not in _BASES or has_slots or hasattr(cls, "__del__")):
        raise Obstacle(f"returns a {full_name(cls)}")
    is_mapping, is_tuple = issubclass(cls, dict), issubclass(cls, tuple)
    keys = [visit(key) for key in base.keys(value)] if is_mapping else []
    contents = base.values(value) if is_mapping else []
    contents = base.__iter__(value) if issubclass(cls, tuple | list) else contents
    items = [visit(item) for item in contents]
    attributes = {name: visit(each) for name, each in getattr(value, "__dict__", {}).items()}

    # Only the base's methods run: the class's own did their work in the recorded call.
    def build(made: list[Any]) -> Any:
        parts = [made[item] for item in items]
        twin = base.__new__(cls, parts) if is_tuple else base.__new__(cls)
        if base is list:
            list.extend(twin, parts)
        for key, part in zip(keys, parts, strict=False):
            base.__setitem__(twin, made[key], part)
        if attributes:
            vars(twin).update({name: made[place] for name, place in attributes.items()})
        return twin

    return build
