"""A convolution with its prologue, epilogue and moments: in one kernel, partly so, or apart."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fusedconv.backends import gradient_nodes as plain
from fusedconv.backends.cuda import composed, native
from fusedconv.backends.cuda.cache_folder import digest
from fusedconv.backends.cuda.choice import APART, EPILOGUE, MOMENTS, PROLOGUE, Choice
from fusedconv.backends.cuda.jit.compiler import compile_ahead
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, gpu_of
from fusedconv.backends.cuda.operands import BoundRunner
from fusedconv.backends.cuda.problems import problem_of
from fusedconv.backends.cuda.tuning.search import ConvSearch, Settings
from fusedconv.backends.cuda.tuning.trial import Trial, deviations_of
from fusedconv.backends.nodes import Kernel, run_in_turn
from fusedconv.graph.composite import Group, compose, group_of, parts_of
from fusedconv.graph.graph import Node
from fusedconv.graph.layout import pitch_of
from fusedconv.graph.ops import Composite, Conv, DataGrad, Pointwise
from fusedconv.graph.values import TensorSpec, Value

_MOST_CHOICES_FOR_A_PART = 2  # For a kernel that leaves one of the neighbours out.


def taken(group: Group, joins: int) -> Group:
    prologue, core, epilogue, moments = group
    pairs = (prologue, PROLOGUE), (epilogue, EPILOGUE), (moments, MOMENTS)
    prologue, epilogue, moments = (node if joins & bit else None for node, bit in pairs)
    return Group(prologue, core, epilogue, moments)


@dataclass(eq=False)
class GroupProblem:
    """`node` has the whole group. `kernel_for` gives the kernel of a node that runs apart."""

    node: Node
    kernel_for: Callable[[Node], Kernel]
    runners: dict[Any, Any] = field(default_factory=dict, init=False)

    @functools.cached_property
    def group(self) -> Group:
        return group_of(parts_of(self.node))

    @property
    def dtype(self) -> torch.dtype:
        return self.group.core.result.spec.dtype

    def stored(self, part: Group) -> list[Value]:
        """What the caller or the rest of the group reads of this part of it."""
        read = {value for node in self.group.nodes if node not in part for value in node.inputs}
        made = (value for node in part.nodes for value in node.results)
        return [value for value in made if value in read or value in self.node.results]

    def composed(self, joins: int) -> composed.ComposedConv | None:
        part = taken(self.group, joins)
        return composed.of_group(part, self.stored(part))

    def choices(self, gpu: Gpu) -> Iterator[Choice]:
        """An epilogue never costs more than its own pass. A prologue and moments can.

        A norm's sums in training have better kernels than a part would leave them.
        """
        group = self.group
        options = {PROLOGUE * bool(group.prologue), 0}, {MOMENTS * bool(group.moments), 0}
        subsets = sorted(map(sum, itertools.product(*options)), reverse=True)
        is_indivisible = group.sums_batch or (group.moments and len(group.moments.inputs) > 1)
        for subset in subsets[:1] if is_indivisible else subsets:
            joins = subset | EPILOGUE * bool(group.epilogue)
            if joins and (conv := self.composed(joins)):
                most = None if subset == subsets[0] else _MOST_CHOICES_FOR_A_PART
                yield from (
                    c._replace(joins=joins) for c in itertools.islice(conv.choices(gpu), most)
                )

    def launches(self, gpu: Gpu) -> Iterator[Launch]:
        for choice in self.choices(gpu):
            yield self.composed(choice.joins).launch(gpu, choice)  # type: ignore[union-attr]


@functools.lru_cache(1024)
def known_problem(op: Composite, inputs: Any, results: Any, kernel_for: Any) -> GroupProblem:
    node = Node(op, tuple(map(Value, inputs)), tuple(map(Value, results)))
    return GroupProblem(node, kernel_for)


def _nameless(op: Any) -> Any:
    if type(op) is DataGrad:
        return DataGrad(_nameless(op.conv))
    return op._replace(layer=None, absorbed=()) if type(op) is Conv else op


def group_problem(group: Group, results: list[Value], kernel_for: Any) -> GroupProblem:
    """Equal layers share one."""
    nodes = [replace(node, op=_nameless(node.op)) for node in group.nodes]
    node: Any = compose(nodes, results)
    specs = (tuple(value.spec for value in values) for values in (node.inputs, node.results))
    return known_problem(node.op, *specs, kernel_for)


class GroupRunner:
    """Takes the inputs of the problem's node, and returns its results."""

    def __init__(self, gpu: Gpu, p: GroupProblem, choice: Choice, kernel_for: Any) -> None:
        self._inputs, self._results = p.node.inputs, list(p.node.results)
        self.moments: TensorSpec | None = None
        self._steps: list[tuple[Node, Kernel]] = []
        part, conv = taken(p.group, choice.joins), p.composed(choice.joins)
        if choice.kind == APART:
            self._add_apart(p, kernel_for)
            return
        for node in p.group.nodes:
            if node not in part:
                self._steps.append((node, kernel_for(node)))
            elif node is part.core and conv:
                results = [*conv.results]
                if part.moments:
                    self.moments = conv.moments(gpu, choice)
                    results[-1] = self._in_place_of(part.moments, self.moments)
                runner = BoundRunner(gpu, conv.bind(gpu, choice), conv.operands, conv.results)
                runner.launcher.load()
                fused = Node(node.op, tuple(conv.operands), tuple(results))
                self._steps.append((fused, Kernel(runner, needs_places=True)))

    def _in_place_of(self, moments: Node, spec: TensorSpec) -> Value:
        self._results[self._results.index(moments.result)] = sums = Value(spec)
        return sums

    def _add_apart(self, p: GroupProblem, kernel_for: Any) -> None:
        """As a plan would run them, where a sum need not have a pass to itself."""
        (_, core, epilogue, moments), nodes = p.group, p.group.nodes
        if epilogue and moments and moments.inputs[-1] in epilogue.results:
            nodes[-2:] = [compose(nodes[-2:], p.stored(Group(epilogue, moments, None, None)))]
        elif moments and p.group.sums_batch and type(core.op) is Conv:
            nodes[nodes.index(core)] = summing = replace(core, op=core.op._replace(feeds_norm=True))
            if spec := kernel_for(summing).moments:
                summing.results += (self._in_place_of(nodes.pop(), spec),)
        self._steps = [(node, kernel_for(node)) for node in nodes]

    def __call__(self, *operands: Tensor) -> tuple[Tensor, ...]:
        known = run_in_turn(self._steps, dict(zip(self._inputs, operands, strict=True)))
        return tuple(known[value] for value in self._results)


