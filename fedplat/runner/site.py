"""Assembles a real client from an experiment."""

from __future__ import annotations

import hashlib
import logging
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.settings import find_device
from fedplat.clients.ledger import Ledger
from fedplat.clients.reporting import Reporter
from fedplat.clients.state.site_file import ClientMemory
from fedplat.clients.timer import Emulation, Worker
from fedplat.config.experiment import Experiment
from fedplat.core import run_format
from fedplat.core.errors import Disagreement, InputError, describe
from fedplat.core.files import PathLike, make_private, write_atomically
from fedplat.core.threads import torch_threads
from fedplat.data.federated import example, label_counts, single_client_data, zeros_like
from fedplat.data.from_python import ClientData
from fedplat.data.preprocessing import Preprocessing
from fedplat.data.views import training_rows
from fedplat.flower.node.client import Equipment, Hand, Site
from fedplat.flower.node.handler import MissingPreprocessing
from fedplat.flower.protocol import terms
from fedplat.flower.protocol.messages import Hello, Survey
from fedplat.models.checks import check_fit
from fedplat.models.cost import ModelCost
from fedplat.runner.factorising import low_rank_of
from fedplat.runner.folder import identity_of
from fedplat.runner.policy import check_offer
from fedplat.runner.prepare import PassedModel, fleet_of, local_training
from fedplat.runner.site_data import held, no_samples
from fedplat.simulation.fleet import Fleet

log = logging.getLogger("fedplat")


@contextmanager
def open_site(
    experiment: Experiment,
    client: int,
    model: PassedModel | None,
    data: ClientData | PathLike | None,
    device_name: str | None,
    emulated: Fleet | None,
    state: Path,
    *,
    long_lived: bool,
) -> Iterator[Site]:
    device = experiment.engine.torch_device() if device_name is None else find_device(device_name, "--device")
    experiment.check_real()
    own, equipped = held(experiment, client, data), dict[tuple[int, str], Equipment]()
    experiment = own.experiment
    # A numbered partition is of a data set that the server has too.
    min_rows = experiment.deploy.min_rows if own.partition is None else 1
    make_private(state)

    def equip(hello: Hello, payload: bytes) -> Equipment:
        is_received = not own.known or (own.known.has_frames and bool(hello.preprocessing))
        if (key := (hello.classes, hello.preprocessing if is_received else "")) not in equipped:
            known = _received(hello, payload, state) if is_received else None
            known = _adapted(own.known, hello.classes, known) if own.known else known
            assert known is not None
            equipped.clear()
            equipped[key] = equipment_for(known)
        return equipped[key]

    def equipment_for(known: Preprocessing) -> Equipment:
        samples = own.samples(known)
        training = len(training_rows(len(samples), experiment.evaluate.holdout, experiment.seed, client))
        if experiment.evaluate.holdout and len(samples) - training < min_rows <= training:
            log.warning("This site holds out fewer than deploy.min_rows = %d rows, so it sends no score.", min_rows)
        if training < min_rows:
            log.warning("This site has fewer than deploy.min_rows = %d rows to train on, so it does not.", min_rows)
            samples = no_samples(known)
        whole = single_client_data(samples, client, known)
        examples = own.examples or (example(whole, 4) if len(samples) else zeros_like(known))
        local, cost = local_training(experiment, model, whole, examples, device, is_client=True)
        if own.known and known.outputs < own.known.outputs:
            try:
                check_fit(
                    local.module, examples.inputs[:3], replace(local.evaluator.criterion, outputs=own.known.outputs)
                )
            except InputError:
                raise InputError(
                    f"its data has the label {own.known.outputs - 1}, and the server's data, which sizes the model, "
                    f"has labels up to {known.outputs - 1}"
                ) from None
        # How a site reads its own files is its own affair, but for the labels, which it checks itself.
        settings = {k: v for k, v in identity_of(experiment).items() if own.partition or not k.startswith("data.")}
        agreed = terms.terms_of(local, settings, tuple(known.input_shape))
        identity = hashlib.sha256(repr((agreed.structure, agreed.input_shape, str(device))).encode()).hexdigest()
        memory = ClientMemory(state, identity, device)
        low_rank = low_rank_of(experiment.strategy.transform, local, examples.inputs)
        return Equipment(
            hand_for(local, cost, memory), hand_for(low_rank.local, low_rank.cost, memory) if low_rank else None, agreed
        )

    def summary(question: Survey) -> bytes:
        from fedplat.data.tables.disclosure import warn_of_withheld
        from fedplat.flower.server.table_statistics import SUMMARY

        if own.summary is None:
            raise Disagreement("the server's data is a table, and its own experiment's is not")
        if question != Survey.of(question.offer, experiment.reading, experiment.seed):
            raise Disagreement("its task.kind, evaluate.holdout or seed is not the server's")
        warn_of_withheld(own.summary)
        return SUMMARY.dump_json(own.summary)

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
        if noise and own.partition is None:
            # The server knows the experiment's seed, and could subtract noise that was drawn from it.
            secret = memory.values.setdefault("noise_seed", secrets.randbits(63))
            memory.save()
            # With the same noise on other counts, the difference would show exactly.
            noise_seed = secret + (zlib.crc32(repr(label_counts(local.data, [client])).encode()) << 64)
        ledger = Ledger(strategy.uplink, strategy.downlink, local, memory)
        return Hand(worker, ledger, Reporter(local, noise or 0.0, noise_seed, min_rows), noise is not None)

    with torch_threads(experiment.engine.threads):
        if own.known:
            # Its best guess, so that a fault shows before any server is there. It may not have seen every class.
            equip(Hello(classes=own.known.outputs), b"")
        yield Site(client, partial(check_offer, experiment), equip, summary, own.partition, long_lived)


def _adapted(known: Preprocessing, outputs: int, servers: Preprocessing | None) -> Preprocessing:
    """With the server's classes, and its order of any frame's columns."""
    if servers is not None:
        known = known.with_names(servers.input_names or known.input_names, servers.label_names or known.label_names)
    if known.task == "regression" or outputs == known.outputs:
        return known
    return known.model_copy(update={"classes": [str(label) for label in range(outputs)]})


def _received(hello: Hello, payload: bytes, state: Path) -> Preprocessing:
    """It is kept in the client's state, since a stock SuperNode starts a process for each message."""
    if not hello.preprocessing:
        raise Disagreement("it reads files of its own, and the server's experiment has no such kind of data")
    path = state / run_format.PREPROCESSING
    if payload:
        known = Preprocessing.parse(payload, "the server's preprocessing")
        write_atomically(path, known.as_json(), secret=True)
    elif not path.exists() or (known := Preprocessing.read(path)).digest() != hello.preprocessing:
        raise MissingPreprocessing("it was not sent the preprocessing")
    return known


def _emulation(experiment: Experiment, fleet: Fleet, client: int, cost: ModelCost) -> Emulation:
    """The client draws the speeds, jitter and dropouts that the simulator would draw for it."""
    population = fleet_of(experiment.model_copy(update={"fleet": fleet}), np.ones(0, np.int64), cost)
    return Emulation(
        name=population.device_names([client])[0],
        conditions=lambda round: population.conditions([client], round)[0],
        max_batch=population.max_batch([client])[0],
        detect_s=fleet.detect_s,
    )
