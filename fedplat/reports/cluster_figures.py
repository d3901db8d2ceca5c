"""The figures and tables of clusters, tiers, clients' own scores and staleness."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedplat.core import units
from fedplat.reports.run import Run
from fedplat.reports.style import COLOURS, WIDTH, colour_of, legend, short, spreads, svg
from fedplat.reports.tables import TextTable

_MOST_ROWS = 24

_MOST_GROUPS = 40


@svg
def clusters(content: Mapping[str, Any], class_names: Sequence[str]) -> Figure:
    """The dendrogram, if there is one, and each cluster's label mix, if the run knew it."""
    mixes = [cluster for cluster in content["clusters"] if cluster["label_counts"]][:_MOST_ROWS]
    figure = Figure((WIDTH, max(3.0, 1.2 + 0.22 * len(mixes))))
    panels = list(figure.subplots(1, bool(content["dendrogram"]) + bool(mixes), squeeze=False)[0])
    if content["dendrogram"]:
        _dendrogram(panels.pop(0), content["dendrogram"])
    if mixes:
        table, names = np.array([cluster["label_counts"] for cluster in mixes], float), list(class_names)
        if len(names) > len(COLOURS):
            common = np.argsort(-table.sum(0), kind="stable")[: len(COLOURS) - 1]
            table = np.column_stack([table[:, common], np.delete(table, common, 1).sum(1)])
            names = [*(names[index] for index in common), "others"]
        shares, rows = table / table.sum(1, keepdims=True).clip(min=1), range(len(mixes))
        for index, column in enumerate(shares.T):
            panels[0].barh(rows, column, left=shares[:, :index].sum(1), color=colour_of(index))
        panels[0].set_yticks(rows, [f"{c['cluster']} ({len(c['members']):,} clients)" for c in mixes])
        panels[0].set(
            xlabel="share of the cluster's samples", ylabel="cluster", xlim=(0, 1), ylim=(len(mixes) - 0.5, -0.5)
        )
        panels[0].xaxis.set_major_formatter(PercentFormatter(1))
        legend(figure, {name: Patch(color=colour_of(index)) for index, name in enumerate(names)}, 10)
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


def _groups(scores: Sequence[Mapping[str, Any]]) -> dict[str, list[float]]:
    groups: dict[str, list[float]] = defaultdict(list)
    for key, name in (("cluster", "cluster {}"), ("device", "{}")):
        if len(values := sorted({score[key] for score in scores} - {None})) > 1:
            for score in sorted((s for s in scores if s[key] in values[:_MOST_ROWS]), key=lambda score: score[key]):
                groups[name.format(score[key])].append(score["accuracy"])
    return {"all clients": [score["accuracy"] for score in scores]} | dict(list(groups.items())[:_MOST_GROUPS])


@svg
def fairness(run: Run, scores: Sequence[Mapping[str, Any]]) -> Figure:
    """Clients' accuracy on their own samples: over the rounds, and at the last evaluation by cluster and device."""
    groups, lines = _groups(scores), [line for line in run.rounds if line["client_accuracy"] is not None]
    figure = Figure((WIDTH, max(2.8, 1 + 0.3 * len(groups))))
    course, last = figure.subplots(1, 2)
    for index, (key, name) in enumerate((("client_accuracy", "mean"), ("worst_tenth", "worst tenth"))):
        marker = "o" if len(lines) < 15 else ""
        course.plot(
            [r["round"] for r in lines], [r[key] for r in lines], color=colour_of(index), label=name, marker=marker
        )
    course.set(xlabel="round", ylabel="clients' accuracy", xlim=(0, None), ylim=(0, 1.02))
    course.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    course.yaxis.set_major_formatter(PercentFormatter(1))
    course.grid(alpha=0.25)
    course.legend()
    spreads(last, list(groups.values()))
    last.set_yticks(range(len(groups)), [short(name) for name in groups])
    last.set(xlabel="clients' accuracy at the last evaluation", xlim=(0, 1.02))
    last.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def fairness_table(scores: Sequence[Mapping[str, Any]]) -> TextTable:
    return TextTable.of(
        [
            {
                "group": name,
                "clients": f"{len(values):,}",
                "mean": units.percent(float(np.mean(values))),
                "worst tenth": units.percent(float(np.mean(sorted(values)[: math.ceil(len(values) / 10)]))),
                "spread": f"{100 * np.std(values):.1f} points",
            }
            for name, values in _groups(scores).items()
        ],
        "The spread is a standard deviation. With few held-out samples a client, much of it is chance.",
    )


@svg
def staleness(run: Run, counts: Counter[int]) -> Figure:
    figure = Figure((WIDTH, 2.6))
    course, spread = figure.subplots(1, 2)
    course.plot([r["round"] for r in run.rounds], np.array([r["staleness"] for r in run.rounds], float), linewidth=1)
    course.set(xlabel="round", ylabel="mean staleness", xlim=(0, None), ylim=(0, None))
    spread.bar(list(counts), list(counts.values()), color=colour_of(0))
    spread.set(xlabel="server steps between a task and its use", ylabel="updates")
    for axes in (course, spread):
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    return figure


def traffic(runs: Mapping[str, Run]) -> TextTable | None:
    """None unless some run has tiers."""
    lasts = {name: run.rounds[-1] for name, run in runs.items() if run.rounds}
    if all(last["root_down_bytes"] is None for last in lasts.values()):
        return None
    rows = []
    for name, last in lasts.items():
        root = "root_" if last["root_down_bytes"] is not None else ""
        rows.append(
            {
                "run": name,
                "from clients": units.size(last["up_bytes"]),
                "to clients": units.size(last["down_bytes"]),
                "to the root": units.size(last[f"{root}up_bytes"]),
                "from the root": units.size(last[f"{root}down_bytes"]),
            }
        )
    return TextTable.of(rows, "With no tiers, clients' traffic is the root's.")
