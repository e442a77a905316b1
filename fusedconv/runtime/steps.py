"""A graph's nodes as steps over a list of tensors, in which each value has a slot."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusedconv.backends.cuda import native
from fusedconv.backends.nodes import Kernel
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.layout import same_order
from fusedconv.graph.values import TensorSpec, Value

Slots = list[Any]


class Step(NamedTuple):
    kernel: Kernel
    operands: tuple[int, ...]
    results: tuple[int, ...]
    # For each result. None for one that has no memory of its own, or that nothing reads.
    specs: tuple[TensorSpec | None, ...]
    spent: tuple[int, ...]  # The slots that no later step reads.


def number_slots(graph: Graph) -> dict[Value | None, int]:
    """Slot 0 stays None, and the inputs come next."""
    results = (value for node in (*graph.folds, *graph.nodes) for value in node.results if value)
    values = None, *graph.inputs, *graph.received, *graph.weights, *results
    return {value: slot for slot, value in enumerate(values)}


def steps_of(
    graph: Graph, kernels: Sequence[Kernel], slot_of: Mapping[Value | None, int], fixed: set[Value]
) -> list[Step]:
    """The `fixed` values are in their slots before the first step, and stay."""
    last = {v: i for i, node in enumerate(graph.nodes) for v in node.results if v}
    spent = defaultdict(list)
    for value, position in (last | graph.last_uses()).items():
        if value not in fixed:
            spent[position].append(slot_of[value])

    def step(position: int, node: Node) -> Step:
        operands, results = (tuple([slot_of[v] for v in vs]) for vs in (node.inputs, node.results))
        specs = tuple([v.spec if v and not v.base else None for v in node.results])
        return Step(kernels[position], operands, results, specs, tuple(spent.get(position, ())))

    return [step(position, node) for position, node in enumerate(graph.nodes)]


def allocations(graph: Graph, slot_of: Mapping[Value | None, int]) -> dict[int, list[Step]]:
    """For a graph without places: what makes each concatenation's memory, before which node."""
    firsts, members = dict[Value, int](), defaultdict(list)
    for position, node in enumerate(graph.nodes):
        for value in filter(graph.slices.__contains__, node.results):
            whole, channel = graph.slices[value]
            firsts.setdefault(whole, position)
            members[whole].append((value, channel))
    found = defaultdict(list)
    for whole, position in firsts.items():
        kernel = Kernel(functools.partial(_slices, whole.spec, members[whole]))
        results = tuple(slot_of[value] for value, _ in members[whole])
        found[position].append(Step(kernel, (), results, (None,) * len(results), ()))
    return found


def _slices(whole: TensorSpec, members: list[tuple[Value, int]], *_: Any) -> list[Tensor]:
    memory = _empty(whole)
    return [memory.as_strided(*value.spec[:2], channel).detach() for value, channel in members]


def _empty(spec: TensorSpec) -> Tensor:
    shape, strides, dtype, device = spec
    return (
        spec.empty() if device.index is None else native.empty(shape, strides, dtype, device.index)
    )


def _as_planned(result: Tensor, spec: TensorSpec) -> Tensor:
    if result.dtype != spec.dtype or not same_order(spec.shape, result.stride(), spec.strides):
        return spec.empty().copy_(result)
    return result.as_strided(spec.shape, spec.strides).detach()


def run(steps: Sequence[Step], slots: Slots) -> None:
    for kernel, operands, results, specs, spent in steps:
        places: Any = [slots[slot] for slot in results]
        if kernel.needs_places:
            places = [
                _empty(s) if p is None and s else p for p, s in zip(places, specs, strict=True)
            ]
        made = kernel.run([slots[slot] for slot in operands], places)
        made = made if isinstance(made, tuple | list) else (made,)
        for slot, spec, place, result in zip(results, specs, places, made, strict=False):
            if place is not None:
                result = place if result is place else place.copy_(result)
            elif spec and (result.stride() != spec.strides or result.dtype != spec.dtype):
                result = _as_planned(result, spec)
            if slot:
                slots[slot] = result
        made = places = place = result = None  # Or a spent tensor would outlive the next step.
        for slot in spent:
            slots[slot] = None
