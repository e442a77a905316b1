"""Random modules, frozen or fused, compared with the plain model over several calls and changes.

    python -m tests.random_modules --count 3000 [--first N] [--jobs N] [--device cuda]

A seed decides the module's source and all that is done to it. A failure prints both.
"""

import argparse
import collections
import contextlib
import copy
import functools
import linecache
import multiprocessing
import random
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_flatten

from fusedconv import explain, freeze, fuse
from fusedconv.graph.layout import same_order
from fusedconv.runtime.program import Program
from tests.helpers import BFLOAT, DOUBLE, FLOAT, HALF
from tests.random_sources import HEADER, Map, Writer

MODES = {"no_grad": torch.no_grad, "inference": torch.inference_mode, "grad": torch.enable_grad}
# What follows a call with gradients.
SEQUELS = ["backward"] * 6 + ["second call", "retain", "one output", "penalty", "tap", "nothing"]
LAYOUTS = {
    "NCHW": lambda x: x,
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "channel slice": lambda x: torch.cat([x, x], 1)[:, 1 : 1 + x.shape[1]],
    "crop": lambda x: torch.cat([x, x], 3)[..., 1 : 1 + x.shape[3]],
}


def sharing(tensors):
    """For each tensor, the first that has its memory and the first that is the same object."""
    memories = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    objects = [id(tensor) for tensor in tensors]
    return [(memories.index(m), objects.index(o)) for m, o in zip(memories, objects, strict=True)]


def long_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def distance(a, b):
    return float((a.detach().double() - b.detach().double()).norm())


def compare(what, dtype, ours, plain, exact=None):
    """`exact` is the float64 result, if the other two were computed under autocast to `dtype`."""
    (ours, our_tree), (plain, tree) = tree_flatten(ours), tree_flatten(plain)
    assert our_tree == tree, f"{what}: {our_tree} is not {tree}"
    exact = plain if exact is None else tree_flatten(exact)[0]
    for index, (a, b, c) in enumerate(zip(ours, plain, exact, strict=True)):
        where = f"{what}, item {index}"
        if not isinstance(b, torch.Tensor):
            assert a == b, f"{where}: {a} is not {b}"
            continue
        traits = [(type(t), t.shape, t.dtype, long_strides(t), t.requires_grad) for t in (a, b)]
        assert traits[0] == traits[1], f"{where}: {traits[0]} is not {traits[1]}"
        # Values near 1 may have cancelled, so a small result gets the tolerance of one of those.
        scale = max(float(c.detach().double().norm()), c.numel() ** 0.5 / 4)
        bound = 4 * distance(b, c) + 2 * torch.finfo(dtype).eps * scale if dtype else 1e-10 * scale
        assert distance(a, c) <= bound, f"{where}: off by {distance(a, c):.3g}, over {bound:.3g}"


def are_gradients_close(dtype, ours, plain, exact=None):
    """As one vector, since some cancel to nothing, as that of a bias before a norm does."""
    assert ours is not None, "the backward pass raised"
    traits = [[g is None or (g.shape, g.dtype) for g in each] for each in (ours, plain)]
    assert traits[0] == traits[1], f"gradients: {traits[0]} is not {traits[1]}"
    a, b, c = (
        torch.cat([torch.ones(1), *(g.cpu().flatten() for g in each if g is not None)])
        for each in (ours, plain, exact or plain)
    )
    precision = 2 * torch.finfo(dtype).eps if dtype else 1e-10
    return distance(a, c) <= 4 * distance(b, c) + precision * float(c.norm())


def state_of(model):
    names = "calls", "kept", "last", "seen"
    attributes = [[vars(module).get(name) for name in names] for module in model.modules()]
    return {"state": dict(model.state_dict()), "attributes": attributes}


def keep_and_halve(module, inputs, output):
    module.seen = output.clone() if isinstance(output, torch.Tensor) else None
    return output * 0.5 if isinstance(output, torch.Tensor) else None


def write_change(rng, model, trains):
    """A statement that changes the model `m`."""

    def path(name):
        return f"m.get_submodule({name!r})"

    def some(kind):
        names = [name for name, module in model.named_modules() if isinstance(module, kind)]
        return rng.choice(names) if names else None

    name = rng.choice([name for name, t in model.state_dict().items() if t.dim()])
    tensor, conv = f"m.state_dict(keep_vars=True)[{name!r}]", path(some(nn.Conv2d))
    owner = path(rng.choice([n for n, module in model.named_modules() if hasattr(module, "gain")]))
    changes = [
        f"{tensor}.data.mul_(1.5)",
        f"{tensor}[0] += 0.5",
        f"{tensor}.data = {tensor}.flip(0)",
        "torch._foreach_mul_([p.data for p in m.parameters()], 0.9)",
        "m.load_state_dict({k: v.flip(0) if v.dim() else v for k, v in m.state_dict().items()})",
        f"{conv}.weight = nn.Parameter(-{conv}.weight, {trains})",
        f"{conv}.bias = None",
        f"{conv}.padding_mode = 'replicate'",
        f"{owner}.gain = {rng.choice([0.5, -1, 2])}",
        f"m.handles.append({path(some(nn.Module))}.register_forward_hook(keep_and_halve))",
        "m.eval()" if model.training else "m.train()",
    ]
    changes += ["m.handles.pop().remove()"] * len(model.handles)
    if trains:
        changes += [
            f"{path(some(nn.Module))}.requires_grad_({flag})" for flag in (False, False, True)
        ]
    else:
        changes += ["m.eval()"] * 6 * model.training
    if norm := some(nn.BatchNorm2d):
        changes += [f"{path(norm)}.eps = 0.3", f"{path(norm)}.train()"]
    if layer := some(nn.ReLU | nn.SiLU | nn.BatchNorm2d):
        changes += [f"m.set_submodule({layer!r}, nn.{rng.choice(['Tanh', 'Identity'])}())"] * 2
    return rng.choice(changes)


