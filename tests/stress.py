"""Seeded random problems against float64, then threads, streams and changing shapes together.

Run it with `make stress`. A failure names its seed, which `--first SEED --count 1` repeats.
"""

import argparse
import contextlib
import copy
import functools
import multiprocessing
import os
import random
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import psutil
import torch
from torch import nn

import fusedconv
from fusedconv.backends.cuda.choice import COMPOSED, FUSED, OWN, SPLIT, TORCH
from fusedconv.backends.cuda.conv import forcing
from fusedconv.compat.stylegan import filtered_lrelu as stylegan3
from tests import oracle
from tests.helpers import (
    BFLOAT,
    DOUBLE,
    DTYPES,
    HALF,
    LAYOUTS,
    NHWC,
    TOLERANCES,
    VIEWS,
    assert_close,
    noise,
    poisoned_outputs,
    quarters,
)
from tests.models import Block, with_random_norms

KINKS = {"relu": [0], "leaky_relu": [0], "relu6": [0, 6], "selu": [0], "hardswish": [-3, 3]}


class Dice(random.Random):
    def __init__(self, seed, device):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.device, self.dtype, self.layout = device, self.choice(DTYPES), self.choice(LAYOUTS)

    def tensor(self, *shape, chance=1.0, draw=noise, **options):
        """In any view, with or without a gradient. None with a chance of 1 - `chance`."""
        if self.random() >= chance:
            return None
        layout = self.layout if self.random() < 0.9 else self.choice(LAYOUTS)
        values = draw(*shape, device=self.device, dtype=self.dtype, layout=layout, **options)
        view = self.choice(list(VIEWS)) if self.random() < 0.3 else "dense"
        return VIEWS[view](values).requires_grad_(self.random() < 0.6)

    def pair(self, low, high):
        first = self.randint(low, high)
        return first, first if self.random() < 0.7 else self.randint(low, high)

    def activation(self):
        act = self.choice(sorted(oracle.ACTIVATIONS))
        return {
            "act": act,
            "gain": self.choice([1.0, 1.5]),
            "clamp": self.choice([None, None, 1.3]),
        }


def compare(ours, exact, tensors, options, steady=None):
    """Values, and gradients wherever `steady` says that rounding cannot cross a kink."""
    with poisoned_outputs():
        y = ours(*tensors, **options)
    right = exact(*tensors, **options)
    assert_close(y, right, slack=2)
    inputs = [t for t in (*tensors, *options.values()) if getattr(t, "requires_grad", False)]
    if not inputs:
        return
    dy = noise(*y.shape, device=y.device, dtype=y.dtype)
    dy = dy if steady is None else dy * steady
    with poisoned_outputs():
        grads = torch.autograd.grad(y, inputs, dy)
    with torch.backends.cudnn.flags(enabled=False):
        expected = torch.autograd.grad(right, inputs, dy.double())
    for mine, theirs in zip(grads, expected, strict=True):
        # A sum may cancel by chance, and its rounding errors do not.
        size = max(theirs.double().norm(), dy.double().norm(), 1)
        assert mine.dtype == theirs.dtype
        assert (mine.double() - theirs.double()).norm() <= 4 * TOLERANCES[y.dtype] * size


def away_from_kinks(z, act, gain, clamp):
    steady = torch.ones_like(z, dtype=torch.bool)
    for kink in KINKS.get(act, []):
        steady &= (z - kink).abs() > 0.1
    if clamp is not None:
        steady &= (oracle.activate(z, act, None, gain, None).abs() - clamp).abs() > 0.1
    return steady


