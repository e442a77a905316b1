"""Tracers, transforms and subclasses get plain operators; torch.compile gets registered ones."""

import copy

import onnxruntime
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import fusedconv
from tests import oracle
from tests.helpers import (
    DOUBLE,
    FLOAT,
    LAYOUTS,
    assert_close,
    assert_same_gradients,
    jit_trace,
    noise,
)
from tests.models import Block, image
from tests.test_conv import layer


def network(library):
    def function(x, weight, bias):
        y = library.conv_bias_act(x, weight, bias, 1, 1)
        y = library.conv_bias_act(y, weight, None, 1, 1, act="gelu", residual=x)
        y = library.bias_act(y, bias, act="leaky_relu", clamp=2.5)
        return library.upfirdn2d(y, bias.detach()[:4], up=2, padding=1)

    return function


ours, exact = network(fusedconv), network(oracle)


class Module(torch.nn.Module):
    def forward(self, x, weight, bias):
        return ours(x, weight, bias)


def inputs(device, **options):
    return layer(device, **{"c": 8, "k": 8, "dtype": FLOAT} | options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "record",
    [
        lambda example: jit_trace(ours, example),
        lambda example: make_fx(ours)(*example),
        lambda example: make_fx(ours, pre_dispatch=True)(*example),
        lambda example: torch.export.export(Module(), example).module(),
        lambda example: torch.export.export(Module(), example, strict=True).module(),
    ],
    ids=["jit", "make_fx", "pre-dispatch", "export", "strict export"],
)
def test_tracers_record_standard_operators(device, record):
    recorded, fresh = record(inputs(device)), inputs(device)
    assert "ops.fusedconv" not in recorded.code
    assert_close(recorded(*fresh), exact(*fresh))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_records_our_ops_without_a_break(device, layout, dynamic):
    targets = set()

    def backend(graph, examples):
        targets.update(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    torch.compiler.reset()
    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=dynamic)
    for size in ((9, 11), (12, 7)):
        given = inputs(device, layout=layout, size=size, grad=True)
        y, right = compiled(*given), exact(*given)
        assert_close(y, right)
        assert_same_gradients(y, right, given)
    assert {f"fusedconv.{name}" for name in ("conv_bias_act", "bias_act", "upfirdn2d")} <= targets


def test_the_registered_ops_pass_opcheck(device):
    x, weight, bias = inputs(device, grad=True)
    ops, axis = torch.ops.fusedconv, [9, 16, 2, 1, 1, 4]
    geometry = [1, 1], [1, 1], [1, 1], 1
    for op, arguments in (
        (ops.conv_bias_act, (x, weight, bias, None, x, None, *geometry, 1, 0.0, 1.0, None)),
        (ops.bias_act, (x, bias, 1, 2, 0.2, 1.5, 2.0, True)),
        (
            ops.upfirdn2d,
            (x[..., :9].detach().requires_grad_(), bias.detach()[:4], axis, axis, False, 2.0),
        ),
    ):
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_forward_mode_keeps_its_tangent(device):
    x, weight, bias = inputs(device, dtype=DOUBLE)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.randn_like(x))
        tangents = [forward_ad.unpack_dual(f(dual, weight, bias)).tangent for f in (ours, exact)]
    assert_close(*tangents)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_vmap_of_grad(device, layout):
    x, weight, bias = inputs(device, dtype=DOUBLE, layout=layout)
    each = torch.func.grad(lambda w, one: ours(one[None], w, bias).square().sum())
    grads = torch.func.vmap(each, in_dims=(None, 0))(weight, x)
    weight.requires_grad_()
    for grad, one in zip(grads, x, strict=True):
        assert_close(
            grad, torch.autograd.grad(exact(one[None], weight, bias).square().sum(), weight)[0]
        )


def test_batched_gradients(device):
    given = inputs(device, dtype=DOUBLE, grad=True)
    y, right = ours(*given), exact(*given)
    dys = noise(3, *y.shape, device=device, dtype=DOUBLE)
    grads = torch.autograd.grad(y, given, dys, is_grads_batched=True)
    for mine, theirs in zip(grads, torch.autograd.grad(right, given, dys[2]), strict=True):
        assert_close(mine[2], theirs)


def test_a_dispatch_mode_sees_the_convolution(device):
    x, weight, bias = inputs(device)
    with FlopCounterMode(display=False) as counter:
        y = fusedconv.conv_bias_act(x, weight, bias)
    assert counter.get_total_flops() == 2 * y.numel() * weight[0].numel()


def test_a_subclass_stays_a_subclass(device):
    class Tagged(torch.Tensor):
        pass

    x, weight, bias = inputs(device)
    y = ours(x.as_subclass(Tagged), weight, bias)
    assert type(y) is Tagged
    assert_close(y, exact(x, weight, bias))


def test_a_negated_view_is_read_with_its_sign(device):
    x, weight, bias = inputs(device)
    negated = torch.complex(x, x).conj().imag
    assert_close(ours(negated, weight, bias), exact(-x, weight, bias))


def test_meta_tensors_and_inference_mode(device):
    given = inputs(device)
    with torch.inference_mode():
        assert_close(ours(*given), exact(*given))
    assert ours(*(tensor.to("meta") for tensor in given)).shape == exact(*given).shape


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.conv = Block(), fusedconv.nn.ConvBiasAct2d(8, 8, 3, act="lrelu")
        self.act, self.blur = (
            fusedconv.nn.BiasAct(8, "swish", clamp=1),
            fusedconv.nn.UpFirDn2d(up=2),
        )

    def forward(self, x):
        return self.blur(self.act(self.conv(self.block(x))))


class Stopping(Network):
    def forward(self, x):
        y = self.conv(x)
        with torch.no_grad():
            constant = self.blur(fusedconv.bias_act(y, act="lrelu"))
        return self.blur(y) * constant + super().forward(x)


@pytest.mark.parametrize("kind", [Network, Stopping])
@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_pass_through_our_ops_in_a_fused_model(device, kind, create_graph):
    plain = kind().to(device)
    model, exact = fusedconv.fuse(copy.deepcopy(plain)), plain.double()
    for _ in range(4):
        x = image(device)
        ours, right = (
            torch.autograd.grad(m(given).square().sum(), m.parameters(), create_graph=create_graph)
            for m, given in ((model, x), (exact, x.double()))
        )
        flat = (torch.cat([grad.flatten() for grad in grads]) for grads in (ours, right))
        assert_close(*flat, slack=4)
    assert not fusedconv.explain(model).in_python


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rewrite", [fusedconv.fuse, fusedconv.freeze])
def test_onnxruntime_runs_an_exported_model(rewrite):
    model, x = rewrite(Network().eval()), image("cpu")
    exported = torch.onnx.export(model, (image("cpu"),), dynamo=True, verbose=False).model_proto
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert {node.domain for node in exported.graph.node} == {""}
    assert_close(torch.from_numpy(y), model(x), slack=4)
