"""A short run of the random modules. `python -m tests.random_modules` is the long one."""

import collections

import pytest
import torch

from fusedconv import freeze
from tests import random_modules


def test_random_modules_agree_with_the_plain_model_and_most_are_one_plan(device):
    count, totals = 40 if device == "cpu" else 8, collections.Counter()
    for seed in range(count):
        counts, failure = random_modules.check(seed, device)
        if failure:
            pytest.fail(failure, pytrace=False)
        totals.update(counts)
    assert totals["one_plan"] > 0.5 * count, totals
    assert totals["fused"] >= 0.5 * totals["convolutions"], totals
    assert totals["gradients"] > 2 * count, totals
    assert totals["raised"] <= 0.15 * count, totals


def reusing_its_first_outputs():
    outputs = {}
    return lambda y: outputs.setdefault(y.shape, y).copy_(y)


@pytest.mark.parametrize(
    "make_fault",
    [
        lambda: lambda y: y * (1 + 1e-7),
        lambda: lambda y: y.float(),
        lambda: lambda y: y.mT.contiguous().mT,
        reusing_its_first_outputs,
    ],
    ids=["values", "dtype", "strides", "overwritten"],
)
def test_a_planted_fault_is_found_and_printed_with_the_source(monkeypatch, make_fault):
    def faulty(*args, **options):
        frozen, fault = freeze(*args, **options), make_fault()
        frozen.register_forward_hook(lambda m, x, y: fault(y) if torch.is_tensor(y) else None)
        return frozen

    monkeypatch.setattr(random_modules, "freeze", faulty)
    failure = next(filter(None, (random_modules.check(seed)[1] for seed in range(20))))
    assert "class Model" in failure and "AssertionError" in failure
