"""Runs one experiment into its folder, in the simulator or with real clients."""

from __future__ import annotations

import errno
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from fedplat.config.experiment import Experiment
from fedplat.core import run_format
from fedplat.core.errors import DivergedError, RunError
from fedplat.core.files import write_atomically, write_json
from fedplat.core.run_format import Mode, RoundRecord
from fedplat.core.threads import torch_threads
from fedplat.data.federated import label_counts
from fedplat.data.views import in_round
from fedplat.reports.html import check_replaceable
from fedplat.reports.page import write_report
from fedplat.reports.run import Run, load_run
from fedplat.runner import folder as folders
from fedplat.runner import migrations, variants
from fedplat.runner.backend import Backend, Connected, RunStart
from fedplat.runner.baselines import Baseline
from fedplat.runner.population import write_population
from fedplat.runner.prepare import LoadData, PassedModel, Prepared, prepare
from fedplat.runner.privacy import PrivateRecords, as_begun
from fedplat.runner.record_privacy import SiteRecords
from fedplat.runner.simulated import Simulator
from fedplat.server import writer
from fedplat.server.checkpoint import Checkpoint
from fedplat.server.evaluation import GlobalModel
from fedplat.server.record_filters import PooledLosses, RecordFilter
from fedplat.server.run import Round, RoundRunner
from fedplat.server.state import Server, ServerState
from fedplat.server.stopping import Evaluation

log = logging.getLogger("fedplat")
_POOLED_CLIENTS = 1000
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


def run_experiment(
    experiment: Experiment,
    folder: Path,
    *,
    resume: bool = False,
    model: PassedModel | None = None,
    load_data: LoadData | None = None,
    on_round: Callable[[Round], object] | None = None,
    backend: Backend | None = None,
    starting: Callable[[Path], AbstractContextManager[object]] = nullcontext,
) -> Run:
    """`starting` is entered as soon as the folder is the run's, before any data is read."""
    backend = backend or (Simulator() if experiment.baseline == "none" else Baseline())
    with folders.claimed(folder, resume), disk_errors(folder), starting(folder):
        path = folder / run_format.CHECKPOINT
        if resume and not path.exists():
            log.info("%s has no checkpoint, so the run starts from round 1.", folder)
        check_replaceable(folder / run_format.REPORT)
        # The number of threads can change the last bits, so a resume keeps it unless told otherwise.
        with torch_threads(experiment.engine.threads or Checkpoint.peek(path).get("threads")):
            prepared = prepare(as_begun(experiment, folder), model, load_data)
            # Only now, since the trials of a large model need the memory.
            checkpoint = Checkpoint.load(path, experiment.engine.torch_device()) if path.exists() else None
            experiment = prepared.experiment
            prepared.identity["mode"] = str(backend.mode)
            start = RunStart(prepared, checkpoint, _restore(prepared, checkpoint, folder), folder)
            try:
                with backend.open(start) as connected:
                    runner = _runner(start, backend.mode, connected, on_round)
                    _write_setup(start, backend.mode, connected, runner.filters)
                    runner.run(start.past, checkpoint.tasks_bytes if checkpoint else 0)
            except DivergedError:
                open_run(folder, experiment)
                raise
        return open_run(folder, experiment)


def _restore(prepared: Prepared, checkpoint: Checkpoint | None, folder: Path) -> list[RoundRecord]:
    """Put the checkpoint's weights into the prepared modules, and return the rounds that led to them."""
    rounds = prepared.experiment.rounds
    if checkpoint is None:
        folders.check_start_over(folder, prepared.identity, rounds)
        return []
    folders.check_same(migrations.identity_then(checkpoint.identity), prepared.identity, folder / run_format.CHECKPOINT)
    folders.check_not_shorter(folder, checkpoint.round, rounds)
    for variant in prepared.variants.values():
        variant.assign(checkpoint.model)
    return writer.read_until(folder, checkpoint.round, checkpoint.tasks_bytes)


