"""Check and time the operations and models beside PyTorch's own ways, on this GPU."""

import argparse
import json
from pathlib import Path

import torch

from fusedconv.cli import info
from fusedconv.cli.bench import (
    charts,
    convolutions,
    losses,
    models,
    networks,
    overheads,
    own_model,
    pointwise,
    startup,
    stylegan,
    stylegan3,
    sweep,
    training,
)
from fusedconv.cli.bench.harness import FAILURE, Bench, Row, format_table, require_gpu
from fusedconv.cli.errors import CommandError, require

SUITES = {
    "layers": convolutions.layers,
    "awkward": convolutions.awkward,
    "depthwise": convolutions.depthwise,
    "models": models.models,
    "networks": networks.networks,
    "stages": models.stages,
    "pointwise": pointwise.pointwise,
    "backward": training.backward,
    "training": training.training,
    "training_networks": training.training_networks,
    "losses": losses.losses,
    "startup": startup.startup,
    "host": overheads.host,
    "bias_act": stylegan.bias_act,
    "upfirdn2d": stylegan.upfirdn2d,
    "filtered_lrelu": stylegan3.filtered,
    "sweep": sweep.sweep,
}
_DEFAULT_SUITES = [name for name in SUITES if name != "sweep"]  # It tunes 120 networks.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suites = f"default: {' '.join(_DEFAULT_SUITES)}; only if named: sweep"
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=suites)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--charts", type=Path, metavar="FOLDER", help="draw charts into it")
    parser.add_argument("--only", default="", metavar="REGEX", help="only cases whose name matches")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    own_model.add_arguments(parser.add_argument_group("one network, in place of the suites"))


def run(arguments: argparse.Namespace) -> None:
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        raise CommandError(f"unknown suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if arguments.json and not arguments.json.resolve().parent.is_dir():
        raise CommandError(f"there is no folder for {arguments.json}")
    own_model.check_arguments(arguments)
    if arguments.model is not None:
        own_model.run(arguments)
        return
    if arguments.charts and not arguments.charts.is_dir():
        raise CommandError(f"{arguments.charts} is not a folder")
    if arguments.charts:
        require("matplotlib")
    require_gpu()
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    bench = Bench(arguments.only, with_compile=not arguments.no_compile)
    ceilings = {"TB/s": bench.bytes_per_second / 1e12, "TFLOP/s": bench.flops_per_second / 1e12}
    print(
        torch.cuda.get_device_name(),
        *(f"{value:.2f} {unit}" for unit, value in ceilings.items()),
        sep=", ",
    )
    suites: dict[str, list[Row]] = {}
    results = {"environment": info.describe(), "ceilings": ceilings, "suites": suites}

    def save() -> None:
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))

    for name in arguments.suites or _DEFAULT_SUITES:
        suites[name] = []
        save()
        for row in SUITES[name](bench):
            suites[name].append(row)
            save()  # A run that is cut short keeps what it has.
        print(f"\n{name}: {SUITES[name].__doc__}\n{format_table(suites[name])}", flush=True)
    if arguments.charts:
        charts.draw(suites, torch.cuda.get_device_name(), arguments.charts)
    if failed := [row for rows in suites.values() for row in rows if FAILURE in row]:
        raise CommandError("\n".join(f"{row['case']}: {row[FAILURE]}" for row in failed))
