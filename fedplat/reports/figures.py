"""The figures of progress, compression, time and data."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, FormatStrFormatter, MaxNLocator, NullFormatter

from fedplat.core.run_format import Outcome
from fedplat.reports import style
from fedplat.reports.run import Run, column
from fedplat.reports.style import WIDTH, by_round, colour_of, in_percent, legend, line_keys, short, svg
from fedplat.reports.tables import is_real, target_of
from fedplat.reports.task_stats import DeviceStats, Task

#: What shows progress, of which the first that some run has is drawn. A dry run has only its rounds.
MEASURE_NAMES = {"accuracy": "test accuracy", "loss": "test loss", "train_loss": "training loss", "round": "round"}
_CODEC_MEASURES = {"density": "density", "union": "union of indices / k", "residual_norm": "norm of a residual"}
_TIMELINE_ROWS = 40
_PHASES = {"download": "#56b4e9", "probe": "#6a3d9a", "compute": "#0072b2", "upload": "#009e73"}
_SECOND = "second exchange"
_SPAN_COLOURS = _PHASES | {
    _SECOND: "#cc79a7",
    "waiting": "#e3e3e3",
    "late, abandoned": "#e69f00",
    "dropped out": "#d55e00",
    "refused": "#000000",
}
_ENDING_NAMES = {Outcome.LATE: "late, abandoned", Outcome.REFUSED: "refused"}


def recorded(runs: Mapping[str, Run], keys: Iterable[str]) -> list[str]:
    """Those of `keys` that have a value in some round of some run."""
    return [key for key in keys if any(line[key] is not None for run in runs.values() for line in run.rounds)]


def _curve(axes: Axes, index: int, x: Iterable[float | None], y: Iterable[float | None]) -> None:
    """A run's line, through the points that have a `y`. They are marked if they are few."""
    points = np.array([point for point in zip(x, y, strict=True) if point[1] is not None], float).reshape(-1, 2)
    axes.plot(*points.T, marker="o" if len(points) < 15 else "", markersize=3, **style.line_style(index))


def _targets(runs: Mapping[str, Run], metric: str) -> set[float]:
    return {own[1] for run in runs.values() if (own := target_of(run.summary)) and own[0] == metric}


