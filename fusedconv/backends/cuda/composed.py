"""Convolutions on the kernels that take any prologue and epilogue: their choices and operands."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fusedconv.backends.cuda.choice import DEPTHWISE, GENERAL, IMAGE, PATCH, Choice
from fusedconv.backends.cuda.jit.launch import Gpu, Launch
from fusedconv.backends.cuda.kernels import depthwise, depthwise_gradient, expansion, first_layer
from fusedconv.backends.cuda.kernels.fused_expression import LANES
from fusedconv.backends.cuda.kernels.hopper import general
from fusedconv.backends.cuda.operands import Bound, BoundRunner, pitched_specs
from fusedconv.backends.cuda.problems import mirror_of, problem_of
from fusedconv.backends.fusions import FusionBuilder, in_order, prologue_of
from fusedconv.backends.problem import DATA_GRAD, FORWARD, ConvProblem, FusedConv, Fusion
from fusedconv.graph.composite import Group
from fusedconv.graph.layout import dense_strides
from fusedconv.graph.ops import DataGrad
from fusedconv.graph.values import TensorSpec, Value

# With more, computing the borders of each tile again costs more than the expanded tensor does.
_MOST_CHANNELS_TO_EXPAND = 48
_FORWARD, _EXPANDED, _GRADIENT, _MIRRORED = "forward", "expanded", "gradient", "mirrored"
_MODULES: dict[str, dict[str, Any]] = {
    _FORWARD: {GENERAL: general, PATCH: general, DEPTHWISE: depthwise, IMAGE: first_layer},
    _EXPANDED: {DEPTHWISE: expansion},
    _GRADIENT: {DEPTHWISE: depthwise_gradient},
    _MIRRORED: {GENERAL: general, PATCH: general, DEPTHWISE: depthwise},
}


@functools.lru_cache(1024)
def _choices(gpu: Gpu, form: str, *layers: FusedConv) -> list[Choice]:
    modules = dict.fromkeys(_MODULES[form].values())
    return [choice for module in modules for choice in module.choices(gpu, *layers)]


class ComposedConv(NamedTuple):
    """A problem, and the values that its kernel's addresses belong to."""

    form: str
    layers: tuple[FusedConv, ...]  # An expansion comes before the layer that reads it.
    operands: list[Value]
    wanted: list[TensorSpec | None]  # None for an operand that is taken as it comes.
    results: list[Value]
    mirrored_groups: int = 0  # See `Bound`.

    @property
    def p(self) -> FusedConv:
        return self.layers[-1]

    def _ask(self, gpu: Gpu, function: str, choice: Choice) -> Any:
        return getattr(_MODULES[self.form][choice.kind], function)(gpu, *self.layers, choice)

    def choices(self, gpu: Gpu) -> list[Choice]:
        """The few that should be fastest."""
        return _choices(gpu, self.form, *self.layers)

    def can_run(self, gpu: Gpu, choice: Choice) -> bool:
        """Also for a choice that was made for another size."""
        return choice.kind in _MODULES[self.form] and self._ask(gpu, "can_run", choice)

    def moments(self, gpu: Gpu, choice: Choice) -> TensorSpec:
        (images, channels), parts = self.p.out_shape[:2], self._ask(gpu, "moment_parts", choice)
        images = 1 if self.p.sums_batch else images
        shape = self.p.powers, images, parts, channels
        return TensorSpec(shape, dense_strides(shape, False), torch.float64, self.p.x.device)

    def launch(self, gpu: Gpu, choice: Choice) -> Launch:
        return self._ask(gpu, "launch", choice)

    def bind(self, gpu: Gpu, choice: Choice) -> Bound:
        launch = self.launch(gpu, choice)
        return Bound(launch, self.operands, self.wanted, self.results, self.mirrored_groups)


def _with_row(spec: TensorSpec) -> TensorSpec:
    if not spec.shape:
        return spec
    (*shape, length), (*strides, step) = spec[:2]
    return spec._replace(shape=(*shape, 1, length), strides=(*strides, length * step, step))


def _as_image(p: FusedConv) -> FusedConv:
    """A sequence is an image of one row."""

    def lifted(fusion: Any) -> Any:
        specs = (tuple(map(_with_row, each)) for each in fusion[1:]) if fusion else ()
        return fusion and Fusion(fusion.op, *specs)

    return p._replace(
        x=_with_row(p.x),
        weight=_with_row(p.weight),
        stride=(1, *p.stride),
        padding=(0, *p.padding),
        dilation=(1, *p.dilation),
        prologue=lifted(p.prologue),
        epilogue=lifted(p.epilogue),
    )


def _compose(
    p: ConvProblem,
    inputs: Sequence[Any],
    before: tuple[Fusion | None, list[Value]],
    after: tuple[Fusion, list[Value]],
    results: list[Value],
    **options: Any,
) -> ComposedConv | None:
    form = {FORWARD: _FORWARD, DATA_GRAD: _GRADIENT}.get(p.direction)
    if form is None or (form == _GRADIENT and p.groups == 1):
        return None
    if not p.channels_last or p.dtype.itemsize != 2:
        return None
    x, weight, *_ = wanted = pitched_specs(p)[:2]
    if p.groups == 1 and p.x.shape[1] < LANES:  # A first layer reads the caller's image as it is.
        x, wanted[0] = p.x, None
    assert x and weight
    geometry = p.stride, p.padding, p.dilation, p.groups
    fused = FusedConv(x, weight, *geometry, before[0], after[0], from_end=p.from_end, **options)
    others = before[1] + after[1]
    layer = _as_image(fused) if len(p.stride) == 1 else fused
    wanted += [value.spec for value in others]
    return ComposedConv(form, (layer,), [*inputs[:2], *others], wanted, results)


