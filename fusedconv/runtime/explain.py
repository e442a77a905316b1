"""explain: what a model's last call ran, what stayed in Python, and why."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from fusedconv.backends.nodes import Kernel
from fusedconv.graph.graph import Graph, Node
from fusedconv.graph.ops import Call, Composite, Conv, Epilogue, Excite, Joined, LiveNorm, Pointwise
from fusedconv.runtime import methods
from fusedconv.runtime.models import check_model
from fusedconv.runtime.planner import Executable
from fusedconv.runtime.prediction import predict
from fusedconv.runtime.training import Training

_ALONE = "nothing that can be fused has its output to itself"
_NOT_A_NODE = "it is transposed and has groups, or it trains and is not a plain 2-D convolution"


class Layer(NamedTuple):
    name: str
    pattern: str | None  # None if it was left alone.
    reason: str | None
    kernel: str | None
    microseconds: float | None


class Launch(NamedTuple):
    operation: str
    layers: tuple[str, ...]
    kernel: str
    microseconds: float | None  # If it was tuned.


@dataclass(frozen=True, repr=False)
class PlanReport:
    """`method` is the one that the plan stands for, such as "decoder.forward".

    With a gradient it has `segments`, and the steps of their backward passes follow its own.
    """

    method: str
    launches: tuple[Launch, ...]
    arena_bytes: int
    why_uncaptured: str | None
    graph: str
    segments: int = 0

    def __repr__(self) -> str:
        why = self.why_uncaptured
        how = f"no CUDA graph, as {why}" if why else "a CUDA graph from its third call"
        size = f"{len(self.launches)} steps, {self.arena_bytes / 2**20:.1f} MiB of feature maps"
        size += f", backward segments: {self.segments}" if self.segments else ""
        rows = [
            (o, k, _time(t), ", ".join(filter(None, names))) for o, names, k, t in self.launches
        ]
        table = _table([("step", "kernel", "time", "layers"), *rows])
        return "\n  ".join([f"{self.method} ran as a plan: {size}; {how}", *table])


def _time(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:.1f} us"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


@dataclass(frozen=True, repr=False)
class Report:
    """`total` convolutions, `fused` of them, and for each of the `skipped` ones the reason."""

    layers: tuple[Layer, ...]
    plans: tuple[PlanReport, ...] = ()
    in_python: dict[str, str] = field(default_factory=dict)  # The reason for each such module.

    @property
    def total(self) -> int:
        return len(self.layers)

    @property
    def fused(self) -> int:
        return self.total - len(self.skipped)

    @property
    def skipped(self) -> dict[str, str]:
        return {layer.name: layer.reason for layer in self.layers if layer.reason is not None}

    def __repr__(self) -> str:
        rows = [
            (name or "(the model)", pattern or f"not fused: {why}", kernel or "", _time(time))
            for name, pattern, why, kernel, time in self.layers
        ]
        return "\n".join(
            [
                *_table([("layer", "pattern", "kernel", "time"), *rows]),
                *map(repr, self.plans),
                *(
                    f"{name or 'the model'} ran in Python: {why}"
                    for name, why in self.in_python.items()
                ),
                f"{self.fused} of {self.total} convolutions fused",
            ]
        )


def _join(*names: str) -> str:
    return ".".join(filter(None, names))


def _is_within(name: str, parent: str) -> bool:
    return not parent or f"{name}.".startswith(f"{parent}.")


def _last_events(names: dict[nn.Module, str]) -> list[tuple[str, str, Executable | str]]:
    """Those of the last call of the model, or of each part that has been called by itself since."""
    found = ((methods.attributes_of(module), name) for module, name in names.items())
    calls = [(each.last_call, name) for each, name in found if each is not None and each.last_call]
    taken: list[str] = []
    events = []
    for call, name in sorted(calls, key=lambda each: -each[0].time):
        if not any(_is_within(name, other) or _is_within(other, name) for other in taken):
            taken.append(name)
            own = ((names[m], method, how) for m, method, how in call.events if m in names)
            events += [each for each in own if _is_within(each[0], name)]
    return events


def _sequel(node: Node, readers: list[Any], trains: bool) -> Node | None:
    """A kernel of ours that goes on from a convolution's result, which training has to save."""
    kinds = (LiveNorm, Epilogue, Pointwise) if trains else (LiveNorm,)
    found = (r for r in readers if r and type(r.op) in kinds and r.inputs[0] is node.result)
    return next(found, None) if node.result else None


