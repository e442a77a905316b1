"""Draws the figures of a run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fusedconv.cli.bench.harness import OURS, Row
from fusedconv.cli.errors import require

_FROM_PYTHON = f"{OURS} from Python"
_COLOURS = {
    _FROM_PYTHON: "#ffa94d",
    OURS: "#d9480f",
    "ATen by hand": "#1864ab",
    "compile": "#74c0fc",
    "eager": "#adb5bd",
}
_LABELS = {"compile": "torch.compile"}
_REPLAY, _PYTHON = ": graph replay, us", ": from Python, us"


def _figure(columns: int, size: tuple[float, float]) -> tuple[Any, Any]:
    figure = require("matplotlib.figure").Figure(size, layout="constrained")
    axes = figure.subplots(1, columns, sharey=True, squeeze=False)[0]
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _save(figure: Any, path: Path) -> None:
    with require("matplotlib").rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _draw_models(rows: Sequence[Row], gpu: str, path: Path) -> None:
    ours = {row["case"]: row[OURS] for row in rows}
    rows = [
        {**row, _FROM_PYTHON: ours[row["case"].replace(_REPLAY, _PYTHON)]}
        for row in rows
        if row["case"].endswith(_REPLAY)
    ]
    names = [name for name in _COLOURS if name in rows[0]]
    figure, (axes,) = _figure(1, (8, 1 + 0.9 * len(rows)))
    for place, name in enumerate(names):
        bars = axes.barh(
            [i + 0.17 * place for i in range(len(rows))],
            [row["eager"] / row[name] for row in rows],
            0.16,
            color=_COLOURS[name],
            label=_LABELS.get(name, name),
        )
        axes.bar_label(bars, [f"{row[name] / 1000:.2f} ms" for row in rows], padding=3, size=8)
    middles = [i + 0.085 * (len(names) - 1) for i in range(len(rows))]
    axes.set_yticks(middles, [row["case"].removesuffix(_REPLAY) for row in rows])
    label = f"speed as a multiple of eager PyTorch's, by graph replay unless marked\n{gpu}"
    axes.set(xlabel=label, xmargin=0.12, ymargin=0.02)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    _save(figure, path)


def _leads(suites: Mapping[str, Sequence[Row]]) -> dict[str, float]:
    """For each network, the time of torch.compile's replay over ours from Python."""
    models = {row["case"]: row for row in suites.get("models", ())}
    leads = {
        case.removesuffix(_REPLAY): row["compile"] / models[case.replace(_REPLAY, _PYTHON)][OURS]
        for case, row in models.items()
        if case.endswith(_REPLAY) and "compile" in row
    }
    return leads | {row["case"]: row["lead"] for row in suites.get("networks", ()) if "lead" in row}


def _draw_leads(leads: Mapping[str, float], gpu: str, path: Path) -> None:
    figure, (axes,) = _figure(1, (8, 1 + 0.3 * len(leads)))
    names = sorted(leads, key=leads.__getitem__)
    colours = [_COLOURS[OURS if leads[name] >= 1 else "eager"] for name in names]
    axes.bar_label(axes.barh(names, [leads[name] for name in names], color=colours), fmt="%.2f")
    axes.axvline(1, color="black", lw=0.8)
    label = f"speed from Python, as a multiple of torch.compile's by graph replay\n{gpu}"
    axes.set(xlabel=label, xmargin=0.08, ymargin=0.02)
    _save(figure, path)


def _draw_losses(rows: Sequence[Row], path: Path) -> None:
    dtypes = list(dict.fromkeys(row["case"].split()[0] for row in rows))
    figure, panels = _figure(len(dtypes), (9, 3.4))
    styles = {"fp32": "black", "unfused": _COLOURS["ATen by hand"], "fused": _COLOURS[OURS]}
    for dtype, axes in zip(dtypes, panels, strict=True):
        seeds = [row["curves"] for row in rows if row["case"].startswith(dtype)]
        for name, colour in styles.items():
            steps = list(zip(*(curves[name] for curves in seeds), strict=True))
            lowest, highest = ([pick(step) for step in steps] for pick in (min, max))
            axes.fill_between(range(len(steps)), lowest, highest, color=colour, alpha=0.12, lw=0)
            axes.plot([sum(step) / len(step) for step in steps], color=colour, lw=0.9, label=name)
        axes.set(title=dtype, xlabel="step")
    panels[0].set_ylabel("loss: the seeds' mean and range")
    panels[0].legend(frameon=False)
    _save(figure, path)


def draw(suites: Mapping[str, Sequence[Row]], gpu: str, folder: Path) -> None:
    if suites.get("models"):
        _draw_models(suites["models"], gpu, folder / "inference.svg")
    if suites.get("networks") and (leads := _leads(suites)):
        _draw_leads(leads, gpu, folder / "networks.svg")
    if suites.get("losses"):
        _draw_losses(suites["losses"], folder / "losses.svg")
