"""Runs a suite, and compares its variants."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedplat.core import records
from fedplat.core.errors import DivergedError
from fedplat.core.files import numbered_folder, user_path, write_json
from fedplat.experiments import folder as folders
from fedplat.experiments.loading import Layer, Source
from fedplat.experiments.suite import PlannedRun, plan
from fedplat.reports.comparison import Comparison, Trial, compare
from fedplat.reports.run import Run, load_run

#: Told the number of runs done, the number of all, and the run just finished.
OnRun = Callable[[int, int, Trial], object]


def bench(
    suite: Source,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
) -> Comparison:
    """Run every variant of a suite, and compare each at its best tuned values.

    Args:
        suite: The path of a suite file, or its settings as a dict.
        overrides: Settings to lay over the suite's base experiment. Keys may be dotted.
        out: The folder for the runs, the tables and the report. By default a new one under `runs/`.
        resume: Keep the runs that the folder already has, and finish the others.
    """
    return run_suite(suite, [Layer.of(overrides or {}, "overrides")], out, resume, lambda *_: None)


def run_suite(
    source: Source, overrides: Sequence[Layer], out: str | os.PathLike[str] | None, resume: bool, on_run: OnRun
) -> Comparison:
    suite, planned = plan(source, overrides)
    name = "suite" if isinstance(source, Mapping) else Path(source).stem
    folder = numbered_folder(name, resume=resume) if out is None else user_path(out)
    with folders.claimed(folder, resume, lambda path: (path / records.SUITE).is_file()):
        _rehearse(planned)
        write_json(
            folder / records.SUITE,
            {"format": records.RUN_FORMAT, "runs": [run.subfolder.as_posix() for run in planned]},
        )
        trials: list[Trial] = []
        for run in planned:
            trials.append(Trial(run.variant, run.tuned, run.experiment.seed, _run(run, folder / run.subfolder, resume)))
            on_run(len(trials), len(planned), trials[-1])
        targeted = all(run.experiment.evaluate.target_accuracy for run in planned)
        best_by = suite.best_by or ("time_to_target_s" if targeted else "accuracy")
        return compare(trials, best_by, suite.baseline or suite.variants[0].name, folder, suite.description)


def _rehearse(planned: Sequence[PlannedRun]) -> None:
    """Load each distinct set-up once, so that bad data or a bad model is refused before the first run."""
    from fedplat.experiments.preparation import fleet_of, prepare

    experiments = (run.experiment for run in planned)
    for experiment in {
        repr((e.data, e.model, e.fleet, e.engine, e.strategy.transform)): e for e in experiments
    }.values():
        prepared = prepare(experiment)
        _ = fleet_of(experiment, prepared.local.data.sizes, prepared.cost).able
        if experiment.engine.kind == "batched":
            experiment.engine.choose(prepared.local, prepared.cost)


def _run(run: PlannedRun, folder: Path, resume: bool) -> Run:
    from fedplat.experiments.running import run_experiment

    try:
        return run_experiment(run.experiment, folder, resume=resume and folder.exists())
    except DivergedError:
        return load_run(folder)
