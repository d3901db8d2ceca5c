"""Runs a suite: tunes each variant, runs it on the reported seeds, and compares."""

from __future__ import annotations

import logging
import multiprocessing
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from fedplat.clients.engines.settings import EngineSettings
from fedplat.config import compatibility
from fedplat.config.experiment import Experiment
from fedplat.config.merge import flattened
from fedplat.core import provenance, run_format, usercode
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, numbered_folder, user_path
from fedplat.reports.html import check_replaceable
from fedplat.reports.suites.comparison import Comparison, rank
from fedplat.reports.suites.manifest import Manifest, Trial
from fedplat.reports.suites.page import write_suite_report
from fedplat.runner import folder as folders
from fedplat.suites import inputs
from fedplat.suites.executors.local import LocalExecutor
from fedplat.suites.executors.ray import RayExecutor
from fedplat.suites.jobs import Executor, InProcessExecutor, Job
from fedplat.suites.plan import Entry, Plan

log = logging.getLogger("fedplat")
#: Is given each run as it ends, and whether the folder had it already.
OnRun = Callable[[Trial, bool], None]
#: The settings and tables that `prepare` has no use for, each with a final dot. Each fleet is checked apart.
_UNPREPARED = (
    *("seed.", "rounds.", "fleet.", "output.", "strategy.preset.", "strategy.description."),
    *(f"strategy.{part}." for part in ("selector", "planner", "aggregator", "clustering", "optimizer", "schedule")),
    *(f"train.{key}." for key in ("lr", "lr_decay", "lr_decay_every", "cosine_rounds", "cosine_floor")),
    *(f"train.{key}." for key in ("momentum", "weight_decay", "beta_1", "beta_2", "eps")),
)


@dataclass(frozen=True)
class Resources:
    """Where the runs go. Each field is an option of `fedplat bench`."""

    jobs: int | None = None
    ray: str | None = None
    cpus: float | None = None
    gpus: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("jobs", self.jobs), ("cpus", self.cpus), ("gpus", self.gpus)):
            if value is None:
                continue
            if not (isinstance(value, int if name == "jobs" else int | float) and 0 <= value <= 1024):
                raise InputError(f"--{name}: found {value!r}, but it should be a number from 0 to 1,024.")
            if name == "jobs" and self.ray is not None:
                raise InputError("--jobs is for this machine, and not for --ray.")
            if name != "jobs" and self.ray is None:
                raise InputError(f"--{name} goes with --ray.")


def run_suite(
    plan: Plan,
    out: PathLike | None,
    resume: bool,
    resources: Resources,
    on_start: Callable[[], None] = lambda: None,
    on_run: OnRun = lambda trial, was_kept: None,
) -> Comparison:
    """`on_start` is called once every check has passed."""
    folder = numbered_folder(plan.name, resume=resume) if out is None else user_path(out)
    with folders.claimed(folder, True, lambda path: (path / run_format.SUITE).is_file()):
        check_replaceable(folder / run_format.REPORT)
        with closing(_executor(plan, resources)) as executor:
            engines = _prepare_each(plan, is_for_gpus=bool(resources.gpus))
            on_start()
            suite_run = _SuiteRun(plan, folder, executor, on_run, engines)
            if not (folder / run_format.SUITE).exists():
                suite_run.manifest([]).save()
            trials = suite_run.run_all()
        manifest = suite_run.manifest(trials)
        manifest.save()
        comparison = Comparison.of(manifest)
        write_suite_report(comparison)
        return comparison


def _executor(plan: Plan, resources: Resources) -> Executor:
    threads = max(e.engine.threads or provenance.cores() for e in plan.experiments())
    code = _unimportable_code(plan)
    if resources.ray is not None:
        if code:
            raise InputError(f"{code} is defined in the running program, where no node can find it. Put it in a file.")
        if any(e.engine.ray for e in plan.experiments()):
            raise InputError("--ray gives each run to one node, and engine.ray spreads each over many. Use only one.")
        return RayExecutor(resources.ray, resources.cpus, resources.gpus or 0, threads)
    if code and resources.jobs != 0:
        log.warning("The runs go one after another, since only this process has %s.", code)
    # A daemon, such as a worker of a multiprocessing pool, may not start processes.
    if code or resources.jobs == 0 or multiprocessing.current_process().daemon:
        return InProcessExecutor()
    return LocalExecutor(min(resources.jobs or _default_jobs(plan, threads), plan.runs))


