"""The figures of a comparison."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from fedplat.core import units
from fedplat.core.run_format import Status
from fedplat.reports.style import (
    TARGET_LINE,
    WIDTH,
    colour_of,
    in_percent,
    legend,
    line_keys,
    line_style,
    short,
    spreads,
)
from fedplat.reports.suites.comparison import Result
from fedplat.reports.suites.estimates import MEASURES
from fedplat.reports.suites.manifest import FAILED, Cell
from fedplat.reports.suites.tables import Tables, mean_text, missing

_POINTS = 120


def _log_scale(axes: Axes, which: str, unit: str = "") -> None:
    getattr(axes, f"set_{which}scale")("log")
    axis, (low, high) = getattr(axes, f"{which}axis"), getattr(axes, f"get_{which}lim")()
    if high < 3 * low:
        getattr(axes, f"set_{which}lim")(low := low / 1.6, high := high * 1.6)
    axis.set_major_locator(
        LogLocator(subs=(1, 2, 5) if high < 60 * low else (1,), numticks=6 if high > 1e4 * low else 20)
    )
    axis.set_major_formatter(EngFormatter(unit) if unit == "B" else FuncFormatter(lambda value, _: f"{value:g}{unit}"))
    axis.set_minor_formatter(NullFormatter())


def heat_maps(tables: Tables) -> Figure:
    """A panel for each variant. The axes alternate between its columns and its rows, so that no cell is averaged."""
    names, main = list(tables.manifest.axes), tables.main
    across, down = (list(itertools.product(*(tables.manifest.axes[name] for name in names[k::2]))) for k in (0, 1))
    cells = [[tuple((x, y)[k % 2][k // 2] for k in range(len(names))) for x in across] for y in down]
    behind = {variant: np.full((len(down), len(across)), np.nan) for variant in tables.variants}
    for row, column in np.ndindex(len(down), len(across)):
        results = tables.cells.get(cells[row][column], {})
        means = {name: mean.mean for name, own in results.items() if (mean := own.mean(main))}
        costs = {name: math.log(max(mean, 1e-9)) if main.is_cost else -main.sign * mean for name, mean in means.items()}
        for name, cost in costs.items():
            behind[name][row, column] = cost - min(costs.values())
    worst = max((float(np.nanmax(gaps)) for gaps in behind.values() if not np.isnan(gaps).all()), default=0.0) or 0.01

    wide = min(len(behind), max(1, int(12 / max(len(across), 3))))
    high = -(-len(behind) // wide)
    figure = Figure((WIDTH, 1 + 0.15 * len(names) + high * (0.35 + 0.45 * len(down))))
    panels = list(figure.subplots(high, wide, squeeze=False).flat)
    for place, (axes, (variant, gaps)) in enumerate(zip(panels, behind.items(), strict=False)):
        mesh = axes.pcolormesh(gaps, cmap="YlOrRd", vmin=0, vmax=worst, edgecolors="white", linewidth=1)
        for (row, column), gap in np.ndenumerate(gaps):
            if (result := tables.cells.get(cells[row][column], {}).get(variant)) is None:
                continue
            text = mean_text(result, main, margin=False).replace("reached in ", "reached\n").replace(", ", "\n")
            colour, weight = "white" if gap > 0.6 * worst else "black", "bold" if gap == 0 else "normal"
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=8, color=colour, weight=weight)
        axes.set(title=short(variant), facecolor="#dddddd", ylim=(len(down), 0))
        is_lowest, is_first = place + wide >= len(behind), place % wide == 0
        axes.set_xticks(np.arange(len(across)) + 0.5, ["\n".join(map(short, x)) * is_lowest for x in across], size=8)
        axes.set_yticks(np.arange(len(down)) + 0.5, [", ".join(map(short, y)) * is_first for y in down], size=8)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    for unused in panels[len(behind) :]:
        unused.remove()
    figure.supxlabel(" / ".join(map(short, names[0::2])), size=9)
    figure.supylabel(", ".join(map(short, names[1::2])), size=9)
    bar = figure.colorbar(mesh, ax=panels[: len(behind)], aspect=12 * high + 8, pad=0.015)
    bar.set_label(f"{tables.name(main)}: behind the best")
    if main.is_cost:
        factors = [f for f in (1, 1.2, 1.5, 2, 3, 5, 10, 20, 50, 100, 1e3, 1e4) if math.log(f) <= worst]
        factors = [1, *factors[1:][-6:]]
        bar.set_ticks(list(np.log(factors)), labels=[f"{factor:g}x" for factor in factors])
    elif main.show is units.percent:
        in_percent(bar.ax.yaxis)
    return figure


def cell_figure(tables: Tables, cell: Cell) -> Figure:
    """Above, how the variants progress. Below, a row for each: its gain, its wasted work and its clients' accuracy."""
    results, rows = tables.cells[cell], len(tables.cells[cell])
    scores = [_client_accuracies(result) for result in results.values()]
    lower_height = 0.8 + 0.25 * rows
    figure = Figure((WIDTH, 3.4 + lower_height + 0.2 * (rows // 6)))
    upper, lower = figure.subfigures(2, 1, squeeze=False, height_ratios=[3, lower_height])[:, 0]
    panels = upper.subplots(1, 2 if tables.is_dry else 3)
    score = "loss" if tables.main.key == "loss" else "accuracy"
    curves = [("round", "clock_s")] if tables.is_dry else [("clock_s", score), ("up_bytes", score)]
    for axes, (x, y) in zip(panels, curves, strict=False):
        _curves(axes, results, x, y)
    _frontier(panels[-1], results, tables.main.is_to_target)
    gains, wasted, *fairness = lower.subplots(1, 2 + any(scores))
    _gains(gains, tables, results)
    _wasted(wasted, results)
    for axes in fairness:
        spreads(axes, [own or [math.nan] for own in scores])
        axes.set(xlabel="clients' accuracy on their own samples", xlim=(0, 1.02))
        in_percent(axes.xaxis)
    for axes in (gains, wasted, *fairness):
        axes.set_yticks(range(rows), [short(name) * (axes is gains) for name in results])
        axes.set_ylim(rows - 0.5, -0.5)
        axes.grid(True, axis="x")
    legend(figure, line_keys(results), 6)
    return figure


def _client_accuracies(result: Result) -> list[float]:
    scores = (score for trial in result.trials if trial.succeeded for score in trial.run().client_scores())
    return [score["accuracy"] for score in scores if score["accuracy"] is not None]


def _curves(axes: Axes, results: Mapping[str, Result], x: str, y: str) -> None:
    """The mean over seeds, in a band from the lowest to the highest. A run that ended sooner keeps its last value."""
    ends = []
    for index, result in enumerate(results.values()):
        runs = [t.run().rounds for t in result.trials if t.succeeded]
        scored = ([(r[x], r[y]) for r in run if r[x] is not None and r[y] is not None] for run in runs)
        curves = [np.array(points).T for points in scored if points]
        if len(curves) < len(result.trials):
            # A mean of the survivors would hide the others.
            for curve in curves:
                axes.plot(*curve, color=colour_of(index), linewidth=0.6)
        elif (start := max(curve[0, 0] for curve in curves)) > 0:
            ends.append(max(curve[0, -1] for curve in curves))
            grid = np.geomspace(start, ends[-1], _POINTS if ends[-1] > start else 1)
            values = np.array([np.interp(grid, *curve) for curve in curves])
            axes.plot(grid, values.mean(0), marker="o" * (len(grid) == 1), **line_style(index))
            axes.fill_between(grid, values.min(0), values.max(0), color=colour_of(index), alpha=0.18, linewidth=0)
    names = {"clock_s": "simulated clock (s)", "up_bytes": "bytes uploaded", "round": "round"}
    axes.set(xlabel=names[x], ylabel=names.get(y, y))
    if ends and x != "round" and max(ends) > 8 * min(ends):
        _log_scale(axes, "x", "B" * (x == "up_bytes"))
    else:
        axes.set_xlim(0, None)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=x == "round"))
        if x == "up_bytes":
            axes.xaxis.set_major_formatter(EngFormatter("B"))
    if y == "accuracy":
        in_percent(axes.yaxis)
    for target in {result.target[1] for result in results.values() if result.target and result.target[0] == y}:
        axes.axhline(target, **TARGET_LINE)
    axes.grid(True)


def frontier(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The points that no other is below in both coordinates, from left to right."""
    kept: list[tuple[float, float]] = []
    for point in sorted(points):
        if not kept or point[1] < kept[-1][1]:
            kept.append(point)
    return kept


def _frontier(axes: Axes, results: Mapping[str, Result], to_target: bool) -> None:
    keys = ("time_to_target_s", "up_bytes_to_target") if to_target else ("clock_s", "up_bytes")
    points, absent = [], []
    for index, (name, result) in enumerate(results.items()):
        time, size = (result.mean(MEASURES[key]) for key in keys)
        if time and size and time.mean > 0 and size.mean > 0:
            points.append((time.mean, size.mean))
            axes.plot(*(np.array(result.values(MEASURES[key])) for key in keys), ".", color=colour_of(index), alpha=0.4)
            axes.plot(*points[-1], "o", color=colour_of(index), markersize=7)
        else:
            absent.append(short(name))
    if points:
        axes.step(*zip(*frontier(points), strict=True), where="post", color="#888888", linewidth=0.8, zorder=1)
        _log_scale(axes, "x")
        _log_scale(axes, "y", "B")
        axes.grid(True)
    else:
        axes.set(xticks=[], yticks=[])
    end = "to the target" if to_target else "in all"
    axes.set(xlabel=f"time {end} (s)", ylabel=f"upload {end}")
    if absent:
        names = ", ".join(absent) if len(", ".join(absent)) <= 40 else f"{len(absent)} variants"
        axes.set_title(f"no result: {names}", size=8, color="#59626b")


def _gains(axes: Axes, tables: Tables, results: Mapping[str, Result]) -> None:
    main, baseline = tables.main, results[tables.manifest.baseline]
    axes.axvline(float(main.is_cost), color="#888888", linewidth=0.8)
    for row, result in enumerate(results.values()):
        if gain := result.gain(baseline, main):
            mean, low, high = np.exp(np.clip(gain.bounds(), -30, 30)) if main.is_cost else gain.bounds()
            axes.hlines(row, low, high, color=colour_of(row), linewidth=2)
            axes.plot(mean, row, "o", color=colour_of(row))
        else:
            why = missing(result, main) if result.mean(main) is None else "the baseline has no like result"
            axes.text(0.02, row, why, transform=axes.get_yaxis_transform(), va="center", size=8, color="#59626b")
    if main.is_cost:
        _log_scale(axes, "x", "x")
    elif main.show is units.percent:
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:+.3g}"))
    axes.set_xlabel(f"gain in {tables.name(main)} over {short(baseline.variant)}")


def _wasted(axes: Axes, results: Mapping[str, Result]) -> None:
    for row, result in enumerate(results.values()):
        if mean := result.mean(MEASURES["wasted_share"]):
            axes.barh(row, mean.mean, 0.6, color=colour_of(row))
            axes.plot(np.array(result.values(MEASURES["wasted_share"])), [row] * len(result.trials), "|", color="black")
        else:
            axes.text(0, row, f" {FAILED if result.count(FAILED) else Status.DIVERGED}", va="center", size=8)
    axes.set(xlabel="clients' time spent on unused updates", xlim=(0, max(0.1, axes.get_xlim()[1])))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
