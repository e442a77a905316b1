"""Keeps one method's plans: finds the one for a call, records it, or says why there is none."""

import functools
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedconv import torch_private
from fusedconv.backends.cuda import native
from fusedconv.capture.arguments import Arguments, flatten
from fusedconv.capture.guards import Guards
from fusedconv.capture.outputs import Template
from fusedconv.capture.reach import Reach
from fusedconv.capture.recorder import Recorder, current
from fusedconv.capture.transcript import Transcript
from fusedconv.graph.graph import Graph
from fusedconv.graph.obstacle import Obstacle
from fusedconv.runtime.frames import Frames
from fusedconv.runtime.inference import Inference, Overflow
from fusedconv.runtime.patience import Patience
from fusedconv.runtime.training import Training
from fusedconv.runtime.weights import RangeCheck
from fusedconv.runtime.workspace import Options, Workspaces

MOST_PLANS = 32
_MOST_VARIANTS = 4  # For the same arguments, as a GAN switches its parts between steps.
_RUNS_ONCE = "it is only the part before an obstacle"
_log = logging.getLogger("fusedconv")
_clock = itertools.count()
Executable = Inference | Training
# Hears of each executable that a call runs, and of why its Python ran.
Report = Callable[[Executable | str], None]


@dataclass(eq=False, slots=True)
class Plan:
    guards: Guards
    executable: Executable
    template: Template
    transcript: Transcript | None
    last_used: int = field(default_factory=_clock.__next__)

    def run(self, tensors: list[Tensor]) -> Any:
        return self.template.build(tensors + self.executable.run(tensors))


@dataclass(eq=False, slots=True)
class _Refusal:
    """It holds for all sizes."""

    guards: Guards
    reason: str
    transcript: None = None
    last_used: int = field(default_factory=_clock.__next__)


class _Key(NamedTuple):
    modes: Any
    kind: Any
    is_hooked: bool  # A checkpoint, or another hook, sees what the call saves for its gradient.


def _key_and_arguments(args: Any, kwargs: Any) -> tuple[_Key, Arguments]:
    modes = torch_private.modes()
    if modes is None or torch_private.is_transformed() or torch_private.is_compiler_watching():
        raise Obstacle("runs under a tracer, a compiler or another mode of PyTorch's")
    if torch_private.has_global_hooks():
        raise Obstacle("runs while a global hook is registered")
    arguments = flatten(args, kwargs)
    is_hooked = torch.is_grad_enabled() and torch_private.saved_tensor_hooks() is not None
    return _Key(modes, arguments.kind, is_hooked), arguments


class _Entry(NamedTuple):
    key: _Key
    sizes: Any  # None for a refusal.


