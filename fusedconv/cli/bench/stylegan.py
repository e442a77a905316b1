"""bias_act and upfirdn2d, as a share of the bandwidth of a large copy."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedconv
from fusedconv.cli.bench import harness
from fusedconv.cli.bench.harness import OURS, Bench, Row

Shape = tuple[int, int, int, int]
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}

# The larger of the input and the output.
_SHAPES: dict[str, Shape] = {
    "16x128x256x256": (16, 128, 256, 256),
    "16x128x257x257": (16, 128, 257, 257),
    "32x3x1024x1024": (32, 3, 1024, 1024),
    "4x32x1024x1024": (4, 32, 1024, 1024),
}


class _Filter(NamedTuple):
    taps: int
    up: int
    down: int
    padding: tuple[int, int]


_FILTERS = {
    "blur 4x4": _Filter(4, 1, 1, (2, 1)),
    "up 2, 4x4": _Filter(4, 2, 1, (2, 1)),
    "down 2, 4x4": _Filter(4, 1, 2, (1, 1)),
    "up 2, 12 taps": _Filter(12, 2, 1, (6, 5)),
    "down 2, 12 taps": _Filter(12, 1, 2, (5, 5)),
}


def _cases(
    bench: Bench, operation: str
) -> Iterator[tuple[str, Shape, Callable[..., Tensor], bool]]:
    """Each case's name, shape, maker of random tensors, and whether the peers run too."""
    for (label, shape), dtype, layout in itertools.product(_SHAPES.items(), _DTYPES, _LAYOUTS):
        case = f"{operation}, {label} {harness.dtype_name(dtype)} {layout}"
        if bench.wants(case):
            empty = functools.partial(
                torch.empty, dtype=dtype, device="cuda", memory_format=_LAYOUTS[layout]
            )
            yield (
                case,
                shape,
                lambda size, empty=empty: empty(size).normal_(),
                label == next(iter(_SHAPES)),
            )


def _row(bench: Bench, case: str, moved_bytes: int, calls: dict[str, Any]) -> Row:
    times, floor = harness.replay_times(calls), bench.floor(moved_bytes)
    return {"case": case, "floor": floor, "% of bandwidth": 100 * floor / times[OURS], **times}


def _contestants(bench: Bench, ours: Any, plain: Any, with_peers: bool) -> dict[str, Any]:
    contestants = {OURS: ours}
    if with_peers:
        contestants["eager"] = plain
        if bench.with_compile:
            contestants["compile"] = harness.compiled(plain)
    return contestants


def _plain_bias_act(x: Tensor, b: Tensor) -> Tensor:
    return (F.leaky_relu(x + b[:, None, None], 0.2) * math.sqrt(2)).clamp(-256, 256)


def _gradients(function: Any, x: Tensor, b: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    x, b = x.detach().requires_grad_(), b.detach().requires_grad_()
    return torch.autograd.grad(function(x, b), (x, b), dy)


def bias_act(bench: Bench) -> Iterator[Row]:
    """microseconds for leaky ReLU with a clamp; the floor with backward counts four passes"""
    ours = functools.partial(fusedconv.bias_act, act="lrelu", clamp=256)
    for backward in (False, True):
        for case, shape, noise, with_peers in _cases(
            bench, "with backward" if backward else "forward"
        ):
            x, dy, b = noise(shape), noise(shape), noise((1, shape[1], 1, 1)).flatten()
            functions = _contestants(bench, ours, _plain_bias_act, with_peers)
            calls = {
                name: functools.partial(function, x, b) for name, function in functions.items()
            }
            if backward:
                calls = {
                    name: functools.partial(_gradients, f, x, b, dy)
                    for name, f in functions.items()
                }
                expected = _gradients(_plain_bias_act, x.double(), b.double(), dy.double())
            else:
                expected = (_plain_bias_act(x.double(), b.double()),)
            for position, exact in enumerate(expected):
                errors = {
                    name: harness.relative_error(call()[position] if backward else call(), exact)
                    for name, call in calls.items()
                }
                harness.check(case, errors, harness.tolerance_of(x.dtype))
            del expected, exact
            yield _row(bench, case, (4 if backward else 2) * x.nbytes, calls)


def _plain_upfirdn2d(x: Tensor, f: Tensor, up: int, down: int, padding: tuple[int, ...]) -> Tensor:
    """For a symmetric filter."""
    n, c, h, w = x.shape
    if up > 1:
        x = F.pad(x.reshape(n, c, h, 1, w, 1), (0, up - 1, 0, 0, 0, up - 1)).reshape(
            n, c, h * up, w * up
        )
    x, f = F.pad(x, padding), f.to(x.dtype)
    if f.dim() == 2:
        return F.conv2d(x, f.repeat(c, 1, 1, 1), stride=down, groups=c)
    x = F.conv2d(x, f.repeat(c, 1, 1, 1), stride=(1, down), groups=c)
    return F.conv2d(x, f[:, None].repeat(c, 1, 1, 1), stride=(down, 1), groups=c)


def upfirdn2d(bench: Bench) -> Iterator[Row]:
    """microseconds; the shape is that of the larger of input and output"""
    for operation, (taps, up, down, pads) in _FILTERS.items():
        f = fusedconv.setup_filter([math.comb(taps - 1, k) for k in range(taps)], "cuda")
        for case, (n, c, h, w), noise, with_peers in _cases(bench, operation):
            x = noise((n, c, math.ceil(h / up), math.ceil(w / up)))
            # As in StyleGAN2, odd sizes lose their extra pixel.
            before = pads[0] - (h % 2 if down == 1 else 0)
            arguments = f, up, down, (before, pads[1]) * 2
            functions = _contestants(bench, fusedconv.upfirdn2d, _plain_upfirdn2d, with_peers)
            calls = {
                name: functools.partial(function, x, *arguments)
                for name, function in functions.items()
            }
            with torch.backends.cudnn.flags(enabled=False):
                expected = _plain_upfirdn2d(harness.ends(x).double().contiguous(), *arguments)
            errors = {
                name: harness.relative_error(harness.ends(call()), expected)
                for name, call in calls.items()
            }
            harness.check(case, errors, harness.tolerance_of(x.dtype))
            yield _row(bench, case, x.nbytes + calls[OURS]().nbytes, calls)
