"""Loads and checks everything that a run needs. Whatever is wrong with the input is raised here, before training."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.personal.layers import local_names
from fedplat.compression.base import Codec
from fedplat.config.experiment import Experiment
from fedplat.config.noise import with_noise
from fedplat.config.secure_clashes import too_few
from fedplat.core import provenance, seeding
from fedplat.core.errors import InputError, RunError, describe
from fedplat.core.run_format import PREPROCESSING, RUN_FORMAT, SETUP
from fedplat.core.weights import WHOLE, Layout
from fedplat.data.attacks import Attackers
from fedplat.data.federated import FederatedData, PartitionedData, Samples, example, has_label_counts, label_counts
from fedplat.data.preprocessing import LoadOptions, Preprocessing
from fedplat.data.views import viewed
from fedplat.models import cost, pretrained
from fedplat.models.checks import check_fit, smallest_batch
from fedplat.models.clone import first_copy, structure
from fedplat.models.cost import ModelCost
from fedplat.models.evaluation import Evaluator
from fedplat.models.frozen import check_origin, origin_of, shared_bytes
from fedplat.models.registry import call_builder
from fedplat.reports.run import read_setup
from fedplat.runner import privacy, task
from fedplat.runner.batches import as_the_module_takes, augmentation_of
from fedplat.runner.folder import DATA_HASH, identity_of
from fedplat.runner.narrow import with_narrower
from fedplat.runner.record_privacy import with_step_rule
from fedplat.runner.variants import Variant, variants_of
from fedplat.simulation.population import Load, SimulatedPopulation
from fedplat.simulation.tie import label_scores

log = logging.getLogger("fedplat")

#: A module, or a function or class that builds one.
PassedModel = nn.Module | Callable[..., nn.Module]
#: Loads the clients' data, given the seed.
LoadData = Callable[[int, LoadOptions], FederatedData]
_CLIENTS_SHOWN, _CLIENTS_NAMED, _CLIENTS_COUNTED, _CLASSES_COUNTED = 100, 100_000, 1000, 10_000


@dataclass(frozen=True)
class Prepared:
    #: With the number of clients that the data has.
    experiment: Experiment
    variants: dict[str, Variant]
    identity: dict[str, Any]

    @property
    def local(self) -> LocalTraining:
        return self.variants[WHOLE].local

    @property
    def cost(self) -> ModelCost:
        return self.variants[WHOLE].cost

    def description(self) -> dict[str, Any]:
        """What setup.json says of the model, the data and the software."""
        data, sizes, device = self.local.data, self.local.data.sizes, self.local.device
        shown = np.unique(np.linspace(0, len(sizes) - 1, _CLIENTS_SHOWN).astype(int))
        shown = shown if has_label_counts(data, _CLASSES_COUNTED) else shown[:0]
        others = {
            v.name: v.reshaped.facts | {"parameters": v.cost.trainable} for v in self.variants.values() if v.reshaped
        }
        return {
            "format": RUN_FORMAT,
            **provenance.provenance(torch.cuda.get_device_name(device) if device.type == "cuda" else None),
            "data_hash": self.identity[DATA_HASH],
            "device": str(device),
            "threads": torch.get_num_threads(),
            "parameters": self.cost.trainable,
            "pretrained": origin_of(self.local.module) or None,
            "local": list(self.local.layout.local),
            "personal": self.local.is_personal,
            "fitted": bool(self.local.layout.local or self.local.algorithm.adaptation()),
            "factorised": None,
            **others,
            "narrow": [
                {"width": width, "parameters": own.cost.trainable, "sample_flops": own.cost.sample_flops}
                for width, own in self.variants[WHOLE].narrower.items()
            ],
            "output_kind": self.local.evaluator.criterion.output_kind,
            "sample_flops": self.cost.sample_flops,
            "clients": len(sizes),
            "samples": int(sizes.sum()),
            "client_names": list(data.names[:_CLIENTS_NAMED]),
            "class_names": list(data.class_names),
            "label_counts": dict(
                zip(map(str, shown), label_counts(data, shown.tolist()) if len(shown) else [], strict=True)
            ),
            "identity": self.identity,
        }


def prepare(experiment: Experiment, model: PassedModel | None = None, load_data: LoadData | None = None) -> Prepared:
    seed, device = experiment.seed, experiment.engine.torch_device()
    data = (load_data or experiment.data.load)(seed, experiment.reading)
    experiment = with_noise(experiment.counted(len(data.sizes)))
    if data.test is None and not experiment.evaluate.holdout:
        if experiment.evaluate.has_goal:
            raise InputError(
                "evaluate: a target or a plateau needs a test set, or evaluate.holdout. Pass test_data=... as well."
            )
        log.warning("There is no test_data, so the model is not evaluated.")
    elif experiment.local_layers[1] and not experiment.evaluate.holdout:
        log.warning("The server lacks the local layers and evaluate.holdout is 0, so the model is not evaluated.")
    examples = example(data, 4)
    local, model_cost = local_training(experiment, model, data, examples, device)
    if problem := too_few(experiment):
        raise InputError(f"strategy.secure.min_clients: {problem}")
    if experiment.privacy.is_on:
        privacy.check(experiment, local.layout)
    identity = identity_of(experiment) | {DATA_HASH: local.data.fingerprint(), "the model": structure(local.module)}
    if (trace := experiment.fleet.availability.trace) and Path(trace).is_file():
        identity["the availability trace"] = hashlib.sha256(Path(trace).read_bytes()).hexdigest()
    return Prepared(experiment, all_variants(experiment, local, model_cost, examples), identity)


def all_variants(
    experiment: Experiment, local: LocalTraining, cost: ModelCost, examples: Samples
) -> dict[str, Variant]:
    variants = variants_of(Variant(local, cost), experiment.strategy_at_work.transform, examples)
    return variants | {WHOLE: with_narrower(variants[WHOLE], experiment, examples)}


def local_training(
    experiment: Experiment,
    model: PassedModel | None,
    data: FederatedData,
    examples: Samples,
    device: torch.device,
    is_client: bool = False,
    ends_with_run: bool = False,
) -> tuple[LocalTraining, ModelCost]:
    """Build the model, and try it on four `examples`. A client needs the first weights only for what is never sent."""
    seed, train, known = experiment.seed, experiment.train, data.preprocessing
    with seeding.seeded_torch(seed, "model"), torch.enable_grad(), cost.plain_attention():
        module = own_copy(original := built_model(experiment, model, known))
        is_partly_in_eval = not original.training and any(layer.training for layer in original.modules())
        if not experiment.task.has_own_code:
            # Only a loss or a metric of the user's could read it, and it may be large.
            original = module
        criterion = task.criterion_of(experiment, known, module, examples)
        if isinstance(data, PartitionedData):
            data = as_the_module_takes(data, experiment, module, examples, criterion)
        if data.preprocessing != known:
            known, examples = data.preprocessing, examples.under(data.preprocessing)
            criterion = task.criterion_of(experiment, known, module, examples)
        check_fit(module, examples, criterion)
        if is_partly_in_eval:
            log.warning("Some of the model's layers are in eval(), and stay so. To train them all, call model.train().")
        if train.start_from:
            _check_columns((earlier := Path(train.start_from)) / PREPROCESSING, known)
            if shared_bytes(module) and (earlier / SETUP).is_file():
                check_origin(module, read_setup(earlier).get("pretrained") or {}, earlier)
        if train.only:
            pretrained.freeze_all_but(module, train.only)
        is_all_sent = not experiment.local_layers[1] and all(p.requires_grad for p in module.parameters())
        if train.start_from and not (is_client and is_all_sent):
            pretrained.load_weights(module, Path(train.start_from), train.fresh)
        if train.only or train.start_from:
            check_fit(module, examples, criterion)
        evaluator = task.evaluator_of(experiment, known, criterion, module, original, examples)
        model_cost, smallest = (
            cost.measure(module, examples, criterion.call),
            smallest_batch(module, examples, criterion.call),
        )
        names = local_names(module, *experiment.local_layers, lambda copy: _score(copy, evaluator, examples))
    algorithm = experiment.strategy_at_work.objective
    layout, view = algorithm.with_extras(Layout.of(module, names)), client_view(experiment, data).to(device)
    _try_codecs(experiment, layout)
    local = LocalTraining(module, layout, view, train, algorithm, seed, device, smallest, evaluator)
    local = with_step_rule(experiment, local, examples, ends_with_run)
    return replace(
        local, augmentation=augmentation_of(experiment, local, examples), length_cost=model_cost.by_length
    ), model_cost


def _score(module: nn.Module, evaluator: Evaluator, examples: Samples) -> None:
    cpu = torch.device("cpu")
    evaluator.bound_to(module, cpu).evaluate(module, examples.to(cpu), torch.arange(len(examples)), len(examples))


def _try_codecs(experiment: Experiment, layout: Layout) -> None:
    """A user's codec finds its length by encoding and decoding, so a fault in it shows here."""
    for key in ("codec", "downlink"):
        codec: Codec = getattr(experiment.strategy_at_work, key)
        if not (layout.size or codec.is_plain):
            raise InputError(
                f"strategy.{key}: every layer is local, so {codec.kind} has nothing to compress. Use dense."
            )
        try:
            length = codec.expected_bytes(layout.size)
        except Exception as error:
            cause = str(error) if isinstance(error, RunError) else f"{codec.kind} raised {describe(error)}"
            raise InputError(f"strategy.{key}: on a trial update, {cause}") from error
        if length > (most := codec.most_bytes(layout.size)):
            raise InputError(
                f"strategy.{key}: {codec.kind} makes messages of {length:,} bytes, and a server would refuse more "
                f"than {most:,}. Give it a most_bytes that allows them."
            )


