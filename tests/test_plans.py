"""What the passes make of a recorded call, and the comparison behind its guards."""

import collections
import itertools
import random
import types

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from fusedconv import explain, freeze
from fusedconv.capture import operators, snapshot, tensors
from fusedconv.graph.ops import Conv, Copy, Folds, Joined
from tests.helpers import FLOAT, HALF, assert_close, noise
from tests.models import Block, check, having, image, plans_of, with_random_norms
from tests.test_freeze_weights import agree, warmed


def graph_of(model, x, *args):
    frozen = freeze(model, *args)
    frozen(x)
    (plan,) = plans_of(frozen)
    return plan.executable.graph


def test_a_graph_prints_its_shapes_places_aliases_and_layers():
    model = having(lambda self, x: self.second(self.first(x)).chunk(2, 1)[1].mean((2, 3)))
    lines = str(graph_of(model, image("cpu"))).splitlines()
    assert lines[0] == "input x0: float32[2, 8, 6, 7] strides [336, 42, 7, 1]"
    assert [line for line in lines if line[0] in "vr"] == [
        "v0: float32[2, 8, 6, 7] strides [336, 1, 56, 8] at 0 = copy(x0)",
        "v1: float32[2, 8, 6, 7] strides [336, 1, 56, 8] at 2816 = "
        "conv + bias + batch norm + relu(v0, f1, f0, _, _, _)  # conv, norm, relu",
        "v2: float32[2, 8, 6, 7] strides [336, 1, 56, 8] at 0 = "
        "conv + batch norm(v1, f2, f3, _, _, _)  # conv2, norm2",
        "v3: float32[2, 4, 6, 7] strides [336, 1, 56, 8] in v2 + 4 = aten.split.Tensor(v2)",
        "v4: float32[2, 4] strides [4, 1] = aten.mean.dim(v3)",
        "return v4",
    ]


@pytest.mark.parametrize("name", ["resnet50", "densenet121", "convnext_tiny", "shufflenet_v2_x0_5"])
def test_values_that_are_alive_together_lie_apart_in_an_arena_of_little_more(name):
    graph = graph_of(torchvision.models.get_model(name), noise(1, 3, 64, 64))
    born = {value: i for i, node in enumerate(graph.nodes) for value in node.results}
    dies = collections.defaultdict(int)
    for value, position in graph.last_uses().items():
        dies[value.root] = max(dies[value.root], position)
    spans = {v: (at, at + v.spec.span * v.spec.dtype.itemsize) for v, at in graph.offsets.items()}
    for part, (whole, channel) in graph.slices.items():
        assert graph.offsets[part] == graph.offsets[whole] + channel * part.spec.dtype.itemsize
        born[whole], dies[whole] = min(born[whole], born[part]), max(dies[whole], dies[part])
        if part is not whole:
            del spans[part]
    for a, b in itertools.combinations(spans, 2):
        if max(born[a], born[b]) < min(dies[a], dies[b]):
            assert spans[a][1] <= spans[b][0] or spans[b][1] <= spans[a][0]
    most_alive = max(
        sum(end - start for v, (start, end) in spans.items() if born[v] <= i <= dies[v])
        for i in range(len(graph.nodes))
    )
    assert max(end for _, end in spans.values()) <= graph.arena_bytes <= 1.25 * most_alive


def test_an_activation_overwrites_a_linear_layers_result():
    model = nn.Sequential(nn.Linear(7, 64), nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 4))
    assert graph_of(model, image("cpu")).arena_bytes == 2 * 8 * 6 * (512 + 64) * 4


@pytest.mark.parametrize("softmax", [F.softmax, F.log_softmax])
@pytest.mark.parametrize("dtype", [None, HALF])
def test_a_softmax_takes_no_memory_outside_the_arena(device, softmax, dtype):
    def forward(self, x):
        return self.second(softmax(self.first(x).transpose(1, 2), 1).transpose(1, 2))

    model, x = having(forward).to(device).eval(), image(device)
    frozen = freeze(model, dtype)
    for _ in range(3):
        assert_close(frozen(x).float(), model(x), dtype or FLOAT, slack=8)
    graph = plans_of(frozen)[0].executable.graph
    (node,) = (each for each in graph.nodes if "softmax" in str(each.op))
    assert node.inputs[0].spec.empty().is_contiguous() and node.result in graph.offsets


def test_large_convolutions_take_turns_in_their_direction():
    layers = [nn.Conv2d(3, 16, 1), *(nn.Conv2d(16, 16, 1, groups=g) for g in (1, 1, 1, 16, 1))]
    for side, expected in ((384, [False, True] * 3), (64, [False] * 6)):
        graph = graph_of(nn.Sequential(*layers), noise(1, 3, side, side))
        assert [node.op.from_end for node in graph.nodes if type(node.op) is Conv] == expected


