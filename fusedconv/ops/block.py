"""A few layers as one autograd Function, with a backward pass fused across them. For `fuse` alone.

Nothing else sees the values between the layers. So the residual's gradient and the gradient of the
ReLU before a layer can both be left to the epilogue of that layer's data gradient, and
a shortcut's normalised result and its gradient need never be written.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedconv.activations import IDENTITY, RELU, Activation
from fusedconv.backends import reference
from fusedconv.backends.cuda.batch_norm import split_moments
from fusedconv.backends.dtypes import sum_dtype
from fusedconv.backends.problem import ConvProblem, NormSavings
from fusedconv.graph.layout import restrided
from fusedconv.ops import batch_norm, weights
from fusedconv.ops.conv import run_conv
from fusedconv.ops.conv_gradients import epilogue_gradients, operand_gradients, runs_directly
from fusedconv.ops.known_calls import without_wrappers
from fusedconv.ops.routing import DIRECT, choose_backward_route

TENSORS_PER_LAYER = 4  # The convolution's weight and bias, and a live norm's.


class Layer(NamedTuple):
    """Value 0 is the block's input and value i + 1 the result of layer i, which only one reads."""

    problem: ConvProblem  # With the residual and the activation, unless a live norm comes first.
    source: int
    residual: int | None
    activation: Activation  # A ReLU or none.
    is_live: bool
    strides: tuple[int, ...]  # The result's.
    conversion: weights.Conversion
    is_deferred: bool = False  # A live shortcut, which the live layer that adds it normalises.

    @property
    def ends_in_gate(self) -> bool:
        """Whether its result is all that the activation's gradient needs."""
        return self.activation == RELU and not self.is_live


class _Saved(NamedTuple):
    """What a layer keeps for the backward pass. The last three are a live norm's."""

    weight: Any
    bias: Any
    gamma: Any
    beta: Any
    working_weight: Any
    scale: Any
    shift: Any
    result: Any
    before_norm: Any
    slopes: Any
    statistics: Any


def with_shortcuts_deferred(layers: list[Layer]) -> list[Layer]:
    added = {(layer.residual, layer.strides) for layer in layers if layer.is_live}
    sources = {layer.source for layer in layers}

    def is_shortcut(value: int, layer: Layer) -> bool:
        is_bare = layer.is_live and layer.activation == IDENTITY and layer.residual is None
        return is_bare and (value, layer.strides) in added and value not in sources

    return [layer._replace(is_deferred=is_shortcut(i + 1, layer)) for i, layer in enumerate(layers)]


def _in_groups(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[i : i + size] for i in range(0, len(items), size)]


def _compose(ctx: Any, x: Tensor, tensors: Sequence[Any], saved: Sequence[_Saved]) -> Tensor:
    values = [x]
    groups = _in_groups(tensors, TENSORS_PER_LAYER)
    for layer, norm, own, kept in zip(ctx.layers, ctx.norms, groups, saved, strict=True):
        weight, bias, gamma, beta = own
        weight = weights.composed(weight, layer.conversion.working, kept.scale)
        bare, bias = layer.problem.without_epilogue(), bias if kept.shift is None else kept.shift
        y = reference.conv(bare, values[layer.source], weight, bias, None, None, None)
        if layer.is_live:
            y = F.batch_norm(y.to(sum_dtype(y.dtype)), None, None, gamma, beta, True, 0, norm.eps)
        y = y if layer.residual is None else y + values[layer.residual]
        values.append(reference.activate(y, layer.activation).to(x.dtype))
    return values[-1]


def _recomputed_gradients(ctx: Any, dy: Tensor, x: Tensor, saved: Sequence[_Saved]) -> list[Any]:
    needs, create_graph = ctx.needs_input_grad[2:], torch.is_grad_enabled()
    inputs = [x, *(tensor for kept in saved for tensor in kept[:TENSORS_PER_LAYER])]
    with torch.enable_grad(), torch._C._DisableAutocast():
        # Aliases, so that hooks do not fire twice and a tensor that comes twice is counted once.
        inputs = [t.view_as(t) if needed else t for t, needed in zip(inputs, needs, strict=True)]
        wanted = [t for t, needed in zip(inputs, needs, strict=True) if needed]
        y = _compose(ctx, inputs[0], inputs[1:], saved)
    grads = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph))
    return [next(grads) if needed else None for needed in needs]


