"""filtered_lrelu on the layers of StyleGAN3's generators for 1024×1024."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedconv.cli.bench import harness
from fusedconv.cli.bench.harness import FAILURE, MIB, OURS, Bench, Row
from fusedconv.ops.filtered_lrelu import composition, filtered_lrelu

_COMPOSITION = "composition"
_BATCH, _DOWN, _TAPS_PER_FACTOR, _CHECKED_CHANNELS = 4, 2, 6, 8
_SIDES = 36, 36, 36, 52, 52, 84, 148, 148, 276, 276, 532, 1044, 1044, 1044, 1024
_CHANNELS = {
    "T": (*[512] * 7, 323, 203, 128, 81, 51, 32, 32),
    "R": (*[1024] * 7, 645, 406, 256, 161, 102, 64, 64),
}
_LARGEST_FLOAT32_SIDE, _RADIAL_LAYERS = 84, 12


class Layer(NamedTuple):
    shape: tuple[int, int, int, int]
    out: int
    up: int
    radial: bool = False
    dtype: torch.dtype = torch.float16
    layout: torch.memory_format = torch.contiguous_format

    @property
    def padding(self) -> tuple[int, ...]:
        """That which gives the output its size."""
        taps = _TAPS_PER_FACTOR * (self.up + _DOWN)
        total = (self.out - 1) * _DOWN + taps - 1 - self.shape[3] * self.up
        before = (total + self.up) // 2
        return (before, total - before) * 2


def layers_of(generator: str) -> Iterator[Layer]:
    """All but the last, which has no filter. T's convolutions add two pixels, and R's none."""
    for index, channels in enumerate(_CHANNELS[generator]):
        side, out = _SIDES[index : index + 2]
        up, side = 4 if out > side else 2, side + 2 * (generator == "T")
        dtype = torch.float32 if out <= _LARGEST_FLOAT32_SIDE else torch.float16
        radial = generator == "R" and index < _RADIAL_LAYERS
        yield Layer((_BATCH, channels, side, side), out, up, radial, dtype)


def _low_pass(factor: int, radial: bool, device: str) -> Tensor:
    half = _TAPS_PER_FACTOR * factor / 2
    steps = torch.arange(0.5 - half, half, device=device)
    distances = torch.hypot(steps[:, None], steps) if radial else steps
    f = torch.sinc(distances / factor) * torch.sinc(distances / half)
    return f / f.sum()


def _with_backward(function: Any, dy: Tensor, x: Tensor, b: Tensor) -> Tensor:
    x, b = x.detach().requires_grad_(), b.detach().requires_grad_()
    return torch.autograd.grad(function(x, b), (x, b), dy[: len(x), : x.shape[1]])[0]


def measure(bench: Bench, layer: Layer, backward: bool, device: str = "cuda") -> Row:
    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=layer.dtype, device=device).to(memory_format=layer.layout)

    x, dy = noise(*layer.shape), noise(*layer.shape[:2], layer.out, layer.out)
    b = noise(1, x.shape[1], 1, 1).flatten()
    filters = _low_pass(layer.up, False, device), _low_pass(_DOWN, layer.radial, device)
    options = layer.up, _DOWN, layer.padding, math.sqrt(2), 0.2, 256, False

    def bound(way: Any, impl: str = "cuda") -> Callable[[Tensor, Tensor], Tensor]:
        def forward(x: Tensor, b: Tensor) -> Tensor:
            return way(x, *filters, b, *options, impl)

        return functools.partial(_with_backward, forward, dy) if backward else forward

    ways = {OURS: filtered_lrelu, _COMPOSITION: composition}
    calls = {name: functools.partial(bound(way), x, b) for name, way in ways.items()}
    part = slice(1), slice(_CHECKED_CHANNELS)
    with torch.backends.cudnn.flags(enabled=False):
        exact = bound(composition, "ref")(x[part].double(), b[part[1]].double())
    errors = {name: harness.relative_error(call()[part], exact) for name, call in calls.items()}
    # In float32 a gradient's error is that of the odd value which lands across the bend.
    is_chance = backward and layer.dtype == torch.float32
    limit = 0.01 if is_chance else 1.5 * errors[_COMPOSITION]
    given = x.nbytes + backward * dy.nbytes
    return {
        "floor": bench.floor((1 + backward) * (x.nbytes + dy.nbytes)),
        **harness.with_lead(harness.loop_times(calls)),
        **{f"{name} MiB": (given + harness.peak_bytes(call)) / MIB for name, call in calls.items()},
        **{f"{name} error": error for name, error in errors.items()},
        **({} if errors[OURS] <= limit else {FAILURE: f"the error is over {limit:.1e}"}),
    }


def _name(layer: Layer) -> str:
    layout = " NHWC" * (layer.layout == torch.channels_last)
    sizes, dtype = "x".join(map(str, layer.shape)), harness.dtype_name(layer.dtype)
    return f"{sizes} {dtype}{layout}, up {layer.up}{', radial' * layer.radial}"


def filtered(bench: Bench) -> Iterator[Row]:
    """microseconds from Python, beside the same from bias_act and upfirdn2d; MiB with the inputs"""
    typical = Layer((8, 128, 276, 276), 276, 2)
    others = {"dtype": torch.bfloat16}, {"dtype": torch.float32}, {"layout": torch.channels_last}
    sets = {"one layer": [typical, *(typical._replace(**each) for each in others)]}  # type: ignore[arg-type]
    sets |= {f"StyleGAN3-{name}": list(layers_of(name)) for name in _CHANNELS}
    for backward in (False, True):
        for name, layers in sets.items():
            title, rows = f"{'with backward' if backward else 'forward'}, {name}", []
            for layer in layers:
                if bench.wants(case := f"{title}, {_name(layer)}"):
                    rows.append({"case": case, **measure(bench, layer, backward)})
                    yield rows[-1]
            if name != "one layer" and len(rows) == len(layers):
                floor, *times = (sum(r[key] for r in rows) for key in ("floor", OURS, _COMPOSITION))
                summed = harness.with_lead(dict(zip((OURS, _COMPOSITION), times, strict=True)))
                yield {"case": f"{title}, all layers", "floor": floor, **summed}
