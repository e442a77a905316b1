"""Says from a model's code which convolutions are fused, how, and why the others are not."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from fusedconv.rewrite import layers
from fusedconv.rewrite.guards import Guards, has_foreign_forward, hook_tables
from fusedconv.rewrite.program import Program
from fusedconv.rewrite.runtime import has_work, plan_of
from fusedconv.rewrite.steps import ConvPattern


def _last_kernel(step: ConvPattern | None) -> tuple[str | None, float | None]:
    if step is None or step.last_problem is None:
        return None, None
    problem = step.last_problem
    if not problem.runners:
        return "plain PyTorch", None
    _, choice, _, microseconds = list(problem.runners.values())[-1]
    return str(choice), microseconds


def _own_obstacle(module: nn.Module) -> str | None:
    if any(hook_tables(module)):
        return "it has a hook"
    if has_foreign_forward(module):
        return "its forward was replaced"
    return None


def predict(model: nn.Module) -> Iterator[tuple[Any, ...]]:
    """Each convolution's name, pattern, reason to be left alone, last kernel and its time."""
    steps: dict[nn.Module, ConvPattern] = {}
    # Why a module is not seen together with its neighbours.
    isolated: dict[nn.Module, str] = {}
    for name, module in model.named_modules():
        convs = [member for member in module.modules() if layers.is_convolution(member)]
        only_holds_layers = type(module).forward is nn.Module.forward
        only_holds_layers &= not has_foreign_forward(module)
        if only_holds_layers or not has_work(module) or all(conv in steps for conv in convs):
            continue
        plan = plan_of(module)
        program = None
        if not has_foreign_forward(module) and (plan is None or plan.fused):
            is_fused = plan and plan.trainable
            program = (
                plan.program(module) if plan and is_fused else Program(module, trainable=False)
            )
        for step in program.convs if program else ():
            steps.setdefault(step.conv, step)
        if program is None or program.failure:
            failure = program.failure if program else "was replaced, or changes all the time"
            reason = f"the forward of {name or 'the model'} {failure}"
            isolated.update({m: reason for m in module.modules() if m is not module})

    for name, conv in model.named_modules():
        if layers.is_convolution(conv):
            found = steps.get(conv)
            pattern = found.pattern if found and found.pattern != "conv" else None
            why = None
            if pattern is None:
                why = _own_obstacle(conv) or layers.conv_obstacle(conv, Guards())
                why = (
                    why
                    or isolated.get(conv)
                    or "nothing that can be fused has its output to itself"
                )
            yield name, pattern, why, *_last_kernel(found)
