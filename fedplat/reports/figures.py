"""The figures of progress, compression, time and data."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, FormatStrFormatter, MaxNLocator, NullFormatter, PercentFormatter

from fedplat.core.run_format import Outcome
from fedplat.reports.run import Run
from fedplat.reports.style import COLOURS, WIDTH, colour_of, legend, line_style, short, spreads, svg
from fedplat.reports.tables import is_real
from fedplat.reports.task_stats import DeviceDigest, Task

#: What shows progress, of which the first that some run has is drawn. A dry run has only its rounds.
MEASURE_NAMES = {"accuracy": "test accuracy", "loss": "test loss", "train_loss": "training loss", "round": "round"}
_TIMELINE_ROWS = 40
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


@svg
def progress(runs: Mapping[str, Run], measure: str) -> Figure:
    """`measure` by round, by the clock and by bytes. Private runs may have only the first."""
    figure = Figure((WIDTH, 3.6 + 0.2 * (len(runs) // 4)))
    totals = [run.summary["up_bytes"] for run in runs.values() if run.summary["up_bytes"] is not None]
    panels = figure.subplots(1, 3 if totals else 1, sharey=True, squeeze=False)[0]
    lines = {}
    for index, (name, run) in enumerate(runs.items()):
        rounds = [line for line in run.rounds if line[measure] is not None]
        lines[name] = Line2D([], [], **(style := line_style(index)))
        for axes, key in zip(panels, ("round", "clock_s", "up_bytes"), strict=False):
            axes.plot(
                np.array([r[key] for r in rounds], float),
                [r[measure] for r in rounds],
                marker="o" if len(rounds) < 15 else "",
                markersize=3,
                **style,
            )
    targets = {run.summary["target_accuracy"] for run in runs.values()} - {None} if measure == "accuracy" else set()
    clock = "clock (s)" if any(is_real(run.summary) for run in runs.values()) else "simulated clock (s)"
    for axes, label in zip(panels, ("round", clock, "bytes uploaded"), strict=False):
        axes.set(xlabel=label, xlim=(0, None))
        axes.grid(alpha=0.25)
        for target in targets:
            lines["target"] = axes.axhline(target, color="#888888", linestyle="--", linewidth=0.8)
    panels[0].xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if totals:
        _label_bytes(panels[2], totals)
    _label_measure(panels[0], measure)
    legend(figure, lines, 4 if max(map(len, lines)) > 18 else 8)
    return figure


@svg
def metrics(runs: Mapping[str, Run]) -> Figure:
    """A panel for each metric, by round."""
    names = list({name: None for run in runs.values() for name in run.summary["metrics"]})
    high = -(-len(names) // 4)
    figure = Figure((WIDTH, 0.6 + 2.3 * high))
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(high, max(min(len(names), 4), 2), place)
        for index, run in enumerate(runs.values()):
            points = [(r["round"], value) for r in run.rounds if (value := (r["metrics"] or {}).get(name)) is not None]
            axes.plot(*zip(*points, strict=True), marker="o" * (len(points) < 15), markersize=3, **line_style(index))
        axes.set(xlabel="round", ylabel=short(name), xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.25)
    legend(figure, {name: Line2D([], [], **line_style(index)) for index, name in enumerate(runs)}, 4)
    return figure


@svg
def pace(runs: Mapping[str, Run]) -> Figure:
    """What a dry run shows of each round."""
    figure = Figure((WIDTH, 3.2 + 0.2 * (len(runs) // 4)))
    panels = figure.subplots(1, 3)
    for index, run in enumerate(runs.values()):
        lengths = np.diff([0, *(line["clock_s"] for line in run.rounds)])
        used = [line["aggregated"] / max(line["selected"], 1) for line in run.rounds]
        for axes, values in zip(panels, (lengths, used, [line["idle_share"] for line in run.rounds]), strict=True):
            axes.plot(range(1, len(used) + 1), values, marker="o" * (len(used) < 15), markersize=3, **line_style(index))
    for axes, label in zip(panels, ("length (s)", "updates used", "idle"), strict=True):
        axes.set(xlabel="round", ylabel=label, ylim=(0, None if axes is panels[0] else 1.05))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.25)
    for axes in panels[1:]:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend(figure, {name: Line2D([], [], **line_style(index)) for index, name in enumerate(runs)}, 4)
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
        axes.yaxis.set_major_formatter(PercentFormatter(1))


_CODEC_MEASURES = {"density": "density", "union": "union of indices / k", "residual_norm": "norm of a residual"}


@svg
def compression(runs: Mapping[str, Run], measure: str) -> Figure:
    """`measure` by the bytes both ways, and what the codecs did in each round."""
    keys = [key for key in _CODEC_MEASURES if any(r[key] is not None for run in runs.values() for r in run.rounds)]
    figure = Figure((WIDTH, 3.2 + 0.2 * (len(runs) // 4)))
    traffic, *panels = figure.subplots(1, 1 + len(keys), squeeze=False, width_ratios=[1.5, *[1] * len(keys)])[0]
    for index, run in enumerate(runs.values()):
        scored = [line for line in run.rounds if line[measure] is not None]
        style = line_style(index) | {"marker": "o" if len(scored) < 15 else "", "markersize": 3}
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
    lines = {name: Line2D([], [], **line_style(index)) for index, name in enumerate(runs)}
    legend(figure, lines, 4 if max(map(len, lines)) > 18 else 8)
    return figure


@svg
def timeline(tasks: Sequence[Task], length_s: float) -> Figure:
    """Each client's part in one round, by cluster, and then with the last to finish at the bottom."""
    closes: dict[object, float] = defaultdict(float)
    clients: dict[int, list[Task]] = defaultdict(list)
    for task in tasks:
        closes[_exchange(task)] = max(
            closes[_exchange(task)], task["start_s"] + task["busy_s"] - (task["second_s"] or 0)
        )
        clients[task["client"]].append(task)
    rows = [[span for task in own for span in _spans(task, closes[_exchange(task)])] for own in clients.values()]
    ends = [max(start + length for _, start, length in row) for row in rows]
    ordered = sorted(
        zip(clients.values(), rows, ends, strict=True), key=lambda row: (row[0][0]["cluster"] or 0, row[2])
    )
    shown = [ordered[i] for i in np.unique(np.linspace(0, len(ordered) - 1, _TIMELINE_ROWS).round().astype(int))]
    figure, end_s = Figure((WIDTH, 1.1 + 0.15 * len(shown))), max(length_s, *ends)
    axes, colours, used, names = figure.subplots(), _PHASES | _ENDINGS, set[str](), []
    for place, ((task, *_), spans, _) in enumerate(shown):
        spans = [("waiting", 0.0, end_s), *spans] if task["staleness"] is None else spans
        used |= {name for name, _, length in spans if length > 0}
        axes.broken_barh(
            [span[1:] for span in spans], (place - 0.4, 0.8), facecolors=[colours[span[0]] for span in spans]
        )
        cluster = "" if task["cluster"] is None else f"cluster {task['cluster']}: "
        names.append(f"{cluster}{short(task['device'])} #{task['client']}")
    axes.axvline(end_s, color="#222222", linewidth=1)
    axes.set_yticks(range(len(shown)), names, fontsize=7)
    part = f" ({len(shown)} of {len(clients):,} clients)" if len(shown) < len(clients) else ""
    earliest_s = min(0.0, *(task["start_s"] for task in tasks))
    axes.set(xlabel=f"seconds since the round began{part}", ylim=(len(shown) - 0.4, -0.6))
    axes.set_xlim(earliest_s, end_s + 0.005 * (end_s - earliest_s) or 1)
    legend(figure, {name: Patch(color=colour) for name, colour in colours.items() if name in used}, 7)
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
def plans(devices: Mapping[str, DeviceDigest]) -> Figure:
    """The batch sizes and epochs of each class of device, and how epochs follow a task's measured speed."""
    figure = Figure((WIDTH, max(2.7, 1 + 0.3 * len(devices))))
    batch, epochs, speed = figure.subplots(1, 3)
    for axes, key, label in ((batch, "batch_size", "batch size"), (epochs, "epochs", "epochs")):
        spreads(axes, [device.column(key) for device in devices.values()])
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
    table = np.array(sorted(counts, key=sum, reverse=True))
    names = list(class_names)
    if len(names) > len(COLOURS):
        order = np.argsort(-table.sum(0), kind="stable")
        common, rest = order[: len(COLOURS) - 1], order[len(COLOURS) - 1 :]
        table = np.column_stack([table[:, common], table[:, rest].sum(1)])
        names = [*(names[index] for index in common), "others"]
    figure = Figure((WIDTH, 3))
    axes = figure.subplots()
    tops, edges = table.cumsum(1), np.arange(len(table) + 1)
    for index in range(len(names)):
        axes.stairs(
            tops[:, index],
            edges,
            baseline=tops[:, index] - table[:, index],
            fill=True,
            color=colour_of(index),
            linewidth=0,
        )
    axes.vlines(edges[1:], 0, tops[:, -1], color="white", linewidth=0.8)
    axes.set(xlabel="clients, by size", ylabel="samples", xlim=(0, len(table)), ylim=(0, None), xticks=[])
    legend(figure, {name: Patch(color=colour_of(index)) for index, name in enumerate(names)}, 10)
    return figure
