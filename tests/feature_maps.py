"""Slices of channels-last maps, and expressions for the kernels that take a `Fusion`."""

import pytest
import torch
import torch.nn.functional as F

from fusedconv.backends.cuda.jit import compiler, nvrtc
from fusedconv.backends.cuda.jit.launch import Gpu, Launcher
from fusedconv.backends.cuda.kernels import fused_expression
from fusedconv.backends.cuda.kernels.elementwise import addresses
from fusedconv.backends.problem import Fusion, unstored
from fusedconv.graph.expression import NUMBER, OPERAND, Builder, Symbol
from fusedconv.graph.ops import Pointwise, copying
from fusedconv.graph.values import describe
from tests.helpers import FLOAT, assert_close, noise
from tests.test_compiled_kernels import compiled, spilled_bytes

_BESIDE, _GAIN = -77.0, 0.75


def feature_map(shape, dtype, device="cpu", margin=0):
    """Noise, with `margin` other channels before it and after it."""
    images, channels, *sides = shape
    whole = torch.full((images, *sides, channels + 2 * margin), _BESIDE, dtype=dtype, device=device)
    return whole.movedim(-1, 1).narrow(1, margin, channels).copy_(noise(*shape))


def plant_extremes(x):
    """A NaN and an Inf of each sign, of which one is the first element and one the last."""
    x[(0,) * x.dim()], x[(-1,) * x.dim()] = torch.inf, -torch.inf
    x[tuple(size // 2 for size in x.shape)] = torch.nan
    return x


def unwritten(*shape, dtype, device):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def run(gpu_like, launch, *tensors):
    Launcher(gpu_like.gpu, [launch]).launch(addresses(*tensors))


class Fused:
    """Stores its value, or if it `is_busy` has an operand of each extent and two results."""

    def __init__(self, shape, dtype, device="cpu", is_busy=False, margin=0, is_prologue=False):
        images, channels, *sides = shape
        self.operands, self.results = [], [feature_map(shape, dtype, device, margin)]
        self.fusion = Fusion(copying(FLOAT), (), (describe(self.results[0]),))
        if is_busy:
            self.operands = [
                noise(channels, dtype=dtype, device=device),
                noise(images, channels, *[1] * len(sides), device=device),
                feature_map(shape, dtype, device, 8),
                noise(1, dtype=dtype, device=device),
            ]
            self.results += [] if is_prologue else [feature_map(shape, FLOAT, device)]
            specs = (tuple(map(describe, each)) for each in (self.operands, self.results))
            self.fusion = Fusion(self._busy_op(len(self.results)), *specs)
        assert fused_expression.is_supported(self.fusion)

    @staticmethod
    def _busy_op(results):
        make, (own, *others) = Builder(), (Symbol(OPERAND, i) for i in range(5))
        per_channel, per_image, per_pixel, single = others
        moved = make("add", make("add", make("mul", own, per_channel), per_image), per_pixel)
        first = make("add", make("leaky_relu", moved, Symbol(NUMBER, 0)), single)
        expression = make.expression(*(first, moved)[:results])
        return Pointwise(expression, (_GAIN,), FLOAT, frozenset({1}))

    def expected(self, own):
        if not self.operands:
            return [own]
        per_channel, per_image, per_pixel, single = (each.double() for each in self.operands)
        moved = own * per_channel.view(per_image.shape[1:]) + per_image + per_pixel
        return [F.leaky_relu(moved, _GAIN) + single, moved]

    def assert_stored(self, own):
        """Also that the channels beside each result are as they were."""
        for result, right in zip(self.results, self.expected(own), strict=True):
            assert_only_stored(result, right)


class NormTerms:
    """What a norm's gradient sums: g and g * (x - mean), where g is masked by bits and by bools."""

    def __init__(self, shape, dtype, device="cpu", stores=True, margin=0):
        images, channels, *sides = shape
        self._blocked = noise(images, *sides, channels, device=device) > 0.5
        weights = 2 ** torch.arange(8, device=device)
        self.operands = [
            (self._blocked.view(-1, 8) * weights).sum(1).to(torch.uint8),
            noise(images, channels, *[1] * len(sides), device=device) > -1,
            feature_map(shape, dtype, device, 8),
            noise(channels, device=device),
        ]
        g = feature_map(shape, dtype, device, margin)
        self.results, spec = [g] * stores, describe(g)
        make, (own, bit, is_kept, x, mean) = Builder(), (Symbol(OPERAND, i) for i in range(5))
        masked = make("where", bit, 0.0, make("mul", own, is_kept))
        expression = make.expression(masked, make("mul", masked, make("sub", x, mean)))
        op = Pointwise(expression, (), FLOAT, frozenset({4}), bits=frozenset({1}))
        results = spec if stores else unstored(spec), unstored(spec)
        self.fusion = Fusion(op, tuple(map(describe, self.operands)), results)
        assert fused_expression.is_supported(self.fusion)

    def assert_summed(self, own, moments):
        _, is_kept, x, mean = self.operands
        g = (own * is_kept).masked_fill(self._blocked.movedim(-1, 1), 0)
        first = self.results[0].double() if self.results else g
        terms = torch.stack([first, g * (x.double() - mean.view(is_kept.shape[1:]))]).flatten(3)
        right = terms.sum(3)
        assert_close(moments.sum(2), right.sum(1, True) if moments.shape[1] == 1 else right, FLOAT)
        for result in self.results:
            assert_only_stored(result, g)


def assert_only_stored(result, right):
    assert_close(result, right)
    whole = result.new_empty(0).set_(result.untyped_storage())
    result.fill_(_BESIDE)
    assert (whole == _BESIDE).all()


def assert_compile_without_spills(launches_on):
    """For the oldest architecture, Hopper and the newest. It also checks each `Struct`."""
    if torch.version.cuda is None:
        pytest.skip("this PyTorch has no NVRTC")
    for capability in (compiler.OLDEST, compiler.HOPPER, divmod(nvrtc.architectures()[-1], 10)):
        gpu = Gpu(0, capability, 132)
        for launch in launches_on(gpu):
            assert spilled_bytes(compiled(launch, gpu)) == 0, launch.variant.kernel
