"""What a call costs the host."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

import fusedconv
from fusedconv.cli.bench import harness
from fusedconv.cli.bench.harness import OURS, Bench, Call, Row


def _small_calls(with_grad: bool) -> dict[str, dict[str, Call]]:
    def noise(*shape: int) -> torch.Tensor:
        tensor = torch.randn(shape, device="cuda", dtype=torch.float16) / 8
        layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        return tensor.contiguous(memory_format=layout).requires_grad_(with_grad)

    x, weight, bias = noise(1, 64, 8, 8), noise(64, 64, 3, 3), noise(64)
    f = fusedconv.setup_filter([1, 3, 3, 1], "cuda")
    taps = f.half().expand(64, 1, 4, 4).contiguous()
    calls: dict[str, dict[str, Call]] = {
        "conv_bias_act": {
            OURS: lambda: fusedconv.conv_bias_act(x, weight, bias, 1, 1),
            "eager": lambda: F.conv2d(x, weight, bias, 1, 1).relu_(),
        },
        "bias_act": {
            OURS: lambda: fusedconv.bias_act(x, bias, act="lrelu", gain=1.5, clamp=256),
            "eager": lambda: (F.leaky_relu(x + bias[:, None, None], 0.2) * 1.5).clamp(-256, 256),
        },
        "upfirdn2d": {
            OURS: lambda: fusedconv.upfirdn2d(x, f, padding=1),
            "eager": lambda: F.conv2d(x, taps, padding=1, groups=64),
        },
    }
    if not with_grad:
        calls["conv_bias_act"]["ATen by hand"] = lambda: torch.cudnn_convolution_relu(
            x, weight, bias, (1, 1), (1, 1), (1, 1), 1
        )
    return calls


def host(bench: Bench) -> Iterator[Row]:
    """microseconds that Python spends in a forward call on a tiny tensor"""
    for with_grad in (False, True):
        for name, calls in _small_calls(with_grad).items():
            case = f"{name} {'with' if with_grad else 'without'} autograd"
            if bench.wants(case):
                results = {key: call().detach().double() for key, call in calls.items()}
                errors = {
                    key: harness.relative_error(y, results["eager"]) for key, y in results.items()
                }
                harness.check(case, errors, harness.tolerance_of(torch.float16))
                yield {"case": case, **harness.wall_times(calls, 200, wait=False)}
