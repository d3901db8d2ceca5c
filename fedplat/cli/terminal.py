"""Prints to the terminal. Users' text is never read as markup."""

from __future__ import annotations

import logging
import os
import sys
import time
from contextlib import AbstractContextManager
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
    print(text, file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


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
