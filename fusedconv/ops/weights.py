"""Parameters as their convolutions want them: cast, reordered, and with frozen norms folded in.

For `fuse` alone. A gradient gets its parameter's very strides, which DDP and optimizers count on.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedconv.backends.cuda.native import has_kernels
from fusedconv.backends.cuda.weights import Copies
from fusedconv.graph.layout import dense_strides
from fusedconv.graph.values import TensorSpec
from fusedconv.ops.checks import are_dense_vectors
from fusedconv.ops.known_calls import without_wrappers
from fusedconv.ops.routing import DIRECT, choose_backward_route

Norm = Sequence[Tensor | None]  # Gamma, beta, the mean and the variance.


class Conversion(NamedTuple):
    own: TensorSpec  # The parameter's, made dense.
    working: TensorSpec
    on_kernel: bool
    eps: float | None = None  # Set if a norm is folded in.

    def folding(self, norm: Norm, eps: float) -> "Conversion | None":
        fits = (
            self.on_kernel
            and are_dense_vectors(norm, self.own.shape[0], torch.float32, self.own.device)
            and not any(t.requires_grad for t in norm if t is not None)
        )
        return self._replace(eps=eps) if fits else None


def conversion_of(weight: Tensor, dtype: torch.dtype, channels_last: bool) -> Conversion:
    shape, strides = tuple(weight.shape), torch.empty_like(weight, device="meta").stride()
    return Conversion(
        TensorSpec(shape, strides, weight.dtype, weight.device),
        TensorSpec(shape, dense_strides(shape, channels_last), dtype, weight.device),
        torch.float64 not in (weight.dtype, dtype) and has_kernels(weight),
    )


def composed(source: Tensor, to: TensorSpec, scale: Tensor | None) -> Tensor:
    """A copy made of differentiable operators."""
    source = source if scale is None else source * scale.view(-1, 1, 1, 1)
    return source.new_empty_strided(to.shape, to.strides, dtype=to.dtype).copy_(source)


def convert(
    conversions: Sequence[Conversion], weights: Sequence[Tensor], norms: Sequence[Any]
) -> list[tuple[Tensor, Any, Any]]:
    """Each working weight, with its folded norm's scale and shift."""
    copies, results = Copies(weights[0].get_device()), []
    for conversion, weight, norm in zip(conversions, weights, norms, strict=True):
        _, working, on_kernel, eps = conversion
        if eps is not None:
            results.append(copies.folded(weight, working, norm, eps))
            continue
        if weight.dtype != working.dtype or weight.stride() != working.strides:
            weight = (copies.scaled if on_kernel else composed)(weight, working, None)
        results.append((weight, None, None))  # type: ignore[arg-type]
    copies.launch()
    return results


def convert_back(
    conversions: Sequence[Conversion], grads: Sequence[Any], scales: Sequence[Any], direct: bool
) -> list[Tensor | None]:
    """The parameters' gradients. Unless `direct`, from differentiable operators."""
    copies, results = Copies(conversions[0].own.device.index), []
    for (own, _, on_kernel, _), grad, scale in zip(conversions, grads, scales, strict=True):
        if grad is not None and (
            scale is not None or grad.dtype != own.dtype or grad.stride() != own.strides
        ):
            grad = (copies.scaled if direct and on_kernel else composed)(grad, own, scale)
        results.append(grad)
    copies.launch()
    return results


class _Convert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, conversion: Conversion, norm: Norm) -> Any:
        ((result, ctx.scale, shift),) = convert([conversion], [weight], [norm])
        ctx.conversion = conversion
        ctx.set_materialize_grads(False)
        if shift is not None:
            ctx.mark_non_differentiable(shift)
        return result, shift

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:  # type: ignore[override]
        direct = grad is not None and choose_backward_route(grad) is DIRECT
        return *convert_back([ctx.conversion], [grad], [ctx.scale], direct), None, None


# (weight, conversion, norm) -> (the working weight, the folded norm's shift or None)
convert_one = without_wrappers(_Convert)