def _form(value: Value) -> str:
    """Without the batch and image size."""
    shape, strides, dtype, _ = value.spec
    return f"{dtype} of rank {len(shape)}, pitch {pitch_of(shape, strides)}"


class GroupSearch:
    def __init__(self, problem: GroupProblem, settings: Settings) -> None:
        self._problem, self._main = problem, problem_of(problem.group.core)
        self._gpu, self._is_enabled = gpu_of(self._main.x.device.index), settings.cudnn_enabled
        main, node = ConvSearch(self._main, settings), problem.node
        assert type(node.op) is Composite
        parts: list[Any] = [
            (op.expression, sorted(op.per_channel), *others) if type(op) is Pointwise else others
            for op, *others in node.op.parts
        ]
        maps = [*node.inputs, *(v for v in node.results if v.spec.dtype != torch.float64)]
        parts += ["over the batch"] * problem.group.sums_batch
        first = problem.group.expansion
        parts += [ConvSearch(problem_of(first), settings).family] if first else []
        self.family = f"{main.family} | {digest(repr((parts, *map(_form, maps))).encode())}"
        self.key = f"{self.family} | {' '.join(str(v.spec.shape) for v in (*maps, *node.results))}"
        self.size, self._name = main.size, f"{main}, with its neighbours"
        self.avoids_torch = False

    def __str__(self) -> str:
        return self._name

    def guesses(self) -> Iterator[Choice]:
        yield Choice(APART)

    def candidates(self, exhaustive: bool = False) -> Iterator[Choice]:
        p, gpu = self._problem, self._gpu
        if self._is_enabled:
            compile_ahead((launch.variant for launch in p.launches(gpu)), gpu.capability)
        yield Choice(APART)
        yield from p.choices(gpu) if self._is_enabled else ()

    def build(self, choice: Choice) -> GroupRunner | None:
        p = self._problem
        if choice.kind != APART:
            conv = p.composed(choice.joins) if self._is_enabled else None
            if not (conv and conv.can_run(self._gpu, choice)):
                return None
        try:
            return GroupRunner(self._gpu, p, choice, p.kernel_for)
        except native.KernelFailure:
            return None

    @functools.cached_property
    def trial(self) -> Trial:
        p, main = self._problem, self._main
        inputs, (_, core, _, moments) = p.node.inputs, p.group
        convs = filter(None, (p.group.expansion, core))
        weights = {node.inputs[1]: deviations_of(problem_of(node))[1] for node in convs}
        deviations = [weights.get(value, 1) for value in inputs]
        trusted = GroupRunner(self._gpu, p, Choice(APART), plain.kernel_for)
        position = p.node.results.index(moments.result) if moments else None
        channels = core.result.spec.shape[1]

        def comparable(results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            """Totals of about 1 for each image, since runners differ in their parts."""
            if position is None or moments is None:
                return results
            powers, images = moments.result.spec.shape[:2]
            pixels = core.result.spec.count // (images * channels)
            first, *second = sums = results[position].view(powers, images, -1, channels).sum(2)
            if len(moments.inputs) > 1:
                totals = list(sums / pixels**0.5)
            else:
                totals = [first / pixels, *((each / pixels).sqrt() for each in second)]
            return *results[:position], torch.cat(totals, 1), *results[position + 1 :]

        return Trial(
            main,
            [value.spec for value in inputs],
            *(deviations, trusted, 2 * torch.finfo(main.dtype).eps),
            image=inputs.index(p.group.x),
            comparable=comparable,
            torch_may_win=False,
        )
