"""Loads and checks everything that a run needs. Whatever is wrong with the input is raised here, before training."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedplat.clients.engines.base import LocalTraining
from fedplat.config import compatibility
from fedplat.config.experiment import Experiment
from fedplat.core import provenance, seeding
from fedplat.core.errors import InputError, describe
from fedplat.core.run_format import PREPROCESSING, RUN_FORMAT
from fedplat.core.weights import Layout
from fedplat.data.attacks import Attackers
from fedplat.data.federated import FederatedData, Samples, example, label_counts
from fedplat.data.preprocessing import LoadOptions, Preprocessing
from fedplat.data.views import viewed
from fedplat.models import cost, pretrained
from fedplat.models.checks import check_fit, smallest_batch
from fedplat.models.clone import first_copy, structure
from fedplat.models.registry import call_builder
from fedplat.runner import task
from fedplat.runner.factorising import LowRank, low_rank_of
from fedplat.runner.folder import identity_of
from fedplat.server.sealing import DATA_HASH
from fedplat.simulation.population import SimulatedPopulation
from fedplat.strategies.clustering.base import Tiers

log = logging.getLogger("fedplat")

#: A module, or a function or class that builds one.
PassedModel = nn.Module | Callable[..., nn.Module]
#: Loads the clients' data, given the seed.
LoadData = Callable[[int, LoadOptions], FederatedData]
_CLIENTS_SHOWN, _CLIENTS_NAMED = 100, 100_000


@dataclass(frozen=True)
class Prepared:
    #: With the number of clients that the data has.
    experiment: Experiment
    local: LocalTraining
    cost: cost.ModelCost
    input_shape: tuple[int, ...]
    identity: dict[str, Any]
    low_rank: LowRank | None = None

    def description(self) -> dict[str, Any]:
        """What setup.json says of the model, the data and the software."""
        data, sizes, device = self.local.data, self.local.data.sizes, self.local.device
        shown = np.unique(np.linspace(0, len(sizes) - 1, _CLIENTS_SHOWN).astype(int))
        is_private = self.experiment.privacy.noise is not None
        shown = shown[: 0 if is_private or not data.class_names else None]
        # A hash of the data would tell whether a guess at it is right.
        identity = {key: value for key, value in self.identity.items() if not (is_private and key == DATA_HASH)}
        return {
            "format": RUN_FORMAT,
            **provenance.provenance(torch.cuda.get_device_name(device) if device.type == "cuda" else None),
            "data_hash": identity.get(DATA_HASH),
            "device": str(device),
            "threads": torch.get_num_threads(),
            "parameters": self.cost.trainable,
            "factorised": self.low_rank and {"ranks": self.low_rank.ranks, "parameters": self.low_rank.cost.trainable},
            "output_kind": self.local.evaluator.criterion.output_kind,
            "sample_flops": self.cost.sample_flops,
            "clients": len(sizes),
            "samples": None if is_private else int(sizes.sum()),
            "client_names": [] if is_private else list(data.names[:_CLIENTS_NAMED]),
            "class_names": list(data.class_names),
            "label_counts": dict(
                zip(map(str, shown), label_counts(data, shown.tolist()) if len(shown) else [], strict=True)
            ),
            "identity": identity,
        }


def prepare(experiment: Experiment, model: PassedModel | None = None, load_data: LoadData | None = None) -> Prepared:
    seed, device = experiment.seed, experiment.engine.torch_device()
    data = (load_data or experiment.data.load)(seed, experiment.reading)
    experiment = experiment.counted(len(data.sizes))
    if data.test is None and not experiment.evaluate.holdout:
        if experiment.evaluate.target_accuracy or experiment.evaluate.plateau_rounds:
            raise InputError(
                "evaluate: a target or a plateau needs a test set, or evaluate.holdout. Pass test_data=... as well."
            )
        log.warning("There is no test_data, so the model is not evaluated.")
    inputs = (examples := example(data, 4)).inputs
    local, model_cost = local_training(experiment, model, data, examples, device)
    if experiment.privacy.noise is not None:
        compatibility.check(experiment, local.layout)
    identity = identity_of(experiment) | {DATA_HASH: data.fingerprint(), "the model": structure(local.module)}
    if (trace := experiment.fleet.availability.trace) and Path(trace).is_file():
        identity["the availability trace"] = hashlib.sha256(Path(trace).read_bytes()).hexdigest()
    low_rank = low_rank_of(experiment.strategy.transform, local, inputs) if experiment.baseline == "none" else None
    return Prepared(experiment, local, model_cost, tuple(inputs.shape[1:]), identity, low_rank)


def local_training(
    experiment: Experiment,
    model: PassedModel | None,
    data: FederatedData,
    examples: Samples,
    device: torch.device,
    is_client: bool = False,
) -> tuple[LocalTraining, cost.ModelCost]:
    """Build the model, and try it on four `examples`. A client needs the first weights only for what is never sent."""
    seed, train, inputs, known = experiment.seed, experiment.train, examples.inputs, data.preprocessing
    criterion = task.criterion_of(experiment, known)
    with seeding.seeded_torch(seed, "model"), torch.enable_grad(), cost.plain_attention():
        module = own_copy(original := built_model(experiment, model, known))
        check_fit(module, inputs[:3], criterion)
        if not original.training and any(layer.training for layer in original.modules()):
            log.warning("Some of the model's layers are in eval(), and stay so. To train them all, call model.train().")
        if train.start_from:
            _check_columns(Path(train.start_from) / PREPROCESSING, known)
        if train.only:
            pretrained.freeze_all_but(module, train.only)
        if train.start_from and not (is_client and all(p.requires_grad for p in module.parameters())):
            pretrained.load_weights(module, Path(train.start_from), train.fresh)
        if train.only or train.start_from:
            check_fit(module, inputs[:3], criterion)
        evaluator = task.evaluator_of(experiment, known, criterion, module, original, examples)
        model_cost, smallest = cost.measure(module, inputs), smallest_batch(module, inputs)
    objective = experiment.strategy.objective
    layout, view = Layout.of(module, objective.is_controlled), client_view(experiment, data).to(device)
    return LocalTraining(module, layout, view, train, objective, seed, device, smallest, evaluator), model_cost


def _check_columns(earlier: Path, known: Preprocessing) -> None:
    """Weights that were trained on frames take the columns in that run's order."""
    names = Preprocessing.read(earlier).input_names if known.input_names and earlier.is_file() else None
    if names and names != known.input_names and set(names) == set(known.input_names or ()):
        raise InputError(
            f"train.start_from: that run's frames had their columns in another order, which begins {names[:5]}. Give "
            "the first frame that order."
        )