def convolution(dice):
    groups, c, k = dice.choice([1, 1, 2, 4]), dice.randint(1, 20), dice.randint(1, 20)
    window, stride, dilation = dice.pair(1, 5), dice.pair(1, 3), dice.pair(1, 2)
    activation, rarely = dice.activation(), 0.25
    if dice.random() < 0.5:  # What tensor cores take.
        dice.dtype, dice.layout, groups = dice.choice([HALF, BFLOAT]), NHWC, 1
        c, k = 64 * dice.choice([1, 1, 2, 3]), 64 * dice.randint(1, 4)
        activation = {"act": dice.choice(["relu", "linear"]), "gain": 1.0, "clamp": None}
        c, window, stride, dilation = dice.choice(
            [
                (c, window, stride, dilation),
                (c, (1, 1), stride, (1, 1)),
                (64, (3, 3), (1, 1), (1, 1)),
                (dice.randint(1, 3), (7, 7), (2, 2), (1, 1)),
            ]
        )
        rarely = 0.15 if c > 3 else 0  # The stem's kernel takes a bias alone.
    size = [(r - 1) * d + dice.randint(1, 24) for r, d in zip(window, dilation, strict=True)]
    x = dice.tensor(dice.randint(1, 4), c * groups, *size)
    weight = dice.tensor(k * groups, c, *window, scale=(c * window[0] * window[1]) ** -0.5)
    arguments = (
        x,
        weight,
        dice.tensor(k * groups, chance=0.7),
        stride,
        dice.pair(0, 3),
        dilation,
        groups,
    )
    shape = oracle.conv_bias_act(*arguments).shape
    operands = {
        "scale": dice.tensor(k * groups, chance=rarely),
        "residual": dice.tensor(*shape, chance=0.4 if c > 3 else rarely),
        "mask": dice.tensor(*shape, chance=rarely),
    }
    z = oracle.conv_bias_act(*arguments, act="linear", **operands).detach()
    kind, engine = (
        dice.choice([None, FUSED, SPLIT, *OWN, *COMPOSED]),
        dice.choice([1, 2, 4, 8, 64, 128, 256]),
    )

    def accepts(choice):
        if kind in OWN:
            return choice.kind in OWN and choice.engine in (-1, engine)
        return choice.kind == kind and not choice.compiled

    with forcing(accepts, lambda c: c.kind == TORCH) if kind else contextlib.nullcontext():
        steady = away_from_kinks(z, **activation)
        compare(
            fusedconv.conv_bias_act, oracle.conv_bias_act, arguments, activation | operands, steady
        )


def bias_act(dice):
    shape = [dice.choice([1, 2, 3, 8, 13, 32, 67]) for _ in range(dice.randint(1, 3))]
    shape = [dice.randint(1, 3), *shape] if dice.random() < 0.7 else shape
    dim, activation = dice.randrange(len(shape)), dice.activation()
    arguments = dice.tensor(*shape, scale=2), dice.tensor(shape[dim], chance=0.8), dim
    steady = away_from_kinks(oracle.bias_act(*arguments).detach(), **activation)
    compare(fusedconv.bias_act, oracle.bias_act, arguments, activation, steady)


def upfirdn2d(dice):
    shape = dice.choice([(4, 4), (4, 4), (12,), (24,), dice.pair(1, 12), (dice.randint(1, 24),)])
    up, down = dice.choice(
        [(1, 1), (2, 1), (1, 2), (4, 1), (1, 4), (dice.pair(1, 3), dice.pair(1, 3))]
    )
    size = [max(shape) + dice.randint(4, 70) for _ in range(2)]
    x = dice.tensor(dice.randint(1, 3), dice.choice([1, 3, 4, 5, 8]), *size)
    f = noise(*shape, device=dice.device, scale=shape[0] ** (-len(shape) / 2))
    arguments = x, f, up, down, [dice.randint(-2, 9) for _ in range(4)], dice.random() < 0.5
    compare(fusedconv.upfirdn2d, oracle.upfirdn2d, arguments, {})


