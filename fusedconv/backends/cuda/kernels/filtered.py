"""Launches the filtered_lrelu kernel."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from fusedconv.backends import filtered as plain
from fusedconv.backends.cuda.jit.compiler import Variant, instance
from fusedconv.backends.cuda.jit.launch import Gpu, Launch, Launcher, ceil_div, gpu_of
from fusedconv.backends.cuda.jit.structs import (
    Bool,
    Divisor,
    Float,
    Int,
    Pointer,
    Struct,
    divisor,
    pointer,
)
from fusedconv.backends.cuda.kernels import activation, elementwise, filtered_tiles
from fusedconv.backends.cuda.kernels.filtered_tiles import FilterShape, Tiling
from fusedconv.backends.cuda.kernels.resample import AxisFields, StrideFields, output_layout
from fusedconv.backends.cuda.native import KernelFailure, empty
from fusedconv.backends.filtered import BLOCK_ROWS, FilteredProblem
from fusedconv.backends.problem import Axis, Resampling
from fusedconv.graph.values import TensorSpec, describe

# It takes x, fu, fd, b and the slopes.
Runner = Callable[[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None], Tensor]
NO_SLOPES, WRITES_SLOPES, READS_SLOPES = "kNone", "kWrite", "kRead"

_MOST_PLANES = 2**30
_NAMESPACE = "fusedconv::filtered::"
# A block prepares its filters once for all its groups, but the last blocks should end together.
_MOST_GROUPS_IN_BLOCK, _FEWEST_BLOCKS_PER_MULTIPROCESSOR = 4, 32


class _Filter(Struct):
    taps: Pointer
    rows: AxisFields
    columns: AxisFields
    correlate: Bool


class _Origin(Struct):
    input: Int
    upsampled: Int
    output: Int
    up_shift: Int
    down_shift: Int


class _Params(Struct):
    x: Pointer
    y: Pointer
    bias: Pointer
    slopes: Pointer
    up: _Filter
    down: _Filter
    x_strides: StrideFields
    y_strides: StrideFields
    top: _Origin
    left: _Origin
    tiles_across: Divisor
    tiles_down: Divisor
    groups_in_image: Divisor
    channels: Int
    groups: Int
    groups_in_block: Int
    gain: Float
    slope: Float
    limit: Float
    largest_passing: Float
    clamped: Bool
    bias_is_float: Bool
    x_in_pairs: Bool
    y_in_pairs: Bool


def _origin(up: Axis, down: Axis, upsampled_step: int, input_step: int) -> _Origin:
    """Tiles begin at multiples of these steps."""
    upsampled = -down.pad // upsampled_step * upsampled_step
    first_input = ceil_div(upsampled - up.pad, up.up) // input_step * input_step
    output = ceil_div(upsampled + down.pad, down.down)
    shifts = first_input * up.up + up.pad - upsampled, output * down.down - down.pad - upsampled
    return _Origin(first_input, upsampled, output, *shifts)


def _is_in_pairs(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return strides[3] == 1 and all(each % 2 == 0 for each in (shape[3], *strides[:3]))


def _variant(dtype: torch.dtype, tiling: Tiling, mode: str) -> Variant:
    shapes = (instance(f"{_NAMESPACE}FilterShape", *each) for each in (tiling.up, tiling.down))
    sizes = tiling.planes, tiling.out_rows, tiling.out_columns
    tile = instance(f"{_NAMESPACE}Tiling", dtype, f"{_NAMESPACE}Slopes::{mode}", *shapes, *sizes)
    arithmetic = _NAMESPACE + ("TensorCores" if tiling.tensor_cores else "Scalar")
    kernel = instance("filtered_lrelu_kernel", tile, arithmetic, tiling.shared_bytes)
    return Variant("filtered_lrelu/kernel.cuh", kernel)


def _filter(position: int, r: Resampling) -> _Filter:
    return _Filter(pointer(position), AxisFields(*r.rows), AxisFields(*r.columns), r.correlate)


def launch_for(
    gpu: Gpu,
    x: TensorSpec,
    separable: tuple[bool, bool],
    bias_is_float: bool,
    problem: FilteredProblem,
    mode: str,
) -> Launch | None:
    """Its addresses are x, y, the bias, the slopes and the two filters. None if it cannot run."""
    up, down, act = problem
    y_shape, y_strides = output_layout(x.shape, x.strides, down)
    tiling = filtered_tiles.choose(
        gpu.capability,
        x.dtype,
        FilterShape(up.rows.up, up.rows.taps, up.columns.taps, separable[0]),
        FilterShape(down.rows.down, down.rows.taps, down.columns.taps, separable[1]),
        y_strides[3] != 1,
    )
    if tiling is None or x.shape[0] * x.shape[1] > _MOST_PLANES:
        return None
    # Rows begin with a word of slopes, and columns with an aligned pair of inputs.
    top, left = _origin(up.rows, down.rows, BLOCK_ROWS, 1), _origin(up.columns, down.columns, 1, 2)
    across = ceil_div(down.columns.out, tiling.out_columns)
    tiles_down = ceil_div(down.rows.out - top.output, tiling.out_rows)
    in_image = ceil_div(x.shape[1], tiling.planes)
    groups, tiles = x.shape[0] * in_image, across * tiles_down
    in_block = groups * tiles // (_FEWEST_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors)
    in_block = min(max(in_block, 1), _MOST_GROUPS_IN_BLOCK)
    is_clamped, limits = act.clamp is not None, (math.inf, math.inf)
    if is_clamped:
        settings = activation.settings(act)
        limits = settings.limit.narrow, settings.largest_passing.narrow
    parameters = _Params(
        *(*map(pointer, range(4)), _filter(4, up), _filter(5, down)),
        *(StrideFields(*x.strides), StrideFields(*y_strides), top, left),
        *(*map(divisor, (across, tiles_down, in_image)), x.shape[1], groups, in_block),
        *(act.gain * up.gain * down.gain, act.alpha, *limits, is_clamped, bias_is_float),
        *(_is_in_pairs(x.shape, x.strides), _is_in_pairs(y_shape, y_strides)),
    )
    grid, block = (tiles * ceil_div(groups, in_block),), (tiling.threads,)
    variant = _variant(x.dtype, tiling, mode)
    return Launch(variant, parameters, grid, block, tiling.shared_bytes, early=False)


def _as_floats(values: Tensor | None, or_dtype: torch.dtype = torch.float32) -> Tensor | None:
    if values is None or (values.dtype in (torch.float32, or_dtype) and values.is_contiguous()):
        return values
    return values.to(or_dtype if values.dtype == or_dtype else torch.float32).contiguous()


@functools.lru_cache(1024)
def _runner(
    x: TensorSpec,
    separable: tuple[bool, bool],
    bias_is_float: bool,
    problem: FilteredProblem,
    mode: str,
) -> Runner:
    gpu = gpu_of(x.device.index)
    launch = launch_for(gpu, x, separable, bias_is_float, problem, mode)
    in_pytorch = functools.partial(plain.run, problem=problem, is_gradient=mode == READS_SLOPES)
    if launch is None:
        return in_pytorch
    launcher = Launcher(gpu, [launch])
    result = *output_layout(x.shape, x.strides, problem.down), x.dtype, gpu.device

    def run(
        x: Tensor, fu: Tensor | None, fd: Tensor | None, b: Tensor | None, slopes: Tensor | None
    ) -> Tensor:
        fu, fd, b, y = _as_floats(fu), _as_floats(fd), _as_floats(b, x.dtype), empty(*result)
        try:
            launcher.launch(elementwise.addresses(x, y, b, slopes, fu, fd))
        except KernelFailure:
            return in_pytorch(x, fu, fd, b, slopes)
        return y

    return run


def prepare(
    x: Tensor,
    fu: Tensor | None,
    fd: Tensor | None,
    b: Tensor | None,
    problem: FilteredProblem,
    mode: str,
) -> Runner:
    """The operation for tensors like these."""
    separable = fu is None or fu.dim() == 1, fd is None or fd.dim() == 1
    return _runner(describe(x), separable, b is not None and b.dtype != x.dtype, problem, mode)
