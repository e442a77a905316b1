"""A plan with gradients: its forward program, and a backward one for each segment.

A call usually runs in a frame, where the programs are replayed and the backward ones overwrite
what they no longer need. Where that cannot be, the same kernels run on ordinary tensors.
"""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedconv import torch_private
from fusedconv.backends import differentiable
from fusedconv.backends.cuda import foresight
from fusedconv.backends.cuda import nodes as cuda_nodes
from fusedconv.capture.derivative import record_derivative
from fusedconv.capture.tensors import watch
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.ops import Call
from fusedconv.graph.values import Value, describe
from fusedconv.passes.arena import place
from fusedconv.passes.training import Backend, Backward, TrainingGraphs
from fusedconv.runtime import segments
from fusedconv.runtime.frames import Frame, Frames
from fusedconv.runtime.program import Program, places_in
from fusedconv.runtime.weights import RangeCheck
from fusedconv.runtime.workspace import Options

_FEWEST_CONVOLUTIONS_TO_REPLAY = 2  # Fewer do not repay the copies into a frame and out of it.


def _record_derivative(node: Node, needs: Sequence[bool], gradients: Sequence[Any]) -> Any:
    operands, incoming = ([v and v.spec for v in vs] for vs in (node.inputs, gradients))
    return record_derivative(functools.partial(differentiable.run, node), operands, needs, incoming)


_BACKEND = Backend(
    _record_derivative,
    functools.partial(cuda_nodes.choose_parts, False),
    functools.partial(cuda_nodes.moments_of, False),
    cuda_nodes.mirrors_weight,
    lambda *shown: foresight.start_compiling(False, *shown),
)


class Stage:
    """One graph of a step, in both the ways that it can run."""

    def __init__(self, graph: Graph, weights: Mapping[Value, Tensor], captures: bool) -> None:
        self.graph, self._captures = graph, captures
        self._weights = {value: weights[value] for value in graph.weights}
        foresight.start_compiling(False, graph)
        self._kernels = [cuda_nodes.kernel_for(node, tune=False) for node in graph.nodes]

    @functools.cached_property
    def placed(self) -> Program:
        return Program(self.graph, self._kernels, is_placed=True, captures=self._captures)

    @functools.cached_property
    def loose(self) -> Program:
        return Program(self.graph, self._kernels, is_placed=False, captures=self._captures)

    def _checked_weights(self) -> dict[Value, Tensor]:
        if any(describe(tensor) != value.spec for value, tensor in self._weights.items()):
            raise RuntimeError(
                "a weight changed its shape, dtype or device before the backward pass"
            )
        return self._weights

    def run_loose(self, inputs: list[Tensor]) -> list[Tensor]:
        return self.loose.run(self.loose.bind(self._checked_weights()), inputs)

    def run_in(self, frame: Frame, inputs: list[Tensor]) -> list[Tensor]:
        graph, workspace = self.graph, frame.workspace
        with workspace.lock:
            arena = workspace.arena(graph.arena_bytes)
            bindings = workspace.bindings.setdefault(frame, weakref.WeakKeyDictionary())
            binding, weights = bindings.get(self, (None, None))
            if binding is None or not weights.are_in_place():
                places = places_in(arena, graph.offsets) | places_in(
                    frame.memory, graph.frame_offsets
                )
                binding = self.placed.bind(self._checked_weights() | places)
                bindings[self] = binding, watch(list(self._weights.values()))
            return self.placed.replay(binding, inputs, workspace)


class BackwardStage(Stage):
    def __init__(self, backward: Backward, weights: Mapping[Value, Tensor], captures: bool) -> None:
        super().__init__(backward.finish(), weights, captures)
        self.returned, self.pending = backward.returned, backward.pending


