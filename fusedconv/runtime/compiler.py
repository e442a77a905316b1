"""The backend of `torch.compile(model, backend="fusedconv")`, which plans each graph it gets."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from fusedconv.runtime.planner import Planner
from fusedconv.runtime.workspace import Options, Workspaces
from fusedconv.torch_private import is_static_input

_MOST_MODELS = 64  # Instances of one class share a compiled graph, each with its own weights.


def _run(source: Any, *given: Any) -> Any:
    weights, others = iter(source.weights), iter(given)
    return source.graph.forward(*[next(weights if each else others) for each in source.is_weight])


def backend(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    graph.code  # noqa: B018 (This generates the forward, which a recording must not see happen.)
    is_weight = tuple(map(is_static_input, examples))
    options = Options(channels_last=True, captures=True, workspaces=Workspaces())
    planners: dict[tuple[int, ...], Planner] = {}

    def call(*inputs: Any) -> Any:
        weights = tuple([x for x, chosen in zip(inputs, is_weight, strict=True) if chosen])
        given = tuple([x for x, chosen in zip(inputs, is_weight, strict=True) if not chosen])
        planner = planners.get(key := tuple(map(id, weights)))
        if planner is None:
            if len(planners) >= _MOST_MODELS:
                planners.pop(next(iter(planners)), None)
            source = SimpleNamespace(graph=graph, weights=weights, is_weight=is_weight)
            function = functools.partial(_run, source)
            planner = planners[key] = Planner(function, source, tuple(vars(source)), options)
        return planner.call(given, {}, lambda how: None)

    return call
