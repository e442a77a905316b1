"""The candidates for one convolution on one GPU."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.choice import (
    FUSED,
    HALO,
    OWN,
    SPLIT,
    STEM,
    TORCH,
    Choice,
)
from fusedconv.backends.cuda.cudnn import gate
from fusedconv.backends.cuda.cudnn.plans import describe_graph
from fusedconv.backends.cuda.jit.compiler import compile_ahead
from fusedconv.backends.cuda.jit.launch import gpu_of
from fusedconv.backends.cuda.kernels import batch_norm, images
from fusedconv.backends.cuda.kernels.hopper import candidates
from fusedconv.backends.cuda.kernels.hopper.launches import Convolution
from fusedconv.backends.cuda.problems import mirror_of, rounded_of
from fusedconv.backends.cuda.tuning import runners, timed
from fusedconv.backends.cuda.tuning.runners import Runner
from fusedconv.backends.cuda.tuning.trial import Trial, deviations_of
from fusedconv.backends.problem import DATA_GRAD, FORWARD, WEIGHT_GRAD, ConvProblem
from fusedconv.graph.layout import dense_strides, same_order
from fusedconv.graph.values import TensorSpec
from fusedconv.version import __version__

_HALF = (torch.float16, torch.bfloat16)
_MOST_COMPILED = 15
_MOST_SPLIT = 8  # Beside precompiled fused plans, a second pass wins only on odd channel counts.
_MOST_MIRRORED, _MOST_ROUNDED = 24, 12
_MOST_BESIDE_OURS = 8  # Of each kind of cuDNN's plans, where a kernel of ours does it all.
# For a small layer on one pixel, as in a squeeze-excite block: any plan takes a few microseconds.
_MOST_FOR_ONE_PIXEL, _SMALL_WEIGHT = 4, 2**18
_MOST_WITH_COPIES = 3  # Where cuDNN also has plans that need no dense copy of a slice.
_FEWEST_ELEMENTS_TO_COMPILE = 2**22  # Below this, the pass that compiling saves takes under 5 µs.
# Engines for transposed convolutions take five seconds to compile, and are slow at arithmetic.
_FEWEST_TRANSPOSED_ELEMENTS, _MOST_TRANSPOSED_CHANNELS = 2**25, 128
_FREE_WORKSPACE_BYTES = 32 * 2**20


class Settings(NamedTuple):
    """PyTorch's switches, as far as they bear on a convolution."""

    tune: bool
    deterministic: bool
    tf32: bool
    cudnn_enabled: bool


@functools.cache
def _environment(device: int) -> str:
    gpu = torch.cuda.get_device_properties(device)
    return (
        f"{gpu.name} sm_{gpu.major}{gpu.minor} x{gpu.multi_processor_count}, "
        f"cuDNN {gate.cudnn_version()}, frontend {native.cudnn[device].frontend_version}, "
        f"torch {torch.__version__}, fusedconv {__version__}"
    )


def _form(spec: TensorSpec | None, rank: int) -> str:
    """A tensor's dtype and layout without its size."""
    if spec is None:
        return "-"
    layouts = [
        name
        for name, channels_last in (("nchw", False), ("nhwc", True))
        if len(spec.shape) == rank
        and same_order(spec.shape, spec.strides, dense_strides(spec.shape, channels_last))
    ]
    return ":".join([str(spec.dtype).removeprefix("torch."), *layouts])


def _repays_compiling(p: ConvProblem, size: int) -> bool:
    """Whether to try the engines that cuDNN compiles, for a result of so many elements."""
    if p.is_transposed:
        return size >= _FEWEST_TRANSPOSED_ELEMENTS and p.x.shape[1] <= _MOST_TRANSPOSED_CHANNELS
    return size >= _FEWEST_ELEMENTS_TO_COMPILE


