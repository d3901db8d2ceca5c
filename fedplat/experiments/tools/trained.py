"""A finished run's model, built again with its preprocessing."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from fedplat.core import records, seeding
from fedplat.core.errors import InputError, describe
from fedplat.core.files import PathLike
from fedplat.data.federated import zeros_like
from fedplat.data.preprocessing import Preprocessing
from fedplat.experiments import judges
from fedplat.experiments.loading import Layer, resolve
from fedplat.experiments.preparation import PassedModel, build_model
from fedplat.experiments.schema import Experiment
from fedplat.models.cost import measure
from fedplat.models.fit import check_fit
from fedplat.reports.run import Run, load_run

RunLike = Run | PathLike


@dataclass(frozen=True)
class Trained:
    experiment: Experiment
    known: Preprocessing
    module: nn.Module
    batch_size: int


def trained(run: RunLike, model: PassedModel | None, cluster: int | None, layers: list[Layer]) -> Trained:
    """It runs any code that the run's experiment names for the model."""
    opened = run if isinstance(run, Run) else load_run(run)
    state, known = opened.state_dict(cluster), Preprocessing.read(opened.path / records.PREPROCESSING)
    if cluster is None and opened.experiment.get("baseline") == "local":
        raise InputError(f"{opened.path} has a model for each client. Name one by its number with --cluster.")
    # What only training needed may be gone by now.
    stored = {key: value for key, value in opened.experiment.items() if key in ("seed", "data", "model", "task")}
    stored["data"] = {key: value for key, value in stored["data"].items() if key != "partition"}
    experiment = resolve([Layer.of(stored), *layers])
    inputs = zeros_like(known).inputs
    with seeding.seeded_torch(experiment.seed, "model"):
        module = build_model(experiment, model, known)
        check_fit(module, inputs[:3], judges.shape_of(experiment, known))
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split()[6:40]) or describe(error)
        raise InputError(f"model: it is not the one that {opened.path} trained: {cause}") from error
    batch_size = measure(module, inputs).scoring_batch
    module.train(False)
    return Trained(experiment, known, module, batch_size)
