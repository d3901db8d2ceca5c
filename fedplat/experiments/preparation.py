"""Loads and checks everything that a run needs. Whatever is wrong with the input is raised here, before training."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedplat.clients.local import LocalTraining
from fedplat.core import machine, seeding
from fedplat.core.errors import InputError, describe
from fedplat.core.records import RUN_FORMAT
from fedplat.core.weights import Layout
from fedplat.data.federated import FederatedData, example, label_counts
from fedplat.data.views import viewed
from fedplat.experiments.factorising import LowRank, low_rank_of
from fedplat.experiments.folder import identity_of
from fedplat.experiments.schema import Experiment
from fedplat.models import cost
from fedplat.models.copies import copy_of, structure
from fedplat.models.fit import check_fit, smallest_batch
from fedplat.models.kinds import call_builder
from fedplat.simulation.population import SimulatedPopulation
from fedplat.strategies.clustering import Tiers

log = logging.getLogger("fedplat")

#: A module, or a function or class that builds one.
PassedModel = nn.Module | Callable[..., nn.Module]
#: Loads the clients' data, given the seed.
LoadData = Callable[[int], FederatedData]
_CLIENTS_SHOWN = 100


@dataclass(frozen=True)
class Prepared:
    local: LocalTraining
    cost: cost.ModelCost
    input_shape: tuple[int, ...]
    identity: dict[str, Any]
    low_rank: LowRank | None = None

    def description(self) -> dict[str, Any]:
        """What setup.json says of the model, the data and the software."""
        data, sizes, device = self.local.data, self.local.data.sizes, self.local.device
        shown = np.unique(np.linspace(0, len(sizes) - 1, _CLIENTS_SHOWN).astype(int))
        return {
            "format": RUN_FORMAT,
            **machine.provenance(torch.cuda.get_device_name(device) if device.type == "cuda" else None),
            "data_hash": self.identity["the data"],
            "device": str(device),
            "threads": torch.get_num_threads(),
            "parameters": self.cost.trainable,
            "factorised": self.low_rank and {"ranks": self.low_rank.ranks, "parameters": self.low_rank.cost.trainable},
            "sample_flops": self.cost.sample_flops,
            "clients": len(sizes),
            "samples": int(sizes.sum()),
            "class_names": list(data.class_names),
            "label_counts": dict(zip(map(str, shown), label_counts(data, shown.tolist()), strict=True)),
            "identity": self.identity,
        }


def prepare(experiment: Experiment, model: PassedModel | None = None, load_data: LoadData | None = None) -> Prepared:
    seed, device = experiment.seed, experiment.engine.torch_device()
    data = (load_data or experiment.data.load)(seed)
    if data.test is None and not experiment.evaluate.holdout:
        if experiment.evaluate.target_accuracy or experiment.evaluate.plateau_rounds:
            raise InputError(
                "evaluate: a target or a plateau needs a test set, or evaluate.holdout. Pass test_data=... as well."
            )
        log.warning("There is no test_data, so accuracy is not measured.")
    inputs = example(data, 4).inputs
    local, model_cost = local_training(experiment, model, data, inputs, device)
    identity = identity_of(experiment) | {"the data": data.fingerprint(), "the model": structure(local.module)}
    low_rank = low_rank_of(experiment.strategy.transform, local, inputs)
    return Prepared(local, model_cost, tuple(inputs.shape[1:]), identity, low_rank)


def local_training(
    experiment: Experiment, model: PassedModel | None, data: FederatedData, inputs: Tensor, device: torch.device
) -> tuple[LocalTraining, cost.ModelCost]:
    """Build the model, and try it on `inputs`, which are four samples."""
    seed, classes = experiment.seed, len(data.class_names)
    with seeding.seeded_torch(seed, "model"), torch.enable_grad():
        module = _build(experiment, model, tuple(inputs.shape[1:]), classes)
        check_fit(module, inputs[:3], classes)
        model_cost, smallest = cost.measure(module, inputs), smallest_batch(module, inputs)
    objective = experiment.strategy.objective
    layout = Layout.of(module, objective.is_controlled)
    return LocalTraining(
        module, layout, client_view(experiment, data).to(device), experiment.train, objective, seed, device, smallest
    ), model_cost


def fleet_of(experiment: Experiment, sizes: NDArray[np.int64], model_cost: cost.ModelCost) -> SimulatedPopulation:
    strategy, momentum = experiment.strategy, bool(experiment.train.momentum)
    sharing = 0 if isinstance(strategy.clustering, Tiers) else strategy.schedule.cohort_size(experiment.wanted)
    return SimulatedPopulation(experiment.fleet, sizes, model_cost, momentum, experiment.seed, sharing)


def client_view(experiment: Experiment, data: FederatedData) -> FederatedData:
    return viewed(data, experiment.evaluate.holdout, experiment.labels, experiment.seed)


def _build(experiment: Experiment, passed: PassedModel | None, input_shape: tuple[int, ...], classes: int) -> nn.Module:
    try:
        if isinstance(passed, nn.Module):
            return copy_of(passed)
        if passed is not None:
            return copy_of(call_builder(passed, input_shape, classes, {}))
        return copy_of(experiment.model.build(input_shape, classes))
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"model: it could not be built or copied: {describe(error)}") from error
