"""filtered_lrelu: its kernel, emulated or on a GPU, and the ways around it."""

import math

import pytest
import scipy.signal
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fusedconv
from fusedconv.backends import filtered as plain
from fusedconv.backends.cuda import native
from fusedconv.backends.cuda.jit.launch import Launcher
from fusedconv.backends.cuda.kernels import filtered as kernel
from fusedconv.backends.cuda.kernels import filtered_tiles
from fusedconv.compat.stylegan.filtered_lrelu import filtered_lrelu
from fusedconv.ops import filtered_lrelu as op
from tests import oracle
from tests.emulator import emulating
from tests.helpers import (
    BFLOAT,
    DOUBLE,
    FLOAT,
    HALF,
    LAYOUTS,
    NCHW,
    NHWC,
    TOLERANCES,
    VIEWS,
    assert_close,
    assert_same_gradients,
    kernels_run_by,
    noise,
    poisoned_outputs,
    quarters,
    relative_error,
)

PADDINGS = {2: (11, 10, 9, 8), 4: (-6, -9, 3, -2)}


def forget():
    op.known_calls.clear()
    kernel._runner.cache_clear()


@pytest.fixture
def on_any_device(monkeypatch):
    monkeypatch.setattr(op, "has_kernels", lambda x: x.numel() > 0)
    forget()
    with poisoned_outputs():
        yield
    forget()


@pytest.fixture
def fused(gpu_like, on_any_device, monkeypatch):
    """The device on which the kernel runs, with no way around it."""
    monkeypatch.setattr(plain, "run", lambda *_, **__: pytest.fail("plain PyTorch ran"))
    monkeypatch.setattr(op, "composition", lambda *_: pytest.fail("the composition ran"))
    return gpu_like.device


def low_pass(taps, device, radial=False):
    f = torch.tensor(scipy.signal.firwin(taps, 5 / taps, window=("kaiser", 3)), dtype=FLOAT)
    if radial:
        steps = torch.arange(taps) - (taps - 1) / 2
        f = torch.outer(f, f) * torch.hypot(steps[:, None], steps).div(taps).cos()
    return f.to(device)


def layer(device, dtype=HALF, up=2, radial=False, shape=(1, 2, 20, 22), layout=NCHW):
    """The arguments of one like StyleGAN3's, with a clamp that often acts."""
    x = noise(*shape, device=device, dtype=dtype, layout=layout, grad=True)
    b = noise(shape[1], device=device, dtype=dtype, scale=0.5, grad=True)
    filters = low_pass(6 * up, device), low_pass(12, device, radial)
    return x, *filters, b, up, 2, PADDINGS[up], math.sqrt(2), 0.2, 2.0


def exact_layer(device, dtype=HALF, **options):
    x, fu, fd, b, up, down, padding, *_ = layer(device, dtype, **options)
    x, fu, fd, b = (quarters(*t.shape, device=device, dtype=t.dtype) for t in (x, fu, fd, b))
    fd = fd.abs() / fd.abs().sum()  # So that an output is no sum that cancels.
    return x.requires_grad_(), fu, fd, b.requires_grad_(), up, down, padding, 1.5, 0.25, 4.1


def assert_right(x, fu, fd, b, *options, dy=None):
    y, right = (f(x, fu, fd, b, *options) for f in (filtered_lrelu, oracle.filtered_lrelu))
    assert y.dtype == x.dtype
    assert_close(y, right)
    if dy is None:  # With a mean, so that the bias's gradient is no sum that cancels.
        dy = noise(*y.shape, device=y.device, dtype=y.dtype) + 1
    (dx, *db), (right_dx,) = (
        torch.autograd.grad(y, [x] if b is None else [x, b], dy),
        torch.autograd.grad(right, x, dy.double()),
    )
    assert_close(dx, right_dx)
    if db:
        assert db[0].dtype == b.dtype
        assert_close(db[0], dx.double().sum((0, 2, 3)), max(x.dtype, b.dtype, key=TOLERANCES.get))
    return y


