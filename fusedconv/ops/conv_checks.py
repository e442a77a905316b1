"""Checks a convolution's arguments and describes it as a problem.

The checks read only descriptions of the tensors, so their outcome is cached by those.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusedconv.activations import parse_activation
from fusedconv.backends.dtypes import autocast_dtype
from fusedconv.backends.problem import ConvProblem
from fusedconv.graph.layout import suggests_channels_last
from fusedconv.graph.ops import Pair
from fusedconv.graph.values import TensorSpec, describe
from fusedconv.ops.checks import (
    as_int,
    as_pair,
    check_device,
    check_float,
    check_output_size,
    check_tensor,
    checked,
)

CACHED_PROBLEMS = 1024
_NAMES = ("x", "weight", "bias", "scale", "residual", "mask")


class Checked(NamedTuple):
    problem: ConvProblem
    # What padding="same" adds below and to the right of an input for an even kernel.
    extra_padding: Pair
    is_ready: bool  # The input is batched and needs no extra padding.


def _output_dtype(x: TensorSpec, weight: TensorSpec, autocast: torch.dtype | None) -> torch.dtype:
    cast = [
        t.dtype if autocast is None or t.dtype == torch.float64 else autocast for t in (x, weight)
    ]
    if cast[0] != cast[1]:
        raise TypeError(f"weight must have x's dtype, {x.dtype}, got {weight.dtype}")
    return cast[0]


def _check_channels(x: TensorSpec, weight: TensorSpec, groups: int) -> None:
    if len(x.shape) not in (3, 4):
        raise ValueError(f"x must be (N, C, H, W) or (C, H, W), got shape {x.shape}")
    if len(weight.shape) != 4 or any(size == 0 for size in weight.shape):
        raise ValueError(
            f"weight must be a non-empty (K, C / groups, R, S), got shape {weight.shape}"
        )
    if groups < 1 or weight.shape[0] % groups:
        raise ValueError(
            f"groups must be positive and divide weight's {weight.shape[0]} filters, got {groups}"
        )
    if x.shape[-3] != weight.shape[1] * groups:
        raise ValueError(
            f"x must have {weight.shape[1] * groups} channels for a weight of shape {weight.shape} "
            f"and groups={groups}, got shape {x.shape}"
        )


def _parse_padding(padding: Any, stride: Pair, spans: Sequence[int]) -> tuple[Pair, Pair]:
    if not isinstance(padding, str):
        return as_pair("padding", padding, 0), (0, 0)
    if padding == "valid":
        return (0, 0), (0, 0)
    if padding != "same":
        raise ValueError(f"padding must be an int, a pair, 'same' or 'valid', got {padding!r}")
    if stride != (1, 1):
        raise ValueError(f"padding='same' needs stride 1, got stride {stride}")
    rows, columns = spans[0] - 1, spans[1] - 1
    return (rows // 2, columns // 2), (rows % 2, columns % 2)


def _check_epilogue(specs: Sequence[TensorSpec | None], out_shape: tuple[int, ...]) -> None:
    k = out_shape[-3]
    for name, spec in zip(_NAMES[2:], specs, strict=True):
        if spec is None:
            continue
        if name in ("bias", "scale"):
            if not any(spec.shape == shape for shape in ((k,), (k, 1, 1), (1, k, 1, 1))):
                raise ValueError(
                    f"{name} must have shape ({k},), ({k}, 1, 1) or (1, {k}, 1, 1), "
                    f"got {spec.shape}"
                )
        elif len(spec.shape) > len(out_shape) or any(
            size != 1 and size != full
            for size, full in zip(spec.shape[::-1], out_shape[::-1], strict=False)
        ):
            raise ValueError(
                f"{name} must broadcast to the output's shape {out_shape}, got {spec.shape}"
            )


def _check(*arguments: Any) -> Checked:
    specs = arguments[:6]
    stride, padding, dilation, groups, act, alpha, gain, clamp, autocast = arguments[6:]
    x, weight, bias, scale, residual, mask = specs
    for name, spec in zip(_NAMES, specs, strict=True):
        if spec is not None:
            check_device(name, spec.device, x.device)
            if name != "mask" or spec.dtype.is_floating_point or spec.dtype.is_complex:
                check_float(name, spec.dtype)
    dtype = _output_dtype(x, weight, autocast)
    activation = parse_activation(act, alpha, 1.0 if gain is None else gain, clamp)
    groups = as_int("groups", groups)
    _check_channels(x, weight, groups)

    stride, dilation = as_pair("stride", stride, 1), as_pair("dilation", dilation, 1)
    spans = [dilation[axis] * (weight.shape[2 + axis] - 1) + 1 for axis in (0, 1)]
    padding, extra = _parse_padding(padding, stride, spans)
    padded = [x.shape[axis - 2] + 2 * padding[axis] + extra[axis] for axis in (0, 1)]
    if padded[0] < spans[0] or padded[1] < spans[1] or x.shape[-2] == 0 or x.shape[-1] == 0:
        raise ValueError(
            f"x must be non-empty and cover the kernel's {spans[0]}x{spans[1]} once padded, got "
            f"{x.shape[-2]}x{x.shape[-1]} padded to {padded[0]}x{padded[1]}"
        )
    height, width = [(padded[axis] - spans[axis]) // stride[axis] + 1 for axis in (0, 1)]
    batched = len(x.shape) == 4
    out_shape = (x.shape[0] if batched else 1, weight.shape[0], height, width)
    check_output_size(out_shape)
    _check_epilogue(specs[2:], out_shape if batched else out_shape[1:])

    channels_last = (
        batched
        and (dtype != torch.float64 or x.device.type != "cuda")
        and any(suggests_channels_last(t.shape, t.strides) for t in (x, weight))
    )
    problem = ConvProblem(
        *(x, weight, bias, scale, residual, mask),
        *(stride, padding, dilation, groups),
        *(activation, dtype, out_shape, channels_last),
    )
    return Checked(problem, extra, batched and extra == (0, 0))


check_cached = functools.lru_cache(CACHED_PROBLEMS, typed=True)(_check)


def check_conv(tensors: Sequence[Any], options: Sequence[Any], cache: bool) -> Checked:
    """`options` is conv_bias_act's stride, padding, dilation, groups, act, alpha, gain, clamp.

    `cache` is for the eager routes, which have already seen that the tensors are ordinary.
    """
    x, weight = tensors[:2]
    if not cache or x is None or weight is None:
        for name, tensor in zip(_NAMES, tensors, strict=True):
            if tensor is not None or name in ("x", "weight"):
                check_tensor(name, tensor)
    specs = [None if tensor is None else describe(tensor) for tensor in tensors]
    return check_described(specs, options, autocast_dtype(x), cache)


def check_described(
    specs: Sequence[Any], options: Sequence[Any], autocast: torch.dtype | None, cache: bool
) -> Checked:
    geometry = [tuple(value) if type(value) is list else value for value in options[:3]]
    return checked(
        _check, check_cached if cache else None, *specs, *geometry, *options[3:], autocast
    )
