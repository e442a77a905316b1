"""Convolutions with an epilogue, as the kernels that take a `FusedConv` see them and in float64."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fusedconv.backends.cuda.jit import nvrtc
from fusedconv.backends.cuda.jit.launch import Gpu, Launcher
from fusedconv.backends.cuda.kernels.elementwise import addresses
from fusedconv.backends.problem import FusedConv, Fusion
from fusedconv.graph.expression import NUMBER, OPERAND, Builder, Symbol
from fusedconv.graph.layout import pitched_strides
from fusedconv.graph.ops import Pointwise
from fusedconv.graph.values import TensorSpec, describe
from tests.helpers import DOUBLE, FLOAT, HALF, assert_close
from tests.test_compiled_kernels import compiled, spilled_bytes

H100 = Gpu(0, (9, 0), 132)
BESIDE = 77.0  # What the channels beside a result's slice hold.


class Epilogue(NamedTuple):
    op: Pointwise
    operand_shapes: Callable  # Of the results' shape.
    reference: Callable


def _epilogue(build, operand_shapes, reference):
    builder = Builder()
    results = build(builder, *(Symbol(OPERAND, i) for i in range(4)))
    return Epilogue(
        Pointwise(builder.expression(*results), (0.5,), FLOAT), operand_shapes, reference
    )


BARE = _epilogue(lambda f, y, *_: [y], lambda *_: [], lambda y: [y])
SILU = _epilogue(
    lambda f, y, bias, *_: [f("silu", f("add", y, bias))],
    lambda n, c, h, w: [(1, c, 1, 1)],
    lambda y, bias: [F.silu(y + bias)],
)
# An operand for each pixel, each image and the whole tensor, a number, and two results.
GATED = _epilogue(
    lambda f, y, skip, gate, shift: [
        f("add", f("mul", y, gate), skip),
        f("add", f("mul", y, Symbol(NUMBER, 0)), shift),
    ],
    lambda n, c, h, w: [(n, c, h, w), (n, c, 1, 1), (1, 1, 1, 1)],
    lambda y, skip, gate, shift: [y * gate + skip, y * 0.5 + shift],
)


def spec(shape, dtype=HALF, margin=0):
    """Channels-last, with `margin` other channels on either side."""
    strides = pitched_strides(shape, shape[1] + 2 * margin)
    return TensorSpec(tuple(shape), strides, dtype, torch.device("cpu"))


def problem(
    x, filters, window, stride=1, padding=0, dilation=1, groups=1, epilogue=SILU, powers=0, **more
):
    """`after` is the padding there, if it differs. `dtype` and `margin` are the results'."""
    pairs = window, stride, padding, dilation, more.get("after", padding)
    window, stride, padding, dilation, after = (v if type(v) is tuple else (v, v) for v in pairs)
    axes = zip(x.shape[2:], window, stride, padding, dilation, after, strict=True)
    size = [(n + before + end - d * (k - 1) - 1) // s + 1 for n, k, s, before, d, end in axes]
    shape, dtype = (x.shape[0], filters, *size), more.get("dtype", x.dtype)
    operands = tuple(spec(each, dtype) for each in epilogue.operand_shapes(*shape))
    results = (spec(shape, dtype, more.get("margin", 0)),) * len(epilogue.op.expression.results)
    weight = spec((filters, x.shape[1] // groups, *window), dtype)
    fusion = Fusion(epilogue.op, operands, results)
    return FusedConv(x, weight, stride, padding, dilation, groups, None, fusion, powers)


def filled(like, beside, device, start=64):
    """A tensor with those strides in a buffer of its own, which is also returned."""
    buffer = torch.full((like.span + 128,), beside, dtype=like.dtype, device=device)
    return buffer.as_strided(like.shape, like.strides, start), buffer


def drawn(like, device, scale=1.0, start=64):
    """Whatever lies around or between its elements is NaN."""
    return filled(like, torch.nan, device, start)[0].copy_(torch.randn(like.shape) * scale)


def drawn_layer(p, device):
    """The weight, and then the epilogue's operands."""
    weight = drawn(p.weight, device, (p.weight.count / p.weight.shape[0]) ** -0.5)
    return [weight, *(drawn(each, device) for each in p.epilogue.operands)]


def spoil(x):
    """In different channels, so that each must leave the others' outputs alone."""
    x[0, 0, 0, 0], x[-1, -1, -1, -1] = torch.nan, torch.inf
    x[0, x.shape[1] // 2, x.shape[2] // 2, x.shape[3] // 2] = -torch.inf
    return x


def expected_results(p, x, weight, *operands):
    """Tap by tap, since a library's convolution may spread an Inf."""
    x, weight, *operands = (t.cpu().double() for t in (x, weight, *operands))
    (n, filters, height, width), window = p.out_shape, weight.shape[2:]
    axes = zip((height, width), p.stride, p.dilation, window, strict=True)
    down, across = ((out - 1) * s + d * (k - 1) + 1 for out, s, d, k in axes)
    padded = F.pad(x, (p.padding[1], across, p.padding[0], down))[..., :down, :across]
    windows = F.unfold(padded, window, p.dilation, 0, p.stride)
    windows = windows.view(n, p.groups, 1, -1, height * width)
    y = (windows * weight.reshape(p.groups, filters // p.groups, -1, 1)).sum(3)
    (epilogue,) = (each for each in (BARE, SILU, GATED) if each.op == p.epilogue.op)
    return epilogue.reference(y.view(p.out_shape), *operands)


def assert_launch_gives(gpu_like, launch, p, inputs, expected, parts):
    """Also that it writes every moment, and nothing beside the results."""
    results, buffers = zip(
        *(filled(each, BESIDE, gpu_like.device) for each in p.epilogue.results), strict=True
    )
    shape = p.out_shape[0], parts, p.out_shape[1]
    moments = torch.full(shape, torch.nan, dtype=DOUBLE, device=gpu_like.device)
    assert tuple(describe(y)[:3] for y in results) == tuple(y[:3] for y in p.epilogue.results)
    Launcher(gpu_like.gpu, [launch]).launch(addresses(*inputs, *results, *[moments][: p.powers]))
    if p.powers:
        assert_close(moments.sum(1), results[0].double().sum((2, 3)), FLOAT)
    for y, buffer, right in zip(results, buffers, expected, strict=True):
        assert_close(y, right)
        y.fill_(BESIDE)
        assert (buffer == BESIDE).all()


def gpus_from(oldest):
    newest = divmod(nvrtc.architectures()[-1], 10)
    return [H100._replace(capability=each) for each in (oldest, (9, 0), newest)]


def assert_compiles_without_spills(launch, gpu):
    """`compiled` also checks the parameters against their struct."""
    assert spilled_bytes(compiled(launch, gpu)) == 0, launch.variant.kernel