def _fused_gradients(ctx: Any, dy: Tensor, x: Tensor, saved: list[_Saved]) -> list[Any]:
    """Empties `saved` as it goes, which frees each layer's tensors when it is done."""
    scales = [kept.scale for kept in saved]
    layers, direct = ctx.layers, runs_directly(dy)
    needs = _in_groups(ctx.needs_input_grad[3:], TENSORS_PER_LAYER)
    is_needed = [ctx.needs_input_grad[2]]
    for layer, own in zip(layers, needs, strict=True):
        adds = layer.residual is not None and is_needed[layer.residual]
        is_needed.append(adds or is_needed[layer.source] or any(own))

    pending: dict[int, Any] = {len(layers): dy}
    gated: set[int] = set()
    borrowed: dict[int, Any] = {}  # The slopes and the activation that a gradient has yet to pass.
    grads: list[Any] = [None] * (TENSORS_PER_LAYER * len(layers))
    for i in reversed(range(len(layers))):
        kept, first = saved.pop(), i * TENSORS_PER_LAYER
        if not is_needed[i + 1]:
            continue
        problem, source, added, activation, is_live, strides, _, _ = layers[i]
        grad, adds = pending.pop(i + 1), added is not None and is_needed[added]
        dresidual = y = None
        if is_live:
            slopes, activation = borrowed.pop(i + 1, (kept.slopes, activation))
            if adds and added and layers[added - 1].is_deferred:
                pending[added], borrowed[added], adds = grad, (slopes, activation), False
            of_norm = kept.before_norm, slopes, kept.statistics
            grad, dgamma, dbeta, dresidual = batch_norm.backward(
                grad, kept.gamma, of_norm, strides, activation, ctx.norms[i].eps, adds, True
            )
            grads[first + 2] = dgamma if needs[i][2] else None
            grads[first + 3] = dbeta if needs[i][3] else None
        elif activation == RELU and i + 1 not in gated:
            y = kept.result
        if not is_live or needs[i][1]:
            grad, grads[first + 1], _ = epilogue_gradients(
                problem, direct, grad, (y, None, None), needs[i][1], False
            )
        if adds:
            pending[added] = dresidual if is_live else grad
        # A bias's gradient takes a pass anyway, in which the gate is free.
        if source > 0 and layers[source - 1].ends_in_gate and not needs[source - 1][1]:
            gated.add(source)
        pending[source], grads[first] = operand_gradients(
            problem,
            direct,
            grad,
            saved[source - 1].result if source else x,
            kept.working_weight,
            needs=(is_needed[source], needs[i][0]),
            earlier=pending.get(source),
            gates=source in gated,
        )
    conversions = [layer.conversion for layer in layers]
    grads[::TENSORS_PER_LAYER] = weights.convert_back(
        conversions, grads[::TENSORS_PER_LAYER], scales, direct=True
    )
    return [pending.get(0), *grads]


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layers: Sequence[Layer], norms: Sequence[Any], x: Tensor, *tensors: Any
    ) -> Tensor:
        ctx.layers, ctx.norms, trains = layers, norms, any(ctx.needs_input_grad)
        conversions = [layer.conversion for layer in layers]
        converted = weights.convert(conversions, tensors[::TENSORS_PER_LAYER], norms)
        values, sources = [x], {layer.source for layer in layers}
        saved: list[Any] = [x]
        deferred: dict[int | None, Any] = {}  # Their statistics.
        for i, layer in enumerate(layers):
            problem, source, added, activation, is_live, strides, _, is_deferred = layer
            own = tensors[i * TENSORS_PER_LAYER : (i + 1) * TENSORS_PER_LAYER]
            (_, bias, gamma, beta), (weight, _, shift) = own, converted[i]
            residual = None if added is None else values[added]
            epilogue = bias if shift is None else shift, None, None if is_live else residual, None
            y, moments = split_moments(run_conv(problem, values[source], weight, *epilogue))
            y = restrided(y, strides)
            of_norm: Any = (None,) * 3
            if is_live:
                savings = NormSavings(
                    not trains or added is None, is_deferred, deferred.get(added), moments
                )
                y, *of_norm = batch_norm.forward(
                    y, gamma, beta, residual, norms[i], activation, savings
                )
                if is_deferred:
                    deferred[i + 1] = of_norm[-1]
            values.append(y)
            saved += *own, *converted[i], y if i + 1 in sources or layer.ends_in_gate else None
            saved += of_norm
        ctx.save_for_backward(*saved)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:  # type: ignore[override]
        x, *rest = ctx.saved_tensors
        saved = [_Saved(*group) for group in _in_groups(rest, len(_Saved._fields))]
        if torch.is_grad_enabled() or choose_backward_route(dy) is not DIRECT:
            return None, None, *_recomputed_gradients(ctx, dy, x, saved)
        del rest
        ctx.maybe_clear_saved_tensors()  # Unless the graph is retained.
        return None, None, *_fused_gradients(ctx, dy, x, saved)


# (layers, each one's running statistics or folded norm, x, each one's tensors) -> the last result
run_block = without_wrappers(_Block)
