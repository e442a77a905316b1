"""A plan without gradients: its program, bound to the arena and folded weights of each stream."""

import functools
from typing import NamedTuple

from torch import Tensor

from fusedconv import passes, torch_private
from fusedconv.backends.cuda import foresight
from fusedconv.backends.cuda import nodes as cuda_nodes
from fusedconv.graph.graph import Graph
from fusedconv.runtime.program import Binding, Program, places_in
from fusedconv.runtime.weights import FoldedWeights, RangeCheck, fold_once, identity_of_folds
from fusedconv.runtime.workspace import Options, Workspace, new_arena


class Overflow(Exception):
    """A weight has grown too large for the way in which this plan folds it."""


_BACKEND = passes.Backend(
    cuda_nodes.choose_joins,
    cuda_nodes.is_faster,
    functools.partial(cuda_nodes.choose_parts, True),
    functools.partial(cuda_nodes.moments_of, True),
    lambda *shown: foresight.start_compiling(True, *shown),
)


class _Bound(NamedTuple):
    folded: FoldedWeights | None
    binding: Binding | None  # None on a CPU, where each call has an arena of its own.


class Inference:
    def __init__(
        self, graph: Graph, weights: list[Tensor], options: Options, range_check: RangeCheck
    ) -> None:
        self._workspaces = options.workspaces
        self._weights = dict(zip(graph.weights, weights, strict=True))
        may_fold = functools.partial(range_check.may_fold, self._weights)
        self.graph = graph = passes.for_inference(
            graph, options.channels_last, may_fold, functools.partial(may_fold, gain=4), _BACKEND
        )
        kernels = [cuda_nodes.kernel_for(node, tune=True) for node in graph.nodes]
        self._program = Program(graph, kernels, is_placed=True, captures=options.captures)
        self.programs = [self._program]
        self._device, self._folds = graph.device, identity_of_folds(graph, self._weights)

    def _binding(self, folded: list[Tensor], arena: Tensor) -> Binding:
        results = dict(zip((node.result for node in self.graph.folds), folded, strict=True))
        return self._program.bind(self._weights | results | places_in(arena, self.graph.offsets))

    def _bind(self, workspace: Workspace) -> _Bound:
        folded, binding = workspace.folded.get(self._folds), None
        if folded is None and self._folds:
            folded = workspace.folded[self._folds] = FoldedWeights(self.graph, self._weights)
        if self._device.type == "cuda":
            arena = workspace.arena(self.graph.arena_bytes)
            binding = self._binding(folded.results if folded else [], arena)
        return workspace.bindings.setdefault(self, _Bound(folded, binding))

    def _run_in_new_arena(self, folded: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        arena = new_arena(self.graph.arena_bytes, self._device)
        return self._program.run(self._binding(folded, arena), inputs)

    def _run_in_callers_capture(self, inputs: list[Tensor]) -> list[Tensor]:
        folded = self._workspaces.find_folded(self._folds)
        for kept in (folded, *self._weights.values()):
            self._workspaces.captured[id(kept)] = kept
        if folded is None:
            return self._run_in_new_arena(fold_once(self.graph, self._weights), inputs)
        folded.update(is_captured=True)
        return self._run_in_new_arena(folded.results, inputs)

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        inputs = [x.detach() if x.requires_grad else x for x in inputs]
        with torch_private.without_autocast():
            if torch_private.is_capturing(self._device):
                return self._run_in_callers_capture(inputs)
            workspace = self._workspaces.current(self._device)
            with workspace.lock:
                folded, binding = workspace.bindings.get(self) or self._bind(workspace)
                if folded:
                    folded.update(is_captured=False)
                    if folded.folder.has_overflowed:
                        workspace.folded.pop(self._folds, None)
                        raise Overflow
                if binding:
                    return self._program.replay(binding, inputs, workspace)
            return self._run_in_new_arena(folded.results if folded else [], inputs)