@pytest.mark.parametrize(
    "dtype, up, radial, shape, layout",
    [
        (HALF, 2, False, (1, 2, 118, 70), NCHW),
        (HALF, 4, True, (2, 1, 60, 45), NCHW),
        (BFLOAT, 4, False, (1, 9, 28, 42), NHWC),
        (FLOAT, 2, False, (1, 2, 60, 70), NCHW),
        (FLOAT, 4, True, (1, 5, 28, 42), NHWC),
    ],
)
@pytest.mark.parametrize("has_bias", [True, False])
def test_the_error_is_near_the_compositions(fused, dtype, up, radial, shape, layout, has_bias):
    x, fu, fd, b, up, down, padding, gain, slope, clamp = layer(
        fused, dtype, up, radial, shape, layout
    )
    b, clamp = (b, clamp) if has_bias else (None, None)
    arguments = x, fu, fd, b, up, down, padding, gain, slope, clamp
    z = fusedconv.upfirdn2d(fusedconv.bias_act(x, b), fu, up, 1, padding, gain=up**2)
    composed = fusedconv.upfirdn2d(fusedconv.bias_act(z, act="lrelu", clamp=clamp), fd, down=down)
    results = filtered_lrelu(*arguments), composed, oracle.filtered_lrelu(*arguments)
    assert results[0].is_contiguous(memory_format=layout)
    dy = noise(*composed.shape, device=fused, dtype=dtype, layout=layout)
    # The last through a float64 leaf, or its gradient would be rounded too.
    wide = x.detach().double().requires_grad_()
    grads = [torch.autograd.grad(y, x, dy)[0] for y in results[:2]]
    grads += torch.autograd.grad(oracle.filtered_lrelu(wide, *arguments[1:]), wide, dy.double())
    for ours, theirs, right in (results, grads):
        assert relative_error(ours, right) <= 1.5 * relative_error(theirs, right)


