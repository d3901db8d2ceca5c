"""Prints to the terminal. Users' text is never read as markup."""

from __future__ import annotations

import logging
import os
import sys
import time
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from fedplat.core import run_format, units
from fedplat.core.errors import printable
from fedplat.core.logs import logging_to

if TYPE_CHECKING:
    from fedplat.reports.run import Run
    from fedplat.reports.tables import TextTable

_ENDINGS = {
    "finished": "Finished after",
    "target": "Stopped at the target after",
    "plateau": "Stopped on a plateau after",
}


def say(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:
        # The reader has gone, as under `| head`. That is no reason to end a run.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def complain(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class _Notices(logging.Handler):
    """Shows each distinct notice once, however many of a suite's runs give it, and every event with its time."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "fedplat.events":
            complain(f"{time.strftime('%H:%M:%S')} {record.getMessage()}")
        elif (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            complain(message)


def notices() -> AbstractContextManager[None]:
    return logging_to(_Notices())


def show_table(table: TextTable) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (
        Column(printable(name), justify="right" if place >= table.names else "left", overflow="fold")
        for place, name in enumerate(table.columns)
    )
    drawn = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in table.rows:
        drawn.add_row(*(printable(cell) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(drawn)
    say("\n".join(line.rstrip() for line in captured.get().splitlines()))
    if table.note:
        say(table.note)


def show_run(run: Run) -> None:
    from fedplat.reports.tables import is_real, metrics_text, time_to_target, uploaded

    summary = run.summary
    lost = ", ".join(f"{summary[key]:,} {key}" for key in ("late", "dropped", "refused") if summary[key])
    clock = "measured" if is_real(summary) else "simulated"
    engine = f" on the {summary['engine']} engine" if summary["mode"] == run_format.Mode.SIMULATION else ""
    lines = {
        "accuracy": f"{units.percent(summary['accuracy'])} (best {units.percent(summary['best_accuracy'])})"
        if summary["accuracy"] is not None
        else "none, since this is a dry run" * (summary["mode"] == run_format.Mode.DRY_RUN),
        "loss": "" if summary["loss"] is None else f"{summary['loss']:.4g}",
        "clients": f"{units.percent(summary['client_accuracy'])} on their own samples, worst tenth "
        f"{units.percent(summary['worst_tenth'])}"
        if summary["client_accuracy"] is not None
        else "",
        "metrics": metrics_text(summary["metrics"]),
        "privacy": ""
        if summary["epsilon"] is None
        else f"epsilon {summary['epsilon']:.3g} at delta {run.experiment['privacy']['delta']:g}",
        "target": time_to_target(summary),
    }
    if summary["selected"] is not None:
        lines |= {
            "clock": f"{units.duration(summary['clock_s'])} {clock}, {units.percent(summary['idle_share'])} idle",
            "updates": f"{summary['aggregated']:,} of {summary['selected']:,} used" + (f" ({lost})" if lost else ""),
            "traffic": f"{uploaded(summary)} up, {units.size(summary['down_bytes'])} down",
            "wall time": f"{units.duration(summary['wall_s'])}{engine}",
        }
    say(f"{_ENDINGS[summary['status']]} round {summary['rounds']:,}.")
    for name, text in lines.items():
        if text:
            say(f"  {name:<10} {text}")
    page = run.path / run_format.REPORT
    say(f"Report: {page}" if page.exists() else f"Run folder: {run.path}")
