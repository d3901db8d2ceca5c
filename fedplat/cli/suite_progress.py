"""Shows a suite's plan, and then a line for each run. On a terminal a bar stays below them."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from fedplat.cli.terminal import complain, say
from fedplat.core import units
from fedplat.core.errors import printable
from fedplat.reports.suites.manifest import Trial
from fedplat.reports.tables import time_to_target
from fedplat.suites.plan import Plan
from fedplat.suites.run import Watcher


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def show_plan(plan: Plan) -> None:
    suite, cells = plan.suite, len(plan.entries) // len(plan.suite.variants)
    factors = (_counted(cells, "setting"), _counted(len(suite.variants), "variant"), _counted(len(plan.seeds), "seed"))
    tuning = f", and {plan.tuning_runs:,} to tune" if plan.tuning_runs else ""
    say(f"Plan: {_counted(plan.runs, 'dry run' if plan.is_dry else 'run')} ({' x '.join(factors)}{tuning}).")
    lists: list[tuple[str, Iterable[object]]] = [*suite.axes.items(), ("variants", [v.name for v in suite.variants])]
    for name, items in (*lists, ("seeds", plan.seeds), *[("tuning seeds", plan.tune_seeds)] * bool(tuning)):
        say("  " + printable(f"{name}: {'; '.join(map(str, items))}"))
    for caveat in plan.caveats:
        complain(printable(caveat, 1000))


class SuiteDisplay(Watcher):
    def __init__(self, plan: Plan) -> None:
        self._total, self._done, self._ran, self._unsaid = plan.runs, 0, 0, 0
        self._began = time.monotonic()
        self._bar: Progress | None = None
        if sys.stdout.isatty():
            self._bar = Progress(BarColumn(16), TextColumn("{task.description}"), console=Console(), transient=True)
            self._task = self._bar.add_task("loading each data set and model", total=None)

    def __enter__(self) -> SuiteDisplay:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._say_kept()
        if self._bar:
            self._bar.stop()

    def started(self, plan: Plan) -> None:
        self._began = time.monotonic()
        if self._bar:
            self._bar.update(self._task, description="running")

    def ended(self, trial: Trial, was_kept: bool) -> None:
        self._done += 1
        if was_kept:
            self._unsaid += 1
            return
        self._say_kept()
        self._ran += 1
        left_s = (time.monotonic() - self._began) / self._ran * (self._total - self._done)
        left, count = f"{timedelta(seconds=round(left_s))} left", f"{self._done:>{len(str(self._total))}}/{self._total}"
        name = ", ".join(filter(None, (*trial.cell, trial.variant, trial.tuned, f"seed {trial.seed}")))
        say(f"[{count}, {left}] {'tuning ' * trial.is_tuning}{printable(f'{name}: {_result(trial)}', 500)}")
        if self._bar:
            description = f"{count}, {left}" if self._done < self._total else "drawing the figures"
            self._bar.update(self._task, description=description, completed=self._done, total=self._total)

    def _say_kept(self) -> None:
        if self._unsaid:
            say(f"Kept {_counted(self._unsaid, 'run')} that the folder already had.")
        self._unsaid = 0


def _result(trial: Trial) -> str:
    summary = trial.summary
    if not trial.is_sound:
        return f"failed: {trial.error}" if trial.error else "diverged"
    if summary["accuracy"] is not None:
        return time_to_target(summary) or f"accuracy {units.percent(summary['accuracy'])}"
    return f"clock {units.duration(summary['clock_s'])}" if summary["loss"] is None else f"loss {summary['loss']:.3g}"
