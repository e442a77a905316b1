"""Writes down each operator that a call dispatches, as a graph.

Convolutions are not run, since PyTorch would first plan or time each one. They return zeros, and
what depends on those is a placeholder, right in all but its values. `fill_placeholders` computes
the true values as soon as anything might look at them. Random draws and updates of running
statistics are put off in the same way, so that the plan or that computation makes them, once.
"""

import weakref
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdRef

from fusedconv import torch_private
from fusedconv.capture import operators
from fusedconv.capture.arguments import check_tensor
from fusedconv.capture.operators import Facts
from fusedconv.capture.purity import CONSTANTS
from fusedconv.capture.saved import SavedTensors
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import covers
from fusedconv.graph.obstacle import Obstacle
from fusedconv.graph.operators import as_strided, call_of
from fusedconv.graph.ops import Call, Copy, Draw, Operand
from fusedconv.graph.values import Value, describe

aten = torch.ops.aten
_WIDEST_VECTOR = 16  # In elements, that PyTorch's dropout reads at once.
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

    def __init__(self, inputs: list[Tensor], reachable: Container[int], compute: Compute) -> None:
        self.graph = Graph([Value(describe(tensor)) for tensor in inputs], [], [], [])
        self.weights: list[Tensor] = []
        self._inputs, self._reachable, self._compute = inputs, reachable, compute
        self._allows_gradients = torch.is_grad_enabled()
        self.caller_has_gradients = self._allows_gradients  # As the latest function was called.
        self.saved = SavedTensors(self._placeholder_in)
        self._has_gradient: dict[Value, bool] = {}  # For each weight that has been read.
        self._has_effects = False
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        # For each root that the call made, the last value that covers all of its memory.
        self.latest: dict[Value, Value] = {}
        self._placeholders: dict[Value, tuple[weakref.ref[Any], int]] = {}
        self._roots: dict[int, Value] = {}  # The placeholders, by the `id` of their storage.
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
        has_effects, self._has_effects = self._has_effects, False
        storages = {root: reference() for root, (reference, _) in placeholders.items()}
        roots = [
            root
            for root, storage in storages.items()
            if (storage is not None or self.saved.has(root)) and root.spec.count
        ]
        if not roots and not has_effects:
            return
        with torch_private.unrecorded(), torch.no_grad():
            graph = self.graph.copy([self.latest[root] for root in roots])
            results = self._compute(graph, self.weights, self._inputs)
            for root, result in zip(roots, results, strict=True):
                storage, offset = storages[root], placeholders[root][1]
                if storage is None and result.storage_offset() == offset:
                    storage = result.untyped_storage()
                else:
                    storage = result.new_empty(0).untyped_storage() if storage is None else storage
                    place = result.new_empty(0).set_(storage, offset, result.shape, result.stride())
                    place.copy_(result)
                self.saved.fill(root, storage)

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

    def _read(self, call: Call, tensors: list[Tensor], values: list[Value]) -> None:
        """Notes which values have a gradient, and detaches those whose gradient stops here."""
        # Our own operators get here from within a Function, which has turned gradients off.
        is_ours = call.target.namespace == "fusedconv"
        is_tracked = self.caller_has_gradients if is_ours else torch.is_grad_enabled()
        for position, (tensor, value) in enumerate(zip(tensors, values, strict=True)):
            root, has_gradient = value.root, is_tracked and tensor.requires_grad
            if has_gradient and not self._allows_gradients:
                raise Obstacle("turns gradients on")
            if root in self.graph.state:
                raise Obstacle("reads a tensor that it also updates")
            is_weight = root not in self.latest and root not in self.graph.inputs
            if is_weight and value is root:
                if self._has_gradient.setdefault(root, has_gradient) != has_gradient:
                    raise Obstacle("uses a weight both with and without its gradient")
            elif tensor.requires_grad and self._allows_gradients and not is_tracked:
                if position in call.written:
                    raise Obstacle("writes to a tensor behind the back of its gradient")
                if not is_weight or self._has_gradient[root]:
                    values[position] = Value(value.spec, root, value.offset)
                    detach = call_of(aten.detach.default, (value,), is_view=True)
                    self.graph.nodes.append(Node(detach, (value,), (values[position],)))
            if has_gradient and value is root and root not in self.latest:
                self.graph.differentiated.add(root)

    def _update(self, tensor: Tensor) -> Value:
        value = self.value_of(tensor)
        is_weight = not (value.base or value in self.latest or value in self.graph.inputs)
        if not is_weight or tensor.requires_grad:
            raise Obstacle("writes to its input, or to a tensor of the model")
        if value in self._has_gradient:
            raise Obstacle("reads a tensor that it also updates")
        self.graph.state.add(value)
        return value

    def _check_offset_into(self, root: Value) -> None:
        if root not in self.latest:
            raise Obstacle("uses as_strided with an offset on its input")

    def _add_effect(self, op: Any, inputs: Any, results: Any, layers: tuple[str, ...]) -> None:
        self._has_effects = True
        self.graph.nodes.append(Node(op, inputs, results, layers, has_effect=True))

    def _draw(self, op: Draw, tensor: Tensor, layers: tuple[str, ...]) -> Value:
        self._bind(tensor, value := Value(describe(tensor)), True)
        self._add_effect(op, (), (value,), layers)
        return value

    def _run_random(self, operator: Any, args: Any, kwargs: Any, layers: tuple[str, ...]) -> Any:
        """None for a draw that cannot be made before everything else."""
        if operator in operators.RANDOM_FACTORIES:
            factory, method = operators.RANDOM_FACTORIES[operator]
            result = factory(*args, **kwargs)
            check_tensor(result)
            self._draw(Draw(method, ()), result, layers)
            return result
        nodes = self.graph.nodes
        if operator in operators.RANDOM_FILLS and not kwargs and nodes:
            last = nodes[-1]
            is_empty = type(last.op) is Call and "empty" in last.op.name
            if is_empty and last.results == (self.value_of(args[0]),):
                self._draw(Draw(operator.overloadpacket.__name__, args[1:]), args[0], layers)
                return args[0]
        if operator is aten.native_dropout.default and args[2] and 0 < args[1] < 1:
            x, rate, _ = args
            mask = torch.zeros_like(x, dtype=torch.bool)
            misalignment = int(x.storage_offset()) % _WIDEST_VECTOR
            self._draw(Draw("dropout", (rate,), describe(x), misalignment), mask, layers)
            masking, layer = aten.native_dropout_backward.default, layers[0] if layers else None
            return self.run(masking, (x, mask, 1 / (1 - rate)), {}, layer, False), mask
        return None

    def run(self, operator: Any, args: Any, kwargs: Any, layer: str | None, casts: bool) -> Any:
        """`casts` says that autocast is in charge. After an obstacle the call is yet to be made."""
        facts, layers = operators.facts_of(operator), () if layer is None else (layer,)
        if facts.name == "lift_fresh":  # A tensor made of Python's numbers.
            source = self._add_weight(args[0].clone())
            self.graph.literals.add(source)
            self._bind(args[0], made := Value(source.spec), False)
            self.graph.nodes.append(Node(Copy(), (source,), (made,)))
            return args[0]
        if (
            facts.is_random
            and (drawn := self._run_random(operator, args, kwargs, layers)) is not None
        ):
            return drawn
        operators.check(facts, args, kwargs)
        call, tensors = self._as_call(facts, args, kwargs)
        values = [self.value_of(tensor) for tensor in tensors]
        if facts.name == "add_" and len(values) == 1 and values[0].root not in self.latest:
            if tensors[0].dtype != torch.int64 or type(args[1]) is not int:
                raise Obstacle("writes to its input, or to a tensor of the model")
            self._add_effect(call, (self._update(tensors[0]),), (), layers)  # A counter.
            return tensors[0]
        if statistics := operators.updated_statistics(facts, args, kwargs):
            return self._run_updating(operator, call, tensors, statistics, layers)
        self._read(call, tensors, values)
        roots = [value.base or value for value in values]
        for position in (0,) if facts.reshapes_in_place else call.written:
            if roots[position] not in self.latest:
                raise Obstacle("writes to its input, or to a tensor of the model")
        offset = tensors[0].storage_offset() if facts.name == "as_strided" else 0
        if facts.name == "as_strided" and args[3:]:
            self._check_offset_into(values[0].root)

        unreal = [v for v, root in zip(values, roots, strict=True) if root in self._placeholders]
        # A false index could crash the device.
        is_fragile = facts.checks_values or (
            any(not v.spec.dtype.is_floating_point for v in unreal)
            and not (operator.is_view or torch.Tag.pointwise in operator.tags)
            and facts.name not in ("_to_copy", "cat")
        )
        if unreal and is_fragile:
            if self._has_effects:
                raise Obstacle("indexes by a computed tensor after a draw or an update")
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
            call = call._replace(target=as_strided, args=(Operand(0), *geometry))
        results = self._results(call, tensors, values, result, is_unreal)
        if not call.written and any(value and value.base for value in results):
            call = call._replace(is_view=True)
        may_narrow = casts and self._exact.isdisjoint(roots)
        self.graph.nodes.append(Node(call, tuple(values), results, layers, may_narrow))
        return result

    def _run_updating(
        self, operator: Any, call: Call, tensors: list[Tensor], statistics: Any, layers: Any
    ) -> Any:
        """A batch norm in training, which for now updates copies."""
        updated = {id(tensor): self._update(tensor) for tensor in statistics}
        others = [tensor for tensor in tensors if id(tensor) not in updated]
        read = [self.value_of(tensor) for tensor in others]
        self._read(call._replace(written=()), others, read)
        remaining = iter(read)
        values = [updated.get(id(tensor)) or next(remaining) for tensor in tensors]
        args, kwargs = call.bind([t.clone() if id(t) in updated else t for t in tensors])
        try:
            result = operator(*args, **kwargs)
        except Exception as error:
            raise Obstacle(f"raises a {type(error).__name__}") from None
        is_unreal = any(value.root in self._placeholders for value in values)
        results = self._results(call._replace(written=()), tensors, values, result, is_unreal)
        self._add_effect(call, tuple(values), results, layers)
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
        # In older PyTorch, what a plain weak reference returns may not own its memory.
        place = WeakIdRef(tensor.untyped_storage()), int(tensor.storage_offset()) - value.offset
        self._placeholders.setdefault(value.root, place)
        self._roots[id(tensor.untyped_storage())] = value.root

    def _placeholder_in(self, tensor: Tensor) -> Value | None:
        storage = tensor.untyped_storage()
        root = self._roots.get(id(storage))
        is_it = root in self._placeholders and self._placeholders[root][0]() is storage
        return root if is_it and tensor.numel() else None
