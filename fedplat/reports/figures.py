"""The report's figures, each as the text of an SVG image."""

from __future__ import annotations

import functools
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, FormatStrFormatter, MaxNLocator, NullFormatter, PercentFormatter

from fedplat.core.records import Outcome
from fedplat.reports.digest import DeviceDigest, Task
from fedplat.reports.run import Run
from fedplat.reports.tables import is_real

P = ParamSpec("P")

_WIDTH = 11.0
_TIMELINE_ROWS = 40
_COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#d55e00",
    "#56b4e9",
    "#6a3d9a",
    "#8c6d31",
    "#444444",
    "#c9c92c",
)
_PHASES = {"download": "#56b4e9", "probe": "#6a3d9a", "compute": "#0072b2", "upload": "#009e73"}
_SECOND = "second exchange"
_ENDINGS = {
    _SECOND: "#cc79a7",
    "waiting": "#e3e3e3",
    "late, abandoned": "#e69f00",
    "dropped out": "#d55e00",
    "refused": "#000000",
}
_ENDING_NAMES = {Outcome.LATE: "late, abandoned", Outcome.REFUSED: "refused"}
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedplat",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def _svg(draw: Callable[P, Figure]) -> Callable[P, str]:
    @functools.wraps(draw)
    def drawn(*args: P.args, **kwargs: P.kwargs) -> str:
        text = io.StringIO()
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            # The browser draws the text, with its own fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            draw(*args, **kwargs).savefig(text, format="svg", metadata={"Date": None, "Creator": None})
        return text.getvalue()

    return drawn


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _line_style(index: int) -> dict[str, Any]:
    return {"color": _colour(index), "linestyle": ("-", "--", ":")[index // len(_COLOURS) % 3], "linewidth": 1.4}


def _short(name: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return printable if len(printable) <= 36 else f"{printable[:17]}…{printable[-18:]}"


def _legend(figure: Figure, entries: Mapping[str, Any], columns: int) -> None:
    figure.legend(
        list(entries.values()),
        [_short(name) for name in entries],
        loc="outside lower center",
        ncols=min(len(entries), columns),
    )


@_svg
def progress(runs: Mapping[str, Run], measure: str) -> Figure:
    """`measure` by round, by the clock and by bytes."""
    figure = Figure((_WIDTH, 3.6 + 0.2 * (len(runs) // 4)))
    panels = figure.subplots(1, 3, sharey=True)
    lines = {}
    for index, (name, run) in enumerate(runs.items()):
        rounds = [line for line in run.rounds if line[measure] is not None]
        lines[name] = Line2D([], [], **(style := _line_style(index)))
        for axes, key in zip(panels, ("round", "clock_s", "up_bytes"), strict=True):
            axes.plot(
                [r[key] for r in rounds],
                [r[measure] for r in rounds],
                marker="o" if len(rounds) < 15 else "",
                markersize=3,
                **style,
            )
    targets = {run.summary["target_accuracy"] for run in runs.values()} - {None} if measure == "accuracy" else set()
    clock = "clock (s)" if any(is_real(run.summary) for run in runs.values()) else "simulated clock (s)"
    for axes, label in zip(panels, ("round", clock, "bytes uploaded"), strict=True):
        axes.set(xlabel=label, xlim=(0, None))
        axes.grid(alpha=0.25)
        for target in targets:
            lines["target"] = axes.axhline(target, color="#888888", linestyle="--", linewidth=0.8)
    panels[0].xaxis.set_major_locator(MaxNLocator(6, integer=True))
    _label_bytes(panels[2], [run.summary["up_bytes"] for run in runs.values()])
    _label_measure(panels[0], measure)
    _legend(figure, lines, 4 if max(map(len, lines)) > 18 else 8)
    return figure


def _label_bytes(axes: Axes, totals: Sequence[int]) -> None:
    """On a scale of ratios, if the runs' totals are far apart."""
    if 0 < 10 * min(totals) < max(totals):
        axes.set_xscale("log")
        axes.autoscale(axis="x")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0, None)
        axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(EngFormatter("B"))


def _label_measure(axes: Axes, measure: str) -> None:
    axes.set_ylabel("test accuracy" if measure == "accuracy" else "training loss")
    if measure == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))


_CODEC_MEASURES = {"density": "density", "union": "union of indices / k", "residual_norm": "norm of a residual"}


@_svg
def compression(runs: Mapping[str, Run], measure: str) -> Figure:
    """`measure` by the bytes both ways, and what the codecs did in each round."""
    keys = [key for key in _CODEC_MEASURES if any(r[key] is not None for run in runs.values() for r in run.rounds)]
    figure = Figure((_WIDTH, 3.2 + 0.2 * (len(runs) // 4)))
    traffic, *panels = figure.subplots(1, 1 + len(keys), squeeze=False, width_ratios=[1.5, *[1] * len(keys)])[0]
    for index, run in enumerate(runs.values()):
        scored = [line for line in run.rounds if line[measure] is not None]
        style = _line_style(index) | {"marker": "o" if len(scored) < 15 else "", "markersize": 3}
        traffic.plot([r["up_bytes"] + r["down_bytes"] for r in scored], [r[measure] for r in scored], **style)
        for axes, key in zip(panels, keys, strict=True):
            axes.plot([r["round"] for r in run.rounds], np.array([r[key] for r in run.rounds], float), **style)
    for axes, key in zip(panels, keys, strict=True):
        axes.set(xlabel="round", ylabel=_CODEC_MEASURES[key], xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        values = [r[key] for run in runs.values() for r in run.rounds if r[key]]
        if values and max(values) > 30 * min(values):
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, 1.1 * max(values, default=1))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    for axes in (traffic, *panels):
        axes.grid(alpha=0.25)
    traffic.set_xlabel("bytes both ways")
    _label_bytes(traffic, [run.summary["up_bytes"] + run.summary["down_bytes"] for run in runs.values()])
    _label_measure(traffic, measure)
    lines = {name: Line2D([], [], **_line_style(index)) for index, name in enumerate(runs)}
    _legend(figure, lines, 4 if max(map(len, lines)) > 18 else 8)
    return figure


@_svg
def timeline(tasks: Sequence[Task]) -> Figure:
    """Each client's part in one round, the slowest at the bottom."""

    def first_s(task: Task) -> float:
        return float(task["busy_s"] - (task["second_s"] or 0))

    ordered = sorted(tasks, key=lambda task: (first_s(task), task["compute_s"] is None))
    shown = [ordered[i] for i in np.unique(np.linspace(0, len(ordered) - 1, _TIMELINE_ROWS).round().astype(int))]
    first_end_s = first_s(ordered[-1])
    end_s = first_end_s + max(task["second_s"] or 0 for task in tasks)
    figure = Figure((_WIDTH, 1.1 + 0.15 * len(shown)))
    axes = figure.subplots()
    colours, used = _PHASES | _ENDINGS, set()
    for row, task in enumerate(shown):
        if task["compute_s"] is None:
            spans = [(_ENDING_NAMES.get(task["outcome"], "dropped out"), task["busy_s"])]
        else:
            second_s = task["second_s"] or 0
            spans = [(phase, task[f"{phase}_s"]) for phase in _PHASES]
            spans += [("waiting", first_end_s - first_s(task)), (_SECOND, second_s)]
            spans += [("waiting", end_s - first_end_s - second_s)]
        used |= {name for name, length in spans if length > 0}
        lengths = np.array([length for _, length in spans])
        bars = list(zip(lengths.cumsum() - lengths, lengths, strict=True))
        axes.broken_barh(bars, (row - 0.4, 0.8), facecolors=[colours[name] for name, _ in spans])
    axes.axvline(end_s, color="#222222", linewidth=1)
    axes.set_yticks(range(len(shown)), [f"{_short(task['device'])} #{task['client']}" for task in shown], fontsize=7)
    part = f" ({len(shown)} of {len(tasks):,} clients)" if len(shown) < len(tasks) else ""
    axes.set(xlabel=f"seconds since the round began{part}", xlim=(0, end_s * 1.005), ylim=(len(shown) - 0.4, -0.6))
    _legend(figure, {name: Patch(color=colour) for name, colour in colours.items() if name in used}, 7)
    return figure


@_svg
def plans(devices: Mapping[str, DeviceDigest]) -> Figure:
    """The batch sizes and epochs of each class of device, and how epochs follow a task's measured speed."""
    figure = Figure((_WIDTH, max(2.7, 1 + 0.3 * len(devices))))
    batch, epochs, speed = figure.subplots(1, 3)
    for axes, key, label in ((batch, "batch_size", "batch size"), (epochs, "epochs", "epochs")):
        _spreads(axes, [device.column(key) for device in devices.values()])
        axes.set_xlabel(label)
    batch.set_yticks(range(len(devices)), [_short(name) for name in devices])
    epochs.set_yticks([])
    for index, device in enumerate(devices.values()):
        tasks = device.sample[:: -(-len(device.sample) * len(devices) // 600)]
        sample_ms = [1e3 * task["compute_s"] / (task["epochs"] * task["samples"]) for task in tasks]
        speed.plot(sample_ms, [task["epochs"] for task in tasks], "o", markersize=2.5, alpha=0.5, color=_colour(index))
    speed.set(xscale="log", xlabel="measured ms a sample", ylabel="epochs", ylim=(0, 1.1 * speed.get_ylim()[1]))
    low, high = speed.get_xlim()
    speed.set_xlim(low / 3 if high < 10 * low else low, high * 3 if high < 10 * low else high)
    speed.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    speed.xaxis.set_minor_formatter(NullFormatter())
    return figure


def _spreads(axes: Axes, columns: Sequence[Sequence[float]]) -> None:
    """For each column: a dot at the median, a bar over the middle half, a line from the 5th to the 95th percentile."""
    for row, values in enumerate(columns):
        low, lower, median, upper, high = np.percentile(values, [5, 25, 50, 75, 95])
        axes.hlines([row, row], [low, lower], [high, upper], color=_colour(row), linewidth=[1, 7])
        axes.plot(median, row, "o", color="white", markeredgecolor=_colour(row), markeredgewidth=1.5)
    axes.set(ylim=(len(columns) - 0.5, -0.5), xlim=(0, 1.1 * axes.get_xlim()[1]))
    axes.grid(axis="x", alpha=0.25)


@_svg
def label_mix(counts: Sequence[Sequence[int]], class_names: Sequence[str]) -> Figure:
    """A bar for each client, the largest first, divided by class."""
    table = np.array(sorted(counts, key=sum, reverse=True))
    names = list(class_names)
    if len(names) > len(_COLOURS):
        order = np.argsort(-table.sum(0), kind="stable")
        common, rest = order[: len(_COLOURS) - 1], order[len(_COLOURS) - 1 :]
        table = np.column_stack([table[:, common], table[:, rest].sum(1)])
        names = [*(names[index] for index in common), "others"]
    figure = Figure((_WIDTH, 3))
    axes = figure.subplots()
    tops, edges = table.cumsum(1), np.arange(len(table) + 1)
    for index in range(len(names)):
        axes.stairs(
            tops[:, index],
            edges,
            baseline=tops[:, index] - table[:, index],
            fill=True,
            color=_colour(index),
            linewidth=0,
        )
    axes.vlines(edges[1:], 0, tops[:, -1], color="white", linewidth=0.8)
    axes.set(xlabel="clients, by size", ylabel="samples", xlim=(0, len(table)), ylim=(0, None), xticks=[])
    _legend(figure, {name: Patch(color=_colour(index)) for index, name in enumerate(names)}, 10)
    return figure
