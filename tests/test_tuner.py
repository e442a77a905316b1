"""The tuner and its disk cache, with made-up candidates and a made-up clock."""

import json
import math
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from fusedconv.backends.cuda.cache_folder import default_folder
from fusedconv.backends.cuda.choice import FUSED, SPLIT, TORCH, Choice, Verdict
from fusedconv.backends.cuda.tuning.disk_cache import DiskCache
from fusedconv.backends.cuda.tuning.trial import agree
from fusedconv.backends.cuda.tuning.tuner import Tuner

PLAIN, BARE = Choice(TORCH), Choice(SPLIT, engine=1)
FIRST, BEST = Choice(FUSED, engine=2), Choice(FUSED, engine=3, knobs=((1, 2), (4, 5)))
COMPILED, CRAWLING = Choice(FUSED, engine=4, compiled=True), Choice(FUSED, engine=5)
TIMES = {PLAIN: 100, FIRST: 60, CRAWLING: 50_000, BARE: 80, BEST: 50}
VERDICT = Verdict(BEST, 50.0, BEST)


class FakeSearch:
    avoids_torch = False

    def __init__(self, size=1000, times=TIMES, wrong=(), unbuildable=(), family="layer"):
        self.family, self.key, self.size = family, f"{family} {size}", size
        self.times, self.wrong, self.unbuildable = times, wrong, unbuildable
        self.runs, self.checks, self.trial = [], [], self

    def guesses(self):
        return FIRST, BARE, PLAIN

    def candidates(self):
        return self.times

    def build(self, choice):
        return None if choice in self.unbuildable else choice

    def first_run(self, runner):
        return self.time(runner, 0)

    def time(self, runner, estimate):
        self.runs.append(runner)
        return self.times[runner]

    def is_correct(self, runner):
        self.checks.append(runner)
        return runner not in self.wrong


@pytest.fixture
def tuner(tmp_path):
    return Tuner(DiskCache(tmp_path))


def tune(tuner, search, **changes):
    return tuner.select(search, **{"tune": True, "may_sync": True} | changes)[1:3]


@pytest.mark.parametrize(
    "avoids_torch, bare, winner", [(False, 110, PLAIN), (True, 110, BARE), (True, 120, PLAIN)]
)
def test_pytorchs_convolution_must_be_far_ahead_where_it_would_hold_much_memory(
    tuner, avoids_torch, bare, winner
):
    search = FakeSearch(times={PLAIN: 100, BARE: bare})
    search.avoids_torch = avoids_torch
    assert tune(tuner, search) == (winner, "tuned")


def test_the_fastest_wins_and_a_crawler_runs_once(tuner):
    search = FakeSearch()
    assert tuner.select(search, tune=True, may_sync=True) == (BEST, BEST, "tuned", 50)
    assert search.runs.count(CRAWLING) == 1


@pytest.mark.parametrize(
    "faults, winner",
    [
        ({"wrong": [BEST]}, FIRST),
        ({"unbuildable": [BEST, FIRST]}, BARE),
        ({"wrong": [BEST, FIRST, BARE]}, PLAIN),
        ({"times": TIMES | {BEST: math.inf}}, FIRST),
        ({"times": TIMES | {BARE: 49.9}}, BEST),
        ({"times": TIMES | {BARE: 45}}, BARE),
    ],
)
def test_who_wins_otherwise(tuner, faults, winner):
    assert tune(tuner, FakeSearch(**faults)) == (winner, "tuned")


@pytest.mark.parametrize("new_process", [False, True])
def test_a_verdict_is_remembered(tuner, tmp_path, new_process):
    tune(tuner, FakeSearch())
    search = FakeSearch()
    assert tune(Tuner(DiskCache(tmp_path)) if new_process else tuner, search) == (BEST, "cached")
    assert not search.runs


