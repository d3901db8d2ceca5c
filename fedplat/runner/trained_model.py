"""A finished run's model, built again with its preprocessing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fedplat.config.experiment import Experiment
from fedplat.config.load import Layer, resolve
from fedplat.core import run_format, seeding
from fedplat.core.errors import InputError, describe
from fedplat.core.files import PathLike
from fedplat.data.federated import Samples
from fedplat.data.preprocessing import Preprocessing
from fedplat.models.checks import check_fit
from fedplat.models.clone import copy_of
from fedplat.models.cost import measure, plain_attention
from fedplat.models.fitting import criterion_for
from fedplat.models.frozen import check_origin
from fedplat.models.losses import Criterion, OutputKind
from fedplat.models.outputs import output_kind
from fedplat.reports.run import Run, load_run
from fedplat.runner.prepare import PassedModel, built_model, own_copy

RunLike = Run | PathLike


@dataclass(frozen=True)
class Stored:
    run: Run
    experiment: Experiment
    known: Preprocessing
    state: Mapping[str, Tensor]


@dataclass(frozen=True)
class Trained:
    module: nn.Module
    batch_size: int
    #: How it is called, and what its outputs mean. It has no loss that can be called.
    criterion: Criterion
    #: The user's own module, which their loss may read.
    original: nn.Module


def stored_run(run: RunLike, cluster: int | None, client: int | None, layers: list[Layer]) -> Stored:
    opened = run if isinstance(run, Run) else load_run(run)
    state, known = opened.state_dict(cluster, client=client), Preprocessing.read(opened.path / run_format.PREPROCESSING)
    is_alone = cluster is None and opened.experiment.get("baseline") == "local"
    if client is None and (is_alone or opened.setup.get("local")):
        raise InputError(f"{opened.path} has a model for each client. Name one by its number with --client.")
    # What only training needed may be gone by now.
    stored = {key: value for key, value in opened.experiment.items() if key in ("seed", "data", "model", "task")}
    stored["train"] = {"batch_size": opened.experiment["train"]["batch_size"]}
    stored["data"] = {key: value for key, value in stored["data"].items() if key != "partition"}
    return Stored(opened, resolve([Layer.of(stored), *layers]), known, state)


def trained(stored: Stored, model: PassedModel | None, examples: Samples) -> Trained:
    """It runs any code that the run's experiment names for the model. The labels of the `examples` may be made up."""
    experiment, known, run = stored.experiment, stored.known, stored.run
    with seeding.seeded_torch(experiment.seed, "model"), plain_attention():
        module = own_copy(original := built_model(experiment, model, known))
        check_origin(module, run.setup.get("pretrained") or {}, run.path)
        # The user's own loss may be out of reach, and the module's would need labels.
        criterion = criterion_for(known, module, examples, lambda outputs, labels: torch.zeros(()))
        check_fit(module, examples, replace(criterion, kind="other") if known.is_ragged else criterion)
        kind = run.setup.get("output_kind") or output_kind(module, examples, replace(criterion, own_loss=None))
    try:
        module.load_state_dict(stored.state)
    except RuntimeError as error:
        cause = " ".join(str(error).split()[6:40]) or describe(error)
        raise InputError(f"model: it is not the one that {run.path} trained: {cause}") from error
    with seeding.seeded_torch(experiment.seed, "model"), plain_attention():
        batch_size, scorer = measure(module, examples, criterion.call).scoring_batch, copy_of(module, training=False)
    return Trained(scorer, batch_size, replace(criterion, output_kind=OutputKind(kind)), original)
