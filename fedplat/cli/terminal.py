"""Prints to the terminal. Users' text is never read as markup."""

from __future__ import annotations

import datetime
import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fedplat.core.errors import printable
from fedplat.core.logs import logging_to

if TYPE_CHECKING:
    from fedplat.reports.tables import TextTable


def say(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:
        # The reader has gone, as under `| head`. That is no reason to end a run.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def complain(text: str) -> None:
    # In one write, since several threads log.
    print(f"{text}\n", end="", file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class _Notices(logging.Handler):
    """Shows each distinct notice once, however many of a suite's runs give it, and every event with its time."""

    as_json = False

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message, job, is_event = record.getMessage(), getattr(record, "job", None), record.name == "fedplat.events"
        if message in self._shown:
            return
        self._shown.update([message] * (not is_event))
        if is_event and not _Notices.as_json:
            message = f"{time.strftime('%H:%M:%S')} {f'Job {job}: ' * (job is not None)}{message}"
        note(message, record.levelname.lower(), job)


@contextmanager
def notices() -> Iterator[None]:
    _Notices.as_json = False
    with logging_to(_Notices()):
        yield


def log_as_json(is_wanted: bool) -> None:
    _Notices.as_json = is_wanted


def note(text: str, level: str = "info", job: int | None = None) -> None:
    """One line of the log."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    complain(json.dumps({"time": now, "level": level, "job": job, "message": text}) if _Notices.as_json else text)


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
