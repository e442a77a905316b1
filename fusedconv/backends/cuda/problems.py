"""Describes a graph's convolutions and their gradients as problems for the tuner."""

import dataclasses
import functools
import math
from typing import Any

from fusedconv.backends.cuda.jit.launch import round_up
from fusedconv.backends.problem import DATA_GRAD, FORWARD, WEIGHT_GRAD, ConvProblem, JoinedProblem
from fusedconv.graph import ops
from fusedconv.graph.graph import Node
from fusedconv.graph.layout import ALIGNED_CHANNELS, dense_strides, mirrored_spec, pitch_of
from fusedconv.graph.values import TensorSpec

_FILTER_TILE, _MOST_ROUNDED_ELEMENTS = 128, 20 * 2**20

# A problem remembers its runner, so equal layers and later plans share one.
conv_problem = functools.lru_cache(1024)(ConvProblem)
joined_problem = functools.lru_cache(256)(JoinedProblem)


def specs_of(node: Node) -> list[Any]:
    return [value and value.spec for value in node.inputs]


def forward_problem(op: ops.Conv, specs: Any, result: TensorSpec) -> ConvProblem:
    x, weight, *epilogue = specs
    shape, pitch = result.shape, pitch_of(*result[:2])
    return conv_problem(
        *(x, _transposed(weight) if op.is_transposed else weight, *epilogue),
        *(op.stride, op.padding, op.dilation, op.groups, op.activation),
        *(result.dtype, shape, op.channels_last, DATA_GRAD if op.is_transposed else FORWARD),
        feeds_norm=op.feeds_norm,
        is_placed=True,
        from_end=op.from_end,
        is_transposed=op.is_transposed,
        padding_after=op.padding_after,
        pitch=pitch if op.channels_last and pitch and pitch != shape[1] else 0,
    )


def _transposed(weight: TensorSpec) -> TensorSpec:
    shape, strides = ((b, a, *rest) for a, b, *rest in weight[:2])
    return weight._replace(shape=shape, strides=strides)


def problem_of(node: Any) -> ConvProblem:
    """For a `Conv`, a `DataGrad` or a `WeightGrad`."""
    op, specs, result, absent = node.op, specs_of(node), node.result.spec, (None,) * 4
    if type(op) is ops.DataGrad:
        dy, weight, addend, gate = specs
        forward = forward_problem(op.conv, (result, op.unmirrored or weight, *absent), dy)
        return forward.gradient(DATA_GRAD, bool(addend), bool(gate))
    if type(op) is ops.WeightGrad:
        return forward_problem(op.conv, (specs[0], result, *absent), specs[1]).gradient(WEIGHT_GRAD)
    return forward_problem(op, specs, result)


def mirror_of(p: ConvProblem) -> ConvProblem | None:
    """The forward convolution that computes this data gradient, if there is one."""
    if not (p.direction == DATA_GRAD and p.stride == (1, 1) and p.channels_last):
        return None
    window = p.weight.shape[2:]
    rows, columns = (
        d * (r - 1) - pad for r, d, pad in zip(window, p.dilation, p.padding, strict=True)
    )
    if min(rows, columns) < 0 or p.is_transposed:
        return None
    weight = mirrored_spec(p.weight, p.groups)._replace(dtype=p.dtype)
    return dataclasses.replace(
        p, weight=weight, padding=(rows, columns), direction=FORWARD, is_mirror=True
    )


def rounded_of(p: ConvProblem) -> ConvProblem | None:
    """The same with more filters, if it has many and no fast kernel can store that number.

    It may have only some of the images, since its result is scratch.
    """
    images, filters, *sides = p.out_shape
    is_plain = p.direction == FORWARD and p.groups == 1 and not (any(p.specs[3:]) or p.pitch)
    is_odd = filters % ALIGNED_CHANNELS and filters > _FILTER_TILE // 2 and p.dtype.itemsize == 2
    if not (is_plain and is_odd and p.channels_last) or p.feeds_norm or p.is_mirror:
        return None
    step = _FILTER_TILE if -filters % _FILTER_TILE <= filters // 8 else ALIGNED_CHANNELS
    real, filters = filters, round_up(filters, step)
    pixels = math.prod(sides)
    while images % 2 == 0 and images * filters * pixels > _MOST_ROUNDED_ELEMENTS:
        if images // 2 * real * pixels % ALIGNED_CHANNELS:
            break
        images //= 2
    shape = filters, *p.weight.shape[1:]
    return dataclasses.replace(
        p,
        x=p.x._replace(shape=(images, *p.x.shape[1:])),
        weight=TensorSpec(shape, dense_strides(shape, True), p.dtype, p.x.device),
        bias=p.bias and TensorSpec((filters,), (1,), p.dtype, p.x.device),
        out_shape=(images, filters, *sides),
    )


def joined_problem_of(main: Node, shortcut: Any, follower: Any, pool: Any) -> JoinedProblem:
    parts = (node and problem_of(node) for node in (main, shortcut, follower))
    return joined_problem(*parts, pool and pool.op.window)
