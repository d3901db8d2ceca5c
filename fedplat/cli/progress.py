"""Shows a run's progress: a live bar on a terminal, and plain lines when piped."""

from __future__ import annotations

import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from fedplat.cli.terminal import say
from fedplat.core import units
from fedplat.core.run_format import RoundRecord

# Piped output gets a line for each tenth of the run, and one whenever this long has passed without one.
_QUIET_S = 5.0


class RoundDisplay:
    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self._first: RoundRecord | None = None
        self._accuracy: float | None = None
        self._unprinted, self._printed_at = "", 0.0
        self._bar: Progress | None = None
        if sys.stdout.isatty():
            text = TextColumn("{task.description}", markup=False)
            self._bar = Progress(BarColumn(16), text, console=Console(), refresh_per_second=4)
            self._task = self._bar.add_task("preparing", total=None)

    def __enter__(self) -> RoundDisplay:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.update(self._task, visible=self._first is not None)
            self._bar.stop()
        elif self._unprinted:
            say(self._unprinted)

    def show(self, record: RoundRecord) -> None:
        first = self._first = self._first or record
        if record.accuracy is not None:
            self._accuracy = record.accuracy
        # The first round also pays for warming up, so it is used only while it is the only one.
        timed = record.round - first.round
        round_s = (record.wall_s - first.wall_s) / timed if timed else record.wall_s / record.round
        left = timedelta(seconds=round(round_s * (self._rounds - record.round)))
        line = (
            f"round {record.round}/{self._rounds}  clock {units.duration(record.clock_s)}  "
            + ("" if self._accuracy is None else f"accuracy {units.percent(self._accuracy)}  ")
            + f"{left} left"
        )
        if self._bar:
            self._bar.update(self._task, description=line, completed=record.round, total=self._rounds)
        elif (
            not timed
            or record.round % max(1, self._rounds // 10) == 0
            or time.monotonic() > self._printed_at + _QUIET_S
        ):
            say(line)
            self._unprinted, self._printed_at = "", time.monotonic()
        else:
            self._unprinted = line
