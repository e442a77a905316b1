"""Ways in which a replay that skips Python could be silently wrong.

Most cases are a line or two of source, run in a namespace of their own. There `m` is the model,
`x` its input and `y` a feature map.
"""

import logging
import os
import random
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fusedconv import explain, freeze
from tests.helpers import BFLOAT, HALF, VIEWS, assert_close, noise, relative_error
from tests.models import Block, having, image
from tests.random_modules import sharing
from tests.test_freeze_weights import agree, warmed

CALLS = 10
PRELUDE = """
import collections, contextlib, contextvars, dataclasses, datetime, functools, io, itertools
import logging, math, operator, os, random, secrets, sys, threading, time, types, uuid, warnings
import inspect, weakref
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from types import SimpleNamespace as NS
"""


def build(body, setup="", arguments="x"):
    """Returns a model whose forward computes `y` and then runs `body`, and its globals."""
    torch.manual_seed(0)
    lines = "".join(f"    {line}\n" for line in ["y = m.first(x)", *body.split("\n")])
    names = {"__name__": "case"}
    exec(f"{PRELUDE}def forward(m, {arguments}):\n{lines}", names)
    names["m"] = having(names["forward"]).eval().requires_grad_(False)
    exec(setup, names)
    return names.pop("m"), names


CELL = "def make(n):\n def put(v):\n  nonlocal n; n = v\n return lambda: n, put\nget, put = make(1)"
METHODS = "class C:\n v = 1\n def {}: return C.v\nm.o = C()"
MANY_NAMES = ", ".join(f"m.a{i}" for i in range(300))  # A later one needs a prefix instruction.

