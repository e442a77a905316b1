"""Records how PyTorch differentiates a function, by running both on zeros."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedconv import torch_private
from fusedconv.capture import operators
from fusedconv.capture.tape import Tape
from fusedconv.graph.graph import Graph
from fusedconv.graph.obstacle import Obstacle
from fusedconv.graph.values import TensorSpec, Value


class _PlainTape(Tape):
    """Nothing outlives this recording, so nothing need be put off or noted."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__(inputs, (), lambda *_: [])
        self._defers = False

    def _read(self, *_: Any) -> None:
        pass

    def _check_offset_into(self, root: Value) -> None:
        pass

    def _update(self, tensor: Tensor) -> Value:
        return self.value_of(tensor)


class _Mode(torch_private.DispatchMode):
    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operators.facts_of(operator).is_composite:
            return torch_private.run_composite(operator, self, args, kwargs or {})
        return self._tape.run(operator, args, kwargs or {}, None, False)


def _zeros(spec: TensorSpec) -> Tensor:
    flat = torch.zeros(spec.span if spec.count else 0, dtype=spec.dtype, device=spec.device)
    return flat.as_strided(spec.shape, spec.strides).detach()


def record_derivative(
    function: Callable[[list[Any]], Any],
    operands: Sequence[TensorSpec | None],
    needs: Sequence[bool],
    gradients: Sequence[TensorSpec | None],
) -> tuple[Graph, list[Value | None], list[Value | None]]:
    """Returns a graph, the function's results in it, and the gradient of each operand.

    The graph's inputs are the operands and then the results' gradients, less those that are None.
    """
    given: list[Any] = [spec and _zeros(spec) for spec in (*operands, *gradients)]
    tensors, incoming = given[: len(operands)], given[len(operands) :]
    wanted = [t.requires_grad_() for t, needed in zip(tensors, needs, strict=True) if needed]
    tape = _PlainTape([tensor for tensor in given if tensor is not None])
    with (
        torch.enable_grad(),
        torch.autograd.set_detect_anomaly(False),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        torch_private.dispatching_to(_Mode(tape)),
    ):
        made = function(tensors)
        made = list(made) if isinstance(made, tuple | list) else [made]
        pairs = [p for p in zip(made, incoming, strict=False) if p[1] is not None]
        ys, dys = ([pair[i] for pair in pairs if pair[0].requires_grad] for i in (0, 1))
        found = iter(torch.autograd.grad(ys, wanted, dys, allow_unused=True) if ys else ())
    if tape.weights:
        raise Obstacle("has an operator whose gradient makes a tensor of Python's numbers")

    def value_of(tensor: Any) -> Value | None:
        return tape.value_of(tensor) if isinstance(tensor, Tensor) else None

    slopes = [value_of(next(found, None)) if needed else None for needed in needs]
    return tape.graph, list(map(value_of, made)), slopes