@pytest.mark.parametrize(
    "dtype, up, fu, down, fd",
    [
        (HALF, 1, (5, 3), 1, (7,)),
        (BFLOAT, 2, (31,), 4, None),
        (HALF, 4, (9, 14), 2, (3, 20)),
        (FLOAT, 1, None, 4, (23,)),
    ],
)
def test_other_factors_and_filters(fused, dtype, up, fu, down, fd):
    x = quarters(1, 2, 110 // up, 150 // up, device=fused, dtype=dtype).requires_grad_()
    fu, fd = (shape and quarters(*shape, device=fused, dtype=DOUBLE) for shape in (fu, fd))
    b = quarters(4, device=fused)[::2].requires_grad_()
    assert_right(x, fu, fd, b, up, down, (7, -3, -2, 9), -0.75, 1.5, 30.1, True)


@pytest.mark.parametrize(
    "dtype, up, radial", [(HALF, 2, False), (HALF, 4, True), (FLOAT, 2, False)]
)
@settings(max_examples=settings().max_examples // 5 + 1)
@given(data=st.data())
def test_any_size_padding_and_view(fused, dtype, up, radial, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    h, w = (data.draw(st.integers(1, most // up)) for most in (220, 250))
    padding = data.draw(st.tuples(*[st.integers(-20, 40)] * 4))
    assume(min(w * up + sum(padding[:2]), h * up + sum(padding[2:])) >= 6 * up + 11)
    x, fu, fd, b, _, _, _, *numbers = exact_layer(
        fused, dtype, up=up, radial=radial, shape=(1, 1, h, w)
    )
    x = VIEWS[data.draw(st.sampled_from(sorted(VIEWS)))](x.detach()).requires_grad_()
    assert_right(x, fu, fd, b, up, 2, padding, *numbers, data.draw(st.booleans()))


@pytest.mark.parametrize("capability, dtype", [((8, 0), HALF), ((9, 0), FLOAT), ((7, 5), BFLOAT)])
@pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch has no NVRTC")
def test_threads_may_run_in_any_order_through_several_planes(
    on_any_device, monkeypatch, capability, dtype
):
    monkeypatch.setattr(kernel, "_FEWEST_BLOCKS_PER_MULTIPROCESSOR", 1)
    with emulating(capability, reverse=True) as emulation:
        assert_right(*exact_layer("cpu", dtype, shape=(3, 3, 20, 22)))
    assert [launch.parameters.groups_in_block > 1 for launch in emulation.launched] == [True] * 2


def test_inference_gives_what_training_does(fused):
    arguments = layer(fused)
    with torch.no_grad():
        first, second = filtered_lrelu(*arguments), filtered_lrelu(*arguments)
    assert torch.equal(first, second) and torch.equal(first, filtered_lrelu(*arguments))


@pytest.mark.parametrize(
    "dtype, up, radial", [(HALF, 2, False), (HALF, 4, True), (FLOAT, 2, False)]
)
@pytest.mark.parametrize("value, clamp", [(math.inf, 4.1), (-math.inf, None), (math.nan, 4.1)])
def test_nan_and_inf_reach_only_the_outputs_that_read_them(fused, dtype, up, radial, value, clamp):
    x, fu, fd, *others, _ = exact_layer(fused, dtype, up=up, radial=radial, shape=(1, 1, 20, 22))
    x.data[0, 0, 7, 9] = value
    fu[fu == 0] = 0.25  # So that the clamp can make an Inf finite.
    shape = oracle.filtered_lrelu(x, fu, fd, *others).shape
    dy = noise(*shape, device=fused, dtype=dtype)
    dy[0, 0, -2, 1] = value
    y = assert_right(x, fu, fd, *others, clamp, dy=dy)
    assert y.isfinite().any() and y.isfinite().all() == (value == math.inf)


@pytest.mark.parametrize("size, fu_scale, fd_scale", [(8e4, 1, 1), (1, 2.0**-24, 2.0**24)])
def test_the_passes_stay_within_float16s_range(fused, size, fu_scale, fd_scale):
    x, fu, fd, _, up, down, padding, *_ = exact_layer(fused)
    x = (x.detach().float() * size).half()
    gain = 2.0**-13 if size > 1 else fu_scale**-2
    arguments = x, fu * fu_scale, fd * fd_scale**0.25, None, up, down, padding, gain, 0.25, 4
    assert_close(filtered_lrelu(*arguments), oracle.filtered_lrelu(*arguments))


@pytest.mark.parametrize("dtype", [HALF, FLOAT])
def test_second_derivatives(fused, dtype):
    x, fu, fd, b, *options = exact_layer(fused, dtype)
    results = []
    for function in (filtered_lrelu, oracle.filtered_lrelu):
        y = function(x, fu, fd, b, *options)
        (dx,) = torch.autograd.grad(y.square().sum() / 16, x, create_graph=True)
        results.append(torch.autograd.grad(dx.double().square().sum() / 16, x)[0])
    assert_close(*results, slack=2)


def test_it_saves_two_bits_a_value_and_neither_input_nor_output(fused):
    x, fu, fd, b, *options = arguments = exact_layer(fused, shape=(1, 2, 27, 22))
    right = oracle.filtered_lrelu(*arguments)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with hooks, torch.autocast(fused, BFLOAT):
        y = filtered_lrelu(x, fu, fd, b, *options)
    upsampled = 2 * 64 * 54  # 60 rows are four words.
    assert y.dtype == HALF
    assert sum(t.nbytes for t in saved) == upsampled // 4 + fu.nbytes + fd.nbytes
    y += 1
    assert_close(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, right)))


@pytest.mark.parametrize("failing", ["kWrite", "kRead"])
def test_pytorch_takes_over_a_pass_whose_kernel_fails(
    gpu_like, on_any_device, monkeypatch, failing
):
    def load(launcher, working=Launcher.load):
        if failing in launcher.launches[0].variant.kernel:
            raise native.kernel_failure("filtered_lrelu_kernel", RuntimeError("error: broken"))
        return working(launcher)

    arguments = exact_layer(gpu_like.device)
    with monkeypatch.context() as patch:
        patch.setattr(Launcher, "load", load)
        patch.setattr(native, "_warned", set())
        patch.setenv("FUSEDCONV_STRICT", "1")
        with pytest.raises(RuntimeError, match="FUSEDCONV_STRICT forbids"):
            assert_right(*arguments)
        patch.setenv("FUSEDCONV_STRICT", "0")
        with pytest.warns(UserWarning, match="filtered_lrelu_kernel could not be compiled"):
            assert_right(*arguments)


def test_pytorch_takes_over_where_no_tile_fits(gpu_like, on_any_device, monkeypatch):
    shapes = (
        filtered_tiles.FilterShape(1, 16, 16, True),
        filtered_tiles.FilterShape(4, 32, 32, False),
    )
    assert filtered_tiles.choose((7, 5), FLOAT, *shapes, True) is None
    assert filtered_tiles.choose((9, 0), FLOAT, *shapes, True).planes == 1
    monkeypatch.setattr(filtered_tiles, "choose", lambda *_: None)
    assert_right(*exact_layer(gpu_like.device))


@pytest.mark.parametrize(
    "changes",
    [
        {"up": 3},
        {"down": 3},
        {"fu": torch.ones(33) / 32},
        {"x": quarters(1, 2, 20, 22, device="cpu", dtype=DOUBLE)},
        {"x": torch.ones(0, 2, 20, 22)},
        {"fu": None, "fd": None, "up": 1, "down": 1, "padding": 0},
    ],
)
def test_other_calls_take_the_other_operations(device, on_any_device, monkeypatch, changes):
    monkeypatch.delattr(kernel, "prepare")
    names = "x", "fu", "fd", "b", "up", "down", "padding", "gain", "slope", "clamp"
    given = dict(zip(names, exact_layer("cpu", FLOAT), strict=True)) | changes
    x, *others = (v.detach().to(device) if torch.is_tensor(v) else v for v in given.values())
    assert_right(x.requires_grad_(), *others[:2], others[2].requires_grad_(), *others[3:])


def test_filters_get_gradients(device, on_any_device):
    x, fu, fd, *others = exact_layer(device, FLOAT)
    arguments = x, fu.requires_grad_(), fd.requires_grad_(), *others
    y, right = filtered_lrelu(*arguments), oracle.filtered_lrelu(*arguments)
    assert_same_gradients(y, right, [x, fu, fd], slack=4)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"x": None}, TypeError, "x must be a tensor, got NoneType"),
        ({"fd": [1.0]}, TypeError, "fd must be a tensor, got list"),
        ({"x": torch.ones(2, 9, 9)}, ValueError, r"x must be \(N, C, H, W\).*\(2, 9, 9\)"),
        ({"fu": torch.ones(2, 2, 2)}, ValueError, r"fu must be a non-empty.*\(2, 2, 2\)"),
        ({"fd": torch.ones(3).long()}, TypeError, "fd must be float16.*got torch.int64"),
        ({"fd": torch.ones(3, device="meta")}, ValueError, "fd must be on x's device.*got meta"),
        ({"fd": torch.ones(12)}, ValueError, "fd's 12x12 taps.*up=1, padding=0 and fu make 7x7"),
        ({"b": torch.ones(3)}, ValueError, r"b must have shape \(2,\).*got \(3,\)"),
        ({"up": 0}, ValueError, "up must be at least 1.*got 0"),
        ({"down": 2.0}, TypeError, "down takes integers, got float 2.0"),
        ({"padding": [1, 2, 3]}, ValueError, r"padding must be.*\(1, 2, 3\)"),
        ({"slope": "steep"}, TypeError, "slope must be a number, got str"),
        ({"clamp": -1}, ValueError, "clamp must be None or at least 0, got -1"),
        ({"impl": "fast"}, ValueError, "impl must be 'cuda' or 'ref', got 'fast'"),
    ],
)
def test_a_bad_argument_is_named_with_its_value(changes, error, message):
    good = {"x": torch.ones(1, 2, 9, 9), "fu": torch.ones(3), "down": 2}
    filtered_lrelu(**good)
    with pytest.raises(error, match=message):
        filtered_lrelu(**good | changes)


