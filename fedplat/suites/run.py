"""Runs a suite: tunes each variant, runs it on the reported seeds, and compares."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedplat.clients.engines.settings import EngineSettings
from fedplat.config.experiment import Experiment
from fedplat.config.load import Layer, Source
from fedplat.core import provenance, run_format, usercode
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, numbered_folder, user_path
from fedplat.reports.page import check_replaceable
from fedplat.reports.suites.comparison import Comparison, rank
from fedplat.reports.suites.manifest import Study, Trial
from fedplat.runner import folder as folders
from fedplat.suites import inputs
from fedplat.suites.executors.local import Processes
from fedplat.suites.executors.ray import Cluster
from fedplat.suites.jobs import Executor, Job, Runner
from fedplat.suites.plan import Entry, Plan, plan

log = logging.getLogger("fedplat")


@dataclass(frozen=True)
class Workforce:
    """Who does the runs. Each field is an option of `fedplat bench`."""

    jobs: int | None = None
    ray: str | None = None
    cpus: float | None = None
    gpus: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("jobs", self.jobs), ("cpus", self.cpus), ("gpus", self.gpus)):
            if value is not None and not (
                isinstance(value, int if name == "jobs" else int | float) and 0 <= value <= 1024
            ):
                raise InputError(f"--{name}: found {value!r}, but it should be a number from 0 to 1,024.")
            if value is not None and (name == "jobs") == (self.ray is not None):
                raise InputError(
                    f"--{name} {'is for this machine, and not for' if name == 'jobs' else 'goes with'} --ray."
                )


class Watcher:
    """Is told how a suite goes."""

    def started(self, plan: Plan) -> None:
        """Every check has passed."""
        for caveat in plan.caveats:
            log.warning("%s", caveat)

    def ended(self, trial: Trial, was_kept: bool) -> None:
        """A run has ended, or was found in the folder."""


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
    planned = plan(suite, [Layer.of(overrides or {}, "overrides")], dry_run)
    return run_suite(planned, out, resume, Workforce(jobs, ray, cpus, gpus), Watcher())


def run_suite(plan: Plan, out: PathLike | None, resume: bool, workforce: Workforce, watcher: Watcher) -> Comparison:
    from fedplat.reports.suites.outputs import write_outputs

    folder = numbered_folder(plan.name, resume=resume) if out is None else user_path(out)
    with folders.claimed(folder, True, lambda path: (path / run_format.SUITE).is_file()):
        check_replaceable(folder / run_format.REPORT)
        with _executor(plan, workforce) as executor:
            engines = _rehearse(plan, is_for_gpus=bool(workforce.gpus))
            watcher.started(plan)
            progress = _Progress(plan, folder, executor, watcher, engines)
            if not (folder / run_format.SUITE).exists():
                progress.study([]).save()
            trials = progress.run_all()
        study = progress.study(trials)
        study.save()
        write_outputs(comparison := Comparison.of(study))
        return comparison


@contextmanager
def _executor(plan: Plan, workforce: Workforce) -> Iterator[Executor]:
    threads, here = max(e.engine.threads or provenance.cores() for e in plan.experiments()), _only_here(plan)
    executor: Executor
    if workforce.ray is not None:
        if here:
            raise InputError(f"{here} is defined in the running program, where no node can find it. Put it in a file.")
        executor = Cluster(workforce.ray, workforce.cpus, workforce.gpus or 0)
    elif here or workforce.jobs == 0:
        if workforce.jobs != 0:
            log.warning("The runs go one after another, since only this process has %s.", here)
        executor = Runner()
    else:
        executor = Processes(min(workforce.jobs or _default_jobs(plan, threads), plan.runs))
    with closing(executor):
        if isinstance(executor, Cluster):
            executor.check_room(threads)
        yield executor


def _default_jobs(plan: Plan, threads: int) -> int:
    """Runs that would share a GPU go one at a time. Asking torch about that would hold up the workers' start."""
    on_gpu = (
        shutil.which("nvidia-smi") and not plan.is_dry and any(e.engine.device != "cpu" for e in plan.experiments())
    )
    return 1 if on_gpu else max(1, provenance.cores() // threads)


def _only_here(plan: Plan) -> str | None:
    """Some code of the suite's that another process could not import."""
    references: set[str] = set()

    def note(key: str, text: str) -> str:
        references.update([text] * inputs.is_code(key, text))
        return text

    for experiment in plan.experiments():
        inputs.rewritten(experiment.table(), note)
    for text in (text for text in references if text.startswith(f"{usercode.UNNAMED}:")):
        raise InputError(
            f"task: a suite cannot tell when {text[7:]} changes. Define it in a file, and name it from there."
        )
    return next((text for text in sorted(references) if not inputs.is_importable(text)), None)


def _set_up(e: Experiment) -> str:
    """What decides whether it can be prepared, and which engine suits it."""
    limited = e.privacy.max_epsilon and (e.privacy, e.rounds)
    train = e.train.start_from, e.train.fresh, e.train.only, e.train.batch_size, e.train.epochs, e.train.moments
    judged = e.task, e.evaluate.holdout, bool(e.evaluate.target_accuracy or e.evaluate.plateau_rounds), e.attack
    parts = e.strategy.transform, e.strategy.clustering.label_noise is None, e.privacy.noise is None
    return repr((e.data, e.labels, e.model, e.engine, e.wanted, limited, train, judged, parts))


def _rehearse(plan: Plan, is_for_gpus: bool) -> dict[str, EngineSettings]:
    """Load each distinct set-up once, so that bad data or a bad model is refused before the first run.

    Its engine is chosen here too. Timings would differ between nodes, and with them the last bits of the results.
    """
    from fedplat.core.threads import torch_threads
    from fedplat.runner.prepare import fleet_of, prepare
    from fedplat.runner.simulated import engine_for

    groups: dict[str, dict[str, Experiment]] = {}
    for e in plan.experiments():
        groups.setdefault(_set_up(e), {})[repr((e.fleet, e.train.moments))] = e
    engines: dict[str, EngineSettings] = {}
    for key, group in groups.items():
        first = next(iter(group.values())).model_copy(update={"seed": plan.seeds[0]})
        if is_for_gpus:
            # This machine need not have what the nodes have.
            first = first.model_copy(update={"engine": first.engine.model_copy(update={"device": "cpu"})})
        prepared = prepare(first)
        for experiment in group.values():
            _ = fleet_of(
                experiment.counted(len(prepared.local.data.sizes)), prepared.local.data.sizes, prepared.cost
            ).able
        if not (plan.is_dry or is_for_gpus):
            with torch_threads(first.engine.threads):
                choice = engine_for(prepared)
            engines[key] = first.engine.pinned(choice)
    return engines


class _Progress:
    def __init__(
        self, plan: Plan, folder: Path, executor: Executor, watcher: Watcher, engines: dict[str, EngineSettings]
    ) -> None:
        self._plan, self._folder, self._executor, self._watcher = plan, folder, executor, watcher
        self._signer, self._engines = inputs.Signer(), engines

    def study(self, trials: list[Trial]) -> Study:
        plan, suite = self._plan, self._plan.suite
        axes = {name: list(levels) for name, levels in suite.axes.items()}
        baseline = suite.baseline or suite.variants[0].name
        return Study(self._folder, plan.name, suite.description, axes, plan.best_by, baseline, plan.caveats, trials)

    def run_all(self) -> list[Trial]:
        plan = self._plan
        tuning = self._run(
            [(entry, tuned, seed) for entry in plan.to_tune for tuned in entry.candidates for seed in plan.tune_seeds],
            is_tuning=True,
        )
        tried: dict[object, dict[str, list[Trial]]] = {}
        for trial in tuning:
            tried.setdefault((trial.cell, trial.variant), {}).setdefault(trial.tuned, []).append(trial)

        def chosen(entry: Entry) -> str:
            own = tried.get((plan.suite.tuning_cell(entry.cell), entry.variant))
            return min(own, key=lambda tuned: rank(own[tuned], plan.best_by)) if own else next(iter(entry.candidates))

        return tuning + self._run([(entry, chosen(entry), seed) for entry in plan.entries for seed in plan.seeds])

    def _run(self, wanted: Sequence[tuple[Entry, str, int]], is_tuning: bool = False) -> list[Trial]:
        trials, jobs, places = list[Trial](), dict[Path, Job](), dict[Path, list[int]]()
        for entry, tuned, seed in wanted:
            experiment = entry.candidates[tuned].model_copy(update={"seed": seed})
            folder = self._folder / run_format.SUITE_RUNS / self._signer.sign(experiment, self._plan.is_dry)
            is_begun = (folder / run_format.CHECKPOINT).exists()
            engine = self._engines.get(_set_up(experiment), experiment.engine)
            experiment = experiment.model_copy(update={"engine": experiment.engine if is_begun else engine})
            job = jobs.setdefault(folder, Job(experiment, folder, self._plan.is_dry))
            places.setdefault(folder, []).append(len(trials))
            trials.append(Trial(entry.cell, entry.variant, tuned, seed, is_tuning, folder))
            if job.is_done:
                self._watcher.ended(trials[-1], was_kept=True)
        # Jobs with the same data lie together, so that a process loads it once.
        due = sorted(
            (j for j in jobs.values() if not j.is_done), key=lambda j: (repr(j.experiment.data), j.experiment.seed)
        )
        for job, ending in self._executor.run(due):
            for notice in ending.notices:
                log.warning("%s", notice)
            if job.is_done:
                shutil.rmtree(job.folder / run_format.FEEDBACK, ignore_errors=True)
            for place in places[job.folder]:
                trials[place] = replace(trials[place], error=None if job.is_done else ending.error or "it did not end")
                self._watcher.ended(trials[place], was_kept=False)
        return trials
