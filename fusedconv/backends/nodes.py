"""Runs a forward node in plain PyTorch. `gradient_nodes.py` has the backward ones."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedconv.activations import IDENTITY
from fusedconv.backends import norm_nodes, pointwise, reference, slopes
from fusedconv.backends.dtypes import sum_dtype
from fusedconv.graph.composite import parts_of
from fusedconv.graph.graph import Node
from fusedconv.graph.operators import with_out
from fusedconv.graph.ops import (
    FOLD_TERM,
    Call,
    Concatenation,
    Conv,
    Copy,
    Draw,
    Epilogue,
    Fold,
    Folds,
    Joined,
    LiveNorm,
    MaxPool,
    NormInputs,
    Pointwise,
    Window,
)
from fusedconv.graph.values import TensorSpec


class Kernel(NamedTuple):
    """`run` takes a node's operands and a place for each result, and returns the results.

    A place may be None unless `needs_places`. The caller copies a result that lies elsewhere.
    """

    run: Callable[[list[Any], list[Any]], Any]
    name: str = "plain PyTorch"
    microseconds: float | None = None
    needs_places: bool = False
    scratch_bytes: int = 0  # What it allocates while it runs, as far as that is known.
    moments: TensorSpec | None = None  # The sums that it can give a live norm.


def _call(op: Call, operands: list[Any], places: list[Any]) -> Any:
    args, kwargs = op.bind(operands)
    if len(places) == 1 and places[0] is not None and (variant := with_out(op.target)):
        return variant(*args, **kwargs, out=places[0])
    return op.target(*args, **kwargs)


def _copy(operands: list[Any], places: list[Any]) -> Tensor:
    return places[0].copy_(operands[0])


def _draw(op: Draw, operands: list[Any], places: list[Any]) -> Tensor:
    if op.like is None:
        return getattr(places[0], op.method)(*op.args)
    memory = places[0].new_empty(op.offset + op.like.span, dtype=op.like.dtype)
    x = memory.as_strided(op.like.shape, op.like.strides, op.offset)
    return torch.native_dropout(x, op.args[0], True)[1]


def conv(op: Conv, y: TensorSpec, x: Tensor, weight: Tensor, *epilogue: Any) -> Tensor:
    """`y` gives the dtype, and the size of a transposed one's result."""
    bias, scale, *others = epilogue
    inner, x = None, x.to(y.dtype)
    if bias is not None and scale is None and bias.dtype == y.dtype:
        inner, bias = bias.reshape(-1), None
    if op.is_transposed:
        sides = zip(y.shape[2:], x.shape[2:], weight.shape[2:], *op[:3], strict=True)
        extra = [out - (n - 1) * s + 2 * p - d * (k - 1) - 1 for out, n, k, s, p, d in sides]
        sums = torch.convolution(x, weight.transpose(0, 1), inner, *op[:3], True, extra, 1)
    else:
        sums = reference.convolve(op, x, weight, inner)
    return reference.epilogue(sums, op.activation, bias, scale, *others)


def pool(window: Window, x: Tensor) -> Tensor:
    return torch.max_pool2d(x, window.kernel, window.stride, window.padding, 1, window.ceil_mode)


