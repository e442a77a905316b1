"""The kernel that copies between layouts."""

import itertools

import pytest
import torch

from fusedconv.backends.cuda.copies import copier_for
from fusedconv.graph import operators
from fusedconv.graph.graph import Node
from fusedconv.graph.ops import Copy
from fusedconv.graph.values import Value, describe
from tests.helpers import BFLOAT, FLOAT, HALF, NHWC, noise
from tests.test_compiled_kernels import assert_all_compile


def copier_of(gpu, parts, y, dim=None):
    inputs = tuple(Value(describe(part)) for part in parts)
    cat = operators.call_of(torch.ops.aten.cat.default, inputs)
    op = Copy() if dim is None else cat._replace(args=(list(cat.args), dim))
    return copier_for(gpu, Node(op, inputs, (Value(describe(y)),)))


def assert_transposes(gpu, parts, y, dim=None):
    copier = copier_of(gpu, parts, y, dim)
    assert copier.name == "transpose kernel"
    copier(parts, [y.fill_(7)])
    expected = torch.cat(parts, dim or 0).to(y.dtype)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
    return copier


@pytest.mark.parametrize("shape", [(2, 64, 8, 16), (3, 21, 7, 7), (1, 16, 23, 24), (2, 300, 3, 3)])
def test_both_ways_between_nchw_and_channels_last(gpu_like, shape):
    x = noise(*shape, dtype=HALF, device=gpu_like.device)
    x[0, 1, 2, :3] = torch.tensor([torch.nan, -torch.inf, -0.0])
    y = torch.empty_like(x, memory_format=NHWC)
    assert_transposes(gpu_like.gpu, [x], y)
    assert_transposes(gpu_like.gpu, [y], x)


@pytest.mark.parametrize("source, target", [*itertools.permutations((HALF, BFLOAT, FLOAT), 2)])
def test_it_casts(gpu_like, source, target):
    x = noise(2, 40, 9, 8, dtype=source, device=gpu_like.device)
    y = torch.empty_like(x, dtype=target, memory_format=NHWC)
    copier = assert_transposes(gpu_like.gpu, [x], y)
    assert assert_all_compile([copier.runners[0].launcher(None)], gpu_like.gpu)


def test_a_misaligned_view_of_five_dimensions_into_a_slice(gpu_like):
    x = noise(2, 13, 4, 5, 19, dtype=BFLOAT, device=gpu_like.device)[:, 1:, ::2, 1:, 3:]
    whole = x.new_ones(2, 2, 4, 16, 20).movedim(-1, 1)
    assert_transposes(gpu_like.gpu, [x], whole[:, 3:15])
    assert (whole[:, :3] == 1).all() and (whole[:, 15:] == 1).all()


def test_a_detectors_levels_are_concatenated_along_their_pixels(gpu_like):
    maps = [noise(2, 24, n, n, dtype=HALF, device=gpu_like.device, layout=NHWC) for n in (12, 6, 3)]
    parts = [each.flatten(2) for each in maps]
    assert_transposes(gpu_like.gpu, parts, parts[0].new_empty(2, 24, 189), dim=-1)


def test_pytorch_keeps_plain_copies_and_those_of_few_channels(gpu_like):
    x, rgb = noise(2, 16, 8, 8, device=gpu_like.device), noise(2, 3, 8, 8, device=gpu_like.device)
    assert copier_of(gpu_like.gpu, [x], x.half()) is None
    assert copier_of(gpu_like.gpu, [rgb], rgb.contiguous(memory_format=NHWC)) is None
