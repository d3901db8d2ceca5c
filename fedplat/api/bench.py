"""`fedplat.bench`."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from fedplat.api.overrides import as_layer
from fedplat.config.load import Source
from fedplat.core.files import PathLike
from fedplat.reports.suites.comparison import Comparison
from fedplat.suites.plan import plan
from fedplat.suites.run import Resources, run_suite


def bench(
    suite: Source,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    dry_run: bool = False,
    jobs: int | None = None,
    ray: str | None = None,
    cpus: float | None = None,
    gpus: float | None = None,
) -> Comparison:
    """Run every variant of a suite in every cell, and compare them.

    Args:
        suite: The name of a shipped suite, the path of a suite file, or its settings as a dict.
        overrides: Settings to lay over the suite's base experiment. Keys may be dotted.
        out: The folder for the runs, the tables and the report. Runs that it already has are kept.
        resume: With no `out`, take the suite's latest folder under `runs/`, and not a new one.
        dry_run: Run selection, planning and the clock, with no training.
        jobs: Runs at once, each in its own process. By default one for each core; 0 runs them in this process.
        ray: The address of a Ray cluster to run on.
        cpus: CPUs that each run asks Ray for. By default its threads.
        gpus: GPUs that each run asks Ray for, which may be a fraction.
    """
    planned = plan(suite, [as_layer(overrides)], dry_run)
    for caveat in planned.caveats:
        logging.getLogger("fedplat").warning("%s", caveat)
    return run_suite(planned, out, resume, Resources(jobs, ray, cpus, gpus))
