"""Runs a convolution on CUDA: looks up its runner, or has the tuner choose one."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusedconv.backends.cuda.cache_folder import default_folder
from fusedconv.backends.cuda.choice import Choice
from fusedconv.backends.cuda.tuning.disk_cache import DiskCache
from fusedconv.backends.cuda.tuning.groups import GroupProblem, GroupSearch
from fusedconv.backends.cuda.tuning.joined import JoinedSearch
from fusedconv.backends.cuda.tuning.search import ConvSearch, Settings
from fusedconv.backends.cuda.tuning.tuner import Selection, Tuner
from fusedconv.backends.problem import ConvProblem, JoinedProblem
from fusedconv.torch_private import convolution_settings

_log = logging.getLogger("fusedconv")
_selecting = threading.RLock()
Problem = ConvProblem | JoinedProblem | GroupProblem
AnySearch = ConvSearch | JoinedSearch | GroupSearch
Test = Callable[[Choice], bool]
_forced: tuple[Test, Test] | None = None


@functools.cache
def shared_tuner() -> Tuner:
    return Tuner(DiskCache(default_folder()))


def conv(problem: Problem, *operands: Any, tune: bool = False) -> Any:
    settings = convolution_settings(problem.dtype, tune)
    selection = problem.runners.get(settings)
    if selection is None or _forced is not None:
        selection = _select(problem, Settings(*settings), operands[0].device)
    return selection.runner(*operands)


def select(problem: Problem, device: torch.device, tune: bool) -> Selection:
    """The way to run it under PyTorch's present settings. `tune` overrides `cudnn.benchmark`."""
    return _select(problem, Settings(*convolution_settings(problem.dtype, tune)), device)


def _search(problem: Problem, settings: Settings) -> AnySearch:
    if isinstance(problem, JoinedProblem):
        run = functools.partial(conv, tune=settings.tune)
        return JoinedSearch(problem, settings, run, lambda p: select(p, p.x.device, settings.tune))
    if isinstance(problem, GroupProblem):
        return GroupSearch(problem, settings)
    return ConvSearch(problem, settings)


def _select(problem: Problem, settings: Settings, device: torch.device) -> Selection:
    if _forced is None and settings in problem.runners:
        return problem.runners[settings]
    with _selecting, torch.cuda.device(device), torch.no_grad():
        search = _search(problem, settings)
        if _forced is not None:
            return _select_forced(search, _forced)
        if settings in problem.runners:
            return problem.runners[settings]
        tuner, may_sync = shared_tuner(), not torch.cuda.is_current_stream_capturing()
        try:
            if settings.deterministic:
                selection = tuner.guess(search, may_sync=may_sync)
            else:
                selection = tuner.select(search, tune=settings.tune, may_sync=may_sync)
        except torch.OutOfMemoryError:
            # Trials need more memory than the call. Free memory must not sway deterministic runs.
            if settings.deterministic:
                raise
            selection = tuner.guess(search, may_sync=False)
        _log.debug("%s: %s (%s)", search, selection.choice, selection.origin)
        # A guess made during capture is not kept: a later call can do better.
        if may_sync or selection.origin != "guessed":
            problem.runners[settings] = selection
        return selection


def _select_forced(search: AnySearch, tests: tuple[Test, Test]) -> Selection:
    for accepts in tests:
        for choice in filter(accepts, search.candidates(exhaustive=True)):
            if (runner := search.build(choice)) is not None:
                return Selection(runner, choice, "forced")
    raise LookupError(f"no candidate for the {search} is of the forced kind")


@contextlib.contextmanager
def forcing(accepts: Test, or_else: Test = lambda _: False) -> Iterator[None]:
    """For tests: runs every convolution with its first candidate that `accepts` lets through."""
    global _forced
    previous, _forced = _forced, (accepts, or_else)
    try:
        yield
    finally:
        _forced = previous
