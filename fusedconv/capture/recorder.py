"""Runs one real call, and records it for as long as its Python is provably harmless."""

import gc
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedconv import torch_private
from fusedconv.capture import functions, operators
from fusedconv.capture.arguments import Arguments, flatten
from fusedconv.capture.outputs import Step, Template
from fusedconv.capture.reach import Reach
from fusedconv.capture.tape import Compute, Tape
from fusedconv.capture.transcript import Exchange, Transcript, answer_of
from fusedconv.capture.watcher import Watcher, located
from fusedconv.graph.graph import Graph
from fusedconv.graph.obstacle import Obstacle
from fusedconv.graph.operators import as_strided
from fusedconv.graph.ops import Call
from fusedconv.graph.values import Value

_DIVERGED = "gets other answers from PyTorch at this size"
_COMPUTES_ON_VIEW = "returns a view or a cast, and also computes on with it"


class Recording(NamedTuple):
    """With an `obstacle` the call is done and has a `result`. Otherwise the graph is yet to run."""

    weights: list[Tensor]
    obstacle: str | None = None
    result: Any = None
    graph: Graph | None = None
    template: Template | None = None  # Takes the graph's inputs, and then its outputs.
    transcript: Transcript | None = None  # If it may hold for other sizes.


class Abandoned(BaseException):
    """Ends a call that was only made to be recorded. No `except Exception` stops it."""


class _Current(threading.local):
    recorder: "Recorder | None" = None
    is_plain = False  # No module may have a plan for now.


current = _Current()


class _FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: "Recorder", watcher: Watcher) -> None:
        self._recorder, self._watcher = recorder, watcher

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._watcher.pause()
        try:
            return self._recorder.on_function(function, args, kwargs or {})
        finally:
            self._watcher.resume()


class _DispatchMode(torch_private.DispatchMode):
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.on_operator(self, operator, args, kwargs or {})


