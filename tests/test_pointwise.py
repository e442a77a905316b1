"""Chains of elementwise calls: each operator's formula, the fusion, and the kernel's layouts."""

import ctypes
import itertools
import math
import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedconv
from fusedconv import explain, freeze, fuse
from fusedconv.backends.cuda.choice import APART, TORCH
from fusedconv.backends.cuda.conv import forcing
from fusedconv.backends.cuda.jit.emitter import emit
from fusedconv.backends.pointwise import evaluate
from fusedconv.graph.expression import FORMULAS, NUMBER, OPERAND, Builder, Symbol
from fusedconv.graph.ops import Call, Pointwise
from tests.emulator import emulating
from tests.emulator.interpreter import ptx_of
from tests.helpers import (
    BFLOAT,
    DOUBLE,
    DTYPES,
    FLOAT,
    HALF,
    LAYOUTS,
    NCHW,
    NHWC,
    VIEWS,
    assert_close,
    kernels_run_by,
    noise,
    run_node,
)
from tests.models import plans_of

EDGES = [-math.inf, -30, -6, -3, -2.5, -1, -0.5, 0, 0.5, 1, 1.5, 3, 6, 30, math.inf, math.nan]
ROUNDINGS = {name for name in FORMULAS if name.startswith("as_")}
# Where an operator takes tensors and where numbers, unless that is a tensor and then numbers.
SIGNATURES = {
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "clamp_min", "clamp_max"), "xx"),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or"), "xx"),
    **{name: "xxnn" for name in FORMULAS if name.endswith("_backward")},
    "rounded_mul": "xx",
    "where": "xxx",
    "elu_backward": "xnnnx",
}
NUMBERS = 0.5, 1.5, 1.25


def expression_of(name):
    arity = sum(f"{{{i}}}" in FORMULAS[name] for i in range(5))
    counts = {OPERAND: itertools.count(), NUMBER: itertools.count()}
    arguments = [Symbol(kind, next(counts[kind])) for kind in SIGNATURES.get(name, "xnnn")[:arity]]
    builder = Builder()
    return builder.expression(builder(name, *arguments)), next(counts[OPERAND])


def grid(count, device="cpu", dtype=DOUBLE):
    values = torch.tensor([*EDGES, 0.3, -1.7, 2.2], dtype=dtype, device=device)
    return [each.flatten() for each in torch.meshgrid(*[values] * count, indexing="ij")]


def assert_same_as_pytorch(name, actual, operands, dtype):
    actual, operands = actual.cpu(), [x.cpu() for x in operands]
    (expected,) = evaluate(expression_of(name)[0], operands, NUMBERS, DOUBLE)
    # PyTorch's own kernels disagree on these, between devices and even between vector widths.
    defined = torch.stack(operands).isfinite().all(0)
    is_disputed = name.endswith("_backward") or name in ("gelu", "gelu_tanh", "sign")
    compared = defined if is_disputed else torch.ones_like(defined)
    tolerance = {DOUBLE: 1e-12, FLOAT: 2e-6, HALF: 1e-3}[dtype]
    # A gradient's error, like the gradient, is in proportion to the incoming one.
    unit = operands[0].abs().clamp(min=1).double() if name.endswith("_backward") else 1
    actual, expected = ((y.to(actual).double() / unit)[compared] for y in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.fixture(scope="module")
def host_formulas(tmp_path_factory):
    """The emitter's text, compiled for this CPU."""
    source = """
        #include <math.h>
        #define __device__
        #define __forceinline__ inline
        #define __fmul_rn(a, b) ((a) * (b))
        #define __dmul_rn __fmul_rn
        static double rsqrt(double x) { return 1 / sqrt(x); }
        #include "fusedconv/formulas.cuh"
        using namespace fusedconv;
    """
    for name in FORMULAS.keys() - ROUNDINGS:
        source += emit(f"{name}_of", expression_of(name)[0])
        source += f'extern "C" void run_{name}(double* x, double* n, double* y) '
        source += f"{{ {name}_of::apply(x, n, y); }}\n"
    built = tmp_path_factory.mktemp("formulas") / "formulas.so"
    include = Path(fusedconv.__file__).parent / "include"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", f"-I{include}", "-xc++", "-", "-o", built]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(built)


@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - ROUNDINGS))
def test_a_formula_computes_what_pytorch_does(host_formulas, name):
    operands = grid(expression_of(name)[1])
    numbers, y, results = (ctypes.c_double * 3)(*NUMBERS), ctypes.c_double(), []
    for x in torch.stack(operands, 1).tolist():
        getattr(host_formulas, f"run_{name}")((ctypes.c_double * 3)(*x), numbers, ctypes.byref(y))
        results.append(y.value)
    assert_same_as_pytorch(name, torch.tensor(results, dtype=DOUBLE), operands, DOUBLE)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [HALF, FLOAT])