def own_epilogue(p: ConvProblem) -> tuple[list[Any], Value, FusionBuilder]:
    """Values for the problem's operands and result, and its epilogue on those."""
    inputs, y = [spec and Value(spec) for spec in p.specs], Value(p.result)
    builder = FusionBuilder(y)
    builder.add_epilogue(p.activation, inputs[2:], p.mask_gates)
    return inputs, y, builder


def of_problem(gpu: Gpu, p: ConvProblem) -> tuple[ComposedConv | None, list[Any]]:
    """And the values that stand for its operands. Before a live norm it sums, if a kernel can."""
    inputs, y, builder = own_epilogue(p)
    before: Any = None, []
    after = builder.fusion([y]), builder.operands
    if p.feeds_norm:
        summing = _compose(p, inputs, before, after, [y, y.like()], powers=2, sums_batch=True)
        if summing and summing.choices(gpu):
            return summing, inputs
    return _compose(p, inputs, before, after, [y]), inputs


def _expanded(group: Group, results: Sequence[Value]) -> ComposedConv | None:
    assert group.expansion is not None
    first = of_group(Group.alone(group.expansion), group.expansion.results)
    second = of_group(group._replace(prologue=None), results)
    if not (first and second) or first.p.x.shape[1] > _MOST_CHANNELS_TO_EXPAND:
        return None
    operands, wanted = first.operands + second.operands[1:], first.wanted + second.wanted[1:]
    return ComposedConv(_EXPANDED, (first.p, second.p), operands, wanted, second.results)


def _of_gradient(group: Group, results: Sequence[Value]) -> ComposedConv | None:
    """For groups of more than 8 channels, it is a forward convolution with a mirrored weight."""
    p, (dy, weight, addend, gate) = problem_of(group.core), group.core.inputs
    inputs = [dy, weight, None, None, addend, gate]
    if p.groups > 1 and p.weight.shape[1] <= LANES:
        return _with_neighbours(p, inputs, group, results)
    mirror = mirror_of(p)
    if not (mirror and (conv := _with_neighbours(mirror, inputs, group, results))):
        return None
    conv = conv._replace(form=_MIRRORED)
    if group.core.op.unmirrored:  # type: ignore[union-attr]
        return conv
    return conv._replace(wanted=[conv.wanted[0], None, *conv.wanted[2:]], mirrored_groups=p.groups)


def _with_neighbours(
    p: ConvProblem, inputs: list[Any], group: Group, results: Sequence[Value]
) -> ComposedConv | None:
    prologue, core, epilogue, moments = group
    kept = [value for value in results if prologue and value is prologue.result]
    ordered = in_order([value for value in results if value not in kept], moments)
    maps = ordered[:-1] if moments else ordered
    builder = FusionBuilder(core.result, maps)
    builder.add_epilogue(p.activation, inputs[2:], p.mask_gates)
    if epilogue:
        builder.add_pointwise(epilogue)
    after = builder.fusion(maps, moments.inputs if moments else ()), builder.operands
    return _compose(
        *(p, inputs, prologue_of(group), after, kept + ordered),
        powers=moments.result.spec.shape[0] if moments else 0,
        sums_batch=group.sums_batch,
        eps=getattr(prologue and prologue.op, "eps", None),
        stores_prologue=bool(kept),
    )


def of_group(group: Group, results: Sequence[Value]) -> ComposedConv | None:
    """`results` are the group's values that must be stored."""
    if group.expansion:
        return _expanded(group, results)
    if type(group.core.op) is DataGrad:
        return _of_gradient(group, results)
    p = replace(problem_of(group.core), x=group.x.spec)
    if group.prologue and group.x.spec.dtype != p.dtype:
        return None
    return _with_neighbours(p, [group.x, *group.core.inputs[1:]], group, results)


class ComposedRunner:
    """Takes a problem's six operands. Making one waits for its kernel to compile.

    If it has `moments`, it returns those too, as the rows that a live norm takes.
    """

    workspace_bytes = 0

    def __init__(self, gpu: Gpu, p: ConvProblem, choice: Choice) -> None:
        composed, inputs = of_problem(gpu, p)
        assert composed is not None
        self._result, self.moments = p.result, None
        if composed.p.powers:
            shape, strides, dtype, device = composed.moments(gpu, choice)
            self.moments = TensorSpec((2, *shape[2:]), strides[1:], dtype, device)
        self._run = BoundRunner(gpu, composed.bind(gpu, choice), inputs, composed.results)
        self._run.launcher.load()

    def __call__(self, *operands: Any, into: Any = None, next_into: Any = None) -> Any:
        y = self._result.empty() if into is None else into
        if self.moments is None:
            return self._run(operands, [y])[0]
        return tuple(
            self._run(operands, [y, self.moments.empty() if next_into is None else next_into])
        )
