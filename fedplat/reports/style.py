"""The look that all figures share, and their way to the text of an SVG image."""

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

P = ParamSpec("P")

WIDTH = 11.0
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
    figure.legend(
        list(entries.values()),
        [short(name) for name in entries],
        loc="outside lower center",
        ncols=min(len(entries), columns),
    )


def spreads(axes: Axes, columns: Sequence[Sequence[float]]) -> None:
    """For each column: a dot at the median, a bar over the middle half, a line from the 5th to the 95th percentile."""
    for row, values in enumerate(columns):
        low, lower, median, upper, high = np.percentile(values, [5, 25, 50, 75, 95])
        axes.hlines([row, row], [low, lower], [high, upper], color=colour_of(row), linewidth=[1, 7])
        axes.plot(median, row, "o", color="white", markeredgecolor=colour_of(row), markeredgewidth=1.5)
    axes.set(ylim=(len(columns) - 0.5, -0.5), xlim=(0, 1.1 * axes.get_xlim()[1]))
    axes.grid(axis="x", alpha=0.25)
