"""Our convolution kernels beyond those for ResNets. None is guessed: each must win a trial."""

import math

from fusedconv.backends.cuda import composed
from fusedconv.backends.cuda.choice import COMPOSED, GROUPED, HALO, PATCH, STEM, Choice
from fusedconv.backends.cuda.jit.launch import Gpu, Launch
from fusedconv.backends.cuda.kernels import grouped_gradient, images
from fusedconv.backends.cuda.kernels.hopper import candidates
from fusedconv.backends.cuda.thin_layers import widen
from fusedconv.backends.problem import WEIGHT_GRAD, ConvProblem

KINDS = *COMPOSED, GROUPED


def choices(gpu: Gpu, p: ConvProblem) -> list[Choice]:
    """Those that are worth compiling."""
    if p.direction == WEIGHT_GRAD:
        return grouped_gradient.choices(gpu, widen(p).problem)
    kinds = {choice.kind for choice in candidates.choices(gpu, p)}
    # The wide kernel loads each pixel for each tap, which few filters do not repay.
    is_narrow = p.out_shape[1] == 64 and math.prod(p.weight.shape[2:]) > 1 and p.stride == (1, 1)
    if kinds and not (is_narrow and kinds.isdisjoint((HALO, STEM))):
        return []
    conv, _ = composed.of_problem(gpu, p)
    return [c for c in conv.choices(gpu) if c.kind == PATCH or not kinds] if conv else []


def can_run(gpu: Gpu, p: ConvProblem, choice: Choice) -> bool:
    if choice.kind == GROUPED:
        return grouped_gradient.can_run(gpu, widen(p).problem, choice)
    conv, _ = composed.of_problem(gpu, p)
    return conv is not None and conv.can_run(gpu, choice)


def launches(gpu: Gpu, p: ConvProblem, wanted: list[Choice]) -> list[Launch]:
    if not wanted:
        return []
    if p.direction == WEIGHT_GRAD:
        widened, channels, _ = widen(p)
        padded = [(x, count) for x, count in zip((p.x, p.weight), channels, strict=True) if count]
        return [
            *(images.padding_launcher(gpu, x, p.dtype, count).launches[0] for x, count in padded),
            *(each for c in wanted for each in grouped_gradient.launches(gpu, widened, c)[0]),
        ]
    conv, _ = composed.of_problem(gpu, p)
    return [conv.launch(gpu, choice) for choice in wanted] if conv else []
