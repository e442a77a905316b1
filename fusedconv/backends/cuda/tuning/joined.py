"""A convolution and its neighbours: the candidates that run them in one kernel, and apart."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusedconv.backends import nodes as plain
from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.choice import APART, FOLLOWER, POOL, SHORTCUT, STEM, TORCH, Choice
from fusedconv.backends.cuda.jit.launch import Gpu, gpu_of
from fusedconv.backends.cuda.kernels import images
from fusedconv.backends.cuda.kernels.hopper.candidates import choices
from fusedconv.backends.cuda.kernels.hopper.runner import HopperRunner
from fusedconv.backends.cuda.tuning import runners
from fusedconv.backends.cuda.tuning.search import ConvSearch, Settings
from fusedconv.backends.cuda.tuning.trial import Trial, deviations_of
from fusedconv.backends.problem import ConvProblem, JoinedProblem

RunConv = Callable[..., Tensor]  # Takes a problem and its six operands.
TuneConv = Callable[[ConvProblem], Any]
_max_pool = native.or_else(lambda y, window: plain.pool(window, y))(images.max_pool)


def kernel_operands(joins: int, x: Tensor, weight: Tensor, bias: Any, *others: Any) -> Any:
    """Turns a joined problem's operands into those of the `HopperRunner` that joins these parts."""
    residual, shortcut_weight, *follower = others
    if not joins & (SHORTCUT | FOLLOWER):
        return x, weight, bias, None, residual, None
    shortcut = None, None
    if joins & SHORTCUT:
        residual, shortcut = None, (residual, shortcut_weight)
    neighbours = *shortcut, *(follower if joins & FOLLOWER else (None, None))
    return x, weight, bias, None, residual, None, *neighbours


class JoinedRunner:
    """Takes the joined problem's operands. What the choice does not join goes to `run_conv`."""

    def __init__(self, p: JoinedProblem, choice: Choice, run_conv: RunConv) -> None:
        self._joins = joins = choice.joins
        self._window = None if joins & POOL else p.window
        self._shortcut, self._follower = (
            part and not joins & bit and functools.partial(run_conv, part)
            for part, bit in ((p.shortcut, SHORTCUT), (p.follower, FOLLOWER))
        )
        self._main: Any = functools.partial(run_conv, p.main)
        if joins:
            self._main = HopperRunner(p.main, choice, *parts_taken(p, joins))

    def __call__(self, x: Tensor, weight: Tensor, bias: Any, other: Any, *rest: Any) -> Any:
        shortcut_weight, next_weight, next_bias = rest
        if self._shortcut:
            other = self._shortcut(other, shortcut_weight, None, None, None, None)
        y = self._main(*kernel_operands(self._joins, x, weight, bias, other, *rest))
        if self._follower:
            return y, self._follower(y, next_weight, next_bias, None, None, None)
        return y if self._window is None else _max_pool(y, self._window)


def parts_taken(p: JoinedProblem, joins: int) -> tuple[Any, Any]:
    return p.shortcut if joins & SHORTCUT else None, p.follower if joins & FOLLOWER else None


def own_choices(gpu: Gpu, p: JoinedProblem) -> Iterator[Choice]:
    if p.window is not None:
        yield from (c._replace(joins=POOL) for c in choices(gpu, p.main) if c.kind == STEM)
        return
    present = SHORTCUT * (p.shortcut is not None) | FOLLOWER * (p.follower is not None)
    for joins in (SHORTCUT | FOLLOWER, SHORTCUT, FOLLOWER):
        if joins & present == joins:
            yield from (
                c._replace(joins=joins) for c in choices(gpu, p.main, *parts_taken(p, joins))
            )


class JoinedSearch:
    def __init__(
        self, problem: JoinedProblem, settings: Settings, run_conv: RunConv, tune_conv: TuneConv
    ) -> None:
        self._problem, self._run_conv, self._tune_conv = problem, run_conv, tune_conv
        gpu = gpu_of(problem.main.x.device.index)
        self._own = list(own_choices(gpu, problem)) if settings.cudnn_enabled else []
        parts = [part and ConvSearch(part, settings) for part in problem.parts]
        self.family = " | ".join([*(p.family if p else "-" for p in parts), str(problem.window)])
        self.key = " | ".join([*(p.key if p else "-" for p in parts), str(problem.window)])
        self.size, self.avoids_torch = math.prod(problem.main.out_shape), False
        self._name = f"{parts[0]}, with its neighbours"

    def __str__(self) -> str:
        return self._name

    def guesses(self) -> Iterator[Choice]:
        yield from (choice for choice in self._own if choice.kind == STEM)
        yield Choice(APART)

    def candidates(self, exhaustive: bool = False) -> Iterator[Choice]:
        if not exhaustive:  # Or each part's trial would hold its operands beside this one's.
            for part in filter(None, self._problem.parts):
                self._tune_conv(part)
        yield Choice(APART)
        yield from self._own

    def build(self, choice: Choice) -> JoinedRunner | None:
        is_valid = choice == Choice(APART) or choice in self._own
        try:
            return JoinedRunner(self._problem, choice, self._run_conv) if is_valid else None
        except native.KernelFailure:
            return None

    @functools.cached_property
    def trial(self) -> Trial:
        p = self._problem
        trusted = JoinedRunner(
            p, Choice(APART), lambda part, *given: runners.build_runner(part, Choice(TORCH))(*given)
        )
        main, shortcut, follower = (deviations_of(part) if part else [1.0] * 6 for part in p.parts)
        deviations = [*main[:3], 1, shortcut[1], *follower[1:3]]
        return Trial(p.main, p.specs, deviations, trusted, 2 * torch.finfo(p.main.dtype).eps)
