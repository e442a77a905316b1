"""Keeps one method's plans: finds the one for a call, records it, or says why there is none."""

import functools
import itertools
import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedconv import torch_private
from fusedconv.backends.cuda import native
from fusedconv.capture.arguments import Arguments, flatten
from fusedconv.capture.guards import Guards
from fusedconv.capture.outputs import Template
from fusedconv.capture.purity import Obstacle
from fusedconv.capture.reach import Reach
from fusedconv.capture.recorder import Recorder, Recording
from fusedconv.capture.transcript import Transcript
from fusedconv.graph.graph import Graph
from fusedconv.runtime.executable import Executable, Overflow
from fusedconv.runtime.weights import RangeCheck
from fusedconv.runtime.workspace import Workspaces

MOST_PLANS = 32
_log = logging.getLogger("fusedconv")
_clock = itertools.count()
# Hears of each executable that a call runs, and of why its Python ran.
Report = Callable[[Executable | str], None]


class Options(NamedTuple):
    """What all the modules of a frozen model have in common."""

    channels_last: bool
    captures: bool
    workspaces: Workspaces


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


class _Patience:
    """A recording costs many calls' time. Once several were wasted, they come ever more rarely."""

    _FREE, _CALLS_TO_REPAY, _LONGEST_PAUSE = 12, 64, 4096

    def __init__(self) -> None:
        self._debt, self._pause, self._has_just_failed = 0.0, 0, False
        self.reason = ""

    def wasted(self, reason: str) -> None:
        self._debt, self.reason = self._debt + 1, reason
        self._pause = min(int(4 ** min(self._debt - self._FREE, 8)), self._LONGEST_PAUSE)

    def failed(self, reason: str) -> None:
        """One failure may be a cache being filled. Two in a row are a habit."""
        if self._has_just_failed:
            self._debt = max(self._debt, self._FREE + 1)
        self._has_just_failed = True
        self.wasted(reason)

    def repaid(self) -> None:
        self._has_just_failed = False
        if self._debt > 0:
            self._debt -= 1 / self._CALLS_TO_REPAY

    def allows_recording(self) -> bool:
        self._pause -= 1
        return self._pause < 0


def _key_and_arguments(args: Any, kwargs: Any) -> tuple[Hashable, Arguments]:
    modes = torch_private.modes()
    if modes is None or torch_private.is_transformed() or torch_private.is_compiler_watching():
        raise Obstacle("runs under a tracer, a compiler or another mode of PyTorch's")
    if torch_private.has_global_hooks():
        raise Obstacle("runs while a global hook is registered")
    arguments = flatten(args, kwargs)
    if _is_differentiated(arguments) and torch_private.has_saved_tensor_hooks():
        raise Obstacle("runs under a checkpoint, or other hooks on saved tensors")
    return (modes, arguments.kind), arguments


def _is_differentiated(arguments: Arguments) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in arguments.tensors)


