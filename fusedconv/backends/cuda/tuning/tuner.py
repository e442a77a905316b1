"""Picks the way to run a problem: recall it, borrow it, time the candidates, or guess.

Everything that touches a GPU is behind `Search`.
"""

import logging
import math
import statistics
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Protocol

from fusedconv.backends.cuda.choice import APART, FUSED, SPLIT, TORCH, Choice, Verdict
from fusedconv.backends.cuda.jit.compiler import in_background
from fusedconv.backends.cuda.tuning.disk_cache import DiskCache

SIZES_BEFORE_BORROWING = 4
BORROWING_RATIO = 4  # Further from every tuned size, a choice says little; tune again.
FINALISTS = 6
FINALIST_RATIO = 1.15
FINAL_ROUNDS = 5
HOPELESS_RATIO = 10
# For the host's time, which the clock does not see: cuDNN launches at three times our cost.
_HANDICAPS = {FUSED: 1.015, SPLIT: 1.025, TORCH: 1.025, APART: 1.01}

_log = logging.getLogger("fusedconv")


class Trial(Protocol):
    """One problem's clock and check."""

    def first_run(self, runner: Any) -> float:
        """Warms a runner up. Returns a lower bound of its microseconds, infinite if it failed."""

    def time(self, runner: Any, estimate: float) -> float:
        """Microseconds a run."""

    def is_correct(self, runner: Any) -> bool: ...


class Search(Protocol):
    """One problem's candidates."""

    key: str  # The problem, the GPU and the library versions.
    family: str  # The key without the batch and image size.
    size: int
    avoids_torch: bool  # PyTorch's convolution would hold much memory, so it must be far ahead.

    def guesses(self) -> Iterable[Choice]:
        """Likely good choices, best first. The last one always builds."""

    def candidates(self) -> Iterable[Choice]: ...

    def build(self, choice: Choice) -> Any | None:
        """A runner, or None if the choice cannot run this problem."""

    @property
    def trial(self) -> Trial: ...


class Selection(NamedTuple):
    runner: Any
    choice: Choice
    origin: str  # tuned, cached, borrowed, guessed or forced
    microseconds: float | None = None


class Bounded(OrderedDict[Hashable, Any]):
    """Forgets its oldest entry when it is full."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def __setitem__(self, key: Hashable, value: Any) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self._capacity:
            self.popitem(last=False)


class Tuner:
    """Not thread-safe: the caller's lock also keeps two timings from disturbing each other."""

    def __init__(self, disk: DiskCache, capacity: int = 4096) -> None:
        self._disk = disk
        self._verdicts = Bounded(capacity)  # family -> key -> (size, verdict)
        self._trusted = Bounded(capacity)  # (family, choice) -> bool

    def select(self, search: Search, *, tune: bool, may_sync: bool) -> Selection:
        selection = self._recall(search) or self._borrow(search)
        if selection is None and tune and may_sync:
            selection = self._tune(search)
        return selection or self.guess(search, may_sync=may_sync)

    def guess(self, search: Search, *, may_sync: bool) -> Selection:
        """Depends on no timing. A fused plan must first pass the check, which synchronises."""
        for choice in search.guesses():
            trusted = self._trusted.get((search.family, choice)) if choice.kind == FUSED else True
            if trusted is False or (trusted is None and not may_sync):
                continue
            runner = search.build(choice)
            if runner is not None and (trusted or self._check(search, choice, runner)):
                return Selection(runner, choice, "guessed")
        raise AssertionError("the last guess always builds")

    def _check(self, search: Search, choice: Choice, runner: Any) -> bool:
        correct = choice.kind in (TORCH, APART) or search.trial.is_correct(runner)
        self._trusted[search.family, choice] = correct
        if not correct:
            _log.debug("rejected %s: its result differs from PyTorch's", choice)
        return correct

    def _remember(self, search: Search, verdict: Verdict) -> None:
        sizes = self._verdicts.get(search.family) or Bounded(64)
        sizes[search.key] = search.size, verdict
        self._verdicts[search.family] = sizes

    def _recall(self, search: Search) -> Selection | None:
        known = self._verdicts.get(search.family, {}).get(search.key)
        verdict = known[1] if known else self._disk.load(search.key)
        if verdict is None or (runner := search.build(verdict.best)) is None:
            return None
        self._remember(search, verdict)
        return Selection(runner, verdict.best, "cached", verdict.microseconds)

    def _borrow(self, search: Search) -> Selection | None:
        sizes = self._verdicts.get(search.family, {})
        if len(sizes) < SIZES_BEFORE_BORROWING:
            return None
        near = sorted(
            (abs(math.log(size / search.size)), verdict) for size, verdict in sizes.values()
        )
        for distance, verdict in near:
            if distance > math.log(BORROWING_RATIO):
                break
            if (runner := search.build(verdict.best_precompiled)) is not None:
                return Selection(runner, verdict.best_precompiled, "borrowed")
        return None

    def _tune(self, search: Search) -> Selection | None:
        _log.info("tuning %s", search)
        runners, times = self._time_once(search)
        ranked = self._rank(search, runners, times)
        if not ranked:
            return None
        best = precompiled = ranked[0]
        if best.compiled:
            others = self._rank(search, runners, {c: t for c, t in times.items() if not c.compiled})
            precompiled = others[0] if others else Choice(TORCH)
        verdict = Verdict(best, times[best], precompiled)
        self._remember(search, verdict)
        self._disk.store(search.key, verdict)
        return Selection(runners[best], best, "tuned", times[best])

    @staticmethod
    def _time_once(search: Search) -> tuple[dict[Choice, Any], dict[Choice, float]]:
        runners: dict[Choice, Any] = {}
        times: dict[Choice, float] = {}
        choices = list(search.candidates())
        # cuDNN compiles each of these for up to seconds, so they go side by side.
        started = {c: in_background(search.build, c) for c in choices if c.compiled}
        built = {choice: result() for choice, result in started.items()}
        for choice in choices:
            if (runner := built.pop(choice) if choice in built else search.build(choice)) is None:
                continue
            first = search.trial.first_run(runner)
            fastest = min(times.values(), default=math.inf)
            if first < HOPELESS_RATIO * fastest:
                runners[choice] = runner
                times[choice] = search.trial.time(runner, max(first, fastest if times else 0))
                _log.debug("%.1f us: %s %s", times[choice], choice, choice.knobs)
        return runners, times

    def _rank(
        self, search: Search, runners: dict[Choice, Any], times: dict[Choice, float]
    ) -> list[Choice]:
        """Correct choices near the fastest correct one, best first. Refines their `times`."""
        finalists: list[Choice] = []
        for choice in sorted(times, key=times.__getitem__):
            if len(finalists) == FINALISTS or (
                finalists and times[choice] > FINALIST_RATIO * times[finalists[0]]
            ):
                break
            if self._check(search, choice, runners[choice]):
                finalists.append(choice)
        # Taking turns spreads a drift in the GPU's clock over all of them.
        rounds = [
            [search.trial.time(runners[c], times[c]) for c in finalists]
            for _ in range(FINAL_ROUNDS)
        ]
        times.update(zip(finalists, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        handicaps = _HANDICAPS | ({TORCH: FINALIST_RATIO} if search.avoids_torch else {})
        return sorted(finalists, key=lambda c: times[c] * handicaps.get(c.kind, 1))