def test_a_resnet_has_every_join_for_a_gpu_to_choose_from():
    graph = graph_of(torchvision.models.resnet50(), noise(1, 3, 32, 32))
    joined = [node.op for node in graph.nodes if type(node.op) is Joined]
    counts = [
        sum(bool(getattr(op, n)) for op in joined) for n in ("window", "shortcut", "follower")
    ]
    assert counts == [1, 4, 15]


def test_a_norm_after_a_concatenation_is_folded_into_each_part(device):
    def forward(self, x):
        return F.silu(self.wide(torch.cat([self.conv(x), self.conv2(x)], 1)))

    frozen, model, x = warmed(with_random_norms(having(forward, wide=nn.BatchNorm2d(16))), device)
    assert all(row.pattern.endswith("batch norm + swish") for row in explain(frozen).layers)
    for network in (frozen, model):
        network.wide.running_mean.data[9:].add_(1)
    agree(frozen, model, x)


@pytest.mark.gpu
def test_a_map_that_autocast_widens_and_narrows_again_stays_half():
    layers = nn.Conv2d(8, 8, 1), nn.Upsample(None, 2, "bilinear"), nn.GroupNorm(2, 8)
    graph = graph_of(nn.Sequential(*layers, nn.Conv2d(8, 8, 1)).cuda(), image("cuda"), HALF)
    made = {(v.spec.shape[2:], v.spec.dtype) for node in graph.nodes for v in node.results if v}
    assert {dtype for sides, dtype in made if sides == (12, 14)} == {HALF}


def test_explain_lists_each_step_with_its_layers(device):
    (plan,) = explain(check(nn.Sequential(Block()), device)).plans
    assert [(each.operation, each.layers) for each in plan.launches if each.layers] == [
        ("conv + bias + batch norm + relu", ("0.conv", "0.norm", "0.relu")),
        ("conv + batch norm + add + relu", ("0.conv2", "0.norm2", "0", "0.relu")),
    ]


def test_calls_that_change_nothing_keep_the_plan(device):
    frozen, model, x = warmed(Block(), device)
    before = plans_of(frozen)
    agree(frozen.to(device).float().eval().requires_grad_(False), model, x)
    assert plans_of(frozen) == before


@pytest.mark.parametrize(
    "comparison", [snapshot.Comparison, snapshot.PythonComparison], ids=["built", "Python"]
)
@pytest.mark.parametrize(
    "change, holds",
    [
        ("pass", True),
        ("table['unread'] = 2", True),
        ("table['size'] = int('1000')", True),
        ("owner.gain = float('2.5')", True),
        ("table['size'] = 1000.0", False),
        ("table['zero'] = -0.0", False),
        ("table['new'] = 1", False),
        ("table['size'] = table.pop('size')", False),
        ("other['absent'] = None", False),
        ("del owner.gain", False),
        ("items.append(3)", False),
        ("items[0] = True", False),
    ],
)
def test_both_comparisons_see_the_same_changes(monkeypatch, comparison, change, holds):
    monkeypatch.setattr(snapshot, "Comparison", comparison)
    owner, items, other = types.SimpleNamespace(gain=2.5), [1, 2], {}
    table, seen = {"size": 1000, "zero": 0.0, "unread": 1}, snapshot.Snapshot()
    seen.attribute(owner, "gain"), seen.items(items), seen.entry(other, "absent")
    seen.keys(table), seen.entry(table, "size"), seen.entry(table, "zero")
    assert seen.comparison()()
    exec(change)
    assert seen.comparison()() == holds


@pytest.mark.parametrize("watch", [tensors.watch, tensors.PythonWatch], ids=["built", "Python"])
@pytest.mark.parametrize(
    "change, alike, in_place, writes",
    [
        ("w.data.add_(1)", True, True, 0),
        ("w[0].detach().add_(1)", True, True, 1),
        ("w.data = w.data.clone()", True, False, 0),
        ("w.data = w.data[:1]", False, True, 0),
        ("w.data = w.data.mT", False, True, 0),
        ("w.data = w.data[None]", False, True, 0),
        ("w.data = w.data.view(torch.int32)", False, True, 0),
        ("w.requires_grad_()", False, True, 0),
        ("w.__class__ = type('Other', (nn.Parameter,), {})", False, True, 0),
        ("torch.utils.swap_tensors(w, nn.Parameter(torch.ones_like(w), False))", True, False, 0),
    ],
)
def test_both_watches_see_the_same_changes(device, watch, change, alike, in_place, writes):
    w = nn.Parameter(torch.zeros(2, 1, 1, 1, 3, 3, device=device), requires_grad=False)
    seen = watch([torch.tensor(1), w])
    before = seen.writes()
    exec(change)
    assert (seen.are_alike(), seen.are_in_place()) == (alike, in_place)
    assert seen.writes() - before == writes


