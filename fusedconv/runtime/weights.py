"""A plan's cast and folded weights, which follow every change of the model's own."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from fusedconv.backends import nodes
from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.kernels.folder import NativeFolder
from fusedconv.backends.folder import Folder, FoldJob
from fusedconv.capture.tensors import watch
from fusedconv.graph.graph import Graph
from fusedconv.graph.ops import Fold
from fusedconv.graph.values import Value

Weights = Mapping[Value, Tensor]  # The model's tensor for each of a graph's weights.


def tensor_of(value: Value, weights: Weights) -> Tensor:
    """For a weight, or a view of one in the same dtype."""
    root = weights[value.root].detach()
    return root.as_strided(*value.spec[:2], root.storage_offset() + value.offset)


def _identity(value: Any, weights: Weights) -> Hashable:
    if value is None:
        return None
    tensor = weights[value.root]
    return id(tensor), tensor.data_ptr(), value.offset, value.spec


def identity_of_folds(graph: Graph, weights: Weights) -> tuple[Any, ...]:
    """The same for two graphs that can share their folded weights, while the tensors live."""
    return tuple(
        (node.op, node.result.spec, *[_identity(value, weights) for value in node.inputs])
        for node in graph.folds
    )


def fold_once(graph: Graph, weights: Weights) -> list[Tensor]:
    """By PyTorch's operators alone, which may be captured in a CUDA graph."""
    results = []
    for node in graph.folds:
        operands = [value and tensor_of(value, weights) for value in node.inputs]
        results.append(nodes.kernel_for(node).run(operands, [node.result.spec.empty()]))
    return results


class FoldedWeights:
    """The results of `graph.folds`.

    A write to a single element shows in a tensor's version. Fused optimizers and writes through
    `.data` leave that alone, so the folder also compares a sample of each tensor's values.
    """

    def __init__(self, graph: Graph, weights: Weights) -> None:
        roots = list({value.root: None for node in graph.folds for value in node.inputs if value})
        sources = [weights[root] for root in roots]
        self._sources, self._has_versions = (
            watch(sources),
            not any(map(Tensor.is_inference, sources)),
        )
        self._versions: int | None = None
        watched = [weights[root].detach().as_strided((root.spec.span,), (1,)) for root in roots]
        with torch.inference_mode(False):
            self.results = [node.result.spec.empty() for node in graph.folds]
        jobs = [
            FoldJob(node.op, [value and tensor_of(value, weights) for value in node.inputs], result)  # type: ignore[arg-type]
            for node, result in zip(graph.folds, self.results, strict=True)
        ]
        native_folder = native.or_else(Folder)(NativeFolder)
        self.folder = (native_folder if native.has_kernels(watched[0]) else Folder)(jobs, watched)

    def update(self, is_captured: bool) -> None:
        """Work that `is_captured` is done only when the caller replays it."""
        versions = self._sources.writes() if self._has_versions else None
        self.folder.update(force=versions is None or versions != self._versions)
        if not is_captured:
            self._versions = versions


class RangeCheck:
    """Says whether a norm's scale can go into a float16 weight. Asking waits for the stream."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[bool, list[Tensor]]] = {}

    def may_fold(self, weights: Weights, *operands_and_eps: Any, gain: int = 1) -> bool:
        *operands, eps = operands_and_eps
        present = list(filter(None, operands))
        if not all(v.root in weights and v.spec.dtype == v.root.spec.dtype for v in present):
            return False
        key = eps, gain, *[_identity(value, weights) for value in operands]
        if key not in self._known:
            weight, gamma, variance = (value and tensor_of(value, weights) for value in operands)
            if weight.is_cuda and torch.cuda.is_current_stream_capturing():
                return False
            largest = weight.abs().nan_to_num(0, 0).flatten(1).amax(1)
            scaled = gain * nodes.fold(Fold((eps,)), (largest, None, gamma, variance, None), 1)
            overflows = scaled.half().isinf() & scaled.isfinite()
            self._known[key] = not overflows.any(), [weights[value.root] for value in present]
        return self._known[key][0]