def _default_jobs(plan: Plan, threads: int) -> int:
    """Runs that would share a GPU or a cluster go one at a time. Asking torch would hold up the workers' start."""
    if not plan.is_dry and any(e.engine.ray for e in plan.experiments()):
        return 1
    may_use_gpu = not plan.is_dry and any(e.engine.device != "cpu" for e in plan.experiments())
    return 1 if may_use_gpu and shutil.which("nvidia-smi") else max(1, provenance.cores() // threads)


def _unimportable_code(plan: Plan) -> str | None:
    """Some code of the suite's that another process could not import."""
    references = {text for experiment in plan.experiments() for text in inputs.code_references(experiment.table())}
    for text in references:
        if text.startswith(f"{usercode.UNNAMED}:"):
            name = text.partition(":")[2]
            raise InputError(
                f"task: a suite cannot tell when {name} changes. Define it in a file, and name it from there."
            )
    return next((text for text in sorted(references) if not inputs.is_importable(text)), None)


def _preparation_key(e: Experiment) -> str:
    """What decides whether it can be prepared, and which engine suits it.

    That is every setting but those known to have no say, so a new one can cost time but cannot escape the check.
    """
    settings = {key: value for key, value in flattened(e.table()).items() if not f"{key}.".startswith(_UNPREPARED)}
    # What little matters of those that are left out.
    others = e.privacy.most_epsilon and e.rounds, e.train.step_copies, e.strategy.clustering.label_noise is None
    return repr((settings, others, e.strategy.transform.narrowing and any(compatibility.with_narrow_models(e))))


def _prepare_each(plan: Plan, is_for_gpus: bool) -> dict[str, EngineSettings]:
    """Load each distinct set-up once, so that bad data or a bad model is refused before the first run.

    Its engine is chosen here too. Timings would differ between nodes, and with them the last bits of the results.
    """
    from fedplat.core.threads import torch_threads
    from fedplat.core.weights import WHOLE
    from fedplat.runner.prepare import fleet_of, prepare
    from fedplat.runner.runtimes import engine_for

    groups: dict[str, list[Experiment]] = {}
    for e in plan.experiments():
        groups.setdefault(_preparation_key(e), []).append(e)
    engines: dict[str, EngineSettings] = {}
    for key, group in groups.items():
        first = group[0].model_copy(update={"seed": plan.seeds[0]})
        if is_for_gpus:
            # This machine need not have what the nodes have.
            first = first.model_copy(update={"engine": first.engine.model_copy(update={"device": "cpu"})})
        prepared = prepare(first)
        sizes = prepared.local.data.sizes
        counted = [e.counted(len(sizes)) for e in group]
        for experiment in {repr((e.fleet, e.train.moments)): e for e in counted}.values():
            _ = fleet_of(experiment, sizes, prepared.variants[WHOLE]).able
        if not (plan.is_dry or is_for_gpus or first.engine.ray):
            with torch_threads(first.engine.threads):
                choice = engine_for(prepared)
            engines[key] = first.engine.pinned(choice)
    return engines


class _SuiteRun:
    def __init__(
        self, plan: Plan, folder: Path, executor: Executor, on_run: OnRun, engines: dict[str, EngineSettings]
    ) -> None:
        self._plan, self._folder, self._executor, self._on_run = plan, folder, executor, on_run
        self._namer, self._engines = inputs.RunNamer(), engines

    def manifest(self, trials: list[Trial]) -> Manifest:
        plan, suite = self._plan, self._plan.suite
        axes = {name: list(levels) for name, levels in suite.axes.items()}
        baseline = suite.baseline or suite.variants[0].name
        return Manifest(self._folder, plan.name, suite.description, axes, plan.best_by, baseline, plan.caveats, trials)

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
            folder = self._folder / run_format.SUITE_RUNS / self._namer.name(experiment, self._plan.is_dry)
            is_begun = (folder / run_format.CHECKPOINT).exists()
            engine = self._engines.get(_preparation_key(experiment), experiment.engine)
            experiment = experiment.model_copy(update={"engine": experiment.engine if is_begun else engine})
            job = jobs.setdefault(folder, Job(experiment, folder, self._plan.is_dry))
            places.setdefault(folder, []).append(len(trials))
            trials.append(Trial(entry.cell, entry.variant, tuned, seed, is_tuning, folder))
            if job.is_done:
                self._on_run(trials[-1], True)
        # Jobs with the same data lie together, so that a process loads it once.
        due = [job for job in jobs.values() if not job.is_done]
        due.sort(key=lambda job: (repr(job.experiment.data), job.experiment.seed))
        for job, result in self._executor.run(due):
            for notice in result.notices:
                log.warning("%s", notice)
            if job.is_done:
                shutil.rmtree(job.folder / run_format.FEEDBACK, ignore_errors=True)
            for place in places[job.folder]:
                trials[place] = replace(trials[place], error=None if job.is_done else result.error or "it did not end")
                self._on_run(trials[place], False)
        return trials