class Training:
    def __init__(
        self,
        graph: Graph,
        weights: list[Tensor],
        options: Options,
        range_check: RangeCheck,
        frames: Frames,
    ) -> None:
        self._options, self._frames, self.device = options, frames, graph.device
        self.weights = dict(zip(graph.weights, weights, strict=True))
        self.why_loose = self._why_loose(graph)
        may_fold = functools.partial(range_check.may_fold, self.weights)
        self.graphs = graphs = TrainingGraphs(
            graph, options.channels_last, may_fold, _BACKEND, self.why_loose is None
        )
        unfinished = graphs.usual_backwards()
        foresight.start_compiling(False, graphs.graph)  # Last, as it is tuned last.
        self._backwards: dict[Any, BackwardStage] = {}
        self.usual: list[BackwardStage] = []  # For each segment, when every output has a gradient.
        for index, backward in unfinished.items():
            key = index, tuple(graphs.segments[index].outputs), next(iter(self.usual), None)
            self._backwards[key] = BackwardStage(backward, self.weights, options.captures)
            self.usual.insert(0, self._backwards[key])
        self.saved_values = [self._read_by(stage.graph) for stage in self.usual]
        backwards = [stage.graph for stage in reversed(self.usual)]
        self.graph = graphs.forward(backwards)
        self._forward = Stage(self.graph, self.weights, options.captures)
        self._draws = [
            (cuda_nodes.kernel_for(node, False), node.result.spec) for node in graphs.draws
        ]
        kept = (value for each in (self.graph, *backwards) for value in each.kept)
        if any(value.spec.device != self.device for value in kept):
            self.why_loose = "it uses more than one device"
        self.frame_bytes = 0 if self.why_loose else place([self.graph, *backwards])
        self.frame_offsets = {
            v: at for g in (self.graph, *backwards) for v, at in g.frame_offsets.items()
        }
        # Their CUDA graphs share a pool, which would otherwise keep a block of each size.
        largest = max(program.pool_bytes for program in self.programs)
        for program in self.programs:
            program.pool_bytes = largest

    def _why_loose(self, graph: Graph) -> str | None:
        if torch_private.saved_tensor_hooks():
            return "it runs under a checkpoint, or other hooks on saved tensors"
        if not self._options.captures:
            return "cuda_graphs is False"
        ops = (node.op for node in graph.nodes)
        count = sum(type(op) is Call and op.name in ("convolution", "conv_bias_act") for op in ops)
        return (
            "it has too few steps to gain by one"
            if count < _FEWEST_CONVOLUTIONS_TO_REPLAY
            else None
        )

    def _read_by(self, backward: Graph) -> list[Value]:
        """What autograd must keep unchanged for it. Of these, a frame holds the received values."""
        forward = self.graphs.graph
        inputs = (value for value in backward.inputs if value in forward.inputs)
        weights = (value for value in backward.weights if value in forward.differentiated)
        return [*inputs, *weights, *backward.received]

    @property
    def programs(self) -> list[Program]:
        stages = self._forward, *reversed(self.usual)
        return [stage.loose if self.why_loose else stage.placed for stage in stages]

    def backward(
        self, index: int, given: tuple[int, ...], later: BackwardStage | None
    ) -> BackwardStage:
        """A segment's, when the outputs at these positions have a gradient and `later` has run."""
        if (key := (index, given, later)) not in self._backwards:
            backward = self.graphs.backward(index, given, later.pending if later else {})
            stage = BackwardStage(backward, self.weights, self._options.captures)
            self._backwards.setdefault(key, stage)
        return self._backwards[key]

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        lease, graph = None, self.graph
        with torch_private.without_autocast(), torch.no_grad():
            drawn = [kernel.run([], [spec.empty()]) for kernel, spec in self._draws]
            operands = [x.detach() for x in inputs] + drawn
            if self.why_loose or torch_private.is_capturing(self.device):
                results = self._forward.run_loose(operands)
            else:
                workspace = self._options.workspaces.current(self.device)
                lease = self._frames.lease(self.frame_bytes, self.device, workspace)
                results = self._forward.run_in(lease.frame, operands)
        tensors = dict(zip(graph.inputs, inputs + drawn, strict=True)) | self.weights
        tensors |= zip(graph.kept, results[len(graph.outputs) :], strict=False)
        return segments.connect(self, tensors, results[: len(graph.outputs)], lease)
