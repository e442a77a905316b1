import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from fusedconv.cli.bench import harness
from fusedconv.cli.errors import CommandError
from fusedconv.cli.main import main
from fusedconv.cli.photos import read_photo
from tests.helpers import run_python


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The arguments for a ResNet-18 that sees a goldfish everywhere."""
    network, path = (
        timm.create_model("resnet18"),
        tmp_path_factory.mktemp("weights") / "w.safetensors",
    )
    network.fc.bias.data[1] = 20
    safetensors.torch.save_file(network.state_dict(), path)
    return ["--model", "resnet18", "--weights", str(path)]


def test_info(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert torch.__version__ in printed and "fusedconv-tests-" in printed
    assert ("cuDNN graphs" if torch.cuda.is_available() else "plain PyTorch, because") in printed


@pytest.mark.parametrize(
    "value, strict", [("false", "no"), ("Off", "no"), ("", "no"), ("true", "yes")]
)
def test_info_says_whether_it_is_strict_and_that_the_cache_cannot_be_written(
    capsys, monkeypatch, value, strict
):
    monkeypatch.setenv("FUSEDCONV_STRICT", value)
    monkeypatch.setenv("FUSEDCONV_CACHE_DIR", f"{__file__}/cache")
    assert main(["info"]) == 0
    *_, mode, tuning, kernels = capsys.readouterr().out.splitlines()
    assert mode.split() == ["strict", strict]
    assert "cannot be written" in tuning and "cannot be written" in kernels


def test_truncated_weights_are_told_from_those_of_another_model(model, tmp_path, capsys):
    (cut := tmp_path / "cut.safetensors").write_bytes(Path(model[-1]).read_bytes()[:100_000])
    assert main(["demo", *model[:-1], str(cut)]) == 1
    assert "cut.safetensors is damaged" in capsys.readouterr().err
    assert main(["demo", "--model", "resnet10t", *model[2:]]) == 1
    assert "--model must name" in capsys.readouterr().err


@pytest.mark.parametrize("dtype, cause", [(np.float32, "floats"), (np.int32, "32-bit integers")])
def test_a_tiff_without_a_known_white_is_refused(tmp_path, dtype, cause):
    Image.fromarray(np.ones((4, 4), dtype)).save(tmp_path / "depth.tiff")
    with pytest.raises(CommandError, match=cause):
        read_photo(tmp_path / "depth.tiff")


@pytest.mark.parametrize("count", [0, 2])
def test_the_demo(model, tmp_path, capsys, count):
    Image.new("LA", (50, 300)).save(tmp_path / "photo.png")
    assert main(["demo", *model, "--explain", *[str(tmp_path / "photo.png")] * count]) == 0
    printed, progress = capsys.readouterr()
    assert printed.count("100.0%  goldfish") == max(count, 1)
    assert f"unfused model: {max(count, 1)} of" in printed and "20 of 20 convolutions" in printed
    assert "tuning" in progress if torch.cuda.is_available() else "Ran on the CPU" in printed


def test_photos_are_read_as_a_viewer_shows_them(tmp_path):
    def stored(image, name="photo.png", **options):
        image.save(tmp_path / name, **options)
        return read_photo(tmp_path / name)

    assert stored(Image.new("L", (2, 2), 70)).getpixel((0, 0)) == (70, 70, 70)
    assert stored(Image.fromarray(np.full((2, 2), 2**15, np.uint16))).getpixel((0, 0)) == (
        128,
        128,
        128,
    )
    assert stored(Image.new("RGBA", (2, 2), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)
    assert stored(Image.new("CMYK", (8, 8), (0, 0, 0, 0)), "photo.jpg").getpixel((0, 0)) == (
        255,
        255,
        255,
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    assert stored(Image.new("RGB", (30, 10)), "photo.jpg", exif=exif).size == (10, 30)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["demo", "missing.jpg"], "cannot read missing.jpg"),
        (["demo", __file__], "as an image"),
        (["demo", "--weights", "missing.pth"], "no weights file"),
        (["demo", "--model", "resnet18", "--weights", __file__], "holds no weights"),
        (["demo", "--model", "resnet19"], "cannot load the timm model resnet19"),
        (["bench", "everything"], "unknown suite 'everything'; choose from layers"),
        (["bench", "--json", "missing/figures.json"], "no folder"),
    ],
)
def test_mistakes_get_one_line(capsys, arguments, message):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("error", [0.1, float("nan")])
def test_the_benchmark_refuses_to_time_a_wrong_result(error):
    with pytest.raises(CommandError, match="a peer is wrong"):
        harness.check("case", {"fusedconv": 1e-4, "a peer": error}, 1e-3)


def test_a_compiled_peer_computes_in_the_dtype_of_each_case():
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast("cpu", dtype), torch.no_grad():
            peer = harness.compiled(torch.nn.Sequential(torch.nn.Linear(4, 4)))
            assert peer(torch.randn(2, 4)).dtype == dtype


@pytest.mark.gpu
def test_the_benchmark_prints_a_table_and_writes_json(tmp_path):
    arguments = [
        "bench",
        "layers",
        "--only",
        "3x3 at 14",
        "--no-compile",
        "--json",
        str(tmp_path / "out.json"),
    ]
    printed = run_python(f"from fusedconv.cli.main import main; assert main({arguments}) == 0")
    (row,) = json.loads((tmp_path / "out.json").read_text())["suites"]["layers"]
    assert row["case"] in printed
    assert {"floor", "fusedconv", "eager", "ATen by hand"} <= row.keys()