def _write_setup(start: RunStart, mode: Mode, connected: Connected, filters: Sequence[RecordFilter]) -> None:
    folder, prepared, choice = start.folder, start.prepared, connected.choice
    folders.store_experiment(folder, start.experiment)
    for outdated in (run_format.SUMMARY, run_format.REPORT, run_format.CLUSTERS, run_format.CLASS_SCORES):
        (folder / outdated).unlink(missing_ok=True)
    shutil.rmtree(folder / run_format.OWN_MODELS, ignore_errors=True)
    engine = {"mode": mode, "engine": choice.engine, "fallback": choice.fallback, "tuning": choice.tuning}
    setup = prepared.description() | engine | connected.facts | {"first_release": migrations.first_release(folder)}
    for record_filter in filters:
        setup = record_filter.setup(setup)
    write_atomically(folder / run_format.PREPROCESSING, prepared.local.data.preprocessing.as_json())
    write_json(folder / run_format.SETUP, setup)


def _runner(
    start: RunStart, mode: Mode, connected: Connected, on_round: Callable[[Round], object] | None
) -> RoundRunner:
    experiment, prepared, checkpoint, local = start.experiment, start.prepared, start.checkpoint, start.variant.local
    state = ServerState(local.layout.first(local.module, local.device, checkpoint.version if checkpoint else 0))
    if checkpoint:
        state.restore(checkpoint)
        checkpoint.model.clear()
    if mode is Mode.DEPLOYMENT:
        local.layout.release(local.module)

    def reshape(server: Server) -> tuple[Server, GlobalModel] | None:
        for variant in prepared.variants.values():
            if variant.reshaped and variant.reshaped.after_round == state.round:
                variants.switch(server, state, variant.local, variant.reshaped)
                return connected.server(variant.local, state), variant.global_model(connected.choice)
        return None

    def pooled_labels(clients: Sequence[int], round: int) -> list[int]:
        counts = label_counts(in_round(prepared.local.data, round), clients[:: len(clients) // _POOLED_CLIENTS + 1])
        return [sum(column) for column in zip(*counts, strict=True)]

    def note_population(server: Server, has_ended: bool) -> None:
        if experiment.baseline == "none":
            write_population(start, server, state, connected.has_labels, has_ended)

    def after_round(info: Round) -> None:
        connected.on_round(info)
        if on_round is not None:
            on_round(info)

    is_dry, private = mode is Mode.DRY_RUN, SiteRecords if experiment.privacy.is_per_record else PrivateRecords
    return RoundRunner(
        server=connected.server(local, state),
        state=state,
        model=start.variant.global_model(connected.choice),
        test=None if is_dry else prepared.local.data.test,
        rounds=experiment.rounds,
        evaluation=Evaluation(every=0) if is_dry else experiment.evaluate,
        output=experiment.output,
        folder=start.folder,
        identity=prepared.identity,
        mode=mode,
        choice=connected.choice,
        on_round=after_round,
        labels=pooled_labels if connected.has_labels and prepared.local.data.class_names else None,
        estimated=connected.facts.get("up_bytes_estimated", False),
        filters=[
            *connected.filters,
            *([PooledLosses()] if experiment.strategy_at_work.secure.is_on else []),
            *([private(experiment, is_dry)] if experiment.privacy.is_asked_for else []),
        ],
        check_replies=connected.check_replies,
        gather=connected.gather,
        recall=connected.recall,
        reshape=reshape,
        hand_over=connected.hand_over if local.is_personal else None,
        note_population=note_population,
    )


def open_run(folder: Path, experiment: Experiment) -> Run:
    run = load_run(folder)
    if experiment.output.report:
        check_replaceable(folder / run_format.REPORT)
        write_report([run], folder / run_format.REPORT)
    return run


@contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_ERRORS:
            raise
        raise RunError(
            f"could not write to {folder}: {error.strerror}. The last checkpoint, if there was one, is whole. "
            "Make room, then add --resume."
        ) from error
