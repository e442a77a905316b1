"""A frozen model never runs on old weights, and gives its memory back when it is dropped."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from fusedconv import freeze
from tests.helpers import BFLOAT, FLOAT, HALF, assert_close, noise, relative_error
from tests.models import Block, Parts, image, with_random_norms


class Net(Parts):
    """Has each kind of weight that a plan might fold, cast or reorder."""

    def __init__(self):
        super().__init__(
            depthwise=nn.Conv2d(8, 8, 3, padding=1, groups=8),
            group_norm=nn.GroupNorm(2, 8),
            layer_norm=nn.LayerNorm(8),
            linear=nn.Linear(8, 8),
            gain=nn.Parameter(torch.rand(8) + 0.5),
        )
        for norm in (self.group_norm, self.layer_norm):
            nn.init.uniform_(norm.weight, 0.5, 1.5), nn.init.normal_(norm.bias)

    def forward(self, x):
        y = self.relu(self.second(self.first(x)) + x)
        y = self.group_norm(self.depthwise(y)).permute(0, 2, 3, 1)
        return self.linear(self.layer_norm(y)) * self.gain


def agree(frozen, model, *args, calls=3, **kwargs):
    """Compares enough calls to reach a replay, and returns the plain model's result."""
    expected = model(*args, **kwargs)
    for _ in range(calls):
        assert_close(frozen(*args, **kwargs), expected, slack=4)
    return expected


def warmed(model, device, x=None, **options):
    """Returns a frozen copy that has been called often enough to replay, the model and an input."""
    model = model.to(device).eval().requires_grad_(False)
    frozen, x = freeze(model, **options), image(device) if x is None else x
    agree(frozen, model, x, calls=4)
    return frozen, model, x


def assert_follows(change, frozen, model, x):
    before = model(x)
    change(frozen), change(model)
    assert relative_error(agree(frozen, model, x), before) > 1e-4


def floats(model):
    return {name: t for name, t in model.state_dict(keep_vars=True).items() if t.dim()}


def altered(tensor):
    return tensor.detach().flip(0) * 1.5


@pytest.mark.parametrize("cuda_graphs", [None, False])
def test_a_write_through_data_to_any_one_tensor(device, cuda_graphs):
    frozen, model, x = warmed(Net(), device, cuda_graphs=cuda_graphs)
    for name in floats(model):
        assert_follows(lambda m, name=name: floats(m)[name].data.mul_(1.5), frozen, model, x)


@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
def test_weights_that_were_cast_follow_too(device, dtype):
    model, x = Net().to(device).eval(), image(device)
    frozen = freeze(model, dtype)
    for _ in range(4):
        frozen(x)
    for name in floats(model):
        before = model(x)
        for network in (frozen, model):
            floats(network)[name].data.add_(0.25).mul_(2 if name.endswith("var") else -1)
        expected = model(x)
        with torch.autocast(device, dtype):
            rounding = relative_error(model(x), expected)
        assert relative_error(frozen(x), expected) <= 3 * rounding, name
        assert relative_error(before, expected) > 3 * rounding, name


def add_as_an_adapter_is_merged(tensor):
    tensor.data += altered(tensor)


WRITES = {
    "copy": lambda t: t.data.copy_(altered(t)),
    "augmented assignment": add_as_an_adapter_is_merged,
    "slice assignment": lambda t: t.data.__setitem__(slice(None), altered(t)),
    "out argument": lambda t: torch.mul(altered(t), 2, out=t.data),
    "constant": lambda t: t.data.fill_(0.125),
    "same values in another order": lambda t: t.data.copy_(t.roll(1, 0)),
    "one part in a thousand": lambda t: t.data.mul_(1.001),
    "storage": lambda t: t.untyped_storage().copy_(altered(t).untyped_storage()),
    "dlpack": lambda t: torch.from_dlpack(t.detach()).mul_(1.5),
    "new data": lambda t: setattr(t, "data", altered(t)),
    "set": lambda t: t.set_(altered(t)),
    "foreach": lambda t: torch._foreach_mul_([t], 1.5),
    "foreach lerp": lambda t: torch._foreach_lerp_([t], [altered(t)], 0.5),
    "foreach copy through data": lambda t: torch._foreach_copy_([t.data], [altered(t)]),
}


@pytest.mark.parametrize("write", WRITES)
def test_any_write_of_whole_tensors(device, write):
    assert_follows(lambda m: [*map(WRITES[write], floats(m).values())], *warmed(Net(), device))


