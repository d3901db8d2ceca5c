"""`fedplat.report`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from fedplat.core import run_format
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, file_in, user_path
from fedplat.reports.html import check_replaceable
from fedplat.reports.page import write_report
from fedplat.reports.run import Run, as_run
from fedplat.reports.suites.comparison import load_suite
from fedplat.reports.suites.page import write_suite_report


def report(
    runs: Run | PathLike | Iterable[Run | PathLike], out: PathLike | None = None, *, round: int | None = None
) -> Path:
    """Write one report for some runs, and return its path.

    Args:
        runs: Runs or their folders, or one suite's folder.
        out: The file to write. By default `report.html` in a single run's folder, else in the current one.
        round: The round whose timeline is shown. By default the last one that every run has.
    """
    given = [runs] if isinstance(runs, Run | str | os.PathLike) else list(runs)
    if not given:
        raise InputError("a report needs at least one run.")
    if len(given) == 1 and not isinstance(given[0], Run) and (user_path(given[0]) / run_format.SUITE).is_file():
        if round is not None:
            raise InputError("round: a suite's page has no timeline. Name some of its run folders instead.")
        check_replaceable(user_path(given[0]) / run_format.REPORT)
        return write_suite_report(load_suite(given[0]), None if out is None else _destination(out))
    distinct = list({run.path.resolve(): run for run in map(as_run, given)}.values())
    default = distinct[0].path if len(distinct) == 1 else Path()
    return write_report(distinct, _destination(default if out is None else out), round)


def _destination(given: PathLike) -> Path:
    path = file_in(user_path(given), run_format.REPORT)
    check_replaceable(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {path.parent}: {error.strerror}. Choose another file with --out.") from error
    return path
