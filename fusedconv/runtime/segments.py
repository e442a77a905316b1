"""Shows a training call to autograd as a chain of Functions, one for each segment.

The forward pass has already run. Each Function passes an empty tensor, the token, to the next,
so that their backward passes run in turn. The token's gradient carries what the later ones leave.
"""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fusedconv import torch_private
from fusedconv.graph.layout import restrided
from fusedconv.graph.values import Value
from fusedconv.ops.routing import DIRECT, choose_backward_route
from fusedconv.runtime.frames import Lease
from fusedconv.runtime.program import places_in
from fusedconv.runtime.recomputation import Recomputation
from fusedconv.torch_private import version_of

if TYPE_CHECKING:
    from fusedconv.runtime.training import BackwardStage, Training


class _Link(NamedTuple):
    """What one Function is made from."""

    plan: "Training"
    position: int
    tensors: dict[Value, Tensor]
    taps: dict[Value, Tensor]  # The caller's tensors, in the plain model's dtype and layout.
    outputs: list[Tensor]
    lease: Lease | None


class _Carry(NamedTuple):
    stage: "BackwardStage"  # The one that has just run.
    gradients: dict[Value, Tensor] | None  # Those that it leaves, unless they are in the frame.


def _saved(ctx: Any) -> dict[Value, Tensor]:
    tensors = ctx.saved_tensors  # This raises for a second backward pass, as PyTorch's nodes do.
    return dict(zip(ctx.saved_values, tensors, strict=False))


def _versioned(tensors: list[Tensor]) -> Iterator[Tensor]:
    return itertools.filterfalse(Tensor.is_inference, tensors)


def _operands(ctx: Any) -> list[Tensor]:
    saved = ctx.saved_tensors
    if ctx.operands is None:
        return saved[len(ctx.saved_values) :]
    for tensor, version in zip(_versioned(ctx.operands), ctx.versions, strict=True):
        torch_private.check_version(tensor, version)
    return ctx.operands


def _recompute(ctx: Any) -> Recomputation:
    chain = [ctx]
    while chain[0].earlier is not None:
        chain.insert(0, chain[0].earlier)
    operands = [_operands(each) for each in chain]
    return Recomputation(ctx.plan.graphs, ctx.plan.weights, operands)


def _run_stage(ctx: Any, carry: _Carry | None, given: dict[int, Tensor]) -> tuple[_Carry, Any]:
    plan, lease, saved = ctx.plan, ctx.lease, _saved(ctx)
    stage = plan.backward(ctx.position, tuple(given), carry and carry.stage)
    graph, inputs = stage.graph, list(given.values())
    if not plan.graphs.replays:
        inputs = [
            restrided(dy.to(value.spec.dtype), value.spec.strides)
            for dy, value in zip(inputs, graph.inputs, strict=False)
        ]
    inputs += [saved[value] for value in graph.inputs[len(given) :]]
    is_usual = stage is plan.usual[ctx.position] and not (carry and carry.gradients is not None)
    is_captured = torch_private.is_capturing(plan.device)
    if lease and is_usual and not (torch_private.is_retaining_graph() or is_captured):
        return _Carry(stage, None), stage.run_in(lease.frame, [x.detach() for x in inputs])

    left = carry.gradients if carry and carry.gradients else {}
    known = saved | left
    if lease:
        offsets = {v: plan.frame_offsets[v] for v in graph.received if v in plan.frame_offsets}
        known = places_in(lease.frame.memory, offsets) | known
    inputs += [known[v] if v.spec.count else v.spec.empty() for v in graph.received]
    # A hook on saved tensors may give them back with other strides.
    values = (*graph.inputs, *graph.received)
    inputs[len(given) :] = [
        _as_planned(x.detach(), v)
        for x, v in zip(inputs[len(given) :], values[len(given) :], strict=True)
    ]
    roots = {gradient.root for gradient in stage.pending.values()}
    left = {value: tensor for value, tensor in left.items() if value in roots}
    del saved, known
    ctx.maybe_clear_saved_tensors()
    results = stage.run_loose(inputs)
    left |= zip(graph.kept, results[len(graph.outputs) :], strict=True)
    return _Carry(stage, left), results[: len(graph.outputs)]


def _as_planned(tensor: Tensor, value: Value) -> Tensor:
    shape, strides = value.spec[:2]
    if tensor.stride() == strides:
        return tensor
    # An input's elements may overlap, which rules out a plain copy.
    once = tuple(slice(None if stride else 1) for stride in strides)
    result = tensor.new_empty(value.spec.span).as_strided(shape, strides)
    result[once] = tensor[once]
    return result


class _Segment(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: _Link, token: Tensor | None, *sources: Tensor) -> Any:
        plan, position, tensors, taps, outputs, lease = link
        ctx.set_materialize_grads(False)
        ctx.plan, ctx.position, ctx.lease = plan, position, lease
        ctx.earlier = None if token is None else token.grad_fn
        segment = plan.graphs.segments[position]
        ctx.saved_values = list(filter(tensors.__contains__, plan.saved_values[position]))
        # Only a recomputation reads these, so the caller may otherwise modify them.
        operands = [taps[v] if v in taps else tensors[v] for v in segment.operands]
        saved = [tensors[value] for value in ctx.saved_values]
        if torch_private.saved_tensor_hooks():
            ctx.operands, saved = None, saved + operands
        else:
            ctx.operands, ctx.versions = operands, list(map(version_of, _versioned(operands)))
        ctx.save_for_backward(*saved)
        return torch.empty(0, device=plan.device), *outputs

    @staticmethod
    def backward(ctx: Any, token: Tensor | None, *gradients: Tensor | None) -> Any:  # type: ignore[override]
        segment, carry = ctx.plan.graphs.segments[ctx.position], getattr(token, "carry", None)
        given = {p: dy for p, dy in zip(segment.outputs, gradients, strict=True) if dy is not None}
        if carry is None and not given:
            return None, None, *[None] * len(segment.sources)
        if carry is None:
            is_direct = all(choose_backward_route(dy) is DIRECT for dy in given.values())
            carry = None if is_direct and not torch.is_grad_enabled() else _recompute(ctx)
        with torch_private.without_autocast():
            if isinstance(carry, Recomputation):
                found = carry.backward(ctx.position, given)
            else:
                carry, results = _run_stage(ctx, carry, given)
                found = dict(zip(carry.stage.returned, results, strict=True))
        if not torch_private.is_retaining_graph():
            ctx.lease = ctx.operands = None
        token = None if ctx.earlier is None else torch.empty(0, device=ctx.plan.device)
        if token is not None:
            token.carry = carry  # type: ignore[attr-defined]
        return None, token, *map(found.get, segment.sources)


_apply_segment = torch_private.bare_apply(_Segment)


def connect(
    plan: "Training", tensors: dict[Value, Tensor], outputs: list[Tensor], lease: Lease | None
) -> list[Tensor]:
    """`tensors` has the inputs, the weights and, without a lease, what the forward pass kept."""
    token, taps = None, dict[Value, Tensor]()
    for position, segment in enumerate(plan.graphs.segments):
        sources = [taps[v] if v in taps else tensors[v] for v in segment.sources]
        link = _Link(plan, position, tensors, taps, [outputs[p] for p in segment.outputs], lease)
        token, *connected = _apply_segment(link, token, *sources)
        for place, output in zip(segment.outputs, connected, strict=True):
            outputs[place] = output
            if place in plan.graphs.graph.tapped:
                taps[plan.graphs.graph.outputs[place]] = output
    return outputs
