"""Writes a comparison's page, tables and figures into its suite's folder."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fedplat.core import run_format
from fedplat.core.files import write_atomically
from fedplat.reports.html import render
from fedplat.reports.suites import exports
from fedplat.reports.suites.comparison import Comparison
from fedplat.reports.suites.tables import Tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FIGURES = "figures"
#: Past these, a page would take minutes to draw and be of no use to read.
_MOST_CELLS_DRAWN, _MOST_CELLS_MAPPED = 64, 256


def write_suite_report(comparison: Comparison, page: Path | None = None) -> Path:
    """The tables come first, so that nothing in drawing can lose them. With `page`, only that file is written."""
    from fedplat.reports.style import saved
    from fedplat.reports.suites import figures

    folder, tables = comparison.path, Tables.of(comparison)
    if page is None:
        _write_tables(comparison, tables)

    def drawn(name: str, draw: Callable[[], Figure]) -> str:
        files = saved(draw, "svg", *["pdf"] * (page is None))
        for kind, content in files.items() if page is None else ():
            write_atomically(folder / _FIGURES / f"{name}.{kind}", content, durable=False)
        return files["svg"].decode()

    many = len(tables.cells) > 1
    settings = [
        {
            "number": number,
            "title": tables.manifest.title(cell),
            "table": tables.full(cell),
            "figure": number <= _MOST_CELLS_DRAWN
            and drawn(f"setting-{number}", partial(figures.cell_figure, tables, cell)),
        }
        for number, cell in enumerate(tables.cells, 1)
    ]
    is_mapped = many and len(tables.cells) <= _MOST_CELLS_MAPPED
    text = render(
        "suite.html.jinja",
        manifest=tables.manifest,
        note=tables.note(),
        overall=many and len(tables.variants) > 1 and tables.overall(),
        winners=tables.winners(),
        heat_map=is_mapped and drawn("heat-map", partial(figures.heat_maps, tables)),
        settings=settings,
        most_drawn=_MOST_CELLS_DRAWN,
        has_scores=any(trial.summary.get("worst_tenth") is not None for trial in tables.manifest.trials),
        is_dry=tables.is_dry,
        failures=[trial for trial in tables.manifest.trials if trial.error],
    )
    write_atomically(page := page or folder / run_format.REPORT, text)
    return page


def _write_tables(comparison: Comparison, tables: Tables) -> None:
    """Also empties the folder of figures, since an earlier suite there may have had more cells."""
    folder, full = comparison.path, tables.full()
    write_atomically(folder / "table.csv", exports.as_csv(comparison.rows))
    write_atomically(folder / "runs.csv", exports.as_csv(comparison.runs))
    write_atomically(folder / "table.md", exports.as_markdown(full))
    write_atomically(folder / "table.tex", exports.as_latex(full))
    (folder / _FIGURES).mkdir(exist_ok=True)
    for pattern in ("setting-[0-9]*.svg", "setting-[0-9]*.pdf", "heat-map.svg", "heat-map.pdf"):
        for earlier in (folder / _FIGURES).glob(pattern):
            earlier.unlink()
