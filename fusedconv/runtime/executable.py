"""Runs a graph: its first and last steps from Python, and those between as one CUDA graph."""

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fusedconv import passes, torch_private
from fusedconv.backends.cuda import native
from fusedconv.backends.cuda import nodes as cuda_nodes
from fusedconv.graph import operators
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.ops import Call
from fusedconv.runtime import differentiable, steps
from fusedconv.runtime.steps import Slots
from fusedconv.runtime.weights import (
    FoldedWeights,
    RangeCheck,
    fold_once,
    identity_of_folds,
)
from fusedconv.runtime.workspace import Workspace, Workspaces, new_arena

_FEWEST_STEPS_TO_CAPTURE = 2


class Overflow(Exception):
    """A weight has grown too large for the way in which this executable folds it."""


@dataclass(slots=True)
class _Binding:
    """An executable's tensors in one workspace."""

    folded: FoldedWeights | None
    slots: Slots | None = None  # None on a CPU, where each call has an arena of its own.
    cuda_graph: Any = None
    has_run: bool = False


def _is_on_one_gpu(graph: Graph, node: Node) -> bool:
    op, device = node.op, graph.device
    # PyTorch passes such a tensor to the kernel as a number.
    takes_numbers = type(op) is Call and (operators.is_pointwise(op) or op.name == "fill_")
    return all(
        value.spec.device == device
        or (takes_numbers and value in graph.literals and not value.spec.shape)
        for value in filter(None, (*node.inputs, *node.results))
    )


