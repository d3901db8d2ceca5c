"""The experiment of a job that has a hub's sites score a finished run's model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedplat.config.experiment import Experiment
from fedplat.config.load import Layer, resolve
from fedplat.core import run_format
from fedplat.core.errors import InputError
from fedplat.core.run_format import Mode, Status
from fedplat.deployment.settings import Deploy
from fedplat.reports.run import load_run
from fedplat.services.hub.submission import only_secure


def evaluation_of(folder: Path, layers: Sequence[Layer]) -> Experiment:
    """It starts from the run's model, and sends all of it. By default a site scores it on all of its rows."""
    run = load_run(folder)
    if run.summary["status"] == Status.UNFINISHED or not (run.path / run_format.MODEL).is_file():
        raise InputError(f"--evaluate: {folder} has no finished model.")
    if run.summary["mode"] != Mode.SITE and (run.setup.get("local") or run.experiment.get("baseline") == "local"):
        raise InputError(f"--evaluate: {folder} has a model for each client, and none for all of them.")
    table: dict[str, Any] = {
        key: run.experiment[key] for key in ("seed", "data", "labels", "model", "task") if key in run.experiment
    }
    table["train"] = {"batch_size": run.experiment["train"]["batch_size"], "start_from": str(run.path)}
    table["evaluate"], table["strategy"] = {"holdout": 0.0, "clients": 10**7}, only_secure(run.experiment)
    table["deploy"] = {"data": run.experiment.get("deploy", {}).get("data", "none"), "score_s": Deploy().task_s}
    if table["data"]["kind"] == "table":
        table["data"] = table["data"] | {"preprocessing": str(run.path / run_format.PREPROCESSING)}
    return resolve([Layer.of(table | {"rounds": 1}), *layers])
