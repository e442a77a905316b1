"""Brings operands into the dtype, order and alignment that a plan or a kernel needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusedconv.backends.cuda.jit.launch import Gpu, Launch, Launcher
from fusedconv.backends.cuda.kernels import elementwise, weights
from fusedconv.backends.cuda.native import empty
from fusedconv.backends.problem import ConvProblem
from fusedconv.graph.layout import dense_strides, pitched_strides, same_order
from fusedconv.graph.values import TensorSpec, Value

Specs = Sequence[TensorSpec | None]
_ALIGNMENT = 16


def mask_dtype(mask: TensorSpec, dtype: torch.dtype) -> torch.dtype:
    return mask.dtype if mask.dtype in (torch.bool, torch.int8, dtype) else torch.float32


def dense_specs(p: ConvProblem) -> list[TensorSpec | None]:
    """Each operand, dense and in the result's dtype and layout."""

    def image(shape: tuple[int, ...], dtype: torch.dtype = p.dtype) -> TensorSpec:
        return TensorSpec(shape, dense_strides(shape, p.channels_last), dtype, p.x.device)

    def vector(spec: TensorSpec) -> TensorSpec:
        return spec._replace(strides=(1,) * len(spec.shape), dtype=p.dtype)

    return [
        image(p.x.shape),
        image(p.weight.shape),
        p.bias and vector(p.bias),
        p.scale and vector(p.scale),
        p.residual and image(p.out_shape),
        p.mask and image(p.out_shape, mask_dtype(p.mask, p.dtype)),
    ]


def pitched_specs(p: ConvProblem) -> list[TensorSpec | None]:
    """The same, but x and the residual stay where they are if they are slices."""
    specs = dense_specs(p)
    for i, pitch in ((0, p.x_pitch), (4, p.residual_pitch)):
        if (spec := specs[i]) and pitch != spec.shape[1]:
            specs[i] = spec._replace(strides=pitched_strides(spec.shape, pitch))
    return specs


def _fits(given: TensorSpec, wanted: TensorSpec) -> bool:
    return (given.shape, given.dtype) == (wanted.shape, wanted.dtype) and same_order(
        wanted.shape, given.strides, wanted.strides
    )


class Conformer:
    """An operand whose wanted spec is None is taken as it comes."""

    def __init__(self, given: Specs, wanted: Specs) -> None:
        self._wanted = wanted
        pairs = enumerate(zip(given, wanted, strict=True))
        self._misfits = {i for i, (has, wants) in pairs if has and wants and not _fits(has, wants)}

    def addresses(self, operands: Sequence[Any]) -> tuple[list[int], Any]:
        """0 for an absent operand. The second item must be kept until the launch."""
        addresses = elementwise.addresses(*operands)
        if not self._misfits and elementwise.are_aligned(*addresses):
            return addresses, None
        copies = []
        for i, wanted in enumerate(self._wanted):
            if wanted and (i in self._misfits or addresses[i] % _ALIGNMENT):
                shape, strides, dtype, device = wanted
                if i in self._misfits:
                    copies.append(empty(shape, strides, dtype, device.index).copy_(operands[i]))
                else:  # Its elements may repeat.
                    copies.append(operands[i].as_strided((wanted.span,), (1,)).clone())
                addresses[i] = copies[-1].data_ptr()
        return addresses, copies


class Bound(NamedTuple):
    """A launch, and the values whose addresses it takes. `wanted` is as for `Conformer`."""

    launch: Launch
    operands: Sequence[Value | None]
    wanted: Specs
    results: Sequence[Value]
    mirrored_groups: int = 0  # With these, the second operand is a weight that must be mirrored.


class BoundRunner:
    """Takes a tensor for each of the `inputs`, and a place for each of the `results`."""

    def __init__(
        self, gpu: Gpu, bound: Bound, inputs: Sequence[Value | None], results: Sequence[Value]
    ) -> None:
        self.launcher = Launcher(gpu, [bound.launch])
        self._operands = [inputs.index(value) for value in bound.operands]
        self._results = [results.index(value) for value in bound.results]
        given = [value.spec if value else None for value in bound.operands]
        self._addresses = Conformer(given, bound.wanted).addresses
        self._mirrored_groups = bound.mirrored_groups

    def __call__(self, operands: Sequence[Any], places: list[Any]) -> list[Any]:
        given = [operands[i] for i in self._operands]
        if self._mirrored_groups:
            given[1] = weights.mirrored(given[1], given[0].dtype, self._mirrored_groups)
        addresses, _copies = self._addresses(given)
        self.launcher.launch(addresses + [places[i].data_ptr() for i in self._results])
        return places