# What to set up, what the forward reads, and how to change it if not by assigning `v` to it.
READS = {
    "attribute": ("m.v = 1", "m.v"),
    "child's attribute": ("m.conv2.v = 1", "m.conv2.v"),
    "nested object": ("m.o = NS(p=NS(v=1))", "m.o.p.v"),
    "replaced object": ("m.o = NS(p=NS(v=1))", "m.o.p.v", "m.o.p = NS(v=v)"),
    "slot": ("class C: __slots__ = ('v',)\nm.o = C(); m.o.v = 1", "m.o.v"),
    "list": ("m.o = [0, [1]]", "m.o[1][0]"),
    "list in a tuple": ("m.o = ([1],)", "m.o[0][0]"),
    "length": ("m.o = [0]", "len(m.o)", "m.o[:] = [0] * v"),
    "sum": ("m.o = [0, 1]", "sum(m.o)", "m.o[1] = v"),
    "dict": ("m.o = {'a': {'v': 1}}", "m.o['a']['v']"),
    "absent key": ("m.o = {}", "m.o.get('v', 1)", "m.o['v'] = v"),
    "set": ("m.o = {1}", "max(m.o)", "m.o.clear(); m.o.add(v)"),
    "membership": ("m.o = {1}", "1 + (2 in m.o)", "m.o.clear(); m.o.add(v)"),
    "order": (
        "m.o = collections.OrderedDict.fromkeys([1, 2, 3])",
        "list(m.o)[0]",
        "m.o.move_to_end(v, last=False)",
    ),
    "deque": ("m.o = collections.deque([1])", "m.o[0]"),
    "bytearray": ("m.o = bytearray([1])", "m.o[0]"),
    "class attribute": ("type(m).v = 1", "m.v", "type(m).v = v"),
    "shadowed class attribute": ("type(m).v = 1", "m.v"),
    "base class": ("class B: v = 1\nclass C(B): pass\nm.o = C()", "m.o.v", "B.v = v"),
    "nearer class": ("class B: v = 1\nclass C(B): pass\nm.o = C()", "m.o.v", "C.v = v"),
    "property": ("G = [1]; type(m).v = property(lambda m: G[0])", "m.v", "G[0] = v"),
    "method": ("type(m).get = lambda m: 1", "m.get()", "type(m).get = lambda m, v=v: v"),
    "__getitem__": (METHODS.format("__getitem__(self, key)"), "m.o['any']", "C.v = v"),
    "__index__": (METHODS.format("__index__(self)"), "float(m.o)", "C.v = v"),
    "global": ("G = 1", "G", "global G; G = v"),
    "helper's global": ("G = 1\ndef get(): return G", "get()", "global G; G = v"),
    "comprehension's global": ("G = 1", "sum(G for _ in 'ab')", "global G; G = v"),
    "globals()": ("G = 1", "globals()['G']", "global G; G = v"),
    "eval": ("G = 1", "eval('G')", "global G; G = v"),
    "shadowed builtin": ("", "abs(1)", "global abs; abs = lambda _, v=v: v"),
    "another module": ("config = types.ModuleType('config'); config.v = 1", "config.v"),
    "another module's function": (
        "other = types.ModuleType('other'); exec('G = 1; get = lambda: G', vars(other))",
        "other.get()",
        "other.G = v",
    ),
    "closure": (CELL, "get()", "put(v)"),
    "default": ("def get(v=1): return v", "get()", "get.__defaults__ = (v,)"),
    "mutable default": ("def get(o=[1]): return o[0]", "get()", "get.__defaults__[0][0] = v"),
    "keyword default": ("def get(*, v=1): return v", "get()", "get.__kwdefaults__['v'] = v"),
    "code": ("def get(): return 1", "get()", "get.__code__ = eval(f'lambda: {v}').__code__"),
    "signature": (
        "def get(v=1): pass",
        "inspect.signature(get).parameters['v'].default",
        "get.__defaults__ = (v,)",
    ),
    "function attribute": ("def get(): return get.v\nget.v = 1", "get()", "get.v = v"),
    "partial": ("get = functools.partial(lambda v: v, v=1)", "get()", "get.keywords['v'] = v"),
    "partial's argument": ("G = [1]; get = functools.partial(max, G)", "get()", "G[0] = v"),
    "bound builtin": ("G = {0: 1}; get = G.get", "get(0)", "G[0] = v"),
    "lru_cache": (
        "G = [1]; get = functools.lru_cache(lambda: G[0])",
        "get()",
        "G[0] = v; get.cache_clear()",
    ),
    "weak reference": ("G = nn.Module(); G.v = 1; m.o = weakref.ref(G)", "m.o().v", "G.v = v"),
    "array": ("m.o = np.ones(2)", "float(m.o[1])", "m.o[1] = v"),
    "array as a tensor": ("m.o = np.ones(1, 'f')", "torch.tensor(m.o).to(x)", "m.o[0] = v"),
    "list as a tensor": ("m.o = [1.0]", "x.new_tensor(m.o)", "m.o[0] = v"),
    "environment": ("", "int(os.environ['GAIN'])", "os.environ['GAIN'] = str(v)"),
    "getenv": ("", "int(os.getenv('GAIN'))", "os.environ['GAIN'] = str(v)"),
    "thread-local": ("G = threading.local(); G.v = 1", "G.v"),
    "context variable": ("G = contextvars.ContextVar('G', default=1)", "G.get()", "G.set(v)"),
    "file": ("G = io.StringIO('1')", "int(G.getvalue())", "G.seek(0); G.write(str(v))"),
    "computed name": ("m.o = NS(v1=1); m.n = 1", "getattr(m.o, f'v{m.n}')", "m.o.v1 = v"),
    # Python 3.13 loads two locals in one instruction, so that the inner call looks like the outer.
    "computed name after a literal": (
        "G = NS(v=1); m.n = 'v'; m.pick = lambda *_: G",
        "getattr(m.pick('w', x, y), m.n)",
        "G.v = v",
    ),
    "either of two owners, after many names": (
        f"m.o = NS(pi=1)\ndef f(m):\n if m is None:\n  {MANY_NAMES}\n"
        " return (m.o if m.o else math).pi + 0 + 0",
        "f(m)",
        "m.o.pi = v",
    ),
    "attrgetter": ("m.o = NS(v=1); get = operator.attrgetter('o.v')", "get(m)", "m.o.v = v"),
    "format": ("m.o = NS(v=1)", "int('{0.v}'.format(m.o))", "m.o.v = v"),
    "text of a list": ("m.o = [1]", "int(f'{m.o}'[1])", "m.o[0] = v"),
    "vars": ("m.o = NS(v=1)", "vars(m.o)['v']", "m.o.v = v"),
    "tensor": ("m.t = torch.ones(())", "m.t", "m.t.data.fill_(v)"),
    "replaced tensor": ("m.o = [torch.ones(())]", "m.o[0]", "m.o[0] = torch.tensor(v * 1.0)"),
    "global tensor": ("G = torch.ones(())", "G.exp()", "G.data.fill_(v)"),
    "tensor's value": ("m.t = torch.ones(())", "m.t.item()", "m.t.data.fill_(v)"),
    "tensor's truth": ("m.t = torch.ones(())", "2 if m.t == 2 else 1", "m.t.data.fill_(v)"),
    "tensor as an index": ("m.t = torch.tensor(1)", "(0, 1, 2, 3)[m.t]", "m.t.data.fill_(v)"),
    "tensor as a size": ("m.t = torch.tensor(1)", "len(y[0, :m.t])", "m.t.data.fill_(v)"),
    "tensor's shape": ("m.t = torch.ones(1)", "len(m.t)", "m.t.data = torch.ones(v)"),
    "shape from data": (
        "m.t = torch.ones(4)",
        "len(m.t[m.t > 1]) + 1",
        "m.t.data.fill_(1)[:v] = 2",
    ),
    "attribute on a weight": ("", "getattr(m.conv.weight, 'v', 1)", "m.conv.weight.v = v"),
}


