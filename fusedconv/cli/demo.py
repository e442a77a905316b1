"""Classify photos with a pretrained model, fused and unfused, and compare the two."""

import argparse
import collections
import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusedconv.cli.errors import CommandError, briefly, require
from fusedconv.cli.photos import read_photo, sample_photo
from fusedconv.cli.progress import showing_progress
from fusedconv.runtime.explain import explain
from fusedconv.runtime.models import freeze

_TOP = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="*", type=Path, metavar="IMAGE", help="default: a cat")
    parser.add_argument(
        "--model",
        default="resnet50.a1_in1k",
        help="a timm model, by its name or as a Hugging Face repository (default: %(default)s)",
    )
    parser.add_argument(
        "--weights",
        type=Path,
        help="a .safetensors or .pth file for that model; skips the download",
    )
    parser.add_argument("--explain", action="store_true", help="list every layer and its kernel")


def _check_readable(weights: Path) -> None:
    try:
        require("timm.models").load_state_dict(str(weights))
    except Exception as error:  # Each file format has its own.
        raise CommandError(f"{weights} is damaged or holds no weights: {briefly(error)}") from None


def _load_model(name: str, weights: Path | None) -> nn.Module:
    timm = require("timm")
    name = name.removeprefix("timm/")
    source = f"hf-hub:{name}" if "/" in name and ":" not in name else name
    if weights is not None and not weights.is_file():
        raise CommandError(f"there is no weights file {weights}")
    print(f"Loading {name} from {weights or 'the Hugging Face hub'}", file=sys.stderr)
    try:
        return timm.create_model(source, pretrained=weights is None, checkpoint_path=weights).eval()
    except Exception as error:  # timm, the hub and the file formats each have their own.
        if weights is not None:
            _check_readable(weights)
        hint = (
            "--model must name what they belong to" if weights else "offline, pass --weights FILE"
        )
        raise CommandError(
            f"cannot load the timm model {name} ({hint}): {briefly(error)}"
        ) from None


def _labeller(model: nn.Module) -> Callable[[int], str]:
    data = require("timm.data")
    names = getattr(model, "pretrained_cfg", {}).get("label_names")
    if names:
        return lambda index: names[index]
    subset = data.infer_imagenet_subset(model)
    return data.ImageNetInfo(subset).index_to_description if subset else "class {}".format


def _milliseconds(model: Callable[[Tensor], Any], batch: Tensor) -> float:
    times = []
    for _ in range(30 if batch.is_cuda else 3):
        start = time.perf_counter()
        model(batch).cpu()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    photos = [(str(path), read_photo(path)) for path in arguments.images]
    photos = photos or [("scikit-image's photo of a cat", sample_photo())]
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    model = _load_model(arguments.model, arguments.weights).to(device)
    data = require("timm.data")
    transform = data.create_transform(**data.resolve_model_data_config(model))
    batch = torch.stack([transform(photo) for _, photo in photos]).to(device)

    def unfused(x: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.float16) if on_gpu else contextlib.nullcontext():
            return model(x)

    frozen = freeze(model, torch.float16 if on_gpu else None)
    with showing_progress():
        ours, theirs = frozen(batch).float().softmax(1), unfused(batch).float().softmax(1)

    label = _labeller(model)
    for (name, _), probabilities in zip(photos, ours, strict=True):
        print(f"\n{name}")
        for probability, index in zip(
            *probabilities.topk(min(_TOP, len(probabilities))), strict=True
        ):
            print(f"  {probability:6.1%}  {label(int(index))}")

    agreeing = int((ours.argmax(1) == theirs.argmax(1)).sum())
    print(
        f"\nSame top label as the unfused model: {agreeing} of {len(photos)}. "
        f"Probabilities differ by at most {(ours - theirs).abs().max():.1e}."
    )
    where = f"{torch.cuda.get_device_name()}, float16" if on_gpu else "the CPU, as no GPU was found"
    print(f"Ran on {where}.")
    fused_time, unfused_time = _milliseconds(frozen, batch), _milliseconds(unfused, batch)
    print(f"A call takes {fused_time:.2f} ms fused and {unfused_time:.2f} ms unfused.")
    report = explain(frozen)
    print(f"{report.fused} of {report.total} convolutions are fused. Routes:")
    for kernel, count in collections.Counter(layer.kernel for layer in report.layers).most_common():
        print(f"  {count:3} x {kernel or 'the layer itself'}")
    if arguments.explain:
        print(f"\n{report}")
