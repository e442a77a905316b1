"""Chains of elementwise calls, which a plan runs as one kernel."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedconv import explain, freeze
from fusedconv.cli.bench import harness
from fusedconv.cli.bench.harness import OURS, Bench, Row

_SHAPE = 16, 128, 160, 160  # 105 MB in a half dtype.
# Each takes two feature maps, and a value for each channel of each image.
CHAINS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "x * 0.2 + y": (lambda x, y, gate: x * 0.2 + y, 3),
    "silu(x * gate + 1)": (lambda x, y, gate: F.silu(x * gate + 1), 2),
    "relu(x * sigmoid(y) + gate)": (lambda x, y, gate: (x * y.sigmoid() + gate).relu(), 3),
    "gelu(x) * y": (lambda x, y, gate: F.gelu(x) * y, 3),
}


class _Chain(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function
        self.unused = nn.Conv2d(1, 1, 1)  # Only a module with a convolution gets a plan.

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.function(*tensors)


@torch.no_grad()
def _measure(bench: Bench, case: str, name: str, x: Tensor) -> Row:
    function, passes = CHAINS[name]
    tensors = x, torch.randn_like(x), torch.rand_like(x[:, :, :1, :1])
    frozen = freeze(_Chain(function).cuda())
    expected = function(*(harness.ends(tensor).double() for tensor in tensors))
    error = harness.relative_error(harness.ends(frozen(*tensors)), expected)
    harness.check(case, {OURS: error}, harness.tolerance_of(x.dtype))
    times = harness.replay_times(
        {OURS: lambda: frozen(*tensors), "eager": lambda: function(*tensors)}
    )
    share = 100 * bench.floor(passes * x.nbytes) / times[OURS]
    return {"case": case, **times, "% of bandwidth": share, "plans": len(explain(frozen).plans)}


def pointwise(bench: Bench) -> Iterator[Row]:
    """microseconds for a chain of elementwise calls on tensors of 105 MB, in a frozen module"""
    layouts = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}
    for name in CHAINS:
        for dtype in (torch.float16, torch.float32):
            for words, layout in layouts.items():
                if bench.wants(case := f"{name} {harness.dtype_name(dtype)} {words}"):
                    shape = _SHAPE[0] * 2 // dtype.itemsize, *_SHAPE[1:]
                    x = torch.randn(shape, device="cuda").to(dtype, memory_format=layout)
                    yield _measure(bench, case, name, x)
