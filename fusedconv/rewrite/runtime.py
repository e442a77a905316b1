"""In format 1, a module's forward is `functools.partial(run, module, plan)`.

Pickles name `run`, `replicate` and `Plan`, so those names and Plan's arguments are fixed. The
module exchanges that forward for today's at its first call.
"""

import functools
import threading
from typing import Any

import torch
from torch import nn

from fusedconv.runtime import methods
from fusedconv.runtime.workspace import Options, Workspaces

_exchanging = threading.Lock()


class Plan:
    """A module's settings."""

    def __init__(
        self,
        fused: bool = True,
        channels_last: bool = True,
        dtype: torch.dtype | None = None,
        cuda_graphs: bool = False,
        forward: Any = None,
        trainable: bool = False,
    ) -> None:
        self._arguments = fused, channels_last, dtype, cuda_graphs, forward, trainable
        self.channels_last, self.dtype = channels_last, dtype
        self.forward = forward  # One that the instance had already.
        self.successor: Any = None  # The forward that the module got in exchange.

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, self._arguments


def _plan_of(module: nn.Module) -> Plan | None:
    forward = vars(module).get("forward")
    return forward.args[1] if type(forward) is functools.partial and forward.func is run else None


def uninstall(module: nn.Module) -> None:
    if (plan := _plan_of(module)) is not None:
        del vars(module)["forward"], vars(module)["_replicate_for_data_parallel"]
        if plan.forward is not None:
            vars(module)["forward"] = plan.forward


def _exchange_forwards(model: nn.Module, plan: Plan) -> None:
    # `cuda_graphs=False` was the default then, and so says nothing of the user's wishes.
    options = Options(plan.channels_last, True, Workspaces())
    with _exchanging:
        for module in model.modules():
            if (theirs := _plan_of(module)) is not None:
                uninstall(module)
                methods.install(module, options, theirs.dtype)
                theirs.successor = module.forward


def replicate(module: Any) -> nn.Module:
    if (plan := _plan_of(module)) is None:
        return type(module)._replicate_for_data_parallel(module)
    _exchange_forwards(module, plan)
    return module._replicate_for_data_parallel()


def run(module: nn.Module, plan: Plan, /, *args: Any, **kwargs: Any) -> Any:
    if plan.successor is None and not torch.compiler.is_compiling() and _plan_of(module) is plan:
        _exchange_forwards(module, plan)
    if plan.successor is not None:
        return plan.successor(*args, **kwargs)
    function = plan.forward or functools.partial(type(module).forward, module)
    return methods.run_under_autocast(module, plan.dtype, function, args, kwargs)