@pytest.mark.parametrize(
    "case, nested, where",
    [(case, nested, "cpu") for case in READS for nested in (False, True)]
    + [pytest.param(c, False, "cuda", marks=pytest.mark.gpu) for c in READS if "tensor" in c],
)
def test_the_next_call_reads_the_new_value(monkeypatch, case, nested, where):
    setup, read, write, *_ = *READS[case], f"{READS[case][1]} = v"
    monkeypatch.setenv("GAIN", "1")
    model, names = build(f"return y * ({read})", setup)
    frozen, model, x = warmed(nn.Sequential(Block(), model) if nested else model, where)
    before = agree(frozen, model, x, calls=CALLS)
    for value in (2, 3, 2):
        for network in (frozen, model):
            exec(write, names, {"m": network[1] if nested else network, "v": value})
        before, earlier = agree(frozen, model, x), before
        assert relative_error(before, earlier) > 0.1


@pytest.mark.parametrize(
    "setup, read, write",
    [
        ("o = 1", "o", "o = v"),
        ("o = NS(v=1)", "o.v", "o.v = v"),
        ("o = [1]", "o[0]", "o[0] = v"),
        ("o = {'a': [1]}", "o['a'][0]", "o['a'][0] = v"),
        ("o = np.ones(1)", "float(o[0])", "o[0] = v"),
        ("o = lambda: G; G = 1", "o()", "G = v"),
        ("o = torch.ones(())", "o", "o.fill_(v)"),
        ("o = torch.ones(()); o.v = 1", "o.v", "o.v = v"),
        ("o = nn.Identity(); o.v = 1", "o.v", "o.v = v"),
        ("o = 1", "len(repr(o))", "o = {2: True, 3: 1.0}[v]"),
        ("o = 0.0", "math.copysign(1, o)", "o = -o"),
    ],
)
def test_the_next_call_reads_its_own_argument(device, setup, read, write):
    model, names = build(f"return y * {read}", setup, "x, o")
    frozen, x = freeze(model.to(device)), image(device)
    agree(frozen, model, x, names["o"], calls=CALLS)
    for value in (2, 3):
        names["v"] = value
        exec(write, names)
        agree(frozen, model, x, names["o"])


TALLY = "@contextlib.contextmanager\ndef tally():\n yield\n G.append(1)\nG = []"

