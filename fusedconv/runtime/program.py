"""Runs a graph: its first and last steps from Python, and those between as one CUDA graph."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fusedconv.backends.cuda import native
from fusedconv.backends.nodes import Kernel
from fusedconv.graph import operators
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.ops import Call
from fusedconv.graph.values import Value
from fusedconv.runtime import steps
from fusedconv.runtime.steps import Slots
from fusedconv.runtime.workspace import Workspace, new_arena

_FEWEST_STEPS_TO_CAPTURE = 2


@dataclass(slots=True)
class Binding:
    """A program's tensors that are the same on each call."""

    slots: Slots
    cuda_graph: Any = None
    has_run: bool = False
    captured: Slots | None = None  # All that the CUDA graph points to.


def places_in(block: Tensor, offsets: Mapping[Value, int]) -> dict[Value, Tensor]:
    typed = functools.cache(block.view)
    return {
        value: typed(dtype).as_strided(shape, strides, offset // dtype.itemsize)
        for value, offset in offsets.items()
        for shape, strides, dtype, _ in (value.spec,)
    }


def _is_on_one_gpu(graph: Graph, node: Node) -> bool:
    op, device = node.op, graph.device
    # PyTorch passes such a tensor to the kernel as a number.
    takes_numbers = type(op) is Call and (operators.is_pointwise(op) or op.name == "fill_")
    return all(
        value.spec.device == device
        or (takes_numbers and value in graph.literals and not value.spec.shape)
        for value in filter(None, (*node.inputs, *node.results))
    )


class Program:
    """Unless it `is_placed`, each result is a new tensor, and nothing is captured.

    What the graph receives then comes after its inputs, and what it keeps after its outputs.
    """

    def __init__(
        self, graph: Graph, kernels: list[Kernel], is_placed: bool, captures: bool
    ) -> None:
        self.graph, self.kernels, self._device = graph, kernels, graph.device
        self._slot_of = slot_of = steps.number_slots(graph)
        self._outputs = [slot_of[v] for v in (*graph.outputs, *(() if is_placed else graph.kept))]
        fixed = {*graph.weights, *(node.result for node in graph.folds)}
        self._empties = []
        if is_placed:
            # These have no memory to place, and yet a replayed step may read them.
            owned = (v for v in (*graph.received, *graph.producers()) if v not in graph.outputs)
            self._empties = [value for value in owned if not (value.spec.count or value.base)]
            fixed.update(graph.offsets, graph.frame_offsets, self._empties)
        # A view of fixed memory is made once.
        is_fixed_view = []
        for node in graph.nodes:
            is_fixed_view.append(node.is_view and fixed.issuperset(node.inputs))
            fixed.update(filter(None, node.results if is_fixed_view[-1] else ()))
        parts: tuple[list[steps.Step], ...] = [], [], [], []
        start, end = graph.replayed.start, graph.replayed.stop
        allocations = {} if is_placed else steps.allocations(graph, slot_of)
        for i, step in enumerate(steps.steps_of(graph, kernels, slot_of, fixed)):
            part = parts[0 if is_fixed_view[i] else 1 + (i >= start) + (i >= end)]
            part += *allocations.get(i, ()), step
        self._views, self._first, self._middle, self._last = parts
        self.why_uncaptured = self._why_uncaptured(captures)
        scratch = (kernel.scratch_bytes for kernel in kernels[graph.replayed])
        self.pool_bytes = graph.loose_bytes + max(scratch, default=0)

    def _why_uncaptured(self, captures: bool) -> str | None:
        graph = self.graph
        if not native.runs_on(self._device):
            return "our kernels do not run on its device"
        if not captures:
            return "cuda_graphs is False"
        if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
            # No pool would keep its temporaries, so the graph would point to freed memory.
            return "PYTORCH_NO_CUDA_MEMORY_CACHING is set"
        if len(self._middle) < _FEWEST_STEPS_TO_CAPTURE:
            return "it has too few steps to gain by one"
        if not all(_is_on_one_gpu(graph, node) for node in graph.nodes[graph.replayed]):
            return "it uses more than one device"
        return None

    def bind(self, tensors: Mapping[Value, Tensor]) -> Binding:
        """To the weights, and to the places of the values that have one."""
        slots: Slots = [None] * len(self._slot_of)
        for value, tensor in tensors.items():
            slots[self._slot_of[value]] = tensor.detach() if tensor.requires_grad else tensor
        for value in self._empties:
            slots[self._slot_of[value]] = value.spec.empty()
        steps.run(self._views, slots)
        return Binding(slots)

    def run(self, binding: Binding, inputs: list[Tensor], stream: int = 0) -> list[Tensor]:
        """Empties `inputs`, so that each can be freed after its last use."""
        slots = binding.slots.copy()
        slots[1 : 1 + len(inputs)] = inputs
        inputs.clear()
        steps.run(self._first, slots)
        if binding.cuda_graph is None:
            steps.run(self._middle, slots)
        else:
            binding.cuda_graph.replay(stream)
        steps.run(self._last, slots)
        return [slots[slot] for slot in self._outputs]

    def replay(self, binding: Binding, inputs: list[Tensor], workspace: Workspace) -> list[Tensor]:
        """Runs it, and after the second time captures it. Hold the workspace's lock."""
        outputs = self.run(binding, inputs, workspace.stream)
        if binding.cuda_graph is None and binding.has_run and not self.why_uncaptured:
            self._capture(binding, workspace)
        binding.has_run = True
        return outputs

    def _capture(self, binding: Binding, workspace: Workspace) -> None:
        """Follows a run of the steps, so that this thread has all that they load at first use."""
        slots, nodes = binding.slots.copy(), self.graph.nodes[self.graph.replayed]
        uses_cublas = any(
            type(n.op) is Call and n.op.name in operators.MATRIX_PRODUCTS for n in nodes
        )

        def launch() -> None:
            # Many sizes can be cut from this one block, which the pool keeps.
            new_arena(self.pool_bytes, self._device)
            steps.run(self._middle, slots)

        try:
            binding.cuda_graph = workspace.capturer.capture(launch, uses_cublas)
        except RuntimeError as error:
            self.why_uncaptured = f"the capture failed ({str(error).splitlines()[0]})"
        else:
            binding.captured, binding.slots = slots, self._outer_slots(slots)

    def _outer_slots(self, slots: Slots) -> Slots:
        """Without what only a replay uses. Each call copies them, which touches every tensor."""
        outer = (*self._first, *self._last)
        used = {slot for step in outer for slot in (*step.operands, *step.results)}
        used.update(self._outputs)
        return [tensor if slot in used else None for slot, tensor in enumerate(slots)]