class Planner:
    """`function` is the Python to replace, and it reads the attributes `names` of `module`.

    Threads share it without a lock, which the user's code would run under. At worst two record
    the same call.
    """

    def __init__(
        self, function: Callable[..., Any], module: Any, names: tuple[str, ...], options: Options
    ) -> None:
        self._function, self._module, self._names, self._options = function, module, names, options
        self._patience, self._frames = Patience(), Frames()
        self._known: dict[_Entry, tuple[Plan | _Refusal, ...]] = {}
        self._reach: Reach | None = None  # That of the last plan, which the next starts from.
        self._range_check = RangeCheck()
        # A checkpoint calls twice, and both calls must save the same tensors. So under such hooks
        # a call is either one plan or all plain PyTorch, and once refused it stays so.
        self._why_plain_under_hooks: str | None = None

    def _note_change(self) -> None:
        self._reach, self._range_check = None, RangeCheck()

    def call(self, args: Any, kwargs: Any, report: Report) -> Any:
        key = reason = None
        self._frames.age()
        try:
            key, arguments = _key_and_arguments(args, kwargs)
            if plan := self._find(key, arguments):
                result = plan.run(arguments.tensors)
                report(plan.executable)
                return result
        except Overflow:
            self._known = {}
            self._note_change()
        except Obstacle as obstacle:
            reason = str(obstacle)
        was_plain, current.is_plain = current.is_plain, key is not None and key.is_hooked
        try:
            if key is not None and reason is None:
                return self._record(key, arguments, args, kwargs, report)
            report(str(reason))
            return self._function(*args, **kwargs)
        finally:
            current.is_plain = was_plain

    def _find(self, key: _Key, arguments: Arguments) -> Plan | None:
        """None if the call should be recorded."""
        known: Any = self._known
        candidates = known.get((key, arguments.sizes), ()) + known.get((key, None), ())
        for found in candidates:
            if found.guards.hold():
                found.last_used = next(_clock)
                self._patience.repaid()
                if type(found) is _Refusal:
                    raise Obstacle(found.reason)
                if found.guards.knows_any(arguments.tensors):
                    raise Obstacle("is given an object that it also holds")
                return found
        if key.is_hooked and self._why_plain_under_hooks:
            raise Obstacle(self._why_plain_under_hooks)
        if not all(tensor.numel() for tensor in arguments.tensors):
            raise Obstacle("is given an empty tensor")
        if not (key.is_hooked or self._patience.allows_recording()):
            raise Obstacle(self._patience.reason)
        if candidates or (self._reach and not self._reach.snapshot.comparison()()):
            self._note_change()
            self._patience.wasted("reads something that keeps changing")
        return None

    def _executable(self, graph: Graph, weights: list[Tensor], options: Options) -> Executable:
        with torch_private.without_autocast():
            if graph.differentiable:
                return Training(graph, weights, options, self._range_check, self._frames)
            graph.differentiated.clear()
            return Inference(graph, weights, options, self._range_check)

    def _compute(self, report: Report, graph: Graph, *weights_and_inputs: Any) -> list[Tensor]:
        """Runs what was recorded before an obstacle, once."""
        weights, inputs = weights_and_inputs
        # In memory of its own, since the model's arena would keep this size for good.
        options = self._options._replace(captures=False, workspaces=Workspaces())
        executable = self._executable(graph, weights, options)
        executable.programs[0].why_uncaptured = _RUNS_ONCE
        if type(executable) is Training:
            executable.why_loose = _RUNS_ONCE
        report(executable)
        try:
            return executable.run(inputs)
        finally:
            options.workspaces.clear()

    def _drop_stale(self, reach: Reach) -> None:
        def usable(entries: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(each for each in entries if each.guards.may_hold_again(reach.objects))

        self._known = {k: found for k, entries in self._known.items() if (found := usable(entries))}

    def _remember(self, place: _Entry, entry: Plan | _Refusal) -> None:
        known = self._known.copy()
        if place.sizes and place not in known and any(place.sizes == each.sizes for each in known):
            self._patience.wasted("is given other values on each call")
        known[place] = (entry, *known.pop(place, ()))[:_MOST_VARIANTS]
        while sum(map(len, known.values())) > MOST_PLANS:
            del known[min(known, key=lambda each: max(found.last_used for found in known[each]))]
            if type(entry) is Plan and type(entry.executable) is Training:
                self._patience.wasted("is given too many sizes to repay a plan for each")
        self._known = known

    def _starting_point(self, key: _Key) -> Reach | Transcript:
        plans = [
            found[0] for place, found in self._known.items() if place.key == key and place.sizes
        ]
        if plans and plans[-1].transcript and plans[-1].guards.hold():
            return plans[-1].transcript
        earlier = self._reach
        return earlier.copy() if earlier else Reach()

    def _record(
        self, key: _Key, arguments: Arguments, args: Any, kwargs: Any, report: Report
    ) -> Any:
        module, known = self._module, self._starting_point(key)
        reach, has_changed = known if isinstance(known, Reach) else known.reach, self._reach is None
        members = module.named_modules() if isinstance(module, nn.Module) and known is reach else ()
        names = {id(member): name for name, member in members}
        recorder = Recorder(known, arguments, names, functools.partial(self._compute, report))
        recorder.reach(module, *torch_private.MODULE_ATTRIBUTES, *self._names)
        recording = recorder.record(self._function, args, kwargs)
        graph, weights = recording.graph, recording.weights
        pins_weights = graph is not None and not graph.differentiable
        guards = Guards(reach.snapshot.comparison(), reach.objects, weights, pins_weights)
        if has_changed:
            self._drop_stale(reach)
        if recording.obstacle:
            if known is reach or key.is_hooked:
                self._refuse(key, guards, recording.obstacle)
            else:
                for entry in itertools.chain(*self._known.values()):
                    entry.transcript = None  # The next call is watched.
            report(recording.obstacle)
            return recording.result
        assert graph and recording.template
        failure = None
        try:
            executable = self._executable(graph, weights, self._options)
            plan = Plan(guards, executable, recording.template, recording.transcript)
            result = plan.run(arguments.tensors)
        except Obstacle as obstacle:
            reason = str(obstacle)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failure = f"{type(error).__name__}: {error}".splitlines()[0]
            reason = f"has a plan that failed ({failure})"
            _log.debug("a plan failed", exc_info=True)
        else:
            # Under the caller's capture nothing could be tuned, so a later call will do better.
            if not torch_private.is_capturing(graph.device):
                self._reach = reach
                self._remember(_Entry(key, arguments.sizes), plan)
            report(executable)
            return result
        # The Python has just proved harmless, so it may run again, and raise the model's own error.
        result = self._function(*args, **kwargs)
        if failure and native.is_strict():
            raise RuntimeError(
                f"FUSEDCONV_STRICT forbids plain PyTorch, but a plan failed: {failure}"
            )
        self._refuse(key, guards, reason)
        report(reason)
        return result

    def _refuse(self, key: _Key, guards: Guards, reason: str) -> None:
        if key.is_hooked:
            self._why_plain_under_hooks = reason
        elif guards.hold():
            self._remember(_Entry(key, None), _Refusal(guards, reason))
        else:
            self._patience.failed(reason)