@svg
def progress(runs: Mapping[str, Run], measure: str) -> Figure:
    """`measure` by round, by the clock and by bytes. Private runs may have only the first."""
    figure = Figure((WIDTH, 3.6 + 0.2 * (len(runs) // 4)))
    totals = [run.summary["up_bytes"] for run in runs.values() if run.summary["up_bytes"] is not None]
    panels = figure.subplots(1, 3 if totals else 1, sharey=True, squeeze=False)[0]
    targets = _targets(runs, measure)
    clock = "clock (s)" if any(is_real(run.summary) for run in runs.values()) else "simulated clock (s)"
    labels = {"round": "round", "clock_s": clock, "up_bytes": "bytes uploaded"}
    lines = line_keys(runs)
    for axes, key in zip(panels, labels, strict=False):
        for index, run in enumerate(runs.values()):
            _curve(axes, index, column(run, key), column(run, measure))
        axes.set(xlabel=labels[key], xlim=(0, None))
        axes.grid(True)
        for target in targets:
            lines["target"] = axes.axhline(target, **style.TARGET_LINE)
    panels[0].xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if totals:
        _label_bytes(panels[2], totals)
    _label_measure(panels[0], measure)
    legend(figure, lines, 4 if max(map(len, lines)) > 18 else 8)
    return figure


@svg
def metrics(runs: Mapping[str, Run]) -> Figure:
    """A panel for each metric, by round. Those of single classes are left out."""
    names = list({name: None for run in runs.values() for name in run.summary["metrics"] if "/" not in name})
    rows = -(-len(names) // 4)
    figure = Figure((WIDTH, 0.6 + 2.3 * rows))
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, max(min(len(names), 4), 2), place)
        for index, run in enumerate(runs.values()):
            _curve(axes, index, column(run, "round"), [(found or {}).get(name) for found in column(run, "metrics")])
        for target in _targets(runs, name):
            axes.axhline(target, **style.TARGET_LINE)
        by_round(axes, short(name), ticks=5)
    legend(figure, line_keys(runs), 4)
    return figure


@svg
def dry_rounds(runs: Mapping[str, Run]) -> Figure:
    """What a dry run shows of each round."""
    figure = Figure((WIDTH, 3.2 + 0.2 * (len(runs) // 4)))
    length, used, idle = figure.subplots(1, 3)
    for index, run in enumerate(runs.values()):
        rounds = column(run, "round")
        _curve(length, index, rounds, np.diff([0, *column(run, "clock_s")]))
        _curve(used, index, rounds, [line["aggregated"] / max(line["selected"], 1) for line in run.rounds])
        _curve(idle, index, rounds, column(run, "idle_share"))
    for axes, label, top in ((length, "length (s)", None), (used, "updates used", 1.05), (idle, "idle", 1.05)):
        by_round(axes, label, xlim=axes.get_xlim(), ylim=(0, top))
    in_percent(used.yaxis, idle.yaxis)
    legend(figure, line_keys(runs), 4)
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
    axes.set_ylabel(MEASURE_NAMES[measure])
    if measure == "accuracy":
        in_percent(axes.yaxis)


@svg
def compression(runs: Mapping[str, Run], measure: str) -> Figure:
    """`measure` by the bytes both ways, and what the codecs did in each round."""
    keys = recorded(runs, _CODEC_MEASURES)
    figure = Figure((WIDTH, 3.2 + 0.2 * (len(runs) // 4)))
    traffic, *panels = figure.subplots(1, 1 + len(keys), squeeze=False, width_ratios=[1.5, *[1] * len(keys)])[0]
    for index, run in enumerate(runs.values()):
        _curve(traffic, index, [line["up_bytes"] + line["down_bytes"] for line in run.rounds], column(run, measure))
        for axes, key in zip(panels, keys, strict=True):
            _curve(axes, index, column(run, "round"), column(run, key))
    for axes, key in zip(panels, keys, strict=True):
        by_round(axes, _CODEC_MEASURES[key], ticks=5)
        values = [r[key] for run in runs.values() for r in run.rounds if r[key]]
        if values and max(values) > 30 * min(values):
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, 1.1 * max(values, default=1))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    traffic.grid(True)
    traffic.set_xlabel("bytes both ways")
    _label_bytes(traffic, [run.summary["up_bytes"] + run.summary["down_bytes"] for run in runs.values()])
    _label_measure(traffic, measure)
    legend(figure, line_keys(runs), 4 if max(map(len, runs)) > 18 else 8)
    return figure


@svg
def timeline(tasks: Sequence[Task], length_s: float) -> Figure:
    """Each client's part in one round, by cluster, and then with the last to finish at the bottom."""
    closes: dict[object, float] = defaultdict(float)
    clients: dict[int, list[Task]] = defaultdict(list)
    for task in tasks:
        replied_s = task["start_s"] + task["busy_s"] - (task["second_s"] or 0)
        closes[_exchange(task)] = max(closes[_exchange(task)], replied_s)
        clients[task["client"]].append(task)
    rows = [[span for task in own for span in _spans(task, closes[_exchange(task)])] for own in clients.values()]
    ends = [max(start + length for _, start, length in row) for row in rows]
    ordered = sorted(
        zip(clients.values(), rows, ends, strict=True), key=lambda row: (row[0][0]["cluster"] or 0, row[2])
    )
    shown = [ordered[i] for i in np.unique(np.linspace(0, len(ordered) - 1, _TIMELINE_ROWS).round().astype(int))]
    end_s = max(length_s, *ends)
    figure = Figure((WIDTH, 1.1 + 0.15 * len(shown)))
    axes = figure.subplots()
    used, names = set[str](), []
    for place, ((task, *_), spans, _) in enumerate(shown):
        spans = [("waiting", 0.0, end_s), *spans] if task["staleness"] is None else spans
        used |= {name for name, _, length in spans if length > 0}
        colours = [_SPAN_COLOURS[name] for name, _, _ in spans]
        axes.broken_barh([span[1:] for span in spans], (place - 0.4, 0.8), facecolors=colours)
        cluster = "" if task["cluster"] is None else f"cluster {task['cluster']}: "
        names.append(f"{cluster}{short(task['device'])} #{task['client']}")
    axes.axvline(end_s, color="#222222", linewidth=1)
    axes.set_yticks(range(len(shown)), names, fontsize=7)
    part = f" ({len(shown)} of {len(clients):,} clients)" if len(shown) < len(clients) else ""
    earliest_s = min(0.0, *(task["start_s"] for task in tasks))
    axes.set(xlabel=f"seconds since the round began{part}", ylim=(len(shown) - 0.4, -0.6))
    axes.set_xlim(earliest_s, end_s + 0.005 * (end_s - earliest_s) or 1)
    legend(figure, {name: Patch(color=colour) for name, colour in _SPAN_COLOURS.items() if name in used}, 7)
    return figure


def _exchange(task: Task) -> object:
    return task["cluster"], task["inner"], round(task["start_s"], 2)


def _spans(task: Task, closed_s: float) -> list[tuple[str, float, float]]:
    """Each phase of a task, with its start and length. A second exchange began when the first had closed."""
    if task["compute_s"] is None:
        return [(_ENDING_NAMES.get(task["outcome"], "dropped out"), task["start_s"], task["busy_s"])]
    lengths = [task[f"{phase}_s"] for phase in _PHASES]
    spans = list(zip(_PHASES, itertools.accumulate(lengths, initial=task["start_s"]), lengths, strict=False))
    return [*spans, (_SECOND, closed_s, task["second_s"])] if task["second_s"] else spans


@svg
def plans(devices: Mapping[str, DeviceStats]) -> Figure:
    """The batch sizes and epochs of each class of device, and how epochs follow a task's measured speed."""
    figure = Figure((WIDTH, max(2.7, 1 + 0.3 * len(devices))))
    batch, epochs, speed = figure.subplots(1, 3)
    for axes, key, label in ((batch, "batch_size", "batch size"), (epochs, "epochs", "epochs")):
        style.spreads(axes, [device.column(key) for device in devices.values()])
        axes.set_xlabel(label)
    batch.set_yticks(range(len(devices)), [short(name) for name in devices])
    epochs.set_yticks([])
    for index, device in enumerate(devices.values()):
        tasks = device.sample[:: -(-len(device.sample) * len(devices) // 600)]
        sample_ms = [1e3 * task["compute_s"] / (task["epochs"] * task["samples"]) for task in tasks]
        speed.plot(
            sample_ms, [task["epochs"] for task in tasks], "o", markersize=2.5, alpha=0.5, color=colour_of(index)
        )
    speed.set(xscale="log", xlabel="measured ms a sample", ylabel="epochs", ylim=(0, 1.1 * speed.get_ylim()[1]))
    low, high = speed.get_xlim()
    speed.set_xlim(low / 3 if high < 10 * low else low, high * 3 if high < 10 * low else high)
    speed.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    speed.xaxis.set_minor_formatter(NullFormatter())
    return figure


@svg
def label_mix(counts: Sequence[Sequence[int]], class_names: Sequence[str]) -> Figure:
    """A bar for each client, the largest first, divided by class."""
    figure = Figure((WIDTH, 3))
    axes = figure.subplots()
    table = style.class_colours(figure, np.array(sorted(counts, key=sum, reverse=True)), class_names)
    tops, edges = table.cumsum(1), np.arange(len(table) + 1)
    for index, (top, height) in enumerate(zip(tops.T, table.T, strict=True)):
        axes.stairs(top, edges, baseline=top - height, fill=True, color=colour_of(index), linewidth=0)
    axes.vlines(edges[1:], 0, tops[:, -1], color="white", linewidth=0.8)
    axes.set(xlabel="clients, by size", ylabel="labels", xlim=(0, len(table)), ylim=(0, None), xticks=[])
    return figure
