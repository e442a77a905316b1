"""Writes down each operator that a call dispatches, as a graph.

Convolutions are not run, since PyTorch would first plan or time each one. They return zeros, and
what depends on those is a placeholder, right in all but its values. `fill_placeholders` computes
the true values as soon as anything might look at them.
"""

import weakref
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor

from fusedconv import torch_private
from fusedconv.capture import operators
from fusedconv.capture.arguments import check_tensor
from fusedconv.capture.operators import Facts
from fusedconv.capture.purity import CONSTANTS, Obstacle
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import covers
from fusedconv.graph.ops import Call, Copy, Operand
from fusedconv.graph.values import Value, describe

# Takes a graph, its weights and its inputs, and returns its outputs.
Compute = Callable[[Graph, list[Tensor], list[Tensor]], list[Tensor]]


def _mark(argument: Any, tensors: list[Tensor]) -> Any:
    """Moves each tensor in `argument` to `tensors`, and leaves an `Operand` in its place."""
    if type(argument) in (list, tuple):
        return [item if type(item) is int else _mark(item, tensors) for item in argument]
    if isinstance(argument, Tensor):
        tensors.append(argument)
        return Operand(len(tensors) - 1)
    return argument


class Tape:
    """`reachable` has the `id` of each object that the guards cover."""

    def __init__(
        self,
        inputs: list[Tensor],
        reachable: Container[int],
        is_differentiated: bool,
        compute: Compute,
    ) -> None:
        self.graph = Graph([Value(describe(tensor)) for tensor in inputs], [], [], [])
        self.weights: list[Tensor] = []
        self._inputs, self._reachable, self._compute = inputs, reachable, compute
        self._is_differentiated = is_differentiated
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        # For each root that the call made, the last value that covers all of its memory.
        self.latest: dict[Value, Value] = {}
        self._placeholders: dict[Value, tuple[weakref.ref[Any], int]] = {}
        self._defers = True
        self._exact: set[Value] = set()  # Roots that the model itself cast.
        for tensor, value in zip(inputs, self.graph.inputs, strict=True):
            self._values[id(tensor)] = weakref.ref(tensor), value

    def value_of(self, tensor: Tensor) -> Value:
        known = self._values.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        check_tensor(tensor)
        if id(tensor) not in self._reachable:
            raise Obstacle("uses a tensor from an unknown source")
        self._values[id(tensor)] = weakref.ref(tensor), (value := self._add_weight(tensor))
        return value

    def _add_weight(self, tensor: Tensor) -> Value:
        self.weights.append(tensor)
        self.graph.weights.append(Value(describe(tensor)))
        return self.graph.weights[-1]

    def keep_precision(self, tensor: Tensor) -> None:
        self._exact.add(self.value_of(tensor).root)

    def fill_placeholders(self) -> None:
        placeholders, self._placeholders, self._defers = self._placeholders, {}, False
        alive = [
            (self.latest[root], storage, offset)
            for root, (reference, offset) in placeholders.items()
            if (storage := reference()) is not None and root.spec.count
        ]
        if not alive:
            return
        with (
            torch_private.without_function_modes(),
            torch_private.without_dispatch_modes(),
            torch.no_grad(),
        ):
            graph = self.graph.copy([value for value, _, _ in alive])
            results = self._compute(graph, self.weights, self._inputs)
            for (value, storage, offset), result in zip(alive, results, strict=True):
                result.new_empty(0).set_(storage, offset, *value.spec[:2]).copy_(result)

    def _as_call(self, facts: Facts, args: Any, kwargs: Any) -> tuple[Call, list[Tensor]]:
        tensors: list[Tensor] = []
        written: list[int] = []
        marked = []
        for name, argument in (*zip(facts.argument_names, args, strict=False), *kwargs.items()):
            first = len(tensors)
            marked.append(argument if type(argument) in CONSTANTS else _mark(argument, tensors))
            if name in facts.written:
                written += range(first, len(tensors))
        count = 2 if facts.name == "_reshape_alias" else len(args)
        keywords = dict(zip(kwargs, marked[len(args) :], strict=True))
        strides = tuple([tensor.stride() for tensor in tensors])
        arguments = tuple(marked[:count]), keywords
        return Call(facts.target, *arguments, strides, facts.name, False, tuple(written)), tensors

    def _check_gradients(self, facts: Facts, tensors: list[Tensor], values: list[Value]) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            if not tensor.requires_grad or facts.name == "detach":
                continue
            if not torch.is_grad_enabled():
                if self._is_differentiated:
                    raise Obstacle("turns gradients off for a part that has them")
            elif not self._is_differentiated or not (
                value.root in self.latest or value.root in self.graph.inputs
            ):
                raise Obstacle("uses a weight that needs a gradient")

    def run(self, operator: Any, args: Any, kwargs: Any, layer: str | None, casts: bool) -> Any:
        """`casts` says that autocast is in charge. After an obstacle the call is yet to be made."""
        facts = operators.facts_of(operator)
        if facts.name == "lift_fresh":  # A tensor made of Python's numbers.
            source = self._add_weight(args[0].clone())
            self.graph.literals.add(source)
            self._bind(args[0], made := Value(source.spec), False)
            self.graph.nodes.append(Node(Copy(), (source,), (made,)))
            return args[0]
        operators.check(facts, args, kwargs)
        call, tensors = self._as_call(facts, args, kwargs)
        values = [self.value_of(tensor) for tensor in tensors]
        self._check_gradients(facts, tensors, values)
        roots = [value.base or value for value in values]
        for position in (0,) if facts.reshapes_in_place else call.written:
            if roots[position] not in self.latest:
                raise Obstacle("writes to its input, or to a tensor of the model")
        offset = tensors[0].storage_offset() if facts.name == "as_strided" else 0
        if facts.name == "as_strided" and values[0].root not in self.latest and args[3:]:
            raise Obstacle("uses as_strided with an offset on its input")

        unreal = [v for v, root in zip(values, roots, strict=True) if root in self._placeholders]
        # A false index could crash the device.
        is_fragile = facts.checks_values or (
            any(not v.spec.dtype.is_floating_point for v in unreal)
            and not (operator.is_view or torch.Tag.pointwise in operator.tags)
            and facts.name not in ("_to_copy", "cat")
        )
        if unreal and is_fragile:
            self.fill_placeholders()
            unreal = []
        result: Any = None
        if facts.name == "convolution" and self._defers:
            result = operators.empty_convolution(*args)
        is_unreal = bool(unreal) or result is not None
        try:
            result = operator(*args, **kwargs) if result is None else result
        except Exception as error:
            raise Obstacle(f"raises a {type(error).__name__}") from None
        if facts.name == "as_strided":
            geometry = list(result.shape), list(result.stride()), result.storage_offset() - offset
            call = call._replace(target=operators.as_strided, args=(Operand(0), *geometry))
        results = self._results(call, tensors, values, result, is_unreal)
        if not call.written and any(value and value.base for value in results):
            call = call._replace(is_view=True)
        may_narrow = casts and self._exact.isdisjoint(roots)
        layers = () if layer is None else (layer,)
        self.graph.nodes.append(Node(call, tuple(values), results, layers, may_narrow))
        return result

    def _results(
        self, call: Call, tensors: list[Tensor], values: list[Value], result: Any, is_unreal: bool
    ) -> tuple[Value | None, ...]:
        items = result if isinstance(result, tuple | list) else (result,)
        if not call.written and not any(isinstance(item, Tensor) for item in items):
            raise Obstacle(f"uses {call.name}")
        results: list[Value | None] = []
        for item in items:
            if not isinstance(item, Tensor):
                results.append(None)
                continue
            check_tensor(item)
            value = Value(describe(item))
            for position in call.written or range(len(tensors[:1])):
                source, tensor = values[position], tensors[position]
                if torch_private.share_memory(item, tensor):
                    start = (source.offset - tensor.storage_offset()) * source.spec.dtype.itemsize
                    value.base = source.root
                    value.offset = int(item.storage_offset() + start // item.element_size())
            results.append(value)
        for position in call.written if is_unreal else ():
            self._note_placeholder(tensors[position], values[position])
        for item, bound in zip(items, results, strict=True):
            if bound is not None:
                self._bind(item, bound, is_unreal)
                if call.written and covers(bound):
                    self.latest[bound.root] = bound
        return tuple(results)

    def _bind(self, tensor: Tensor, value: Value, is_unreal: bool) -> None:
        self._values[id(tensor)] = weakref.ref(tensor), value
        if value.base is None:
            self.latest[value] = value
            if is_unreal:
                self._note_placeholder(tensor, value)

    def _note_placeholder(self, tensor: Tensor, value: Value) -> None:
        place = weakref.ref(tensor.untyped_storage()), int(tensor.storage_offset()) - value.offset
        self._placeholders.setdefault(value.root, place)