def _check_columns(earlier: Path, known: Preprocessing) -> None:
    """Weights that were trained on frames take the columns in that run's order."""
    names = Preprocessing.read(earlier).input_names if known.input_names and earlier.is_file() else None
    if names and names != known.input_names and set(names) == set(known.input_names or ()):
        raise InputError(
            f"train.start_from: that run's frames had their columns in another order, which begins {names[:5]}. Give "
            "the first frame that order."
        )


def fleet_of(experiment: Experiment, sizes: NDArray[np.int64], variant: Variant) -> SimulatedPopulation:
    strategy, local = experiment.strategy, variant.local
    # A device holds a personal model beside the one that it trains.
    copies = experiment.train.moments + any(phase.trains == "personal" for phase in local.phases)
    sharing = 0 if strategy.clustering.has_edges else strategy.schedule.cohort_size(experiment.wanted)
    load = Load(
        narrower={width: narrow.cost for width, narrow in variant.narrower.items()},
        effort=local.effort,
        batch_size=experiment.train.batch_size,
        encodes=not strategy.codec.is_plain,
        as_built=variant.whole_cost,
    )
    scores = None
    if experiment.fleet.tie.is_on:
        pieces = np.array_split(np.arange(len(sizes)), len(sizes) // _CLIENTS_COUNTED + 1)
        counts = np.concatenate([np.array(label_counts(local.data, piece.tolist()), float) for piece in pieces])
        scores = label_scores(counts, experiment.seed)
    return SimulatedPopulation(experiment.fleet, sizes, variant.cost, copies, experiment.seed, sharing, load, scores)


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