@pytest.mark.parametrize("name", FORMULAS)
def test_the_kernel_computes_what_pytorch_does(name, dtype):
    expression, count = expression_of(name)
    operands = grid(count, "cuda", dtype)
    (y,) = run_node(Pointwise(expression, NUMBERS, FLOAT), operands, operands[:1])
    assert_same_as_pytorch(name, y, operands, dtype)


def product_and_sum():
    builder, (a, b, c) = Builder(), (Symbol(OPERAND, i) for i in range(3))
    product = builder("mul", a, b)
    return builder.expression(builder("add", product, c), builder("gt", b, Symbol(NUMBER, 0)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 16, 20, 24), (2, 5, 7, 9)])
@pytest.mark.parametrize("view", VIEWS)
def test_operands_may_be_strided_broadcast_and_misaligned(
    device, poison, view, shape, layout, dtype
):
    like = noise(*shape, device=device, dtype=dtype, layout=layout)
    a, wide = VIEWS[view](like), torch.promote_types(dtype, FLOAT)
    b = noise(shape[0], shape[1], 1, 1, device=device, dtype=dtype)
    c = noise(shape[3], device=device, dtype=wide)
    op = Pointwise(product_and_sum(), (0.25,), wide)
    y, mask = run_node(op, (a, b, c), (like, like.bool()))
    assert_close(y, a.double() * b + c)
    assert torch.equal(mask, (b > 0.25).expand(shape))


@pytest.mark.parametrize("dtype", [HALF, DOUBLE])
@pytest.mark.parametrize("shape, layout", [((3, 16, 20, 24), NHWC), ((2, 5, 7, 9), NCHW)])
@pytest.mark.parametrize("view", VIEWS)
def test_the_kernel_takes_each_view(gpu_like, poison, view, shape, layout, dtype):
    test_operands_may_be_strided_broadcast_and_misaligned(
        gpu_like.device, poison, view, shape, layout, dtype
    )


def comparison_in_float64(rounding):
    builder, (a, b, c) = Builder(), (Symbol(OPERAND, i) for i in range(3))
    total, test = builder("add", builder("mul", a, b), c), builder("gt", b, Symbol(NUMBER, 0))
    expression = builder.expression(total, builder(rounding, test) if rounding else test)
    return Pointwise(expression, (0.25,), DOUBLE)


@pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")
@pytest.mark.parametrize(
    "dtype, rounding",
    [(torch.bool, None), (FLOAT, None), (HALF, None), *((DOUBLE, x) for x in sorted(ROUNDINGS))],
)
def test_a_double_is_narrowed_only_as_the_result_of_an_addition(dtype, rounding):
    """See `rewritten` in formulas.cuh. The emulator cannot show a fault of the assembler."""
    a, b, c = noise(3, 2, 8, 4, 4, dtype=DOUBLE)
    with emulating() as emulation:
        _, mask = run_node(comparison_in_float64(rounding), (a, b, c), (a, a.to(dtype)))
    assert torch.equal(mask, (b > 0.25).to(dtype))
    ptx = ptx_of(emulation.launched[0].variant, emulation.gpu.capability).image.decode()
    narrowed = set(re.findall(r"cvt\S*\.f64\s+%\w+, (%\w+)", ptx))
    assert bool(narrowed) == (dtype != torch.bool)
    assert narrowed <= set(re.findall(r"add\.rn\.f64\s+(%\w+)", ptx))


@pytest.mark.gpu
def test_two_billion_elements():
    a = torch.ones(2**16 + 1, 2**15, dtype=HALF, device="cuda")
    b, c = noise(len(a), 1, device="cuda", dtype=HALF), noise(2**15, device="cuda", dtype=HALF)
    op = Pointwise(product_and_sum()._replace(results=product_and_sum().results[:1]), (0,), FLOAT)
    (y,) = run_node(op, (a, b, c), (a,))
    assert_close(y[-2:], b[-2:].double() + c)


class Chained(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 8, 1), nn.Conv2d(4, 8, 1)
        self.slope, self.function = nn.Parameter(torch.rand(8)), function

    def forward(self, x):
        a, b = self.first(x), self.second(x)
        return self.function(self, a - b, b)