class Executable:
    def __init__(
        self,
        graph: Graph,
        weights: list[Tensor],
        workspaces: Workspaces,
        range_check: RangeCheck,
        *,
        channels_last: bool,
        captures: bool,
        is_differentiated: bool,
    ) -> None:
        self._workspaces = workspaces
        self._weights = dict(zip(graph.weights, weights, strict=True))
        may_fold = functools.partial(range_check.may_fold, self._weights)
        choose = None if is_differentiated else cuda_nodes.choose_joins
        self.graph = graph = passes.optimise(graph, channels_last, may_fold, choose)
        kernel_for = differentiable.kernel_for if is_differentiated else cuda_nodes.kernel_for
        self.kernels = [kernel_for(node) for node in graph.nodes]
        self._device, self._folds = graph.device, identity_of_folds(graph, self._weights)
        self._is_on_gpu = self._device.type == "cuda"
        self._make_steps()
        self.why_uncaptured = self._why_uncaptured(captures, is_differentiated)

    def _make_steps(self) -> None:
        graph = self.graph
        self._slot_of = slot_of = steps.number_slots(graph)
        self._outputs = [slot_of[value] for value in graph.outputs]
        fixed = {*graph.weights, *graph.offsets, *(node.result for node in graph.folds)}
        # These have no memory to place, and yet a replayed step may read them.
        results = (value for node in graph.nodes for value in node.results if value)
        self._empties = [v for v in results if not (v.spec.count or v.base or v in graph.outputs)]
        self._empties = self._empties if graph.offsets else []
        fixed.update(self._empties)
        # A view of fixed memory is made once.
        is_fixed_view = []
        for node in graph.nodes:
            is_fixed_view.append(node.is_view and fixed.issuperset(node.inputs))
            fixed.update(filter(None, node.results if is_fixed_view[-1] else ()))
        parts: tuple[list[steps.Step], ...] = [], [], [], []
        start, end = graph.replayed.start, graph.replayed.stop
        for i, step in enumerate(steps.steps_of(graph, self.kernels, slot_of, fixed)):
            parts[0 if is_fixed_view[i] else 1 + (i >= start) + (i >= end)].append(step)
        self._views, self._first, self._middle, self._last = parts

    def _why_uncaptured(self, captures: bool, is_differentiated: bool) -> str | None:
        graph, index = self.graph, self._device.index
        if is_differentiated:
            return "its input needs a gradient"
        if not (self._is_on_gpu and native.kernels[index] and native.cudnn[index]):
            return "our kernels do not run on its device"
        if not captures:
            return "cuda_graphs is False"
        if len(self._middle) < _FEWEST_STEPS_TO_CAPTURE:
            return "it has too few steps to gain by one"
        if not all(_is_on_one_gpu(graph, node) for node in graph.nodes[graph.replayed]):
            return "it uses more than one device"
        return None

    def _fixed_slots(self, folded: list[Tensor], arena: Tensor) -> Slots:
        graph, slot_of = self.graph, self._slot_of
        slots: Slots = [None] * len(slot_of)
        for value, weight in self._weights.items():
            slots[slot_of[value]] = weight.detach() if weight.requires_grad else weight
        for node, result in zip(graph.folds, folded, strict=True):
            slots[slot_of[node.result]] = result
        typed = functools.cache(arena.view)
        for value, offset in graph.offsets.items():
            shape, strides, dtype, _ = value.spec
            slots[slot_of[value]] = typed(dtype).as_strided(
                shape, strides, offset // dtype.itemsize
            )
        for value in self._empties:
            slots[slot_of[value]] = value.spec.empty()
        steps.run(self._views, slots)
        return slots

    def _bind(self, workspace: Workspace) -> _Binding:
        binding = _Binding(workspace.folded.get(self._folds))
        if binding.folded is None and self._folds:
            binding.folded = FoldedWeights(self.graph, self._weights)
            workspace.folded[self._folds] = binding.folded
        if self._is_on_gpu:
            folded = binding.folded.results if binding.folded else []
            binding.slots = self._fixed_slots(folded, workspace.arena(self.graph.arena_bytes))
        workspace.bindings[self] = binding
        return binding

    def _run_steps(self, slots: Slots, inputs: list[Tensor], cuda_graph: Any, stream: int) -> Any:
        slots[1 : 1 + len(inputs)] = inputs
        steps.run(self._first, slots)
        if cuda_graph is None:
            steps.run(self._middle, slots)
        else:
            cuda_graph.replay(stream)
        steps.run(self._last, slots)
        return [slots[slot] for slot in self._outputs]

    def _run_in_new_arena(self, folded: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        slots = self._fixed_slots(folded, new_arena(self.graph.arena_bytes, self._device))
        return self._run_steps(slots, inputs, None, 0)

    def _run_in_callers_capture(self, inputs: list[Tensor]) -> list[Tensor]:
        folded = self._workspaces.find_folded(self._folds)
        for kept in (folded, *self._weights.values()):
            self._workspaces.captured[id(kept)] = kept
        if folded is None:
            return self._run_in_new_arena(fold_once(self.graph, self._weights), inputs)
        folded.update(is_captured=True)
        return self._run_in_new_arena(folded.results, inputs)

    def _capture(self, workspace: Workspace, binding: _Binding) -> None:
        """Follows a run of the steps, so that this thread has all that they load at first use."""
        assert binding.slots is not None
        slots, nodes = binding.slots.copy(), self.graph.nodes[self.graph.replayed]
        uses_cublas = any(
            type(n.op) is Call and n.op.name in operators.MATRIX_PRODUCTS for n in nodes
        )

        def launch() -> None:
            # Many sizes can be cut from this one block, which the pool keeps.
            new_arena(self.graph.loose_bytes, self._device)
            steps.run(self._middle, slots)

        try:
            binding.cuda_graph = workspace.capturer.capture(launch, uses_cublas)
            binding.slots = slots
        except RuntimeError as error:
            self.why_uncaptured = f"the capture failed ({str(error).splitlines()[0]})"

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        with torch_private.without_autocast():
            if not self._is_on_gpu:
                return self._run_on(0, inputs)
            if torch_private.is_capturing():
                return self._run_in_callers_capture(inputs)
            return self._run_on(native.current_stream(self._device.index), inputs)

    def _run_on(self, stream: int, inputs: list[Tensor]) -> list[Tensor]:
        workspace = self._workspaces.get(self._device, stream)
        with workspace.lock:
            binding = workspace.bindings.get(self) or self._bind(workspace)
            if folded := binding.folded:
                folded.update(is_captured=False)
                if folded.folder.has_overflowed:
                    workspace.folded.pop(self._folds, None)
                    raise Overflow
            if binding.slots is not None:
                outputs = self._run_steps(binding.slots.copy(), inputs, binding.cuda_graph, stream)
                if binding.cuda_graph is None and binding.has_run and not self.why_uncaptured:
                    self._capture(workspace, binding)
                binding.has_run = True
                return outputs
        return self._run_in_new_arena(folded.results if folded else [], inputs)
