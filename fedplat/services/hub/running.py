"""The process of one of a hub's jobs. It is a server whose link is the hub."""

from __future__ import annotations

import logging
import sys
from contextlib import suppress

from filelock import FileLock

from fedplat.config.experiment import Experiment
from fedplat.config.load import Layer, resolve
from fedplat.core import run_format, units
from fedplat.core.errors import FedplatError, describe
from fedplat.core.files import is_vacant
from fedplat.core.run_format import RoundRecord, Status
from fedplat.flower.server.status import StatusFile
from fedplat.reports.run import load_run
from fedplat.runner import folder as folders
from fedplat.runner.deployed import Deployment
from fedplat.runner.run import open_run, run_experiment
from fedplat.runner.server_data import Asking, without_partitions
from fedplat.runner.untrained import run_evaluation, run_statistics
from fedplat.server.checkpoint import Checkpoint
from fedplat.services.hub.relay import Ended, Interrupted, Order, Progress, RelayLink
from fedplat.services.processes import Connect

events = logging.getLogger("fedplat.events")


def main(order: Order, connect: Connect) -> None:
    link = RelayLink(order, connect)
    sys.path[:0] = [str(order.folder / path) for path in order.job.import_paths]
    # The process that a killed hub had for this job may take a moment to end.
    with FileLock(order.folder / ".lock"):
        try:
            ended = _run(order, link)
        except FedplatError as error:
            ended = Ended("failed", str(error))
        except (Exception, SystemExit) as error:
            ended = Ended("failed", f"it raised {describe(error)}")
    link.channel.send(ended)


def _run(order: Order, link: RelayLink) -> Ended:
    folder, source, kind = order.run_folder, order.folder / run_format.EXPERIMENT, order.job.offer.kind
    experiment = folders.choose(source, [], folder, True)[0] if kind == "training" else resolve([Layer.of(source)])
    try:
        if (folder / run_format.SUMMARY).exists():
            pass
        elif order.ending:
            _keep_model(experiment, order, link)
            return order.ending
        elif kind == "training":
            _train(experiment, order, link)
        else:
            (run_evaluation if kind == "evaluation" else run_statistics)(experiment, folder, link, order.job.sites)
    except Interrupted as interrupt:
        if not (folder / run_format.SUMMARY).exists():
            if interrupt.state == "cancelled":
                _keep_model(experiment, order, link)
            return Ended(interrupt.state)
    if kind == "training" and not (folder / run_format.REPORT).exists():
        open_run(folder, experiment)
    return (
        Ended("failed", "the run diverged.")
        if load_run(folder).summary["status"] == Status.DIVERGED
        else Ended("finished")
    )


def _keep_model(experiment: Experiment, order: Order, link: RelayLink) -> None:
    """End the run after the rounds that it has done, if any."""
    if (path := order.run_folder / run_format.CHECKPOINT).exists():
        link.detach()
        with suppress(FedplatError):
            _train(experiment.model_copy(update={"rounds": Checkpoint.peek(path)["round"]}), order, link)


def _train(experiment: Experiment, order: Order, link: RelayLink) -> None:
    folder, job, status_file = order.run_folder, order.job, StatusFile(experiment.rounds, len(order.job.sites))
    test_data = None if job.test_data is None else order.folder / job.test_data
    served, own_data = without_partitions(experiment, test_data, Asking(link, status_file), folder)

    def on_round(record: RoundRecord) -> None:
        link.channel.send(Progress(record.round, status_file.accuracy))
        accuracy = "" if record.accuracy is None else f", accuracy {units.percent(record.accuracy)}"
        used = f"{record.aggregated:,} of {record.selected:,} updates used"
        events.info("Round %d of %d: %s%s.", record.round, experiment.rounds, used, accuracy)

    run_experiment(
        served,
        folder,
        resume=not is_vacant(folder),
        load_data=own_data,
        on_round=on_round,
        backend=Deployment(link, status_file, has_partitions=own_data is None, names=job.sites),
        starting=status_file.posted,
    )