class Recorder:
    """`names` has the modules' names by their `id`, and the empty one for the module called.

    With a transcript for `known`, it follows that instead of watching the Python. Without a way to
    `compute`, an obstacle ends the call with `Abandoned`.
    """

    def __init__(
        self,
        known: Reach | Transcript,
        arguments: Arguments,
        names: Mapping[int, str],
        compute: Compute | None,
    ) -> None:
        self._reach = reach = known if isinstance(known, Reach) else known.reach
        self._arguments, self._names = arguments, names
        self._tape = Tape(arguments.tensors, reach.objects, compute or (lambda *_: []))
        self._goes_on = compute is not None
        self._watcher = Watcher(reach, self._detach)
        self._saves = torch.is_grad_enabled()
        self._returned_views: dict[Value, int] = {}  # With a gradient, and their base's position.
        self._casts = False
        self._layer: str | None = None
        self._exchanges: list[Exchange] = []
        self._holds_for_other_sizes = True
        self._expected = None if isinstance(known, Reach) else iter(known.exchanges)
        for weight in () if isinstance(known, Reach) else known.weights:
            self._tape.value_of(weight)
        self._had_cast_cache = torch.is_autocast_cache_enabled()

    def reach(self, owner: Any, *names: str) -> None:
        """Guards an object, and attributes of any, that code which is not watched reads."""
        try:
            self._reach.add_names(names)
            self._reach.add(owner)
        except Obstacle as obstacle:
            self._watcher.obstacle = obstacle

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not self._watcher.obstacle:
            try:
                name = functions.name_of(function)
                expected = self._begin_exchange(function, name, args, kwargs)
            except Obstacle as obstacle:
                self._give_up(obstacle)
        if self._watcher.obstacle:
            return function(*args, **kwargs)
        is_cast = name in functions.CASTS
        is_autocast = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        self._casts = is_autocast and not is_cast
        self._tape.caller_has_gradients = torch.is_grad_enabled()
        try:
            result = function(*args, **kwargs)
        except Exception:
            self._holds_for_other_sizes = False
            if expected:
                self._give_up(Obstacle(_DIVERGED))
            raise
        try:
            functions.check_result(name, result)
            if is_cast and result is args[0]:
                self._tape.keep_precision(result)
            exchange = Exchange(function, self._layer, answer_of(result, args, kwargs))
            if expected and exchange != expected:
                raise Obstacle(_DIVERGED)
            self._exchanges.append(exchange)
        except Obstacle as obstacle:
            self._give_up(obstacle)
        return result

    def _begin_exchange(self, function: Any, name: str, args: Any, kwargs: Any) -> Exchange | None:
        if self._expected is not None:
            expected = next(self._expected, None)
            if expected is None or expected.function != function:
                raise Obstacle(_DIVERGED)
            self._layer = expected.layer
            return expected
        functions.check_arguments(name, args, kwargs, self._tape.value_of)
        if name in functions.SIZE_QUERIES and not (args and id(args[0]) in self._reach.objects):
            self._holds_for_other_sizes = False
        modules = self._watcher.modules
        self._layer = self._names.get(id(modules[-1])) if modules else ""
        return None

    def on_operator(self, mode: _DispatchMode, operator: Any, args: Any, kwargs: Any) -> Any:
        with torch_private.without_function_modes():
            if not self._watcher.obstacle:
                try:
                    if operators.facts_of(operator).is_composite:
                        return torch_private.run_composite(operator, mode, args, kwargs)
                    return self._tape.run(operator, args, kwargs, self._layer, self._casts)
                except Obstacle as obstacle:
                    self._give_up(obstacle)
            return operator(*args, **kwargs)

    def _give_up(self, obstacle: Obstacle) -> None:
        """The rest of the call runs as usual, on true values."""
        if not self._watcher.obstacle:
            self._watcher.obstacle = located(obstacle, sys._getframe())
            self._prepare_to_go_on()

    def _prepare_to_go_on(self) -> None:
        if not self._goes_on:
            raise Abandoned(str(self._watcher.obstacle))
        self._tape.fill_placeholders()

    def _detach(self, obstacle: Obstacle | None = None) -> None:
        self._watcher.stop()
        if current.recorder is self:
            current.recorder = None
            torch_private.pop_modes()
            if self._saves:
                torch_private.pop_saved_tensor_hooks()
            torch.set_autocast_cache_enabled(self._had_cast_cache)
            if self._was_collecting:
                gc.enable()
        if obstacle:
            self._watcher.obstacle = self._watcher.obstacle or obstacle
            self._prepare_to_go_on()
        if self._watcher.obstacle:
            self._tape.saved.close(is_needed=True)

    def record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Recording:
        modes = torch_private.modes()
        # The collector would run other objects' finalizers in the middle of the call.
        self._was_collecting = gc.isenabled()
        gc.disable()
        # A cast from autocast's cache would have no node that makes it.
        torch.set_autocast_cache_enabled(False)
        current.recorder = self
        # It needs a reference here: PyTorch 2.8 uses a mode that it pops after dropping its own.
        dispatch_mode = _DispatchMode(self)
        torch_private.push_modes(_FunctionMode(self, self._watcher), dispatch_mode)
        if self._saves:
            torch_private.push_saved_tensor_hooks(*self._tape.saved.hooks)
        try:
            if self._expected is None:
                result = self._watcher.run(function, args, kwargs)
            else:
                result = function(*args, **kwargs)
        except BaseException:
            self._detach(Obstacle("raises an exception"))
            raise
        finally:
            self._detach()
            # An autocast that was open at an obstacle has put the recording's setting back.
            torch.set_autocast_cache_enabled(self._had_cast_cache)
        tape = self._tape
        if not self._watcher.obstacle:
            try:
                self._check_no_effects(flatten(args, kwargs), modes)
                given = {id(container) for container in self._arguments.containers}
                template = Template(result, self._tensor_step, self._reach.objects, given)
                self._check_outputs()
                self._check_state()
                tape.saved.close(is_needed=False)
                return Recording(tape.weights, None, None, tape.graph, template, self._transcript())
            except Obstacle as obstacle:
                self._detach(obstacle)
        return Recording(tape.weights, str(self._watcher.obstacle), result)

    def _transcript(self) -> Transcript | None:
        if not self._holds_for_other_sizes:
            return None
        weights = [weight for weight in self._tape.weights if id(weight) in self._reach.objects]
        return Transcript(self._exchanges, self._reach, weights)

    def _check_no_effects(self, after: Arguments, modes: Any) -> None:
        before, reach = self._arguments, self._reach
        if not reach.snapshot.comparison()():
            raise Obstacle("changes an attribute, a global or a container")
        identities = [[*map(id, each.tensors + each.containers)] for each in (before, after)]
        if (before.kind, identities[0]) != (after.kind, identities[1]):
            raise Obstacle("changes its arguments")
        if modes != torch_private.modes():
            raise Obstacle("changes one of PyTorch's modes")
        if any(identity in reach.objects for identity in identities[0]):
            raise Obstacle("is given an object that it also holds")
        for attributes in filter(None, map(vars, before.tensors)):
            if reach.follows_all or not reach.names.isdisjoint(attributes):
                raise Obstacle("reads an attribute that was put on its input")

    def _tensor_step(self, tensor: Tensor) -> Step:
        tape, graph = self._tape, self._tape.graph
        value = tape.value_of(tensor)
        if vars(tensor) and value not in graph.inputs:
            raise Obstacle("returns a tensor with attributes")
        if value.root in graph.weights:
            whole, weight = value.root, tape.weights[graph.weights.index(value.root)]
            source: Step = lambda _: weight  # noqa: E731
        else:
            whole = tape.latest.get(value.root, value.root)
            if whole not in graph.inputs + graph.outputs:
                graph.outputs.append(whole)
            index = (graph.inputs + graph.outputs).index(whole)
            source = lambda made: made[0][index]  # noqa: E731
            if tensor.requires_grad and self._saves and whole in graph.outputs:
                graph.differentiable.add(position := graph.outputs.index(whole))
                self._returned_views |= {} if value is whole else {value: position}
        if value is whole:
            return source
        # Made anew from an input or a weight, it would miss the gradients of its readers.
        is_tracked = tensor.requires_grad and self._saves and whole not in graph.outputs
        if is_tracked and any(value in node.inputs for node in graph.nodes):
            raise Obstacle(_COMPUTES_ON_VIEW)
        return _view_step(source, whole, value, tensor.requires_grad)

    def _check_outputs(self) -> None:
        """Finds the outputs that are computed on, whose gradient the caller may ask for."""
        graph = self._tape.graph
        pending = {graph.outputs[position]: position for position in graph.differentiable}
        returned: dict[Value, tuple[int, bool]] = {}
        for node in graph.nodes if pending else ():
            for value in () if node.is_view else node.inputs:
                if value.root in returned:
                    position, is_copy = returned[value.root]
                    # The passes would let its readers read what it was made from.
                    if is_copy or position in self._returned_views.values():
                        raise Obstacle(_COMPUTES_ON_VIEW)
                    graph.tapped.add(position)
            is_copy = type(node.op) is Call and node.op.name in ("_to_copy", "clone")
            returned |= {v.root: (pending[v], is_copy) for v in node.results if v in pending}
        views = (node for node in graph.nodes if self._returned_views and node.is_view)
        sources = {view: node.inputs[0] for node in views for view in node.results}
        for view in self._returned_views:
            while view in sources:
                if (view := sources[view]) in self._returned_views:
                    raise Obstacle("returns a view, and also a view of that")

    def _check_state(self) -> None:
        graph, addresses = self._tape.graph, []
        for tensor in (*self._tape.weights, *self._arguments.tensors) if graph.state else ():
            addresses.append(tensor.untyped_storage().data_ptr())
        pairs = list(zip((*graph.weights, *graph.inputs), addresses, strict=False))
        updated = {address for value, address in pairs if value in graph.state}
        if any(address in updated for value, address in pairs if value not in graph.state):
            raise Obstacle("reads a tensor that it also updates")


def _view_step(source: Step, whole: Value, view: Value, has_gradient: bool) -> Step:
    if view.spec.dtype != whole.spec.dtype:
        raise Obstacle("returns a view of another dtype")
    geometry = view.spec.shape, view.spec.strides, view.offset

    def build(made: list[Any]) -> Tensor:
        base = source(made)
        return as_strided(base if has_gradient else base.detach(), *geometry)

    return build
