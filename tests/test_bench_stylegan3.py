"""The filtered_lrelu suite, on a CPU with made-up times."""

from types import SimpleNamespace

import pytest
import torch

from fusedconv.cli.bench import harness, stylegan3
from fusedconv.cli.bench.harness import FAILURE, OURS
from fusedconv.compat.stylegan.filtered_lrelu import filtered_lrelu

BENCH = SimpleNamespace(floor=float, wants=lambda case: "forward, StyleGAN3-R" in case)


@pytest.mark.parametrize("generator", ["T", "R"])
def test_each_layers_padding_gives_it_its_size(generator):
    layers = list(stylegan3.layers_of(generator))
    for layer in layers:
        x, fu, fd = (torch.empty(s, device="meta") for s in (layer.shape, 6 * layer.up, 12))
        assert filtered_lrelu(x, fu, fd, None, layer.up, 2, layer.padding).shape[3] == layer.out
    assert len(layers) == 14 and min(layers[10].padding) < 0


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("factor", [1, 1.1])
def test_a_row_fails_if_the_result_is_wrong(monkeypatch, backward, factor):
    monkeypatch.setattr(harness, "loop_times", lambda calls: {OURS: 1.0, "composition": 3.0})
    monkeypatch.setattr(harness, "peak_bytes", lambda call: 0)
    monkeypatch.setattr(stylegan3, "filtered_lrelu", lambda *given: factor * filtered_lrelu(*given))
    row = stylegan3.measure(BENCH, stylegan3.Layer((2, 9, 20, 20), 20, 2, True), backward, "cpu")
    assert row["lead"] == 3 and (FAILURE in row) == (factor != 1)


def test_a_generators_layers_are_summed(monkeypatch):
    monkeypatch.setattr(stylegan3, "measure", lambda *_: {"floor": 1, OURS: 2, "composition": 6})
    *rows, total = stylegan3.filtered(BENCH)
    assert len(rows) == 14 and total["case"] == "forward, StyleGAN3-R, all layers"
    assert (total["floor"], total[OURS], total["lead"]) == (14, 28, 3)