# What to set up, what the forward does, and where that shows.
EFFECTS = {
    "counter": ("m.n = 0", "m.n += 1", "m.n"),
    "nested counter": ("m.o = NS(n=0)", "m.o.n += 1", "m.o.n"),
    "class counter": ("type(m).n = 0", "type(m).n += 1", "m.n"),
    "global counter": ("G = 0", "global G; G += 1", "G"),
    "closure counter": (CELL, "put(get() + 1)", "get()"),
    "dict counter": ("G = collections.Counter()", "G['calls'] += 1", "G['calls']"),
    "list +=": ("m.o = []", "o = m.o; o += [1]", "len(m.o)"),
    "array counter": ("G = np.zeros(1)", "np.add(G, 1, out=G)", "G.item()"),
    "buffer counter": ("m.register_buffer('n', torch.zeros(()))", "m.n.add_(1)", "m.n"),
    "tensor through data": ("m.n = torch.zeros(())", "m.n.data.add_(1)", "m.n"),
    "weight decay": ("", "m.conv.weight.mul_(0.9)", "m.conv.weight"),
    "running mean": ("m.register_buffer('n', torch.zeros(()))", "m.n.lerp_(y.mean(), 0.1)", "m.n"),
    "recurrent state": ("m.h = 0", "m.h = y = y + m.h / 2", "m.h"),
    "feature maps": ("m.o = []", "m.o.append(y)", "m.o"),
    "feature map by name": ("G = {}", "G['y'] = y", "G"),
    "iterator": ("G = itertools.count()", "y = y * next(G)", "repr(G)"),
    "loop over an iterator": ("G = iter(range(99))", "for n in G: y = y * n; break", "next(G)"),
    "generator": ("G = (n for n in range(99))", "y = y * G.send(None)", "next(G)"),
    "queue": ("m.o = list(range(99))", "y = y * m.o.pop()", "len(m.o)"),
    "cache statistics": ("get = functools.cache(lambda: 1)", "get()", "get.cache_info().hits"),
    "file": ("G = io.StringIO()", "print('called', file=G)", "G.getvalue()"),
    "finally": ("G = []", "try: return m.second(y)\nfinally: G.append(1)", "G"),
    "except": ("G = []", "try: m.absent\nexcept AttributeError: G.append(1)", "G"),
    "context manager": (TALLY, "with tally(): y = -y", "G"),
    "sort key": ("G = []", "sorted([1], key=G.append)", "G"),
    "destructor": ("G = []\nclass C:\n def __del__(self): G.append(1)", "C()", "G"),
    "cache filled once": ("m.t = None", "if m.t is None: m.t = y.mean()\ny = y - m.t", "m.t"),
    "only from the fifth call": ("m.n = 0", "m.n += 1\nif m.n > 4: y = -y", "m.n"),
    # Here the caller undoes a write that would otherwise seem to change nothing.
    "flag": ("m.ran = True", "m.ran = True", "(m.ran, setattr(m, 'ran', False))"),
    "set": ("G = {1}", "G.add(1)", "(len(G), G.clear())"),
    "defaultdict": ("G = collections.defaultdict(int, a=0)", "G['a']", "(len(G), G.clear())"),
}


def assert_same_leaves(actual, expected):
    for mine, right in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert type(mine) is type(right)
        if isinstance(right, torch.Tensor):
            assert (mine.dtype, mine.is_contiguous()) == (right.dtype, right.is_contiguous())
            assert_close(mine, right, slack=4)
        else:
            assert mine == (pytest.approx(right, rel=1e-10) if type(right) is float else right)


@pytest.mark.parametrize("case", EFFECTS)
def test_a_side_effect_happens_once_on_every_call(case):
    setup, body, probe = EFFECTS[case]
    (model, theirs), (other, ours) = (build(f"{body}\nreturn m.second(y)", setup) for _ in "ab")
    frozen = freeze(nn.Sequential(other))
    for _ in range(CALLS):
        x = image("cpu")
        assert_same_leaves(frozen(x), model(x))
        assert_same_leaves(eval(probe, ours, {"m": frozen[0]}), eval(probe, theirs, {"m": model}))