def gradients_after(sequel, tensors, leaves, call_again):
    def loss_of(ys):
        return sum(y.sin().sum() for y in ys)

    def slopes(loss, given=leaves, **options):
        return torch.autograd.grad(loss, given, allow_unused=True, **options)

    if sequel == "second call":
        return slopes(loss_of(tensors) + loss_of(call_again()))
    if sequel == "retain":
        return slopes(loss_of(tensors[:1]), retain_graph=True) + slopes(loss_of(tensors))
    if sequel == "penalty":
        first = slopes(loss_of(tensors), create_graph=True)
        return slopes(sum(each.square().sum() for each in first if each is not None))
    if sequel == "tap" and len(tensors) == 2:
        return slopes(loss_of(tensors[:1]), [*leaves, tensors[1]])
    return slopes(loss_of(tensors[-1:] if sequel == "one output" else tensors))


def run(model, context, values, layout, mode, needs_gradient, seed, sequel):
    """Calls the model on an input of its own. Returns the input, the outputs and the gradients."""
    leaf = values.to(next(model.parameters()).dtype, copy=True).requires_grad_(needs_gradient)

    def call(source):
        x = LAYOUTS[layout](source.clone())
        with MODES[mode](), context:
            outputs = model(x)
        return (
            x,
            outputs,
            [y for y in tree_flatten(outputs)[0] if y is not None and y.requires_grad],
        )

    random.seed(seed), torch.manual_seed(seed)
    x, outputs, tensors = call(leaf)
    result = {"input": x, "outputs": outputs, "gradient": None}
    if tensors and sequel != "nothing":
        leaves = [t for t in (*model.parameters(), leaf) if t.requires_grad]
        # This fails where the forward overwrote a value that the backward pass needs.
        with contextlib.suppress(RuntimeError):
            found = gradients_after(sequel, tensors, leaves, lambda: call(leaf.flip(2))[2])
            result["gradient"] = [g if g is None else g.contiguous().clone() for g in found]
    return result


@torch.no_grad()
def step(models, gradients):
    """Of gradient descent. Rounding errors would grow with each, so all take the last model's."""
    for model in models:
        trained = [p for p in model.parameters() if p.requires_grad]
        for parameter, gradient in zip(trained, gradients or (), strict=False):
            if gradient is not None:
                parameter.sub_(0.02 * gradient.tanh().to(parameter.dtype))


def build(rng, seed, channels, impure, log, device):
    classes, names = [], {"__name__": "random_module"}
    Writer(rng, classes, Map("x", channels, 0, "input"), impure).write()
    if device == "cuda":  # There, PyTorch's has a float32 constant even in float64.
        classes = [each.replace("Hardswish()", "Mish()") for each in classes]
    log.append(source := "\n\n".join([HEADER, *classes]))
    file = f"<random module {seed}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), names)
    torch.manual_seed(seed)
    model = names["Model"]().eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.3, 0.3)))
        elif tensor.dim():
            tensor.mul_(2)
    model.handles = []
    return model