def test_a_remembered_choice_that_no_longer_builds_is_tuned_again(tuner):
    tune(tuner, FakeSearch())
    assert tune(tuner, FakeSearch(unbuildable=[BEST])) == (FIRST, "tuned")


def test_after_four_sizes_a_new_one_borrows_from_the_nearest(tuner):
    for size in (1000, 2000, 3000):
        assert tune(tuner, FakeSearch(size)) == (BEST, "tuned")
    assert tune(tuner, FakeSearch(8000, TIMES | {BARE: 10})) == (BARE, "tuned")
    assert tune(tuner, FakeSearch(2500)) == (BEST, "borrowed")
    assert tune(tuner, FakeSearch(7000)) == (BARE, "borrowed")
    assert tune(tuner, FakeSearch(100_000)) == (BEST, "tuned")
    assert tune(tuner, FakeSearch(2500, family="another")) == (BEST, "tuned")


def test_a_borrowed_choice_needs_no_compiling(tuner):
    for size in range(1000, 1004):
        assert tune(tuner, FakeSearch(size, TIMES | {COMPILED: 20})) == (COMPILED, "tuned")
    assert tune(tuner, FakeSearch(1100)) == (BEST, "borrowed")


def test_without_tuning_a_fused_guess_is_checked_once_and_never_timed(tuner):
    searches = [FakeSearch(size) for size in (1000, 2000)]
    assert [tune(tuner, search, tune=False) for search in searches] == [(FIRST, "guessed")] * 2
    assert [(search.runs, search.checks) for search in searches] == [([], [FIRST]), ([], [])]
    assert tune(tuner, FakeSearch(wrong=[FIRST], family="another"), tune=False) == (BARE, "guessed")


def test_during_capture_nothing_is_timed_or_checked(tuner):
    search = FakeSearch()
    assert tune(tuner, search, may_sync=False) == (BARE, "guessed")
    assert not search.runs and not search.checks


def test_memory_is_bounded():
    tuner = Tuner(DiskCache(None), capacity=3)
    for family in "abcd":
        tune(tuner, FakeSearch(family=family))
    assert [tune(tuner, FakeSearch(family=family))[1] for family in "da"] == ["cached", "tuned"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[]",
        lambda text: "\udcff",
        lambda text: text.replace("[4, 5]", "[4, 6]"),
        lambda text: json.dumps(json.loads(text) | {"verdict": None}),
    ],
)
def test_a_damaged_entry_is_ignored_and_replaced(tmp_path, damage):
    cache = DiskCache(tmp_path)
    cache.store("key", VERDICT)
    (path,) = tmp_path.glob("*/*")
    path.write_text(damage(path.read_text()), errors="surrogateescape")
    assert cache.load("key") is None
    cache.store("key", VERDICT)
    assert cache.load("key") == VERDICT


def test_an_entry_of_other_versions_is_not_found_even_under_our_name(tmp_path):
    cache = DiskCache(tmp_path)
    cache.store("cuDNN 91900", VERDICT)
    (ours,) = tmp_path.glob("*/*")
    ours.unlink()
    cache.store("cuDNN 90100", VERDICT)
    assert cache.load("cuDNN 91900") is None
    next(tmp_path.glob("*/*")).rename(ours)
    assert cache.load("cuDNN 91900") is None


def test_format_one_stays_readable(tmp_path):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1" / "2c70e12b7a0646f92279f427c7b38e73.json").write_text(
        '{"key": "key", "verdict": [["fused", false, 3, [[1, 2], [4, 5]], false, false, 0], '
        '50.0, ["fused", false, 3, [[1, 2], [4, 5]], false, false, 0]], '
        '"checksum": "29fbc35f9c140b8d7348754d6743b74a"}'
    )
    assert DiskCache(tmp_path).load("key") == VERDICT


def test_a_folder_that_cannot_be_written_costs_only_the_cache(tmp_path):
    (tmp_path / "file").touch()
    assert tune(Tuner(DiskCache(tmp_path / "file" / "cache")), FakeSearch()) == (BEST, "tuned")