def fleet_of(experiment: Experiment, sizes: NDArray[np.int64], model_cost: cost.ModelCost) -> SimulatedPopulation:
    strategy = experiment.strategy
    sharing = 0 if isinstance(strategy.clustering, Tiers) else strategy.schedule.cohort_size(experiment.wanted)
    return SimulatedPopulation(experiment.fleet, sizes, model_cost, experiment.train.moments, experiment.seed, sharing)


def client_view(experiment: Experiment, data: FederatedData) -> FederatedData:
    attackers = Attackers.of(experiment.attack, data, experiment.seed)
    return viewed(data, experiment.evaluate.holdout, experiment.labels, experiment.seed, attackers)


def built_model(experiment: Experiment, passed: PassedModel | None, known: Preprocessing) -> nn.Module:
    """The user's own object, which is only ever copied."""
    input_shape, classes = tuple(known.input_shape), known.outputs
    with _building():
        if isinstance(passed, nn.Module):
            return passed
        if passed is not None:
            return call_builder(passed, input_shape, classes, {})
        return experiment.model.build(input_shape, classes, known.task)


def own_copy(original: nn.Module) -> nn.Module:
    with _building():
        return first_copy(original)


@contextmanager
def _building() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"model: it could not be built or copied: {describe(error)}") from error