def exercise(seed, device, log, counts):
    rng = random.Random(seed)
    channels, impure = rng.choice([3, 4, 8, 16]), rng.random() < 0.2
    dtype = rng.choice([None] * 8 + [BFLOAT, HALF])
    model = build(rng, seed, channels, impure, log, device).to(device, FLOAT if dtype else DOUBLE)
    options = rng.choice([{}] * 6 + [{"channels_last": False}, {"cuda_graphs": False}])
    if trains := seed % 2 == 1:
        options.pop("cuda_graphs", None)
        model.train(rng.random() < 0.8).requires_grad_()
        log.append(f"m = fuse(Model().train({model.training}), **{options})  # Autocast: {dtype}")
        ours = fuse(copy.deepcopy(model), **options)
    else:
        log.append(f"m = freeze(Model(), {dtype}, **{options})")
        ours = freeze(model, dtype, **options)
    models = [ours, model, copy.deepcopy(model).double()][: 3 if dtype else 2]
    autocast = torch.autocast(device, dtype) if dtype else contextlib.nullcontext()
    contexts = [
        autocast if trains else contextlib.nullcontext(),
        autocast,
        contextlib.nullcontext(),
    ]
    shapes = [(rng.randint(1, 3), channels, rng.randint(5, 12), rng.randint(5, 12)) for _ in "ab"]
    if (
        trains and "InstanceNorm" in log[0]
    ):  # For one image, the plain model's gradient can be wrong.
        shapes = [(max(batch, 2), *rest) for batch, *rest in shapes]
    settings = {
        "shape": shapes,
        "layout": ["NCHW", "NCHW", "channels-last", *LAYOUTS],
        "mode": [*MODES, *["grad"] * 12 * trains],
        "gradient": [False] * 9 + [dtype is None],
    }
    is_close = []
    now, history = {key: rng.choice(values) for key, values in settings.items()}, []
    counts.update(modules=1, fused_modules=trains, pure=not impure, half=dtype is not None)
    for phase in range(4):
        for _ in range(rng.randint(1, 3) if phase else 4):
            # In half precision, a second derivative is mostly rounding errors.
            sequel = rng.choice([each for each in SEQUELS if not dtype or each != "penalty"])
            log.append(f"m(x)  # {now}, then: {sequel}")
            call_seed = rng.getrandbits(31)
            values = torch.randn(now["shape"], generator=torch.Generator().manual_seed(call_seed))
            call = values.to(device), now["layout"], now["mode"], now["gradient"], call_seed, sequel
            try:
                expected = [
                    run(m, c, *call) for m, c in zip(models[1:], contexts[1:], strict=False)
                ]
            except RuntimeError as error:
                log.append(f"# The plain model raised: {error}")
                with contextlib.suppress(RuntimeError):
                    run(ours, contexts[0], *call)
                    raise AssertionError("our model did not raise") from None
                counts.update(raised=1)
                return
            history.append(results := [run(ours, contexts[0], *call), *expected])
            gradients = [result["gradient"] for result in results]
            step(models, gradients[-1])
            if None not in gradients[1:]:
                is_close.append(are_gradients_close(dtype, *gradients))
                # A gradient jumps where rounding takes a value across a kink, so in half precision
                # one call proves little.
                assert dtype or is_close[-1], "the gradients are off"
            for result in results:
                result["gradient"] = None
            compare("input, outputs and gradient", dtype, *results)
            compare("state", dtype, *map(state_of, models))
            counts.update(calls=1, gradients=None not in gradients[1:])
        if phase == 0:
            report = explain(ours)
            one_plan = len(report.plans) == 1 and not report.in_python
            counts.update(one_plan=one_plan, convolutions=report.total, fused=report.fused)
        if phase < 3 and rng.random() < 0.8:
            log.append(change := write_change(rng, model, trains))
            for m in models:
                with torch.no_grad():
                    exec(change, globals(), {"m": m})
        if rng.random() < 0.5:
            key = rng.choice(["shape", *settings])
            now[key] = rng.choice(settings[key])
    assert len(is_close) < 3 or 2 * sum(is_close) >= len(is_close), "half gradients are mostly off"
    kept = list(zip(*history, strict=True))
    compare("earlier results", dtype, *kept)
    mine, theirs = ([t for t in tree_flatten(k)[0] if t is not None] for k in kept[:2])
    assert sharing(mine) == sharing(theirs), "results share memory differently"


def _checking_views(make_program):
    """A kernel goes by a view's description and PyTorch by the view, so a CPU hides a wrong one."""

    def make(program, graph, *arguments, **keywords):
        for node in (node for node in graph.nodes if node.is_view):
            shape, strides, dtype, _ = node.inputs[0].spec
            x = torch.empty(2**20, dtype=dtype, device="meta").as_strided(shape, strides)
            args, kwargs = node.op.bind([x, *node.inputs[1:]])
            views = tree_flatten(node.op.target(*args, **kwargs))[0]
            for value, view in zip(node.results, views, strict=True):
                if value and view.numel():
                    assert len(value.spec.strides) == view.dim()
                    assert same_order(view.shape, view.stride(), value.spec.strides), str(graph)
        make_program(program, graph, *arguments, **keywords)

    return make


def check(seed, device="cpu"):
    """Returns counts of what ran, and a description of the failure if there was one."""
    log, counts = [], collections.Counter()
    try:
        with mock.patch.object(Program, "__init__", _checking_views(Program.__init__)):
            exercise(seed, device, log, counts)
    except Exception:
        return counts, "\n".join([f"# Seed {seed}", *log, traceback.format_exc()])
    return counts, None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    seeds, failed = range(options.first, options.first + options.count), []
    totals = collections.Counter()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, torch.set_num_threads, (1,)) as pool:
        results = pool.map(functools.partial(check, device=options.device), seeds)
        for seed, (counts, failure) in zip(seeds, results, strict=True):
            totals.update(counts)
            if failure:
                failed.append(seed)
                print(failure, flush=True)
    print(", ".join(f"{name.replace('_', ' ')}: {int(n)}" for name, n in totals.items()))
    print(f"{len(failed)} wrong", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