def test_printing_logging_and_warning(capsys, caplog):
    bodies = "print('p')", "sys.stdout.write('w')", "log.info('l')", "warnings.warn('w')"
    models = [build(f"{body}\nreturn y", "log = logging.getLogger('case')")[0] for body in bodies]
    frozen, x = freeze(nn.Sequential(*models)), image("cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for level in (logging.ERROR, logging.INFO):
            caplog.set_level(level, "case")
            for _ in range(CALLS):
                frozen(x)
    assert capsys.readouterr().out == "p\nw" * 2 * CALLS
    assert [str(warning.message) for warning in caught] == ["w"] * 2 * CALLS
    assert caplog.messages == ["l"] * CALLS


@pytest.mark.parametrize("body", ["o.append(y)", "o[0] = y", "o[0].copy_(y)", "o[0] += y"])
def test_a_forward_may_fill_its_argument(device, body):
    model = build(f"{body}\nreturn m.second(y)", arguments="x, o")[0].to(device)
    frozen, results = freeze(model), []
    for _ in range(CALLS):
        x = image(device)
        ours, theirs = [x.clone()], [x.clone()]
        results.append(((frozen(x, ours), ours), (model(x, theirs), theirs)))
    assert_same_leaves(*zip(*results, strict=True))


@pytest.mark.parametrize(
    "draw",
    [
        "random.random()",
        "random.choice(range(999))",
        "m.python.gauss()",
        "np.random.rand()",
        "m.numpy.normal()",
        "torch.rand(())",
        "torch.rand((), generator=G)",
        "torch.randn(y.shape, device=y.device)",
        "torch.randn_like(y)",
        "torch.empty_like(y).uniform_()",
        "torch.bernoulli(y.sigmoid())",
        "y[:, torch.randperm(8)]",
        "torch.distributions.Normal(y, 1.0).sample()",
        "F.dropout(y, 0.5, True)",
        "F.dropout2d(y, 0.5, True)",
        "F.rrelu(y - 1, training=True)",
        "y.new_empty(2, 8, 1, 1).bernoulli_(0.5)",
    ],
)
def test_each_call_draws_what_the_plain_model_draws_after_the_same_seed(device, draw):
    setup = "m.python, m.numpy, G = random.Random(0), np.random.default_rng(0), torch.Generator()"
    results, x = [], image(device)
    for prepare in (freeze, lambda model: model):
        model = prepare(build(f"return m.second(y + {draw})", setup)[0].to(device))
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        results.append([model(x) for _ in range(CALLS)])
    assert_same_leaves(*results)
    assert not torch.equal(*results[0][-2:])


@pytest.mark.parametrize(
    "source",
    ["os.urandom(16)", "secrets.token_hex()", "uuid.uuid4().int", "datetime.datetime.now()"],
)
def test_what_cannot_be_seeded_is_new_on_each_call(source):
    frozen, x = freeze(build(f"return y, {source}")[0]), image("cpu")
    assert len({frozen(x)[1] for _ in range(CALLS)}) == CALLS


@pytest.mark.parametrize("clock", [time.monotonic, time.perf_counter_ns, os.times])
def test_a_clock_is_read_on_each_call(clock):
    frozen, x = freeze(having(lambda self, x: (self.first(x), clock()))), image("cpu")
    for _ in range(CALLS):
        assert clock() <= frozen(x)[1] <= clock()


@pytest.mark.parametrize(
    "body",
    [
        "return y.sum().item()",
        "return float(y.mean()), int(y.sum()), bool(y.max() > 1)",
        "return y[0, 0].tolist()",
        "return y.cpu().numpy().sum().item()",
        "return np.asarray(y.cpu()).tolist()",
        "return repr(y[0, :, 0, 0]), f'{y.max():.6f}'",
        "return torch.tensor([y.sum()]), y.new_tensor([[y.max(), y.min()]])",
        "return torch.full((2,), y.max()), math.sqrt(y.sum())",
        "return torch.from_dlpack(y) + 1",
        "return __import__('copy').deepcopy(y)",
        "return torch.equal(y, y.relu()), y.count_nonzero().item()",
        "return y[y > 0.5], len(y.nonzero())",
        "return y.stride(), y.is_contiguous(), type(y).__name__, y.device.type, y.requires_grad",
        "m.y = y\nreturn m.y.sum().item(), m.second(y)",
        "n = y.sum().item()\ny += 1\nreturn n, m.second(y) * y.sum().item()",
        "G = []\nt = threading.Thread(target=lambda: G.append(y.sum().item()))\n"
        "t.start(); t.join()\nreturn G",
        "try: raise KeyError(y)\nexcept KeyError as error: return error.args",
    ],
)
def test_a_value_that_gets_out_is_true_from_the_first_call(device, body):
    model = build(body)[0].to(device).double()
    frozen = freeze(model)
    for _ in range(4):
        x = image(device).double()
        assert_same_leaves(frozen(x), model(x))


def test_an_exception_carries_true_values(device):
    model = build("m.kept = m.second(y)\nraise KeyError(y)")[0].to(device)
    frozen = freeze(model)
    for _ in range(3):
        x = image(device)
        with pytest.raises(KeyError) as caught:
            frozen(x)
        y = model.first(x)
        assert_same_leaves((caught.value.args[0], frozen.kept), (y, model.second(y)))


@pytest.mark.parametrize(
    "outputs",
    [
        "y, y",
        "y, y.flatten(1), y[:, 2:], y.permute(0, 2, 3, 1), y.detach()",
        "y.chunk(2, 1)",
        "x, y",
        "x[:, :4], x.contiguous(), x.clone(), y",
        "y, y.clone(), y + 0, y * 1, torch.cat([y], 1)",
        "y, m.first(x), y.relu()",
        "y, y.contiguous(), y.float(), F.dropout(y, 0.5, False), y.relu_()",
        "y, torch.cat([y, m.second(y)], 1)",
        "y, m.conv.weight, m.conv.bias[:4], m.conv.bias * 2",
        "y, torch.zeros(3, device=x.device), y.new_ones(3)",
    ],
)
def test_outputs_share_memory_as_they_did_and_belong_to_the_caller(device, outputs):
    model = build(f"return {outputs}")[0].to(device)
    frozen, ours, theirs = freeze(model), [], []
    for _ in range(CALLS):
        x = image(device)
        for network, kept in ((frozen, ours), (model, theirs)):
            kept += [given := x.clone(), *network(given)]
            kept[-1].add_(1)
    assert_same_leaves(ours, theirs)
    assert sharing([*ours, *frozen.parameters()]) == sharing([*theirs, *model.parameters()])


@pytest.mark.parametrize("body", ["return y + m.second(z)", "x.neg_()\nreturn y + m.second(z)"])
@pytest.mark.parametrize("order", [1, -1])
def test_arguments_may_be_distinct_the_same_or_views(device, body, order):
    model = build(f"y = y * (1 + (x is z))\n{body}", arguments="x, z")[0].to(device)
    frozen = freeze(model)
    pairs = [lambda t: (t[:2], t[2:]), lambda t: (t[:2],) * 2, lambda t: (t[:2], t[1:3])]
    for pair in pairs[::order]:
        for _ in range(4):
            ours = noise(4, 8, 6, 7, device=device)
            theirs = ours.clone()
            assert_same_leaves((frozen(*pair(ours)), ours), (model(*pair(theirs)), theirs))


def test_an_input_may_be_any_view_or_an_earlier_output(device):
    frozen, model, x = warmed(Block(), device)
    for view in VIEWS.values():
        agree(frozen, model, view(image(device)))
    y = x
    for _ in range(CALLS):
        y, expected = frozen(y), model(y)
        assert_close(y, expected, slack=4)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
@pytest.mark.parametrize("name", ["", "1", "1.conv2", "0.norm", "0.relu", None])
def test_a_hook_may_come_and_go_after_many_calls(device, name, kind):
    frozen, model, x = warmed(nn.Sequential(Block(), Block()), device)
    agree(frozen, model, x, calls=CALLS)
    seen = []

    def hook(module, inputs, *output):
        seen.append((output or inputs)[0].clone())
        return (output or inputs)[0] * 0.9

    for network in (frozen, model):
        owner = nn.modules.module if name is None else network.get_submodule(name)
        with getattr(owner, f"register_{'module_' * (name is None)}{kind}")(hook):
            for _ in range(3):
                seen.append(network(x))
    assert_same_leaves(seen[: len(seen) // 2], seen[len(seen) // 2 :])
    agree(frozen, model, x)


def test_the_next_call_follows_pytorchs_modes(device, monkeypatch):
    modes = (
        "torch.is_grad_enabled(), torch.is_inference_mode_enabled(), x.requires_grad, m.training, "
        "torch.backends.cudnn.deterministic, torch.get_default_dtype() == torch.float64"
    )
    frozen = freeze(model := build(f"return m.second(y), {modes}")[0].to(device))
    x = image(device)

    def compare(x=x):
        for _ in range(4):
            ours, theirs = frozen(x), model(x)
            assert_same_leaves(ours, theirs)
            assert ours[0].requires_grad == theirs[0].requires_grad
            assert ours[0].is_inference() == theirs[0].is_inference()

    for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode, torch.no_grad):
        with mode():
            compare(), compare(x.clone().requires_grad_())
    for dtype in (BFLOAT, HALF):
        with torch.autocast(device, dtype):
            compare()
    for switch in (nn.Module.requires_grad_, nn.Module.train):
        for value in (True, False):
            switch(frozen, value), switch(model, value), compare()
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    compare()


@pytest.mark.parametrize(
    "body",
    [
        "a, b = y.chunk(2, 1)\nreturn m.second(torch.cat([b, a], 1))",
        "return [part.relu() for part in torch.split(m.second(y), [3, 5], 1)]",
        "n, c, h, w = y.shape\nreturn y.view(n, c, h * w) if h > 3 and y.dim() == 4 else y",
        "ys = [y]\nfor f in (m.first, m.second): ys.append(f(ys[-1]))\nreturn torch.cat(ys, 1)",
        "out = {'y': y}\nout['z'] = m.second(y)\nreturn {k: v + 1 for k, v in out.items()}",
        "return Output(y, m.second(y))",
        "return Pair(y, None)",
        "return y * len(inspect.signature(m.conv._conv_forward).parameters.keys())",
        "return F.conv2d(y, m.conv2.weight, None, m.conv2.stride).relu()",
        "return y * m.o.gain / math.sqrt(len(m.o.sizes)) * getattr(m, 'absent', 2)",
        "assert isinstance(y, torch.Tensor), 'a tensor'\nreturn sum(y * i for i in range(3))",
        "y += x\ny[:, :4] *= 2\nreturn F.interpolate(y, scale_factor=2).mean((2, 3))",
    ],
)
def test_a_pure_forward_is_one_plan(device, body):
    setup = (
        "Output = dataclasses.make_dataclass('Output', 'yz'); m.o = NS(gain=2, sizes=[1, 2])\n"
        "Pair = collections.namedtuple('Pair', 'y z')"
    )
    model = build(body, setup)[0].to(device)
    frozen, ours, theirs = freeze(model), [], []
    for _ in range(CALLS):
        x = image(device)
        ours.append(frozen(x)), theirs.append(model(x))
    assert [*map(type, ours)] == [*map(type, theirs)] and len({*map(id, ours)}) == CALLS
    assert_same_leaves(*([getattr(y, "__dict__", None) or y for y in ys] for ys in (ours, theirs)))
    assert len(explain(frozen).plans) == 1 and not explain(frozen).in_python


@pytest.mark.parametrize(
    "body",
    [
        "n = len(y.unbind(2))",
        "n = len(y.split(4, 3))",
        "n = y.squeeze().dim()",
        "z = y.transpose(2, 3)\nn = z.contiguous() is z",
        "try: y, n = F.max_pool2d(y, 5), 0\nexcept RuntimeError: n = 1",
        "try: y, n = y.view(2, 8, 42), 0\nexcept RuntimeError: n = 1",
        "try: y, n = y.unflatten(2, (2, 3)), 0\nexcept RuntimeError: n = 1",
    ],
)
def test_a_forward_that_learns_of_sizes_without_asking_may_take_another_path(body):
    source = f"{body}\nif G and n != G[0]: calls.append(1)\nreturn y * (n + 1), n"
    model, names = build(source, "G, calls = [], []")
    x, small = image("cpu"), noise(2, 8, 1, 3)
    names["G"].append(model(x)[1])
    frozen = freeze(model)
    for given in (x, x, small, small, small, x):
        before = len(names["calls"])
        ours = frozen(given)
        assert len(names["calls"]) - before == (given is small)
        assert_same_leaves(ours, model(given))


def test_the_children_of_an_impure_forward_get_plans_of_their_own(device):
    model = build("m.n += 1\nreturn m.b(m.a(x))", "m.n = 0")[0]
    model.a, model.b = Block(), Block()
    report = explain(warmed(model, device)[0])
    assert list(report.in_python) == [""] and report.in_python[""] and len(report.plans) >= 2
    assert all("batch norm" in row.pattern for row in report.layers if row.name[1] == ".")
