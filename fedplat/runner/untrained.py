"""Runs that train nothing: real clients' scores of a finished model, and the statistics of their tables."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedplat.config.experiment import Experiment
from fedplat.core import run_format
from fedplat.core.errors import InputError, RunError
from fedplat.core.files import write_atomically, write_json
from fedplat.core.run_format import Mode, RoundRecord
from fedplat.data.builtin import PooledImages, Synthetic
from fedplat.data.federated import zeros_like
from fedplat.data.preprocessing import Preprocessing
from fedplat.data.tables.source import Table
from fedplat.data.tables.summaries import Summary
from fedplat.flower.server.link import Link
from fedplat.flower.server.status import StatusFile
from fedplat.flower.server.table_statistics import combined, survey
from fedplat.runner import folder as folders
from fedplat.runner import secure
from fedplat.runner.deployed import clients_transport
from fedplat.runner.job import offered_job
from fedplat.runner.plain_run import write_plain_run
from fedplat.runner.prepare import prepare
from fedplat.runner.server_data import stand_in
from fedplat.runner.strategy import server_of
from fedplat.server.client_scores import score_clients
from fedplat.server.state import ServerState

log = logging.getLogger("fedplat")


def run_evaluation(experiment: Experiment, folder: Path, link: Link, names: Sequence[str]) -> None:
    """The experiment starts from the model that is scored. With no `evaluate.holdout`, all samples count."""
    is_public = isinstance(experiment.data, PooledImages | Synthetic)
    known = Preprocessing.read(Path(str(experiment.train.start_from), run_format.PREPROCESSING))
    experiment = experiment.counted(len(names))
    with folders.claimed(folder, resume=True, is_ours=lambda folder: True):
        prepared = prepare(
            experiment, None, None if is_public else lambda seed, reading: stand_in(known, zeros_like(known))
        )
        local, transport = prepared.local, clients_transport(link, prepared, is_public)
        transport.restore({}, 0.0)
        transport.gather(len(names), threading.Event(), lambda: None)
        began_s, state = time.monotonic(), ServerState(local.layout.first(local.module, local.device), round=1)
        scores = score_clients(
            server_of(experiment, local, transport), state, experiment.evaluate, local.evaluator, folder
        )
        if not scores:
            raise RunError("no site sent a score. Each may have too few rows, or an error in its own log.")
        asked, spent_s = transport.present, time.monotonic() - began_s
        counts: dict[str, Any] = dict.fromkeys(
            ("up_bytes", "down_bytes", "aggregated", "late", "dropped", "refused"), 0
        )
        times: dict[str, Any] = {"clock_s": spent_s, "wall_s": spent_s, "idle_share": 0.0}
        record = RoundRecord(round=1, selected=len(asked), lr=None, train_loss=None, **counts, **times, **scores)
        facts = {"clients": len(asked), "samples": sum(transport.population.samples(asked)), "client_names": names}
        write_plain_run(folder, experiment, Mode.EVALUATION, facts | {"class_names": known.classes}, [record])


def run_statistics(experiment: Experiment, folder: Path, link: Link, names: Sequence[str]) -> None:
    table, status_file = experiment.data, StatusFile(0, len(names))
    assert isinstance(table, Table)
    with folders.claimed(folder, resume=True, is_ours=lambda folder: True):
        rules, count = secure.rules_of(experiment) if experiment.strategy.secure.is_on else None, len(names)
        summaries = survey(link, offered_job(experiment), count, count, experiment.deploy.wait_s, status_file, rules)
        sites = {} if rules else {names[client]: _readable(summary) for client, summary in summaries.items()}
        try:
            tally = combined(summaries)
        except InputError as error:
            log.warning("The sites' tables do not go together: %s", error)
            tally = None
        found = {"format": run_format.RUN_FORMAT, "all": tally and _readable(tally.summary()), "sites": sites}
        write_json(folder / run_format.STATISTICS, found)
        try:
            if tally:
                known = tally.preprocessing(experiment.task.kind == "regression", table)
                write_atomically(folder / run_format.PREPROCESSING, known.as_json())
        except InputError as error:
            log.warning("These statistics make no preprocessing: %s", error)
        facts = {
            "clients": len(status_file.summed_up),
            "samples": sum(own.rows for own in summaries.values()),
            "client_names": names,
        }
        write_plain_run(folder, experiment, Mode.STATISTICS, facts)


def _readable(summary: Summary) -> dict[str, Any]:
    def described(count: int, mean: float, squares: float) -> dict[str, float | None]:
        return {
            "count": count,
            "mean": mean if count else None,
            "deviation": math.sqrt(squares / count) if count else None,
        }

    numbers = {name: described(*moments) for name, moments in summary.numbers.items()}
    return asdict(summary) | {"numbers": numbers, "label": summary.label and described(*summary.label)}