CHAINS = {
    "gate": lambda m, a, b: a * torch.sigmoid(b) + 0.2 * a,
    "alpha": lambda m, a, b: torch.sub(torch.add(a, b, alpha=3), b, alpha=0.5) + (2 - a),
    "quotients": lambda m, a, b: a / 3 + 2 / (b.abs() + 1) + a / (b.exp() + 1),
    "powers": lambda m, a, b: a**2 + b**3 + (a.abs() + 1) ** 0.5 + (b.abs() + 1) ** -1.5 + 2**a,
    "mish": lambda m, a, b: F.mish(a) + F.hardsigmoid(b * 4) * F.hardswish(a * 4),
    "gelu": lambda m, a, b: F.gelu(a) * F.gelu(b, approximate="tanh") + F.silu(b),
    "elu": lambda m, a, b: F.elu(a, 0.7) + F.celu(b, 1.3) + F.selu(a * b) + F.elu(a + b, 2, True),
    "softplus": lambda m, a, b: F.softplus(a, 2, 1) + F.threshold(b, 0.1, -2) + F.hardtanh(a),
    "prelu": lambda m, a, b: F.prelu(a, m.slope) + F.leaky_relu(b, 0.3).tanh(),
    "clamps": lambda m, a, b: a.clamp(-0.3, 0.4) + b.clamp(min=0) + torch.maximum(a, b),
    "masks": lambda m, a, b: torch.where((a > 0) & ~(b <= 0.1), a, b).masked_fill(a < b, 2),
    "addcmul": lambda m, a, b: torch.addcmul(a, a, b, value=2) + a.sin() * b.cos(),
    "scale": lambda m, a, b: (a * m.slope[:, None, None]).relu() * b,
}


def nodes_of(model):
    (plan,) = plans_of(model)
    return [node for program in plan.executable.programs for node in program.graph.nodes]


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_node(device, name):
    model, x = Chained(CHAINS[name]).to(device), noise(2, 4, 6, 8, device=device)
    frozen = freeze(model)
    for _ in range(3):
        assert_close(frozen(x), model(x), slack=4)
    ops = [node.op for node in nodes_of(frozen)]
    assert sum(type(op) is Pointwise for op in ops) == 1
    assert all(op.is_view for op in ops if type(op) is Call)


@pytest.mark.parametrize("name", CHAINS)
def test_a_chains_gradients_are_fused_and_right(device, name):
    model, x = Chained(CHAINS[name]).to(device), noise(2, 4, 6, 8, device=device, grad=True)
    dy, sources = noise(2, 8, 6, 8, device=device), [x, *model.parameters()]
    expected = torch.autograd.grad(model(x), sources, dy, materialize_grads=True)
    fuse(model)
    for _ in range(3):
        actual = torch.autograd.grad(model(x), sources, dy, materialize_grads=True)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours, theirs, slack=4)
    left = {node.op.name for node in nodes_of(model) if type(node.op) is Call}
    assert not left & {"add", "sub", "mul", "div", "where"}
    assert not any(name.endswith("_backward") for name in left)


@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
def test_a_cast_a_comparison_and_a_floor_see_rounded_values(device, dtype):
    def forward(m, a, b):
        shifted = b + 0.1
        marks = (shifted >= 0.6).to(a.dtype) + (b * 37).floor()
        return b, marks, b.float().mul(1.001).to(dtype).float()

    frozen = freeze(Chained(forward).to(device, dtype))
    b, *others = frozen(noise(8, 4, 32, 32, device=device, dtype=dtype))
    _, marks, rounded = forward(None, b, b)
    assert torch.equal(others[1], rounded)
    # A CPU rounds the 0.1 before it adds it, and a GPU does not.
    assert torch.equal(others[0], ((b.float() + 0.1).to(dtype) >= 0.6) + (b * 37).floor())
    assert marks.dtype == others[0].dtype


def test_a_chain_ends_where_something_else_reads_it(device):
    def forward(m, a, b):
        shared = a * b
        return shared - shared.amax((2, 3), keepdim=True), shared.tanh()

    model, x = Chained(forward).to(device), noise(2, 4, 6, 8, device=device)
    frozen = freeze(model)
    for actual, expected in zip(frozen(x), model(x), strict=True):
        assert_close(actual, expected)
    assert "sub + mul" in str(explain(frozen))


def test_the_source_has_no_number_or_size_of_the_model():
    def source(factor, size):
        frozen = freeze(Chained(lambda m, a, b: a * factor + b.mean((2, 3), keepdim=True) / size))
        frozen(noise(2, 4, size, size))
        ops = [node.op for node in nodes_of(frozen)]
        return [emit("Function", op.expression) for op in ops if type(op) is Pointwise]

    assert source(0.25, 5) == source(math.inf, 9) != []


@pytest.mark.gpu
def test_a_chain_is_one_kernel():
    frozen = freeze(Chained(CHAINS["mish"]).cuda(), HALF, cuda_graphs=False)
    with forcing(lambda choice: choice.kind in (APART, TORCH)):  # Or a convolution takes it in.
        frozen(x := noise(2, 4, 6, 8, device="cuda", dtype=HALF))
    names = kernels_run_by(lambda: frozen(x))
    assert sum("pointwise_kernel" in name for name in names) == 1
