"""Assembles a real client from an experiment."""

from __future__ import annotations

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from fedplat.clients.engines import find_device
from fedplat.clients.ledger import Ledger
from fedplat.clients.local import LocalTraining
from fedplat.clients.memory import ClientMemory
from fedplat.clients.reporting import Reporter
from fedplat.clients.worker import Emulation, Worker
from fedplat.core.errors import InputError, describe
from fedplat.data.federated import Samples, example, held_by, shard_of
from fedplat.data.own import take_own
from fedplat.data.passed import ClientData
from fedplat.experiments.factorising import low_rank_of
from fedplat.experiments.folder import identity_of
from fedplat.experiments.preparation import PassedModel, client_view, fleet_of, local_training
from fedplat.experiments.running import torch_threads
from fedplat.experiments.schema import Experiment
from fedplat.flower import terms
from fedplat.flower.site import Equipment, Hand, Site
from fedplat.models.cost import ModelCost
from fedplat.models.fit import check_fit
from fedplat.simulation.fleet import Fleet


@contextmanager
def open_site(
    experiment: Experiment,
    client: int,
    model: PassedModel | None,
    data: ClientData | str | os.PathLike[str] | None,
    device_name: str | None,
    emulated: Fleet | None,
    state: Path,
    *,
    long_lived: bool,
) -> Iterator[Site]:
    device = experiment.engine.torch_device() if device_name is None else find_device(device_name, "--device")
    samples, inputs, least_classes, partition = _load(experiment, client, data)

    def equip(classes: int) -> Equipment:
        local, cost = local_training(experiment, model, held_by(samples, client, classes), inputs, device)
        if classes < least_classes:
            try:
                check_fit(local.module, inputs[:3], least_classes)
            except InputError:
                raise InputError(
                    f"its data has the label {least_classes - 1}, and the server's data, which sizes the model, "
                    f"has labels up to {classes - 1}"
                ) from None
        agreed = terms.terms_of(local, identity_of(experiment), tuple(inputs.shape[1:]))
        identity = hashlib.sha256(repr((agreed.structure, agreed.input_shape, str(device))).encode()).hexdigest()
        memory, low_rank = (
            ClientMemory(state, identity, device),
            low_rank_of(experiment.strategy.transform, local, inputs),
        )
        whole = hand_for(local, cost, memory)
        return Equipment(classes, whole, hand_for(low_rank.local, low_rank.cost, memory) if low_rank else None, agreed)

    def hand_for(local: LocalTraining, cost: ModelCost, memory: ClientMemory) -> Hand:
        emulation = None if emulated is None else _emulation(experiment, emulated, client, cost)
        if emulated and emulation:
            threads = next(kind.threads for kind in emulated.devices if kind.name == emulation.name)
            torch.set_num_threads(min(threads or 1024, torch.get_num_threads()))
        worker, strategy = Worker(local, client, memory, emulation), experiment.strategy
        try:
            worker.warm_up()
        except Exception as error:
            raise InputError(f"model: it cannot be trained on {device}: {describe(error)}") from error
        noise, noise_seed = strategy.clustering.label_noise, experiment.seed
        if noise and partition is None:
            # The server knows the experiment's seed, and could subtract noise that was drawn from it.
            noise_seed = memory.values.setdefault("noise_seed", secrets.randbits(63))
            memory.save()
        ledger = Ledger(strategy.uplink, strategy.downlink, local, memory)
        return Hand(worker, ledger, Reporter(local, noise or 0.0, noise_seed), noise is not None)

    with torch_threads(experiment.engine.threads):
        yield Site(equip, least_classes, partition, long_lived)


def _load(
    experiment: Experiment, client: int, data: ClientData | str | os.PathLike[str] | None
) -> tuple[Samples, torch.Tensor, int, str | None]:
    """The client's samples, four inputs to try a model on, the classes that it knows of, and its partition's hash."""
    if data is None:
        whole = experiment.data.load(experiment.seed)
        return (
            shard_of(whole, client),
            example(whole, 4).inputs,
            len(whole.class_names),
            terms.partition_hash(client_view(experiment, whole), client),
        )
    samples = take_own("data", data, experiment.seed, test=False)
    if not len(samples):
        raise InputError("data: it holds no samples.")
    if len(bad := samples.inputs.isfinite().reshape(len(samples), -1).all(1).logical_not().nonzero()):
        raise InputError(
            f"data: sample {int(bad[0])} has a value that is not finite, so every update would be refused."
        )
    classes = int(samples.labels.max()) + 1
    return samples, example(held_by(samples, 0, classes), 4).inputs, classes, None


def _emulation(experiment: Experiment, fleet: Fleet, client: int, cost: ModelCost) -> Emulation:
    """The client draws the speeds, jitter and dropouts that the simulator would draw for it."""
    population = fleet_of(experiment.model_copy(update={"fleet": fleet}), np.ones(0, np.int64), cost)
    return Emulation(
        name=population.device_names([client])[0],
        conditions=lambda round: population.conditions([client], round)[0],
        max_batch=population.max_batch([client])[0],
        detect_s=fleet.detect_s,
    )