def test_a_forward_that_slices_its_layers_is_one_plan_after_the_compiler_has_run():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    layers = nn.Sequential(Block(), Block(), Block())
    report = explain(check(having(lambda self, x: self.layers[1:](x), layers=layers), "cpu"))
    assert len(report.plans) == 1 and not report.in_python


def test_a_large_input_is_read_where_it_lies_by_a_few_layers():
    x = noise(12, 64, 64, 64, layout=torch.channels_last)
    model = nn.Sequential(*(torchvision.models.resnet.BasicBlock(64, 64) for _ in range(3)))
    for given, copies in ((x, 0), (x[:1], 1)):
        graph = graph_of(model, given)
        assert sum(type(node.op) is Copy for node in graph.nodes) == copies


def test_a_layer_that_is_called_twice_has_its_weight_folded_once(device):
    def forward(self, x):
        rows = self.first(self.first(x)).mean((2, 3))
        return self.linear(self.linear(rows))

    model = having(forward, linear=nn.Linear(8, 8)).to(device)
    assert len(graph_of(model, image(device), HALF).folds) == 4
    check(model, device)


def test_an_early_output_is_made_last_and_not_copied(device):
    def forward(self, x):
        y = self.first(x)
        return torch.cat([y.flatten(), y.relu().flatten()]), self.second(y).mean((2, 3))

    graph = graph_of(having(forward).to(device), image(device))
    assert graph.producers()[graph.outputs[0]].op.name == "cat"
    check(having(forward), device)


def test_an_enlarged_input_is_made_where_it_is_read(device):
    def forward(self, x):
        y = self.second(self.relu(self.first(x)))
        return F.pixel_shuffle(y, 2) + F.interpolate(x[:, :2], scale_factor=2, mode="bicubic")

    graph = graph_of(having(forward).to(device), image(device))
    first = [node for node in graph.nodes[: graph.replayed.start] if not node.is_view]
    assert first and all(node.result.spec.shape[2:] == image(device).shape[2:] for node in first)
    check(having(forward), device)


def pyramid(self, x):
    y = self.relu(self.first(x))
    z = self.second(y)
    return y, z, z.flatten(2), z[:, 2:5], z > 0, self.second(z + y)


@pytest.mark.parametrize("batch", [1, 5])
def test_small_outputs_are_copied_together(device, batch):
    x = noise(batch, 8, 19, 23, device=device, layout=torch.channels_last)
    (plan,) = plans_of(check(having(pyramid), device, x))
    gathered = [node for node in plan.executable.graph.nodes if type(node.op) is Folds]
    assert len(gathered) == 1 and len(gathered[0].results) >= 2


def random_convolution(choose, device):
    """Arguments of aten.convolution, of which some are wrong."""
    rank, groups, transposed = choose((2, 3)), choose((1, 1, 4)), choose((False, True))
    channels, filters = (groups * choose((1, 2)) for _ in range(2))

    def sizes(*options):
        return [choose(options) for _ in range(rank)]

    def tensor(*shape):
        last = torch.channels_last if rank == 2 else torch.channels_last_3d
        layout = choose((last, torch.contiguous_format))
        return torch.ones(shape, device=device).to(memory_format=layout)

    x = tensor(choose((1, 2)), channels, *sizes(1, 4, 7, 7))
    first, second = (channels, filters) if transposed else (filters, channels)
    weight = tensor(first, second // groups, *sizes(1, 2, 3))
    stride, padding, dilation = (sizes(*n)[: choose((1, 3))] for n in ((1, 2), (0, 1), (1, 1, 2)))
    extra = sizes(0, 0, 0, 0, 1, 2) if transposed else [0]
    return x, weight, None, stride, padding, dilation, transposed, extra, groups


def test_a_convolution_that_recording_skips_gets_the_shape_and_strides_of_pytorchs(device):
    choose, kinds = random.Random(0).choice, set()
    for _ in range(400):
        arguments = random_convolution(choose, device)
        if (skipped := operators.empty_convolution(*arguments)) is not None:
            real = torch.ops.aten.convolution(*arguments)
            assert skipped.shape == real.shape
            sides = zip(real.shape, skipped.stride(), real.stride(), strict=True)
            assert all(ours == theirs for side, ours, theirs in sides if side > 1)
            kinds.add((real.dim(), arguments[6]))
    assert len(kinds) == (4 if device == "cuda" else 1)
