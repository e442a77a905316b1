"""The backward pass that the kernels cannot do: one that is differentiated again, or batched.

It runs the forward graph again with PyTorch's operators, and autograd differentiates each segment.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusedconv import torch_private
from fusedconv.backends import differentiable
from fusedconv.graph.graph import Node
from fusedconv.graph.layout import dense_spec
from fusedconv.graph.values import Value
from fusedconv.passes.training import TrainingGraphs


def _evaluate(node: Node, values: dict[Any, Any]) -> None:
    made = differentiable.run(node, [values[value] for value in node.inputs])
    made = made if isinstance(made, tuple | list) else (made,)
    for value, tensor in zip(node.results, made, strict=False):
        if value is not None:
            values[value] = tensor if value.base else differentiable.conformed(tensor, value.spec)


class Recomputation:
    """`operands` has those of each segment, up to the last one whose backward pass is wanted."""

    def __init__(
        self, graphs: TrainingGraphs, weights: Mapping[Value, Tensor], operands: list[list[Tensor]]
    ) -> None:
        self._graphs, graph = graphs, graphs.graph
        self._gradients: dict[Value, Tensor] = {}
        self._read: list[dict[Value, Tensor]] = []  # For each segment, what it has from outside.
        self._made: list[dict[Value, Tensor]] = []
        known: dict[Any, Any] = {
            v: t.clone() if v in graph.state else t.detach() for v, t in weights.items()
        }
        with torch.enable_grad(), torch_private.without_autocast():
            for segment, tensors in zip(graphs.segments, operands, strict=False):
                for value, tensor in zip(segment.operands, tensors, strict=True):
                    is_dense = dense_spec(value.spec) == value.spec
                    known[value] = (
                        differentiable.conformed(tensor, value.spec) if is_dense else tensor
                    )
                inputs = {
                    value for node in segment.nodes for value in node.inputs if value in known
                }
                # Aliases, so that the gradient of one has no share of another's, and no hook fires.
                read = {v: torch.ops.aten.alias(known[v]) for v in (*inputs, *segment.sources)}
                values: dict[Any, Any] = {None: None, **read}
                for node in segment.nodes:
                    _evaluate(node, values)
                self._read.append({v: t for v, t in read.items() if t.requires_grad})
                self._made.append({v: t for v, t in values.items() if v and v not in read})
                known |= self._made[-1]

    def _add(self, value: Value, gradient: Tensor) -> None:
        earlier = self._gradients.get(value)
        self._gradients[value] = gradient if earlier is None else earlier + gradient

    def backward(self, position: int, given: Mapping[int, Tensor]) -> dict[Value, Tensor]:
        """The gradients of the segment's sources."""
        read, made, gradients = self._read.pop(), self._made.pop(), self._gradients
        for place, gradient in given.items():
            self._add(self._graphs.graph.outputs[place], gradient)
        ends = [value for value in gradients if value in made and made[value].requires_grad]
        if ends and read:
            ys, dys = [made[value] for value in ends], [gradients.pop(value) for value in ends]
            found = torch.autograd.grad(
                ys, [*read.values()], dys, create_graph=torch.is_grad_enabled(), allow_unused=True
            )
            for value, each in zip(read, found, strict=True):
                if each is not None:
                    self._add(value, each)
        sources = self._graphs.segments[position].sources
        return {value: gradients.pop(value) for value in sources if value in gradients}