def _pool_with_taps(window: Window, dtype: torch.dtype, x: Tensor) -> tuple[Tensor, Tensor]:
    y, pixels = torch.ops.aten.max_pool2d_with_indices(x, *window[:3], 1, window.ceil_mode)
    if dtype == torch.int64:
        return y, pixels
    top, left = reference.window_corners(y, window)
    return y, (pixels // x.shape[3] - top) * window.kernel[1] + pixels % x.shape[3] - left


def _joined(op: Joined, spec: TensorSpec, x: Tensor, weight: Tensor, *others: Any) -> Any:
    bias, residual, shortcut_weight, *follower = others
    if op.shortcut:
        residual = conv(op.shortcut, spec, residual, shortcut_weight, None, None, None, None)
    y = conv(op.main, spec, x, weight, bias, None, residual, None)
    if op.follower:
        return y, conv(op.follower, spec, y, *follower, None, None, None)
    return pool(op.window, y) if op.window else y


def before_activation(x: Tensor, bias: Any, scale: Any, residual: Any) -> Tensor:
    z = x.to(sum_dtype(x.dtype))
    if scale is not None:
        z = z * reference.along(scale, 1, x.dim())
    if bias is not None:
        z = z + reference.along(bias, 1, x.dim())
    return z if residual is None else z + residual


def _epilogue(op: Epilogue, operands: list[Any], places: list[Any]) -> Any:
    z = before_activation(*operands)
    y = z if op.activation == IDENTITY else reference.activate(z, op.activation)
    return (
        (y, slopes.store(z, op.activation, places[1], operands[0]))
        if any(map(torch.is_tensor, places[1:]))
        else y
    )


def _live_norm(op: LiveNorm, operands: list[Any], places: list[Any]) -> Any:
    x, gamma, beta, running_mean, running_variance, batches, _, residual, theirs = NormInputs(
        *operands
    )
    variance, mean = torch.var_mean(x.to(sum_dtype(x.dtype)), (0, 2, 3), correction=0)
    if running_mean is not None:
        count = x.numel() // x.shape[1]
        # As PyTorch's own kernels do, this leaves their versions alone.
        running_mean.data.lerp_(mean, op.momentum)
        running_variance.data.lerp_(variance * (count / (count - 1)), op.momentum)
    if batches is not None:
        batches.add_(1)
    inverse = (variance + op.eps).rsqrt()
    scale = inverse if gamma is None else inverse * gamma
    shift = -mean * scale if beta is None else beta - mean * scale
    if theirs is not None:
        residual = before_activation(residual, theirs[3], theirs[2], None)
    z = before_activation(x, shift, scale, residual)
    saved = None if places[2] is None else slopes.store(z, op.activation, places[2], x)
    return reference.activate(z, op.activation), torch.stack([mean, inverse, scale, shift]), saved


def _spread(weight: Tensor) -> Tensor:
    padded = F.pad(weight.flip(2, 3), (1, 1, 1, 1))
    return padded.unfold(2, 2, 1).unfold(3, 2, 1).sum((4, 5))


def fold(
    op: Fold, operands: Sequence[Any], rank: int, dtype: torch.dtype = torch.float64
) -> Tensor:
    """In float64 the result is rounded only once."""
    terms = []
    for index, eps in enumerate(op.eps):
        source, *vectors = operands[index * FOLD_TERM : (index + 1) * FOLD_TERM]
        mean, gamma, variance, beta = (
            None if v is None else reference.along(v.to(dtype), 0, rank) for v in vectors
        )
        term: Any = op.fill if source is None else source.to(dtype)
        term = _spread(term) if op.spreads else term
        term = term if mean is None else term - mean
        term = term if gamma is None else term * gamma
        term = term if variance is None else term / (variance + eps).sqrt()
        terms.append(term if beta is None else term + beta)
    return sum(terms[1:], terms[0])


def fold_into(op: Fold, operands: Sequence[Any], place: Tensor) -> Tensor:
    """As precise as the norm itself, which is enough where it is done on every call."""
    is_copy = all(vector is None for vector in operands[1:])
    return place.copy_(
        operands[0] if is_copy else fold(op, operands, place.dim(), sum_dtype(place.dtype))
    )


def _folds(op: Folds, operands: list[Any], places: list[Any]) -> list[Tensor]:
    return list(map(fold_into, op.jobs, op.split(operands), places))


def run_in_turn(steps: Sequence[tuple[Node, Kernel]], known: dict[Any, Any]) -> dict[Any, Any]:
    """`known` has the tensors of the inputs, and any places for results. It gets the others."""
    for node, kernel in steps:
        known |= {value: value.spec.empty() for value in node.results if value not in known}
        places = [known[value] for value in node.results]
        made = kernel.run(list(map(known.get, node.inputs)), places)
        for place, result in zip(
            places, made if type(made) in (list, tuple) else [made], strict=True
        ):
            if result is not place:
                place.copy_(result)
    return known


def apart(node: Node, kernel_of: Callable[[Node], Kernel]) -> Kernel:
    """Runs the parts of a `Composite` one by one."""
    steps = [(part, kernel_of(part)) for part in parts_of(node)]

    def run(operands: list[Any], places: list[Any]) -> list[Any]:
        run_in_turn(steps, dict(zip((*node.inputs, *node.results), operands + places, strict=True)))
        return places

    names = dict.fromkeys(kernel.name for _, kernel in steps)
    return Kernel(run, ", then ".join(names), needs_places=True)


def kernel_for(node: Node) -> Kernel:
    op = node.op
    if type(op) is Call:
        return Kernel(functools.partial(_call, op), needs_places=with_out(op.target) is not None)
    if type(op) is Copy:
        return Kernel(_copy, needs_places=True)
    if type(op) is Concatenation:
        return Kernel(lambda _, places: places, "none: its parts are written in place")
    if type(op) in _WITH_PLACES:
        return Kernel(functools.partial(_WITH_PLACES[type(op)], op), needs_places=True)
    spec, rank = node.result.spec, len(node.result.spec.shape)
    if type(op) is Fold:
        return Kernel(lambda xs, places: places[0].copy_(fold(op, xs, rank)), needs_places=True)
    if type(op) is Conv:
        return Kernel(lambda operands, _: conv(op, spec, *operands))
    if type(op) is Joined:
        return Kernel(lambda operands, _: _joined(op, spec, *operands))
    assert type(op) is MaxPool
    if any(node.results[1:]):
        taps = node.results[1].spec.dtype
        return Kernel(lambda operands, _: _pool_with_taps(op.window, taps, *operands))
    return Kernel(lambda operands, _: pool(op.window, *operands))


_WITH_PLACES: dict[type, Callable[..., Any]] = {
    Draw: _draw,
    Epilogue: _epilogue,
    LiveNorm: _live_norm,
    Folds: _folds,
    Pointwise: pointwise.run,
    **norm_nodes.RUNNERS,
}