def filtered_lrelu(dice):
    up, down = dice.choice([(2, 2), (4, 2), (dice.choice([1, 2, 4]), dice.choice([1, 2, 4]))])
    fu = quarters(*dice.choice([(6 * up,)] * 3 + [dice.pair(1, 9)]), device=dice.device)
    fd = quarters(*dice.choice([(6 * down,), (12, 12), dice.pair(1, 9)]), device=dice.device) / 8
    least = (max(fu.shape) + max(fd.shape) + 8) // up + 1
    size = [least + dice.randint(0, 130 // up) for _ in range(2)]
    x = dice.tensor(dice.randint(1, 2), dice.choice([1, 3, 8, 9]), *size, draw=quarters)
    b = dice.tensor(x.shape[1], chance=0.8, draw=quarters)
    arguments = x, fu, fd, b, up, down, [dice.randint(-4, 14) for _ in range(4)]
    options = {
        "gain": 1.5,
        "slope": 0.25,
        "clamp": dice.choice([None, 4.1]),
        "flip_filter": dice.random() < 0.5,
    }
    compare(stylegan3.filtered_lrelu, oracle.filtered_lrelu, arguments, options)


def model(dice):
    """In float64, since a network's kinks cannot be stepped round."""
    dice.dtype = DOUBLE
    layers = Block(), nn.MaxPool2d(dice.randint(2, 4), dice.randint(1, 2), 1), Block()
    plain = with_random_norms(nn.Sequential(*layers)).to(dice.device, DOUBLE)
    plain.train(dice.random() < 0.5)
    ours = (
        fusedconv.fuse(copy.deepcopy(plain))
        if plain.training or dice.random() < 0.5
        else fusedconv.freeze(plain)
    )
    x = dice.tensor(dice.randint(2, 4), 8, dice.randint(4, 20), dice.randint(4, 20))
    compare(ours, plain, [x], {})


def solve(seed, device):
    dice = Dice(seed, device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        problems = convolution, bias_act, upfirdn2d, filtered_lrelu, model
        dice.choices(problems, [8, 5, 5, 2, 1])[0](dice)


def failure_of(seed, device):
    try:
        solve(seed, device)
    except Exception:
        return f"seed {seed}:\n{traceback.format_exc()}"
    finally:
        torch.cuda.empty_cache()  # A reference can take gigabytes, and other workers need them too.
    return None


def churn(device, sizes, threads=8):
    """Threads with streams of their own share one frozen model and meet ever new sizes.

    Returns the host's and the GPU's bytes in use after each third of them.
    """
    dtype = HALF if device == "cuda" else DOUBLE
    plain = with_random_norms(
        nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU())
    )
    frozen, exact = fusedconv.freeze(plain.to(device, dtype)), plain.double().eval()
    image = noise(1, 64, 100, 100, device=device, dtype=dtype)
    f, bias = fusedconv.setup_filter([1, 3, 3, 1], device), noise(64, device=device)
    streams = [torch.cuda.Stream() if device == "cuda" else None for _ in range(threads)]
    if device == "cuda":
        torch.cuda.synchronize()

    def work(thread, indices):
        with torch.cuda.stream(streams[thread]), torch.no_grad():
            for index in indices[thread::threads]:
                x = image[:, :, : 40 + index % 59, : 40 + index // 59].contiguous(
                    memory_format=NHWC
                )
                y = frozen(x)
                z = fusedconv.upfirdn2d(fusedconv.bias_act(y, bias, act="lrelu"), f, 2)
                if index % 13 == 0:
                    assert_close(y, exact(x.double()), slack=2)
                    assert_close(
                        z, oracle.upfirdn2d(oracle.bias_act(y, bias, act="leaky_relu"), f, 2)
                    )

    used = []
    with ThreadPoolExecutor(threads) as pool:
        for third in range(3):
            indices = range(third * sizes // 3, (third + 1) * sizes // 3)
            list(pool.map(functools.partial(work, indices=indices), range(threads)))
            gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
            used.append((psutil.Process().memory_info().rss, gpu))
    return used


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 8), help="processes")
    parser.add_argument("--sizes", type=int, default=3300, help="for the threads; 0 for none")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    seeds = range(arguments.first, arguments.first + arguments.count)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, spawn, torch.set_num_threads, (1,)) as pool:
        levels = pool.submit(churn, device, arguments.sizes) if arguments.sizes else None
        results = pool.map(functools.partial(failure_of, device=device), seeds, chunksize=10)
        failures = []
        for failure in filter(None, results):
            failures.append(failure)
            print(failure, flush=True)
        print(f"{len(seeds)} problems on {device}, {len(failures)} failed", flush=True)
        if levels:
            used = levels.result()
            print("MiB on the host and the GPU:", *(f"{a >> 20} and {b >> 20};" for a, b in used))
            # The caches are full after the first third.
            if any(later - earlier > 32 * 2**20 for earlier, later in zip(*used[1:], strict=True)):
                sys.exit("memory does not level off")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