@pytest.mark.parametrize("layout, dynamic", [(NCHW, False), (NHWC, True)])
def test_compile_records_the_op_without_a_break(device, layout, dynamic):
    targets = set()

    def backend(graph, examples):
        targets.update(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    def function(x, fu, fd, b):
        return filtered_lrelu(x, fu, fd, b, 2, 2, [11, 10, 9, 8], 1.5, 0.25, 4.1)

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    for size in ((20, 22), (31, 17)):
        x, fu, fd, b, *options = exact_layer(device, FLOAT, shape=(2, 3, *size))
        x = x.detach().to(memory_format=layout).requires_grad_()
        y, right = compiled(x, fu, fd, b), oracle.filtered_lrelu(x, fu, fd, b, *options)
        assert_close(y, right)
        assert_same_gradients(y, right, [x, b])
    assert "fusedconv.filtered_lrelu" in targets


def registered_arguments(x, fu, fd, b):
    axes = [6, 10, 2, 1, 1, 4] * 2 + [10, 4, 1, 2, 0, 4] * 2
    return x, fu, fd, b, None, axes, False, 4.0, 1.0, 0.2, 1.5, 2.0, True


def test_the_registered_op_passes_opcheck(device):
    x, b = noise(2, 3, 6, 6, device=device, grad=True), noise(3, device=device, grad=True)
    arguments = registered_arguments(x, noise(4, device=device), noise(4, 4, device=device), b)
    outcomes = torch.library.opcheck(torch.ops.fusedconv.filtered_lrelu.default, arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


def test_gradcheck_of_the_saved_slopes():
    fu, fd = noise(4, dtype=DOUBLE, scale=0.5), noise(4, 4, dtype=DOUBLE)
    inputs = noise(1, 2, 6, 6, dtype=DOUBLE, grad=True), noise(2, dtype=DOUBLE, grad=True)

    def function(x, b):
        return torch.ops.fusedconv.filtered_lrelu(*registered_arguments(x, fu, fd, b))[0]

    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


class Synthesis(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 4, 3, bias=False)
        self.bias = torch.nn.Parameter(noise(4))
        self.register_buffer("f", low_pass(12, "cpu"))

    def forward(self, x):
        return filtered_lrelu(self.conv(x), self.f, self.f, self.bias, 2, 2, [11, 10, 11, 10])


@pytest.mark.parametrize("rewrite", [fusedconv.fuse, fusedconv.freeze])
def test_a_model_with_it_runs_as_a_plan(device, rewrite):
    model = rewrite(Synthesis().to(device))
    for _ in range(4):
        x = noise(2, 3, 12, 12, device=device)
        y = model(x)
        z = oracle.conv_bias_act(x, model.conv.weight, act="linear")
        right = oracle.filtered_lrelu(z, model.f, model.f, model.bias, 2, 2, [11, 10, 11, 10])
        assert_close(y, right)
        if rewrite is fusedconv.fuse:
            assert_same_gradients(y, right, list(model.parameters()), slack=4)
    report = fusedconv.explain(model)
    assert "filtered_lrelu" in report.plans[0].graph and not report.in_python


@pytest.mark.gpu
def test_each_pass_is_one_kernel():
    x, fu, fd, b, *options = layer("cuda")
    y = filtered_lrelu(x, fu, fd, b.detach(), *options)
    for call in (
        lambda: filtered_lrelu(x, fu, fd, b, *options),
        lambda: torch.autograd.grad(y, x, y),
    ):
        (name,) = kernels_run_by(call)
        assert "filtered_lrelu_kernel" in name


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, radial", [(HALF, False), (BFLOAT, True), (FLOAT, False)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_hundreds_of_runs_on_a_full_gpu_agree_bit_for_bit(dtype, radial, layout):
    x, *others = layer("cuda", dtype, 2, radial, (4, 203, 150, 150), layout)

    def run():
        y = filtered_lrelu(x, *others)
        return y, *torch.autograd.grad(y, x, y)

    first = run()
    fu, fd, b, *options = others
    right = oracle.filtered_lrelu(x[-1:, -4:], fu, fd, b[-4:], *options)
    assert_close(first[0][-1:, -4:], right)
    assert all(all(map(torch.equal, run(), first)) for _ in range(200))


@pytest.mark.gpu
def test_over_two_billion_elements():
    x, fu, fd, _, *options = exact_layer("cuda", shape=(1, 1, 1024, 1024))
    many = x.detach().expand(33, 64, -1, -1).contiguous().requires_grad_()
    y, one = (filtered_lrelu(each, fu, fd, None, *options) for each in (many, x))
    assert many.numel() > 2**31 and torch.equal(y[-1, -1], one[0, 0])
    (dx,), (expected,) = torch.autograd.grad(y, many, y), torch.autograd.grad(one, x, one)
    assert torch.equal(dx[-1, -1], expected[0, 0])
