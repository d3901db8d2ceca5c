"""What all figures share: colours, axes, legends, and saving as SVG or PDF."""

from __future__ import annotations

import functools
import io
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

P = ParamSpec("P")

WIDTH = 11.0
TARGET_LINE: dict[str, Any] = {"color": "#888888", "linestyle": "--", "linewidth": 0.8}
COLOURS = (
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
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "svg.hashsalt": "fedplat",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def saved(draw: Callable[[], Figure], *kinds: str) -> dict[str, bytes]:
    """The figure as a file of each kind: svg or pdf."""
    files = {}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        warnings.filterwarnings("ignore", "constrained_layout not applied")
        figure = draw()
        for kind in kinds:
            undated = {"Date" if kind == "svg" else "CreationDate": None, "Creator": None}
            figure.savefig(content := io.BytesIO(), format=kind, metadata=undated)
            figure.set_layout_engine("none")
            files[kind] = content.getvalue()
    return files


def svg(draw: Callable[P, Figure]) -> Callable[P, str]:
    @functools.wraps(draw)
    def drawn(*args: P.args, **kwargs: P.kwargs) -> str:
        return saved(lambda: draw(*args, **kwargs), "svg")["svg"].decode()

    return drawn


def colour_of(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def line_style(index: int) -> dict[str, Any]:
    return {"color": colour_of(index), "linestyle": ("-", "--", ":")[index // len(COLOURS) % 3], "linewidth": 1.4}


def short(name: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return printable if len(printable) <= 36 else f"{printable[:17]}…{printable[-18:]}"


def legend(figure: Figure, entries: Mapping[str, Any], columns: int) -> None:
    labels = [short(name) for name in entries]
    figure.legend(list(entries.values()), labels, loc="outside lower center", ncols=min(len(entries), columns))


def line_keys(names: Iterable[str]) -> dict[str, Line2D]:
    """A legend's entries for lines that were drawn in this order."""
    return {name: Line2D([], [], **line_style(index)) for index, name in enumerate(names)}


def class_colours(figure: Figure, counts: np.ndarray, class_names: Sequence[str]) -> np.ndarray:
    """Add a legend of the classes, and return `counts` with a column for each colour. The rarest classes share one."""
    names = list(class_names)
    if len(names) > len(COLOURS):
        common = np.argsort(-counts.sum(0), kind="stable")[: len(COLOURS) - 1]
        counts = np.column_stack([counts[:, common], np.delete(counts, common, 1).sum(1)])
        names = [*(names[index] for index in common), "others"]
    legend(figure, {name: Patch(color=colour_of(index)) for index, name in enumerate(names)}, 10)
    return counts


def in_percent(*axes: Axis) -> None:
    for axis in axes:
        axis.set_major_formatter(PercentFormatter(1))


def by_round(axes: Axes, ylabel: str, ticks: int = 6, **settings: Any) -> None:
    """Label a panel that has the rounds across."""
    axes.set(xlabel="round", ylabel=ylabel, **{"xlim": (0, None)} | settings)
    axes.xaxis.set_major_locator(MaxNLocator(ticks, integer=True))
    axes.grid(True)


def spreads(axes: Axes, columns: Sequence[Sequence[float]]) -> None:
    """For each column: a dot at the median, a bar over the middle half, a line from the 5th to the 95th percentile."""
    for row, values in enumerate(columns):
        low, lower, median, upper, high = np.percentile(values, [5, 25, 50, 75, 95])
        axes.hlines([row, row], [low, lower], [high, upper], color=colour_of(row), linewidth=[1, 7])
        axes.plot(median, row, "o", color="white", markeredgecolor=colour_of(row), markeredgewidth=1.5)
    axes.set(ylim=(len(columns) - 0.5, -0.5), xlim=(0, 1.1 * axes.get_xlim()[1]))
    axes.grid(True, axis="x")