def _convolutions(graph: Graph, kernels: Sequence[Kernel | None], prefix: str) -> Iterator[Layer]:
    users = graph.users()

    def row(conv: Conv, node: Node | None, kernel: str | None, time: float | None) -> Layer:
        words = conv.absorbed
        if node and not words and node.result in graph.slices:
            words = ("concatenation",)
        while node and (node := _sequel(node, users[node.result], trains=bool(graph.kept))):
            words += node.op.absorbed  # type: ignore[union-attr]
        pattern, reason = (" + ".join(("conv", *words)), None) if words else (None, _ALONE)
        return Layer(
            "?" if conv.layer is None else _join(prefix, conv.layer), pattern, reason, kernel, time
        )

    for node, kernel in zip(graph.nodes, kernels, strict=True):
        op, (name, time) = node.op, kernel[1:3] if kernel else (None, None)
        if type(op) is Conv:
            yield row(op, node, name, time)
        elif type(op) is Composite:
            words = tuple(str(part.op) for part in op.parts if type(part.op) is not Conv)
            for conv in (part.op for part in op.parts if type(part.op) is Conv):
                yield row(conv._replace(absorbed=conv.absorbed + words), None, name, time)
        elif type(op) is Excite:
            for layer in op.convolutions:
                yield Layer(_join(prefix, layer or "?"), f"conv + {op}", None, name, time)
        elif type(op) is Joined:
            yield row(op.main, None, name, time)
            if op.shortcut:
                yield row(op.shortcut, None, "inside the layer that adds it", None)
            if op.follower:
                yield row(op.follower, None, "inside the layer before it", None)
        elif type(op) is Call and op.name == "convolution" and node.layers:
            yield Layer(_join(prefix, node.layers[0]), None, _NOT_A_NODE, name, None)


def _report_plan(prefix: str, method: str, plan: Executable) -> PlanReport:
    programs, size = plan.programs, plan.graph.arena_bytes
    launches = tuple(
        Launch(str(node.op), tuple(_join(prefix, n) for n in node.layers), *kernel[1:3])
        for program in programs
        for node, kernel in zip(program.graph.nodes, program.kernels, strict=True)
        if not node.is_view
    )
    why = next(filter(None, (program.why_uncaptured for program in programs)), None)
    if isinstance(plan, Training):
        why, size = plan.why_loose or why, size + plan.frame_bytes
    text = "\n\n".join(str(program.graph) for program in programs)
    return PlanReport(_join(prefix, method), launches, size, why, text, len(programs) - 1)


def explain(model: nn.Module) -> Report:
    """Reports on a fused or frozen model's last call.

    For a model that is plain or has not run yet, it says what a call with one image would do.
    """
    check_model(model)
    names = {module: name for name, module in model.named_modules()}
    events: list[Any] = _last_events(names) or [(n, "forward", how) for n, how in predict(model)]
    in_python = {name: f"its {method} {how}" for name, method, how in events if type(how) is str}
    plans = []
    ran: dict[str, Layer] = {}
    for prefix, method, how in events:
        layers: Iterable[Layer] = ()
        if isinstance(how, Graph):
            layers = _convolutions(how, [None] * len(how.nodes), prefix)
        elif not isinstance(how, str):
            plans.append(_report_plan(prefix, method, how))
            layers = _convolutions(how.graph, how.programs[0].kernels, prefix)
        for layer in layers:
            ran.setdefault(layer.name, layer)

    def row(name: str) -> Layer:
        layer = ran.get(name)
        parents = [parent for parent in in_python if _is_within(name, parent)]
        parent = max(parents, key=len, default=None)
        if parent == name:
            return layer or Layer(name, None, in_python[name], None, None)
        is_cut_off = layer and layer.reason == _ALONE and any(name == each[0] for each in events)
        if is_cut_off and parent is not None:
            return layer._replace(reason=f"{parent or 'the model'} ran in Python")  # type: ignore[union-attr]
        return layer or Layer(name, None, "no plan of the last call has it", None, None)

    convs = (name for module, name in names.items() if isinstance(module, nn.modules.conv._ConvNd))
    return Report(tuple(map(row, convs)), tuple(plans), in_python)
