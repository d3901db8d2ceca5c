"""Shows how a run or a suite goes: with a live bar on a terminal, and in plain lines when piped."""

from __future__ import annotations

import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from fedplat.cli.terminal import counted, say
from fedplat.core import units
from fedplat.core.errors import printable
from fedplat.core.run_format import RoundRecord
from fedplat.reports.tables import time_to_target

if TYPE_CHECKING:
    from fedplat.reports.suites.manifest import Trial

# Piped output gets a line for each tenth of the run, and one whenever this long has passed without one.
_QUIET_S = 5.0


class _Display:
    def __init__(self, total: int, description: str) -> None:
        self._total = total
        self._has_bar = sys.stdout.isatty()
        #: A line that is printed at the end, unless something takes its place.
        self._pending = ""
        text = TextColumn("{task.description}", markup=False)
        self._bar = Progress(BarColumn(16), text, console=Console(), refresh_per_second=4)
        self._task = self._bar.add_task(description, total=None)
        self._keeps_bar = False

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._print_pending()
        if self._has_bar:
            self._bar.live.transient = not self._keeps_bar
            self._bar.stop()

    def _update(self, done: int, description: str) -> None:
        self._bar.update(self._task, description=description, completed=done, total=self._total)

    def _left(self, done: int, each_s: float) -> str:
        return f"{timedelta(seconds=round(each_s * (self._total - done)))} left"

    def _print_pending(self) -> None:
        if self._pending:
            say(self._pending)
        self._pending = ""


class RoundDisplay(_Display):
    def __init__(self, rounds: int) -> None:
        super().__init__(rounds, "preparing")
        self._first: RoundRecord | None = None
        self._score = ""
        self._printed_at = 0.0

    def show(self, record: RoundRecord) -> None:
        first = self._first = self._first or record
        if record.accuracy is not None:
            self._score = f"accuracy {units.percent(record.accuracy)}  "
        elif record.loss is not None:
            self._score = f"loss {record.loss:.4g}  "
        # The first round also pays for warming up, so it is used only while it is the only one.
        timed = record.round - first.round
        round_s = (record.wall_s - first.wall_s) / timed if timed else record.wall_s / record.round
        left = self._left(record.round, round_s)
        line = f"round {record.round}/{self._total}  clock {units.duration(record.clock_s)}  {self._score}{left}"
        if self._has_bar:
            self._keeps_bar = True
            self._update(record.round, line)
            return
        self._pending = line
        is_tenth = record.round % max(1, self._total // 10) == 0
        if not timed or is_tenth or time.monotonic() > self._printed_at + _QUIET_S:
            self._print_pending()
            self._printed_at = time.monotonic()


class SuiteDisplay(_Display):
    """A line for each run, above the bar."""

    def __init__(self, runs: int) -> None:
        super().__init__(runs, "loading each data set and model")
        self._done = self._ran = self._kept = 0
        self._began = time.monotonic()

    def started(self) -> None:
        self._began = time.monotonic()
        self._bar.update(self._task, description="running")

    def ended(self, trial: Trial, was_kept: bool) -> None:
        self._done += 1
        if was_kept:
            self._kept += 1
            self._pending = f"Kept {counted(self._kept, 'run')} that the folder already had."
            return
        self._print_pending()
        self._kept = 0
        self._ran += 1
        left = self._left(self._done, (time.monotonic() - self._began) / self._ran)
        count = f"{self._done:>{len(str(self._total))}}/{self._total}, {left}"
        name = ", ".join(filter(None, (*trial.cell, trial.variant, trial.tuned, f"seed {trial.seed}")))
        say(f"[{count}] {'tuning ' * trial.is_tuning}{printable(f'{name}: {_result(trial)}', 500)}")
        self._update(self._done, count if self._done < self._total else "drawing the figures")


def _result(trial: Trial) -> str:
    summary = trial.summary
    if not trial.succeeded:
        return f"failed: {trial.error}" if trial.error else "diverged"
    if summary["accuracy"] is not None:
        return time_to_target(summary) or f"accuracy {units.percent(summary['accuracy'])}"
    return f"clock {units.duration(summary['clock_s'])}" if summary["loss"] is None else f"loss {summary['loss']:.3g}"