class Planner:
    """`function` is the Python to replace, and it reads the attributes `names` of `module`.

    Threads share it without a lock, which the user's code would run under. At worst two record
    the same call.
    """

    def __init__(
        self, function: Callable[..., Any], module: Any, names: tuple[str, ...], options: Options
    ) -> None:
        self._function, self._module, self._names, self._options = function, module, names, options
        self._patience = _Patience()
        self._forget()

    def _forget(self) -> None:
        self._known: dict[Hashable, Any] = {}  # Plans by (key, sizes), refusals by (key, None).
        self._reach: Reach | None = None  # That of the last plan, which the next starts from.
        self._range_check = RangeCheck()

    def _note_change(self) -> None:
        self._forget()
        self._patience.wasted("reads something that keeps changing")

    def call(self, args: Any, kwargs: Any, report: Report) -> Any:
        try:
            key, arguments = _key_and_arguments(args, kwargs)
            plan = self._find(key, arguments)
            if plan is not None:
                result = plan.run(arguments.tensors)
                report(plan.executable)
                return result
            reason = None
        except Overflow:
            self._forget()
            reason = None
        except Obstacle as obstacle:
            reason = str(obstacle)
        if reason is None:
            return self._record(key, arguments, args, kwargs, report)
        report(reason)
        return self._function(*args, **kwargs)

    def _find(self, key: Hashable, arguments: Arguments) -> Plan | None:
        """None if the call should be recorded."""
        found = self._known.get((key, arguments.sizes)) or self._known.get((key, None))
        if found and found.guards.hold():
            found.last_used = next(_clock)
            self._patience.repaid()
            if type(found) is _Refusal:
                raise Obstacle(found.reason)
            if found.guards.knows_any(arguments.tensors):
                raise Obstacle("is given an object that it also holds")
            return found
        reach = self._reach
        if found or (reach and not reach.snapshot.comparison()()):
            self._note_change()
        if not all(tensor.numel() for tensor in arguments.tensors):
            raise Obstacle("is given an empty tensor")
        if not self._patience.allows_recording():
            raise Obstacle(self._patience.reason)
        return None

    def _executable(self, graph: Graph, weights: list[Tensor], differentiated: bool) -> Executable:
        channels_last, captures, workspaces = self._options
        with torch_private.without_autocast():
            return Executable(
                *(graph, weights, workspaces, self._range_check),
                channels_last=channels_last,
                captures=captures,
                is_differentiated=differentiated,
            )

    def _compute(self, report: Report, graph: Graph, *weights_and_inputs: Any) -> list[Tensor]:
        """Runs what was recorded before an obstacle, once."""
        weights, inputs = weights_and_inputs
        executable = self._executable(graph, weights, False)
        executable.why_uncaptured = "it is only the part before an obstacle"
        report(executable)
        return executable.run(inputs)

    def _remember(self, key: Hashable, sizes: Any, entry: Plan | _Refusal) -> None:
        known = self._known.copy()
        if sizes is not None and any(sizes == theirs for _, theirs in known):  # type: ignore[misc, has-type]
            self._patience.wasted("is given other values on each call")
        known[key, sizes] = entry
        if len(known) > MOST_PLANS:
            del known[min(known, key=lambda each: known[each].last_used)]
        self._known = known

    def _starting_point(self, key: Hashable) -> Reach | Transcript:
        plans = [each for (theirs, sizes), each in self._known.items() if theirs == key and sizes]
        if plans and plans[-1].transcript and plans[-1].guards.hold():
            return plans[-1].transcript
        earlier = self._reach
        return earlier.copy() if earlier else Reach()

    def _record(
        self, key: Any, arguments: Arguments, args: Any, kwargs: Any, report: Report
    ) -> Any:
        module, known = self._module, self._starting_point(key)
        reach = known if isinstance(known, Reach) else known.reach
        members = module.named_modules() if isinstance(module, nn.Module) and known is reach else ()
        names = {id(member): name for name, member in members}
        recorder = Recorder(known, arguments, names, functools.partial(self._compute, report))
        recorder.reach(module, *torch_private.MODULE_ATTRIBUTES, *self._names)
        recording = recorder.record(self._function, args, kwargs)
        guards = Guards(reach.snapshot.comparison(), reach.objects, recording.weights)
        if recording.obstacle:
            if known is reach:
                self._refuse(key, guards, recording.obstacle)
            else:
                for entry in self._known.values():
                    entry.transcript = None  # The next call is watched.
            report(recording.obstacle)
            return recording.result
        try:
            plan = self._plan(recording, guards, _is_differentiated(arguments))
            result = plan.run(arguments.tensors)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            failure = f"{type(error).__name__}: {error}".splitlines()[0]
            _log.debug("a plan failed", exc_info=True)
        else:
            # Under the caller's capture nothing could be tuned, so a later call will do better.
            if not (plan.executable.graph.device.type == "cuda" and torch_private.is_capturing()):
                self._reach = reach
                self._remember(key, arguments.sizes, plan)
            report(plan.executable)
            return result
        # The Python has just proved harmless, so it may run again, and raise the model's own error.
        result = self._function(*args, **kwargs)
        if native.is_strict():
            raise RuntimeError(
                f"FUSEDCONV_STRICT forbids plain PyTorch, but a plan failed: {failure}"
            )
        self._refuse(key, guards, reason := f"has a plan that failed ({failure})")
        report(reason)
        return result

    def _plan(self, recording: Recording, guards: Guards, is_differentiated: bool) -> Plan:
        assert recording.graph and recording.template
        executable = self._executable(recording.graph, recording.weights, is_differentiated)
        return Plan(guards, executable, recording.template, recording.transcript)

    def _refuse(self, key: Hashable, guards: Guards, reason: str) -> None:
        if guards.hold():
            self._remember(key, None, _Refusal(guards, reason))
        else:
            self._patience.failed(reason)
