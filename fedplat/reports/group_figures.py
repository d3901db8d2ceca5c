"""The figures of speed groups and of classes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fedplat.core import units
from fedplat.reports import speed_groups
from fedplat.reports.group_tables import Rows, holders, shown_classes
from fedplat.reports.style import WIDTH, in_percent, legend, short, svg

_DATA, _CHANGE, _ACCURACY = "#9aa3ab", "#0072b2", "#009e73"
#: Those that were heard are blue, and the others are not.
_GROUP_COLOURS = dict(
    zip(
        speed_groups.NAMES,
        [
            *("#a6d4f2", "#4a9fd4", "#08457e", "#4a9fd4", "#6a3d9a", "#e69f00"),
            *("#d55e00", "#c9c92c", "#bbbbbb", "#cc79a7", "#444444"),
        ],
        strict=True,
    )
)


def _bars(axes: Axes, shares: Sequence[float | None], colour: str, height: float, shift: float = 0.0) -> None:
    bars = axes.barh(np.arange(len(shares)) + shift, [share or 0.0 for share in shares], height, color=colour)
    axes.bar_label(bars, [units.percent(share) for share in shares], padding=3, fontsize=8)


def _across(axes: Axes, label: str, most: float = 1.08) -> None:
    axes.set(xlabel=label, xlim=(0, most), axisbelow=True)
    axes.grid(True, axis="x")
    in_percent(axes.xaxis)


@svg
def shares(groups: Rows) -> Figure:
    """Each group's share of the data beside its share of the change, or else of the updates; and its accuracy."""
    has_accuracy = any(group["accuracy"] is not None for group in groups)
    figure = Figure((WIDTH, 1.1 + 0.5 * len(groups)))
    left, *right = figure.subplots(1, 1 + has_accuracy, sharey=True, squeeze=False)[0]
    has_change = groups[0]["change_share"] is not None
    data, say = ([g[key] for g in groups] for key in ("data_share", "change_share" if has_change else "update_share"))
    _bars(left, data, _DATA, 0.36, -0.19)
    _bars(left, say, _CHANGE, 0.36, 0.19)
    _across(left, "share", 1.08 * max(filter(None, data + say), default=1))
    left.set_yticks(range(len(groups)), [group["group"] for group in groups])
    left.set_ylim(len(groups) - 0.5, -0.5)
    for axes in right:
        _bars(axes, [group["accuracy"] for group in groups], _ACCURACY, 0.5)
        _across(axes, "accuracy")
    name = "share of the model's change" if has_change else "share of the updates used"
    legend(figure, {"share of the data": Patch(color=_DATA), name: Patch(color=_CHANGE)}, 2)
    return figure


@svg
def classes(scores: Rows, groups: Rows) -> Figure:
    """Each class's accuracy, and the groups that hold its training samples."""
    numbers, held = shown_classes(scores), holders(groups)
    figure = Figure((WIDTH, 0.8 + 0.3 * bool(held) + 0.22 * len(numbers)))
    left, *right = figure.subplots(1, 1 + bool(held), sharey=True, squeeze=False)[0]
    _bars(left, [scores[number]["accuracy"] for number in numbers], _ACCURACY, 0.7)
    _across(left, "test accuracy")
    left.set_yticks(range(len(numbers)), [short(scores[number]["class"] or "") for number in numbers])
    left.set_ylim(len(numbers) - 0.5, -0.5)
    for axes in right:
        starts = np.zeros(len(numbers))
        for name, own in held.items():
            axes.barh(range(len(numbers)), own[numbers], 0.7, starts, color=_GROUP_COLOURS[name])
            starts = starts + own[numbers]
        _across(axes, "who holds its training samples", 1.0)
        legend(figure, {name: Patch(color=_GROUP_COLOURS[name]) for name in held}, 8)
    return figure
