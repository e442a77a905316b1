"""Says what would be fused in a model that has not run, by recording a copy on a made-up image."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fusedconv import passes, torch_private
from fusedconv.capture.arguments import flatten
from fusedconv.capture.reach import Reach
from fusedconv.capture.recorder import Abandoned, Recorder
from fusedconv.graph.graph import Graph
from fusedconv.graph.obstacle import Obstacle
from fusedconv.runtime import methods
from fusedconv.runtime.models import copy_of

_SIDES = (64, 224, 32, 28)
_UNCALLABLE = "does not take one image, so only a real call can tell"


def _convolutions(module: nn.Module) -> Iterator[Any]:
    return (each for each in module.modules() if isinstance(each, nn.modules.conv._ConvNd))


def _images(module: nn.Module) -> Iterator[torch.Tensor]:
    for conv in itertools.islice(_convolutions(module), 1):
        like = next(conv.parameters(), torch.empty(0))
        for side, channels in itertools.product(_SIDES, dict.fromkeys((conv.in_channels, 3))):
            yield like.new_zeros(2, channels, *[side] * len(conv.kernel_size))


def _record(module: nn.Module, x: torch.Tensor) -> Graph:
    names = {id(member): name for name, member in module.named_modules()}
    reach = Reach()
    recorder = Recorder(reach, flatten((x,), {}), names, compute=None)
    recorder.reach(module, *torch_private.MODULE_ATTRIBUTES)
    try:
        graph = recorder.record(module.forward, (x,), {}).graph
    finally:
        if not reach.snapshot.comparison()():
            reach.snapshot.restore()
    assert graph is not None
    return passes.simplify(graph, True, lambda *_: True)


def _outcome(module: nn.Module) -> Graph | str:
    for x in _images(module):
        try:
            return _record(module, x)
        except (Abandoned, Obstacle) as reason:
            if not str(reason).startswith("raises"):
                return str(reason)
    return _UNCALLABLE


def _outcomes(module: nn.Module, name: str) -> Iterator[tuple[str, Graph | str]]:
    has_forward = "forward" in vars(module) or type(module).forward is not nn.Module.forward
    outcome = _outcome(module) if has_forward else None
    if outcome is not None:
        yield name, outcome
    for child_name, child in () if isinstance(outcome, Graph) else module.named_children():
        if next(_convolutions(child), None) is not None:
            yield from _outcomes(child, f"{name}.{child_name}".removeprefix("."))


def predict(model: nn.Module) -> list[tuple[str, Graph | str]]:
    """For each module that would be called from Python: its name, and its graph or an obstacle.

    A recording ends before any line whose effect could not be undone.
    """
    twin = copy_of(model, shared=(*model.parameters(), *model.buffers()))
    if methods.attributes_of(model) is None:
        twin.eval()
    with torch.no_grad():
        return list(_outcomes(twin, ""))
