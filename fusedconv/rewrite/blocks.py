"""A trainable model's neighbouring convolutions, run as one autograd Function where they fit."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedconv.activations import IDENTITY
from fusedconv.backends.dtypes import autocast_dtype
from fusedconv.graph.values import TensorSpec
from fusedconv.ops import batch_norm
from fusedconv.ops.block import Layer, run_block, with_shortcuts_deferred
from fusedconv.ops.conv_checks import describe
from fusedconv.ops.routing import PLAIN, choose_route
from fusedconv.ops.weights import Conversion
from fusedconv.rewrite import layout
from fusedconv.rewrite.steps import fits
from fusedconv.rewrite.training import TrainableConv, running_statistics
from fusedconv.torch_private import guard_for


class Member(NamedTuple):
    """A block's layer and the values that it reads, numbered as in `Layer`."""

    step: TrainableConv
    source: int
    residual: int | None


class _Plan(NamedTuple):
    modes: Any
    fits: Callable[..., bool]
    dtype: torch.dtype
    folds_first: list[bool]
    layers: list[Layer] | None  # None if they must run one by one.


class Block:
    """Layers with one input and one output, and with a ReLU or no activation."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self.parts = [member.step for member in members]
        self._plan: _Plan | None = None

    def __call__(self, x: Any) -> Any:
        sources = [step.sources() for step in self.parts]
        tensors = [x, *[t for own in sources for t in own if t is not None]]
        lives = [step.is_live for step in self.parts]
        absent = [t is None for own in sources for t in own]
        modes = lives, absent, autocast_dtype(x), layout.state.in_region
        plan = self._plan
        if plan is None or plan.modes != modes or not plan.fits(*tensors):
            if choose_route(*tensors) is PLAIN:
                return self._one_by_one(x)
            plan = self._plan = _Plan(modes, guard_for(tensors), *self._lay_out(x))
        if plan.layers is None:
            return self._one_by_one(x)

        norms, inputs = [], [x if x.dtype == plan.dtype else x.to(plan.dtype)]
        for step, own, is_live, folds_first in zip(
            self.parts, sources, lives, plan.folds_first, strict=True
        ):
            weight, bias = step.folded() if folds_first else own[:2]
            inputs += weight, bias, *(own[2:4] if is_live else (None, None))
            norms.append(running_statistics(step.norm) if is_live else own[2:])
        return run_block(plan.layers, norms, *inputs)

    def _one_by_one(self, x: Any) -> Any:
        values = [x]
        for step, source, residual in self._members:
            values.append(step(values[source], *([] if residual is None else [values[residual]])))
        return values[-1]

    @torch.no_grad()
    def _lay_out(self, x: Tensor) -> tuple[torch.dtype, list[bool], list[Layer] | None]:
        dtype, channels_last = working_format = self.parts[0].working_format(x)
        is_cast = autocast_dtype(x) == dtype and x.is_floating_point() and x.dtype != torch.float64
        # A residual is not cast by autocast: it widens the sum.
        is_cast = is_cast and all(member.residual != 0 for member in self._members)
        is_uniform = all(step.working_format(x) == working_format for step in self.parts)
        if x.dim() != 4 or x.numel() == 0 or not is_uniform or not (x.dtype == dtype or is_cast):
            return dtype, [], None
        values, folds_first, layers = [describe(x.detach().to(dtype))], [], []
        for member in self._members:
            conversion, folded = member.step.conversion(dtype, channels_last)
            if (layer := _layer_of(member, x, values, conversion, folded)) is None:
                return dtype, [], None
            folds_first.append(folded is not None)
            layers.append(layer)
            values.append(layer.problem.result)
        return dtype, folds_first, with_shortcuts_deferred(layers)


def _layer_of(
    member: Member, like: Tensor, values: list[TensorSpec], conversion: Conversion, folded: Any
) -> Layer | None:
    step, source, added = member
    _, bias, *norm = step.sources()
    bias, weight = folded[1] if folded else bias, conversion.working
    shift = None if bias is None else describe(bias)
    if conversion.eps is not None:
        shift = weight._replace(shape=weight.shape[:1], strides=(1,))
    operands, residual = (
        (values[source], weight, shift, None),
        None if added is None else values[added],
    )
    problem, _, is_ready = step.check(like, *operands, None, IDENTITY)
    result, is_live = problem.result, step.is_live
    if not is_ready or (residual and not fits(residual, result)):
        return None
    if not is_live:
        problem = step.check(like, *operands, residual, step.activation).problem
    elif batch_norm.is_supported(result, *norm):
        problem = problem.before_norm()
    else:
        return None
    step.last_problem = problem
    return Layer(problem, source, added, step.activation, is_live, result.strides, conversion)
