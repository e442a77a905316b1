"""The forward that `fuse` installs: `functools.partial(run, module, plan)`.

Pickled models name `run`, `replicate` and `Plan`, so those names and Plan's arguments are fixed.
Frozen models of format version 1 have this forward too, and exchange it at their first call.
"""

import ctypes
import functools
import threading
from typing import Any

import torch
from torch import Tensor, nn

from fusedconv.ops.routing import PLAIN, REGISTERED, choose_route
from fusedconv.rewrite import layout
from fusedconv.rewrite.guards import has_our_forward
from fusedconv.rewrite.program import Program
from fusedconv.rewrite.script import Script
from fusedconv.runtime import methods
from fusedconv.runtime.planner import Options
from fusedconv.runtime.workspace import Workspaces
from fusedconv.torch_private import has_global_hooks

_KEPT_PROGRAMS = 4
_MOST_TRACES = 32  # Beyond this, something that the forward reads changes all the time.
_exchanging = threading.Lock()


class Plan:
    """A module's settings. Programs are caches, made on use and never copied."""

    def __init__(
        self,
        fused: bool = True,
        channels_last: bool = True,
        dtype: torch.dtype | None = None,
        cuda_graphs: bool = False,
        forward: Any = None,
        trainable: bool = False,
    ) -> None:
        self.fused, self.channels_last, self.trainable = fused, channels_last, trainable
        self.dtype, self.cuda_graphs = dtype, cuda_graphs
        self.forward = forward  # One that the instance had already.
        self.successor: Any = None  # The forward that a frozen module got in exchange.
        self._programs: list[Program] = []
        self.scripts: dict[str, Script] = {}  # For torch.compile.
        self._traces = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self.fused, self.channels_last, self.dtype, self.cuda_graphs
        return Plan, (*settings, self.forward, self.trainable)

    def program(self, module: nn.Module) -> Program | None:
        for program in self._programs:
            if program.is_valid():
                return program
        with self._lock:
            if self._programs and self._programs[0].is_valid():
                return self._programs[0]
            if self._traces == _MOST_TRACES:
                return None
            self._traces += 1
            program = Program(module)
            self._programs = [program, *self._programs][:_KEPT_PROGRAMS]
            return program if program.is_valid() else None


def has_work(module: nn.Module) -> bool:
    """Whether anything at or below `module` could run on our kernels."""
    return not isinstance(module, torch.jit.ScriptModule) and any(
        isinstance(member, nn.Conv2d | nn.MaxPool2d) for member in module.modules()
    )


def install(module: nn.Module, plan: Plan) -> None:
    vars(module)["forward"] = functools.partial(run, module, plan)
    vars(module)["_replicate_for_data_parallel"] = functools.partial(replicate, module)


def plan_of(module: nn.Module) -> Plan | None:
    return vars(module)["forward"].args[1] if has_our_forward(module) else None


def uninstall(module: nn.Module) -> None:
    if (plan := plan_of(module)) is not None:
        del vars(module)["forward"], vars(module)["_replicate_for_data_parallel"]
        if plan.forward is not None:
            vars(module)["forward"] = plan.forward


def replicate(module: nn.Module) -> nn.Module:
    """A replica copies attributes, and ours would send it back to the original's weights."""
    replica = type(module)._replicate_for_data_parallel(module)
    plan = plan_of(replica)
    uninstall(replica)
    if plan is not None and plan.dtype is not None:
        install(replica, Plan(fused=False, dtype=plan.dtype, forward=plan.forward))
    return replica


def run(module: nn.Module, plan: Plan, /, *args: Any, **kwargs: Any) -> Any:
    if plan.trainable:
        return _run_fused(module, plan, args, kwargs)
    if plan.successor is None and not torch.compiler.is_compiling() and plan_of(module) is plan:
        _exchange_frozen_forwards(module, plan)
    if plan.successor is not None:
        return plan.successor(*args, **kwargs)
    function = plan.forward or functools.partial(type(module).forward, module)
    return methods.run_under_autocast(module, plan.dtype, function, args, kwargs)


def _exchange_frozen_forwards(model: nn.Module, plan: Plan) -> None:
    # `cuda_graphs=False` was the default then, and so says nothing of the user's wishes.
    options = Options(plan.channels_last, True, Workspaces())
    with _exchanging:
        for module in model.modules():
            if (theirs := plan_of(module)) is not None and not theirs.trainable:
                uninstall(module)
                methods.install(module, options, theirs.dtype)
                theirs.successor = module.forward


def _run_own(module: nn.Module, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if plan.forward is not None:
        return plan.forward(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def _arguments_for(
    program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...] | None:
    """None if the trace does not cover this call."""
    arguments = (*args, *[kwargs.get(name) for name in program.argument_names[len(args) :]])
    is_covered = (
        program.failure is None
        and len(args) + len(kwargs) == len(program.argument_names)
        and all(type(argument) is Tensor for argument in arguments)
    )
    return arguments if is_covered else None


def _name_script(*addresses: int) -> str:
    """The compiler runs this for real, each time it traces, and can pass it only constants.

    So it gets the `id` of the module and of its plan, and names a script that is valid now.
    """
    module, plan = (ctypes.cast(address, ctypes.py_object).value for address in addresses)
    scripts = plan.scripts
    for name, script in scripts.items():
        if script.program.guards.hold():
            return name
    scripts[name := str(len(scripts))] = Script(module)
    return name


# What torch.compiler.assume_constant_result does, without importing the compiler.
_name_script._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _run_compiled(
    module: nn.Module, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    name = _name_script(id(module), id(plan))
    script = plan.scripts[name]
    arguments = _arguments_for(script.program, args, kwargs) if script.is_usable else None
    if script.program.guards.hold_when_traced() and arguments is not None:
        return script.run(arguments, plan.channels_last)
    return _run_own(module, plan, args, kwargs)


def _run_fused(module: nn.Module, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    route = choose_route()
    if route is PLAIN or has_global_hooks():
        return _run_own(module, plan, args, kwargs)
    if route is REGISTERED:
        return _run_compiled(module, plan, args, kwargs)
    if torch.compiler.is_compiling():
        return _run_own(module, plan, args, kwargs)
    program = plan.program(module)
    if program is None:
        return _run_own(module, plan, args, kwargs)
    arguments = _arguments_for(program, args, kwargs)
    traced = arguments is not None
    call: tuple[Any, ...] = (
        (program.run, arguments) if traced else (_run_own, module, plan, args, kwargs)
    )
    may_open = plan.channels_last and not layout.state.in_region
    if may_open and program.opens_region(traced, (*args, *kwargs.values())):
        return layout.run_in_region(*call)
    return call[0](*call[1:])