def test_a_write_through_an_array_that_was_taken_before_the_first_call():
    model, x = Net().eval().requires_grad_(False), image("cpu")
    frozen = freeze(model)
    arrays = {network: network.conv.weight.numpy() for network in (frozen, model)}
    agree(frozen, model, x)
    assert_follows(lambda m: arrays[m].__imul__(-2), frozen, model, x)


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}], ids=["fused", "foreach"])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_optimizer_steps(device, optimizer, options):
    frozen, model, x = warmed(Net(), device)
    optimizers = {m: optimizer(m.parameters(), lr=0.05, **options) for m in (frozen, model)}
    for ours, theirs in zip(frozen.parameters(), model.parameters(), strict=True):
        ours.grad = torch.randn_like(ours)
        theirs.grad = ours.grad.clone()
    for _ in range(3):
        assert_follows(lambda m: optimizers[m].step(), frozen, model, x)


def test_parameters_that_are_views_of_one_vector(device):
    frozen, model, x = warmed(Net(), device)
    vectors = {m: nn.utils.parameters_to_vector(m.parameters()) * 1.5 for m in (frozen, model)}
    assert_follows(
        lambda m: nn.utils.vector_to_parameters(vectors[m], m.parameters()), frozen, model, x
    )
    assert_follows(lambda m: vectors[m].mul_(-1), frozen, model, x)


@pytest.mark.parametrize(
    "make", [Net, lambda: nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))]
)
def test_statistics_gathered_in_training_mode(device, make):
    frozen, model, x = warmed(make(), device)
    for _ in range(2):
        assert_follows(lambda m: (m.train()(3 * x + 1), m.eval()), frozen, model, x)


@pytest.mark.parametrize("assign", [False, True])
def test_weights_made_and_loaded_under_inference_mode(device, assign):
    frozen, model, x = warmed(Net(), device)
    state, x = Net().to(device).double().state_dict(), x.double()
    with torch.inference_mode():
        agree(frozen.double(), model.double(), x)
        assert_follows(
            lambda m: m.load_state_dict(copy.deepcopy(state), assign=assign), frozen, model, x
        )
        assert_follows(lambda m: m.conv.weight.neg_(), frozen, model, x)


@pytest.mark.parametrize("through_data", [True, False])
@pytest.mark.parametrize("name", ["conv.weight", "norm2.running_var", "linear.weight"])
def test_a_change_and_a_change_back_with_two_image_sizes(device, name, through_data):
    frozen, model, small = warmed(Net(), device)
    large, original = noise(1, 8, 9, 5, device=device), floats(model)[name].clone()
    agree(frozen, model, large)
    changed = altered(original)
    for values, inputs in [
        (changed, [small]),
        (original, [large, small]),
        (changed, [large]),
        (original, [small, large]),
        (changed, []),
        (original, [small]),
        (changed, [small, large]),
    ]:
        for tensor in (floats(frozen)[name], floats(model)[name]):
            (tensor.data if through_data else tensor).copy_(values)
        for x in inputs:
            agree(frozen, model, x, calls=1)


def wide(device):
    layers = nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64))
    return warmed(with_random_norms(layers), device, noise(1, 64, 4, 4, device=device))


MASKS = {
    "the smaller half": lambda w: w.abs() > w.abs().median(),
    "the smallest tenth": lambda w: w.abs() > w.abs().quantile(0.1),
    "every fourth filter": lambda w: torch.arange(64).view(64, 1, 1, 1) % 4 != 3,
    "every fourth channel": lambda w: torch.arange(64).view(64, 1, 1) % 4 != 3,
    "one tap of each filter": lambda w: torch.arange(9).view(3, 3) != 5,
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_pruning_mask_applied_through_data(device, mask):
    frozen, model, x = wide(device)
    keep = MASKS[mask](model[0].weight).to(device)
    assert_follows(lambda m: m[0].weight.data.mul_(keep), frozen, model, x)


@pytest.mark.parametrize("name", ["0.weight", "0.bias", "1.weight", "1.running_var"])
def test_a_single_element(device, name):
    frozen, model, x = wide(device)
    size = floats(model)[name].numel()
    for index in (0, 37, size // 2 + 1, size - 1):
        assert_follows(lambda m, i=index: floats(m)[name].view(-1)[i].add_(2), frozen, model, x)


def test_a_weight_that_two_layers_share(device):
    model = nn.Sequential(Block(), Block())
    model[1].conv.weight = model[0].conv.weight
    frozen, model, x = warmed(model, device)
    assert_follows(lambda m: m[1].conv.weight.data.neg_(), frozen, model, x)


def test_a_write_between_calls_of_the_model_and_of_its_child(device):
    frozen, model, x = warmed(nn.Sequential(Block(), Block()), device)
    agree(frozen[1], model[1], x)
    assert_follows(lambda m: m[1].conv.weight.data.neg_(), frozen, model, x)
    agree(frozen[1], model[1], x)


def test_the_original_and_the_copy_do_not_follow_each_other(device):
    frozen, model, x = warmed(Net(), device)
    twin = copy.deepcopy(model)
    for tensor in floats(model).values():
        tensor.data.mul_(2)
    agree(frozen, twin, x)


def test_a_weight_that_grows_too_large_to_fold_in_float16(device):
    model = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)).to(device).eval()
    frozen, x = freeze(model, HALF), image(device, scale=0.002)
    for _ in range(4):
        frozen(x)
    large = noise(8, 8, 1, 1, device=device, scale=1000)
    for network in (frozen, model):
        network[0].weight.data.copy_(large), network[1].running_var.data.fill_(1e-5)
    if device == "cuda":
        frozen(x).cpu()  # The host does not wait to hear of it, so this call may overflow.
    assert_close(frozen(x), model(x), slack=2)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("cuda_graphs", [None, False])