class ConvSearch:
    def __init__(self, problem: ConvProblem, settings: Settings) -> None:
        p = self._problem = problem
        self._settings, self._gpu = settings, gpu_of(p.x.device.index)
        self._cudnn = native.cudnn[p.x.device.index]
        forms = " ".join(_form(spec, len(p.out_shape)) for spec in p.specs)
        self.family = (
            f"{_environment(p.x.device.index)}; {forms} -> {p.dtype} "
            f"channels_last={p.channels_last} weight={p.filter_shape} stride={p.stride} "
            f"padding={p.padding} dilation={p.dilation} groups={p.groups} {tuple(p.activation)} "
            f"direction={p.direction} gates={p.mask_gates} feeds_norm={p.feeds_norm} "
            f"tf32={settings.tf32} deterministic={settings.deterministic}"
        )
        self.family += " placed" if p.is_placed and not p.has_epilogue else ""
        self.family += f" padding_after={p.padding_after}" if p.padding_after else ""
        self.family += f" pitches={p.x_pitch, p.residual_pitch, p.pitch}" if p.has_slices else ""
        self.key = f"{self.family} x={p.x.shape} y={p.out_shape}"
        self.size = math.prod(p.weight.shape if p.direction == WEIGHT_GRAD else p.out_shape)
        # A plan would keep room for its result, and for its workspace, which has no limit.
        is_large = p.result.nbytes > _FREE_WORKSPACE_BYTES
        self.avoids_torch = is_large and p.is_placed and (p.direction == FORWARD or p.is_transposed)

    def __str__(self) -> str:
        p = self._problem
        is_gradient = p.direction == DATA_GRAD and not p.is_transposed
        (n, c, *sides), (k, _, *window) = p.out_shape if is_gradient else p.x.shape, p.filter_shape
        what = ("", "data gradient of a ", "weight gradient of a ")[p.direction]
        what, k = ("transposed ", p.out_shape[1]) if p.is_transposed else (what, k)
        size, taps = ("x".join(map(str, each)) for each in (sides, window))
        return f"{what}{taps} convolution, {c} -> {k} channels, on {n} x {size}"

    @property
    def suits_cudnn(self) -> bool:
        p = self._problem
        return (
            self._settings.cudnn_enabled
            and p.dtype != torch.float64
            and max(*p.element_counts, p.result.span) < 2**31
            and max(*p.x.shape, *p.out_shape, *p.stride, *p.padding, *p.dilation) < 2**16
        )

    @property
    def _can_fuse(self) -> bool:
        p, activation = self._problem, self._problem.activation
        return (
            activation.kind.in_cudnn
            and (p.direction == FORWARD or p.is_transposed or not p.has_epilogue)
            and not p.mask_gates
            and (activation.gain, activation.clamp) == (1, None)
            and (p.residual is None or p.residual.dtype == p.dtype)
        )

    @property
    def _can_pad(self) -> bool:
        p = self._problem
        is_thin = p.direction != DATA_GRAD and p.x.shape[1] < images.PADDED_CHANNELS
        return is_thin and p.channels_last and p.groups == 1 and len(p.stride) == 2

    @functools.cached_property
    def _own(self) -> list[Choice]:
        return list(candidates.choices(self._gpu, self._problem)) if self.suits_cudnn else []

    @functools.cached_property
    def _timed(self) -> list[Choice]:
        return timed.choices(self._gpu, self._problem) if self.suits_cudnn else []

    @functools.cached_property
    def _mirror(self) -> "ConvSearch | None":
        forward = mirror_of(self._problem) if self.suits_cudnn else None
        return ConvSearch(forward, self._settings) if forward else None

    @functools.cached_property
    def _rounded(self) -> "ConvSearch | None":
        wider = rounded_of(self._problem) if self.suits_cudnn else None
        return ConvSearch(wider, self._settings) if wider else None

    @staticmethod
    def _whole(choices: Iterator[Choice], **marks: Any) -> Iterator[Choice]:
        """Those that do the whole epilogue in their one kernel, and need no compiling."""
        whole = itertools.takewhile(lambda c: c.kind != SPLIT and not c.compiled, choices)
        return (choice._replace(**marks) for choice in whole if choice.kind != TORCH)

    def _crashes(self, engine: int) -> bool:
        p = self._problem
        major, _ = torch.cuda.get_device_capability(p.x.device)
        return gate.crashes(engine, p.direction == FORWARD, major, gate.cudnn_version() or 0)

    def _engines(self, kind: str, padded: bool, pitched: bool = False) -> list[Choice]:
        """cuDNN's suggestions in its order, less those that the settings or accuracy rule out."""
        p, settings = self._problem, self._settings
        graph = describe_graph(p if kind == FUSED else p.without_epilogue(pitch=0), padded, pitched)
        # PyTorch avoids this engine too: it returns wrong results there.
        is_bare = p.direction == FORWARD and (kind == SPLIT or not p.has_epilogue)
        is_affected = is_bare and 90800 <= (gate.cudnn_version() or 0) < 91600
        faulty = 23 if is_affected or p.direction == DATA_GRAD else None
        # The engines made for a network's first layer, twice as fast as any other, say they narrow.
        is_first_layer = p.dtype in _HALF and self._can_pad
        choices = (
            Choice(kind, padded, config.engine, tuple(config.knobs), config.compiled_at_run_time)
            for config in self._cudnn.suggest_engines(graph)
            if not config.transforms
            and not (config.narrows and not is_first_layer)
            and not (config.nondeterministic and settings.deterministic)
            and not (config.tensor_core and p.dtype == torch.float32 and not settings.tf32)
            and config.engine != faulty
            and not self._crashes(config.engine)
        )
        return [choice._replace(pitched=pitched) for choice in dict.fromkeys(choices)]

    def _precompiled(self, kind: str, padded: bool) -> list[Choice]:
        return [choice for choice in self._engines(kind, padded) if not choice.compiled]

    @property
    def _is_tiny(self) -> bool:
        p = self._problem
        pixels = math.prod((*p.x.shape[2:], *p.out_shape[2:]))
        return pixels == 1 and math.prod(p.filter_shape) < _SMALL_WEIGHT

    @property
    def _has_own(self) -> bool:
        return bool(self._own or self._timed or (self._mirror and self._mirror._has_own))

    @property
    def _most_plans(self) -> int | None:
        if self._is_tiny:
            return _MOST_FOR_ONE_PIXEL
        return _MOST_BESIDE_OURS if self._timed and not self._own else None

    def _plans(self, kind: str, padded: bool) -> list[Choice]:
        """Also those that take slices where they lie, which only a trial can vouch for."""
        p, dense = self._problem, self._engines(kind, padded)
        has_slices = p.has_slices if kind == FUSED else p.x_pitch != p.x.shape[1]
        pitched = self._engines(kind, padded, pitched=True) if has_slices else []
        is_served = any(not choice.compiled for choice in pitched)
        few = self._most_plans
        return pitched[:few] + dense[: _MOST_WITH_COPIES if is_served else few]

    def guesses(self) -> Iterator[Choice]:
        """Our kernels for the layers they are made for, then cuDNN's first, then PyTorch's."""
        p = self._problem
        yield from (choice for choice in self._own if choice.kind in (STEM, HALO))
        if self._mirror and p.has_epilogue and p.groups == 1:
            yield from self._whole(self._mirror.guesses(), mirrored=True)
        padded = self._can_pad and p.dtype in _HALF
        if self.suits_cudnn and p.groups == 1 and (p.dtype in _HALF or self._settings.tf32):
            regular = (padded or p.x.shape[1] % 8 == 0) and p.out_shape[1] % 8 == 0
            if self._can_fuse and p.channels_last and regular:
                yield from self._precompiled(FUSED, padded)[:3]
            yield from self._precompiled(SPLIT, padded)[:3]
        elif self.suits_cudnn and torch.cuda.is_current_stream_capturing():
            # PyTorch's convolution may tune or create a handle, and either ends a capture.
            yield from self._precompiled(SPLIT, padded=False)[:3]
        yield Choice(TORCH)

    def candidates(self, exhaustive: bool = False) -> Iterator[Choice]:
        """Without `exhaustive`, compiles only where that can pay."""
        gpu, p = self._gpu, self._problem
        ours = [Convolution(gpu, p, choice).variant for choice in self._own]
        ours += [launch.variant for launch in timed.launches(gpu, p, self._timed)]
        compile_ahead(ours, gpu.capability)
        yield Choice(TORCH)
        if not self.suits_cudnn:
            return
        yield from self._own + self._timed
        may_win = _repays_compiling(p, self.size) and not self._timed
        for padded in (True, False) if self._can_pad else (False,):
            fused = self._plans(FUSED, padded) if self._can_fuse else []
            precompiled = [choice for choice in fused if not choice.compiled]
            yield from precompiled
            if p.has_epilogue or p.pitch:
                split = [choice for choice in self._plans(SPLIT, padded) if not choice.compiled]
                yield from split[: _MOST_SPLIT if precompiled else None]
            if exhaustive or (may_win and not precompiled):
                yield from [choice for choice in fused if choice.compiled][:_MOST_COMPILED]
        if self._mirror and not self._timed:
            mirrored = self._whole(self._mirror.candidates(), mirrored=True)
            yield from itertools.islice(mirrored, _MOST_MIRRORED)
        if self._rounded:
            rounded = self._whole(self._rounded.candidates(), rounded=True)
            yield from itertools.islice(rounded, _MOST_ROUNDED)

    def build(self, choice: Choice) -> Runner | None:
        if choice.mirrored:
            forward = self._mirror.build(choice._replace(mirrored=False)) if self._mirror else None
            return runners.MirroredRunner(forward, self._problem.groups) if forward else None
        if choice.rounded:
            wider = self._rounded
            if not (wider and (forward := wider.build(choice._replace(rounded=False)))):
                return None
            return runners.RoundedRunner(forward, self._problem, wider._problem)
        if choice.kind != TORCH and not self.suits_cudnn:
            return None
        if choice.kind in (FUSED, SPLIT) and self._crashes(choice.engine):  # From an older cache.
            return None
        if choice.kind in OWN and choice not in self._own:
            return None
        if choice.kind in timed.KINDS and not timed.can_run(self._gpu, self._problem, choice):
            return None
        try:
            runner = runners.build_runner(self._problem, choice)
        except (self._cudnn.Unsupported, native.KernelFailure):
            return None
        # Enough to transpose every tensor, so that inference needs no more memory than PyTorch's.
        # A gradient's engines also keep partial sums.
        p = self._problem
        size = sum(p.element_counts) * p.dtype.itemsize
        limit = max(_FREE_WORKSPACE_BYTES, 1.1 * size)
        if p.direction != FORWARD and not p.is_transposed:
            limit = _FREE_WORKSPACE_BYTES + 2 * size
        elif p.is_placed and p.channels_last and p.x.shape[1] % 8 == p.out_shape[1] % 8 == 0:
            limit = _FREE_WORKSPACE_BYTES  # It has nothing to transpose, and a plan would keep it.
        return runner if runner.workspace_bytes <= limit else None

    @functools.cached_property
    def trial(self) -> Trial:
        p = self._problem
        precision = 2**-10 if self._settings.tf32 else max(torch.finfo(p.dtype).eps, 2**-16)
        trusted = runners.build_runner(p, Choice(TORCH))
        sequel = batch_norm.take_statistics if p.feeds_norm else None
        return Trial(
            *(p, p.specs, deviations_of(p), trusted, 2 * precision, sequel),
            writes_slice=bool(p.pitch),
            torch_may_win=not (self._is_tiny or self._has_own),
        )