def test_eight_writers_never_show_a_reader_half_an_entry(tmp_path):
    def write_and_read(_):
        cache = DiskCache(tmp_path)
        return {(cache.store("key", VERDICT), cache.load("key")) for _ in range(50)}

    with ThreadPoolExecutor(8) as pool:
        assert set().union(*pool.map(write_and_read, range(8))) == {(None, VERDICT)}
    assert len(list(tmp_path.glob("*/*"))) == 1


def test_the_folder_is_private_and_bounded_and_loses_a_killed_writers_file(tmp_path):
    cache = DiskCache(tmp_path, capacity=8)
    cache.store("first", VERDICT)
    leftover = tmp_path / "v1" / "killed.tmp"
    leftover.write_text("{")
    os.utime(leftover, (0, 0))
    for number in range(20):
        cache.store(str(number), VERDICT)
    assert len(list(tmp_path.glob("*/*"))) <= 8
    assert not leftover.exists()
    assert stat.S_IMODE((tmp_path / "v1").stat().st_mode) == 0o700


def test_where_the_cache_is(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDCONV_CACHE_DIR", "")
    assert default_folder() is None
    monkeypatch.delenv("FUSEDCONV_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert default_folder() == tmp_path / "fusedconv"


def losing(value):
    return lambda y: y.masked_fill(y.isnan() if math.isnan(value) else y == value, 0)


def spreading(y):
    """As an engine that pads its window with zero weights."""
    return y.masked_fill(~y.isfinite().roll(1, 3), math.nan)


ENGINES = {
    "exact": lambda y: y,
    "rounding": lambda y: y.half().float(),
    "spreading": spreading,
    "losing -inf": losing(-math.inf),
    "losing inf": losing(math.inf),
    "losing nan": losing(math.nan),
    "inexact": lambda y: y * 1.01,
}
EPILOGUES = {
    "linear": lambda z: z,
    "relu": torch.relu,
    "pooled": lambda z: F.max_pool2d(z.relu(), 3, 2, 1),
    "tanh": torch.tanh,
}


def trial_rows(engine, epilogue, stride=2):
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(1, 3, 24, 24),
        torch.randn(64, 3, 7, 7) / 12,
        torch.randn(64, 1, 1),
    )
    rows = []
    for value in (math.nan, math.inf, 2400, 1):
        x[0, 0, 7, 7] = value
        y = F.conv2d(x.double(), weight.double(), None, stride).float()
        rows.append(EPILOGUES[epilogue](ENGINES[engine](y) + bias).flatten())
    return torch.stack(rows)


def is_trusted(ours, pytorchs, epilogue, stride=2):
    rows = (trial_rows(engine, epilogue, stride) for engine in (ours, pytorchs))
    return agree(*rows, 2**-9, saturates=epilogue == "tanh")


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("pytorchs", ["exact", "rounding", "losing -inf", "losing nan"])
def test_a_right_candidate_is_trusted_whatever_pytorchs_engine_loses(epilogue, pytorchs):
    assert is_trusted("exact", pytorchs, epilogue)
    assert is_trusted("rounding", pytorchs, epilogue)


@pytest.mark.parametrize("epilogue", ["linear", "relu", "pooled"])
@pytest.mark.parametrize("fault", ["losing -inf", "losing inf", "losing nan", "inexact"])
def test_a_faulty_candidate_is_rejected(epilogue, fault):
    assert not is_trusted(fault, "exact", epilogue)
    assert fault == "inexact" or not is_trusted(fault, fault, epilogue)


@pytest.mark.parametrize("epilogue", ["linear", "relu"])
def test_spreading_is_no_disagreement(epilogue):
    assert is_trusted("exact", "spreading", epilogue)


def test_a_pixel_that_no_window_reads_need_not_give_a_nan():
    assert is_trusted("exact", "exact", "relu", stride=9)