def test_a_warm_model_never_waits_for_the_device(cuda_graphs):
    frozen, model, x = warmed(Net(), "cuda", cuda_graphs=cuda_graphs)
    changes = [lambda m: None, lambda m: m.conv.weight.data.neg_(), lambda m: m.norm.bias.add_(1)]
    for change in changes:
        change(frozen), change(model)
        torch.cuda.set_sync_debug_mode("error")
        try:
            y = frozen(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_close(y, model(x), FLOAT, slack=4)


@pytest.mark.gpu
@pytest.mark.parametrize("through_data", [True, False])
def test_two_streams_both_see_a_change(through_data):
    frozen, model, x = warmed(Block(), "cuda")
    main, streams = torch.cuda.current_stream(), [torch.cuda.Stream(), torch.cuda.Stream()]
    results = []
    for step in range(8):
        for weight in (frozen.conv.weight, model.conv.weight) if step > 2 else ():
            (weight.data if through_data else weight).mul_(-1.1)
        expected = model(x)
        # The stream that is given the call first runs it last.
        for stream, delay in zip(streams, (2_000_000, 1), strict=True):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                torch.cuda._sleep(delay)
                results.append((frozen(x), expected))
        for stream in streams:
            main.wait_stream(stream)
        streams.reverse()
    for actual, expected in results:
        assert_close(actual, expected, slack=4)


@pytest.mark.gpu
@pytest.mark.parametrize("through_data", [True, False])
def test_a_change_while_another_thread_captures_a_graph(through_data):
    frozen, model, x = warmed(Block(), "cuda")
    graph, ones = torch.cuda.CUDAGraph(), torch.ones(8, device="cuda")
    capturing, changed = threading.Event(), threading.Event()

    def capture():
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            doubled = ones * 2
            capturing.set()
            changed.wait(60)
            return doubled + 1

    with ThreadPoolExecutor(1) as pool:
        captured = pool.submit(capture)
        try:
            assert capturing.wait(60)
            for weight in (frozen.conv.weight, model.conv.weight):
                (weight.data if through_data else weight).neg_()
            outputs = [frozen(x) for _ in range(4)]
        finally:
            changed.set()
    graph.replay()
    assert captured.result().eq(3).all()
    for y in outputs:
        assert_close(y, model(x), slack=4)


@pytest.mark.gpu
def test_weights_keep_their_precision_once_tf32_is_off():
    model, x = nn.Conv2d(64, 64, 3).cuda(), noise(2, 64, 16, 16, device="cuda")
    frozen = freeze(model)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        for _ in range(4):
            frozen(x)
    agree(frozen, model, x)


def test_a_dropped_model_is_collected(device):
    frozen, _, x = warmed(Net(), device)
    y = frozen.first(x)
    parts = [weakref.ref(part) for part in (x, *frozen.modules(), *frozen.parameters())]
    del frozen, x
    gc.collect()
    assert not any(part() is not None for part in parts) and y.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_a_dropped_model_gives_its_memory_back(cuda_graphs):
    def held_after(sizes):
        frozen = freeze(Block().cuda(), HALF, cuda_graphs=cuda_graphs)
        for size in sizes:
            for _ in range(4):
                frozen(torch.ones(2, 8, size, size, device="cuda"))
        del frozen
        gc.collect()
        return torch.cuda.memory_allocated()

    # The first model leaves behind what libraries allocate once.
    before = held_after([6])
    assert held_after(range(64, 72)) <= before
