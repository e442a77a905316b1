"""Runs candidates on made-up data, to time them and to check them.

The caller's data will not do: a warm-up on zeros would hide wrong results and flatter the clock.
"""

import contextlib
import math
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fusedconv.activations import IDENTITY, RELU
from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.tuning.runners import Runner
from fusedconv.backends.problem import DATA_GRAD, FORWARD, ConvProblem
from fusedconv.graph.values import TensorSpec
from fusedconv.torch_private import pausing_cudnn_benchmark, spin_gpu

_TIMED_MICROSECONDS = 400
_MOST_REPEATS = 12
_SPIN_CYCLES_PER_LAUNCH = 100_000
_NAN, _INF, _LARGE, _ORDINARY = range(4)  # What is planted in the input.
_BEYOND_ORDINARY = 50


def _noise(spec: TensorSpec, deviation: float, generator: torch.Generator) -> Tensor:
    flat = torch.empty(spec.span, dtype=spec.dtype, device=spec.device)
    if spec.dtype.is_floating_point:
        flat.normal_(0, deviation, generator=generator)
    else:
        flat.random_(0, 256 if spec.dtype == torch.uint8 else 2, generator=generator)
    return flat.as_strided(spec.shape, spec.strides)


def deviations_of(p: ConvProblem) -> list[float]:
    """For each operand, so that the sums come to about 1."""
    first, channels, *window = p.weight.shape
    terms = (channels if p.direction == FORWARD else first) * math.prod(window)
    return [1, terms**-0.5, 1, 1, 1, 1]


class Trial:
    """`problem` is the one that reads the operand at the position `image`.

    `sequel` takes what a runner returns and gives the result. Its time counts as the runner's. That
    of `comparable`, which does the same for a runner with any epilogue, does not.

    Unless `torch_may_win`, PyTorch does not time its algorithms for a gradient.
    """

    def __init__(
        self,
        problem: ConvProblem,
        specs: Sequence[TensorSpec | None],
        deviations: Sequence[float],
        trusted: Runner,
        tolerance: float,
        sequel: Runner | None = None,
        image: int = 0,
        comparable: Runner | None = None,
        writes_slice: bool = False,
        torch_may_win: bool = True,
    ) -> None:
        # PyTorch keeps its choice for this thread, which for a plan runs no backward pass.
        is_gradient = problem.direction != FORWARD and not problem.is_transposed
        pauses = is_gradient and problem.is_placed and not torch_may_win
        self._settings: Any = pausing_cudnn_benchmark if pauses else contextlib.nullcontext
        self._sequel, self._image, self._comparable = sequel, image, comparable
        self._writes_slice = writes_slice
        self._problem, self._trusted, self._tolerance = problem, trusted, tolerance
        self._unsupported = native.cudnn[problem.x.device.index].Unsupported
        self._large = min(200 / deviations_of(problem)[1], 10_000)
        generator = torch.Generator(problem.x.device).manual_seed(0)
        self._operands = [
            spec and _noise(spec, deviation, generator)
            for spec, deviation in zip(specs, deviations, strict=True)
        ]

    def _run(self, runner: Runner) -> Any:
        with self._settings():
            result = runner(*self._operands)
        return self._sequel(result) if self._sequel else result

    def _microseconds(self, runner: Runner, repeats: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(repeats):
            self._run(runner)
        end.record()
        self._enqueued_at = time.perf_counter()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / repeats

    def first_run(self, runner: Runner) -> float:
        # The host may spend long loading the kernel, which is not the kernel's fault.
        began = time.perf_counter()
        try:
            elapsed = self._microseconds(runner, 1)
        except (self._unsupported, torch.OutOfMemoryError):
            return math.inf
        return max(elapsed - (self._enqueued_at - began) * 1e6, 0)

    def time(self, runner: Runner, estimate: float) -> float:
        repeats = min(math.ceil(_TIMED_MICROSECONDS / max(estimate, 1)), _MOST_REPEATS)
        # The GPU spins until all launches are queued, so that the host's pace is not timed.
        launches = (repeats + 1) * (2 if self._sequel else 1)
        spin_gpu(launches * _SPIN_CYCLES_PER_LAUNCH)
        return self._microseconds(runner, repeats)

    def _results(self, runner: Runner) -> Tensor:
        """The first and last image of the result, with each of four values planted in the input.

        Some fused ReLUs turn NaN into 0, and an activation may overflow or saturate wrongly.
        """
        p, x = self._problem, self._operands[self._image]
        assert isinstance(x, Tensor)
        # The first pixel that a strided convolution does not step over.
        pixel = tuple(
            min(padding if p.direction == DATA_GRAD else -padding % stride, size - 1)
            for padding, stride, size in zip(p.padding, p.stride, p.x.shape[2:], strict=True)
        )
        results = []
        for value in (math.nan, math.inf, self._large, 1):
            x[0, 0, *pixel].fill_(value)
            outputs = self._run(runner)
            outputs = self._comparable(outputs) if self._comparable else outputs
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            results.append(torch.cat([y[:: max(len(y) - 1, 1)].flatten() for y in outputs]))
        return torch.stack(results).float()

    @cached_property
    def _expected(self) -> Tensor:
        return self._results(self._trusted)

    def _spares_neighbours(self, runner: Runner) -> bool:
        """Whether it leaves the channels beside its slice alone."""
        p, (images, channels, *sides) = self._problem, self._problem.out_shape
        whole = torch.ones(images, *sides, p.pitch, dtype=p.dtype, device=p.x.device).movedim(-1, 1)
        runner(*self._operands, into=whole[:, :channels])
        return bool((whole[:, channels:] == 1).all())

    def is_correct(self, runner: Runner) -> bool:
        try:
            if self._writes_slice and not self._spares_neighbours(runner):
                return False
            actual = self._results(runner)
        except self._unsupported:
            return False
        saturates = bool(self._comparable) or self._problem.activation not in (IDENTITY, RELU)
        return agree(actual, self._expected, self._tolerance, saturates)


def agree(actual: Tensor, expected: Tensor, tolerance: float, saturates: bool) -> bool:
    """Compares the four rows of `Trial._results`.

    PyTorch's own engine may spread a NaN or an Inf, or turn -Inf into 0. So where the planted value
    reaches, the row with the large one says what those two must give.
    """
    reached = actual[_NAN].isnan() | expected[_NAN].isnan()
    large, with_inf = expected[_LARGE], actual[_INF]
    is_read = ((large - expected[_ORDINARY]).abs().max() > 0.5) | expected[_NAN].isnan().any()
    keeps_nan = actual[_NAN].isnan().any() | ~is_read
    if saturates:
        keeps_inf = with_inf.isfinite().all() == expected[_INF].isfinite().all()
    else:
        is_lost = (large.abs() > _BEYOND_ORDINARY) | ((large == 0) & (with_inf.abs() > 0.1))
        keeps_inf = ~(reached & with_inf.isfinite() & is_lost).any()

    compared = expected.isfinite()
    compared[:_LARGE] &= ~reached
    error = torch.where(compared, actual - expected, 0).abs_()
    size = torch.where(compared, expected, 0).abs_()
    # The trial's values are about 1 before the activation, which may leave nothing to compare to.
    close = (error.mean(1) <= tolerance * size.mean(1).clamp(min=0.1)) & (
        error.amax(1) <= 4 * tolerance * size.amax(1).clamp(min=1)
    )
    return bool(close.all() & keeps_nan & keeps_inf)
