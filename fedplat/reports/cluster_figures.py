"""The figures of clusters, clients' own scores and staleness."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedplat.reports.personal import ClientComparison
from fedplat.reports.run import Run, column
from fedplat.reports.style import (
    TARGET_LINE,
    WIDTH,
    by_round,
    class_colours,
    colour_of,
    in_percent,
    legend,
    line_keys,
    line_style,
    short,
    spreads,
    svg,
)

_MOST_ROWS = 24


@svg
def clusters(content: Mapping[str, Any], class_names: Sequence[str]) -> Figure:
    """The dendrogram, if there is one, and each cluster's label mix, if the run knew it."""
    mixes = [cluster for cluster in content["clusters"] if cluster["label_counts"]][:_MOST_ROWS]
    figure = Figure((WIDTH, max(3.0, 1.2 + 0.22 * len(mixes))))
    panels = list(figure.subplots(1, bool(content["dendrogram"]) + bool(mixes), squeeze=False)[0])
    if content["dendrogram"]:
        _dendrogram(panels.pop(0), content["dendrogram"])
    if mixes:
        axes, rows = panels[0], range(len(mixes))
        table = class_colours(figure, np.array([cluster["label_counts"] for cluster in mixes], float), class_names)
        shares = table / table.sum(1, keepdims=True).clip(min=1)
        for index, widths in enumerate(shares.T):
            axes.barh(rows, widths, left=shares[:, :index].sum(1), color=colour_of(index))
        axes.set_yticks(rows, [f"{c['cluster']} ({len(c['members']):,} clients)" for c in mixes])
        axes.set(xlabel="share of the cluster's samples", ylabel="cluster", xlim=(0, 1), ylim=(len(mixes) - 0.5, -0.5))
        in_percent(axes.xaxis)
    return figure


def _dendrogram(axes: Axes, tree: Mapping[str, Any]) -> None:
    for across, heights in tree["lines"]:
        axes.plot(across, heights, color="#444444", linewidth=1)
    if tree["cut"] is not None:
        axes.axhline(tree["cut"], color=colour_of(4), linestyle="--", linewidth=1)
    axes.set_xticks(5 + 10 * np.arange(len(tree["sizes"])), map(str, tree["sizes"]), fontsize=6)
    axes.set(
        xlabel="clients in each branch; the dashed line is the cut", ylabel="distance between updates", ylim=(0, None)
    )


@svg
def fairness(run: Run, groups: Mapping[str, list[float]]) -> Figure:
    """Clients' accuracy on their own samples: over the rounds, and at the last evaluation by cluster and device."""
    lines = [line for line in run.rounds if line["client_accuracy"] is not None]
    figure = Figure((WIDTH, max(2.8, 1 + 0.3 * len(groups))))
    curve, last = figure.subplots(1, 2)
    marker = "o" if len(lines) < 15 else ""
    for index, (key, name) in enumerate((("client_accuracy", "mean"), ("worst_tenth", "worst tenth"))):
        curve.plot([r["round"] for r in lines], [r[key] for r in lines], marker=marker, c=colour_of(index), label=name)
    by_round(curve, "clients' accuracy", ylim=(0, 1.02))
    curve.legend()
    spreads(last, list(groups.values()))
    last.set_yticks(range(len(groups)), [short(name) for name in groups])
    last.set(xlabel="clients' accuracy at the last evaluation", xlim=(0, 1.02))
    in_percent(curve.yaxis, last.xaxis)
    return figure


@svg
def own_scores(found: ClientComparison) -> Figure:
    """Every client's score in each run, from the worst to the best, and what it gains over training alone."""
    figure, has_accuracy = Figure((WIDTH, 3.2)), found.measure == "accuracy"
    panels = figure.subplots(1, 1 + bool(found.alone), squeeze=False)[0]
    for index, (name, scores) in enumerate(found.scores.items()):
        style = line_style(index) | {"marker": "o" if len(scores) <= 50 else "", "markersize": 4}
        panels[0].plot(range(1, len(scores) + 1), sorted(scores.values(), reverse=not has_accuracy), **style)
        if name in found.alone:
            gains = np.sort(found.alone[name].gains) * (100 if has_accuracy else 1)
            panels[1].plot(range(1, len(gains) + 1), gains, **style)
    panels[0].set(
        xlabel="clients, from the worst score to the best", ylabel=f"{found.measure} on a client's own samples"
    )
    if has_accuracy:
        in_percent(panels[0].yaxis)
    if found.alone:
        panels[1].axhline(0, **TARGET_LINE)
        gain = "points above" if has_accuracy else "loss below"
        panels[1].set(xlabel="clients, from the least gain to the most", ylabel=f"{gain} training alone")
    for axes in panels:
        axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
        axes.grid(True)
    legend(figure, line_keys(found.scores), 6)
    return figure


@svg
def staleness(run: Run, counts: Counter[int]) -> Figure:
    figure = Figure((WIDTH, 2.6))
    curve, histogram = figure.subplots(1, 2)
    curve.plot(column(run, "round"), np.array(column(run, "staleness"), float), linewidth=1)
    curve.set(xlabel="round", ylabel="mean staleness", xlim=(0, None), ylim=(0, None))
    histogram.bar(list(counts), list(counts.values()), color=colour_of(0))
    histogram.set(xlabel="server steps between a task and its use", ylabel="updates")
    for axes in (curve, histogram):
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    return figure
