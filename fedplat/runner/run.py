"""Runs one experiment into its folder, in the simulator or with real clients."""

from __future__ import annotations

import errno
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path

from fedplat.config import compatibility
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
from fedplat.runner import migrations
from fedplat.runner.baselines import Baseline
from fedplat.runner.prepare import LoadData, PassedModel, Prepared, prepare
from fedplat.runner.simulated import Opening, Simulator, Stage, Venue
from fedplat.runner.variants import Phases, fill
from fedplat.server import writer
from fedplat.server.checkpoint import Checkpoint
from fedplat.server.record_filters import Anonymous
from fedplat.server.run import Course, Round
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
    venue: Venue | None = None,
    starting: Callable[[Path], AbstractContextManager[object]] = nullcontext,
) -> Run:
    """`starting` is entered as soon as the folder is the run's, before any data is read."""
    venue = venue or (Simulator() if experiment.baseline == "none" else Baseline())
    with folders.claimed(folder, resume), disk_errors(folder), starting(folder):
        path = folder / run_format.CHECKPOINT
        checkpoint = Checkpoint.load(path, experiment.engine.torch_device()) if path.exists() else None
        if resume and checkpoint is None:
            log.info("%s has no checkpoint, so the run starts from round 1.", folder)
        check_replaceable(folder / run_format.REPORT)
        # The number of threads can change the last bits, so a resume keeps it unless told otherwise.
        with torch_threads(experiment.engine.threads or (checkpoint.threads if checkpoint else None)):
            prepared = prepare(experiment, model, load_data)
            experiment = prepared.experiment
            prepared.identity["mode"] = str(venue.mode)
            past = _restore(experiment, prepared, checkpoint, folder)
            try:
                with venue.open(opening := Opening(experiment, prepared, checkpoint, past, folder)) as stage:
                    course = _course(opening, venue.mode, stage, on_round)
                    folders.store_experiment(folder, experiment)
                    for outdated in (run_format.SUMMARY, run_format.REPORT, run_format.CLUSTERS):
                        (folder / outdated).unlink(missing_ok=True)
                    setup = prepared.description() | {"mode": venue.mode} | asdict(stage.choice) | stage.facts
                    setup["first_release"] = migrations.first_release(folder)
                    if experiment.privacy.noise is not None:
                        # It is chosen by the clients' sizes.
                        setup["tuning"] = {}
                    write_atomically(folder / run_format.PREPROCESSING, prepared.local.data.preprocessing.as_json())
                    write_json(folder / run_format.SETUP, setup)
                    course.run(past, checkpoint.tasks_bytes if checkpoint else 0)
            except DivergedError:
                open_run(folder, experiment)
                raise
        return open_run(folder, experiment)


def _restore(
    experiment: Experiment, prepared: Prepared, checkpoint: Checkpoint | None, folder: Path
) -> list[RoundRecord]:
    """Put the checkpoint's weights into the prepared module, and return the rounds that led to them."""
    if checkpoint is None:
        folders.check_start_over(folder, prepared.identity, experiment.rounds)
        return []
    folders.check_same(checkpoint.identity, prepared.identity, folder / run_format.CHECKPOINT)
    folders.check_not_shorter(folder, checkpoint.round, experiment.rounds)
    fill(prepared.local.module, checkpoint.model)
    if prepared.low_rank:
        fill(prepared.low_rank.local.module, checkpoint.model)
    return writer.read_until(folder, checkpoint.round, checkpoint.tasks_bytes)


def _course(opening: Opening, mode: Mode, stage: Stage, on_round: Callable[[Round], object] | None) -> Course:
    experiment, prepared, phases = opening.experiment, opening.prepared, Phases(opening, stage)
    state, server, model = phases.begin()

    def pooled_labels(clients: Sequence[int], round: int) -> list[int]:
        counts = label_counts(in_round(prepared.local.data, round), clients[:: len(clients) // _POOLED_CLIENTS + 1])
        return [sum(column) for column in zip(*counts, strict=True)]

    def after_round(info: Round) -> None:
        stage.on_round(info)
        if on_round is not None:
            on_round(info)

    is_dry, is_private = mode is Mode.DRY_RUN, experiment.privacy.noise is not None
    anonymous = [Anonymous(partial(experiment.privacy.epsilon, compatibility.chance(experiment)))] if is_private else []
    return Course(
        server=server,
        state=state,
        model=model,
        test=None if is_dry else prepared.local.data.test,
        rounds=experiment.rounds,
        evaluation=Evaluation(every=0) if is_dry else experiment.evaluate,
        output=stage.output,
        folder=opening.folder,
        identity=prepared.identity,
        mode=mode,
        choice=stage.choice,
        on_round=after_round,
        labels=pooled_labels if stage.has_labels and prepared.local.data.class_names else None,
        estimated=stage.facts.get("up_bytes_estimated", False),
        redactions=[*stage.redactions, *anonymous],
        has_key=is_private,
        withholds_records=experiment.privacy.withholds_records and not is_dry,
        check_replies=stage.check_replies,
        gather=stage.gather,
        reshape=phases.reshape,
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
