"""The site of `fedplat client`. It accepts only the job of its own experiment file."""

from __future__ import annotations

import hashlib
import logging
import secrets
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.settings import find_device
from fedplat.clients.real import Emulation, RealClient
from fedplat.clients.reporting import Reporter
from fedplat.clients.state.site_file import StateFile
from fedplat.compression.wire_codec import Dense
from fedplat.config import compatibility
from fedplat.config.experiment import Experiment
from fedplat.core import run_format
from fedplat.core.errors import InputError, JobRefused, describe
from fedplat.core.files import make_private, write_atomically
from fedplat.core.threads import torch_threads
from fedplat.core.weights import Weights
from fedplat.data.federated import Samples, example, label_counts, single_client_data, zeros_like
from fedplat.data.preprocessing import Preprocessing
from fedplat.data.views import training_rows
from fedplat.deployment.job import JobSpec
from fedplat.deployment.signature import signature_of
from fedplat.deployment.site import MissingPreprocessing, OpenJob, Site, SiteConfig
from fedplat.models.checks import check_fit
from fedplat.runner.job import policy_of
from fedplat.runner.own_models import write_site_model
from fedplat.runner.prepare import all_variants, fleet_of, local_training
from fedplat.runner.site_data import held
from fedplat.runner.strategy import pipeline_of
from fedplat.runner.variants import Variant

if TYPE_CHECKING:
    from fedplat.data.tables.summaries import Summary

log = logging.getLogger("fedplat")
events = logging.getLogger("fedplat.events")


@contextmanager
def open_site(experiment: Experiment, config: SiteConfig) -> Iterator[Site]:
    compatibility.check_real(experiment)
    with torch_threads(experiment.engine.threads):
        yield ExperimentSite(experiment, config)


class ExperimentSite:
    def __init__(self, experiment: Experiment, config: SiteConfig) -> None:
        self.config, name = config, config.device
        self._device = experiment.engine.torch_device() if name is None else find_device(name, "--device")
        self._held = held(experiment, config.number, config.data)
        self._experiment, has_own_data = self._held.experiment, self._held.partition is None
        self._policy = policy_of(self._experiment, has_partition=not has_own_data)
        # A numbered partition is of a data set that the server has too.
        self._min_rows = experiment.deploy.min_rows if has_own_data else 1
        #: The one job that is open, under its classes and the hash of its preprocessing.
        self._open: dict[tuple[int | None, str], OpenJob] = {}
        make_private(config.state)
        if known := self._held.known:
            # Its best guess, so that a fault shows before any server is there. It may not have seen every class.
            guess = self._prepare(known)
            # The module's outputs may have shown what the labels are.
            known = next(iter(guess.clients.values())).local.data.preprocessing
            self._held, self._open[known.outputs, ""] = replace(self._held, known=known), guess

    def summary(self, job: JobSpec) -> Summary:
        from fedplat.data.tables.disclosure import warn_of_withheld

        self._policy.check(job.model_copy(update={"classes": None}))
        if self._held.summary is None:
            raise JobRefused("the server's data is a table, and its own experiment's is not")
        warn_of_withheld(self._held.summary)
        return self._held.summary

    def open(self, job: JobSpec, preprocessing: bytes = b"") -> OpenJob:
        self._policy.check(job)
        if job.classes is None:
            raise JobRefused("the server does not say how many outputs the model has")
        own = self._held.known
        is_received = own is None or (own.has_frames and bool(job.preprocessing))
        if (key := (job.classes, job.preprocessing if is_received else "")) not in self._open:
            known = self._received(job, preprocessing) if is_received else None
            known = _adapted(own, job.classes, known) if own else known
            assert known is not None
            self._open.clear()
            self._open[key] = self._prepare(known)
        return self._open[key]

    def _received(self, job: JobSpec, preprocessing: bytes) -> Preprocessing:
        """It is kept in the site's state, since a stock SuperNode starts a process for each message."""
        if not job.preprocessing:
            raise JobRefused("it reads files of its own, and the server's experiment has no such kind of data")
        path = self.config.state / run_format.PREPROCESSING
        if preprocessing:
            known = Preprocessing.parse(preprocessing, "the server's preprocessing")
            write_atomically(path, known.as_json(), secret=True)
        elif not path.exists() or (known := Preprocessing.read(path)).digest() != job.preprocessing:
            raise MissingPreprocessing("it was not sent the preprocessing")
        return known

    def _prepare(self, known: Preprocessing) -> OpenJob:
        experiment, own, samples = self._experiment, self._held, self._samples(known)
        data = single_client_data(samples.under(known), self.config.number, known)
        examples = own.examples or (example(data, 4) if len(samples) else zeros_like(known))
        examples = examples.under(known)
        if own.known and known.outputs < own.known.outputs and (data.is_lazy or known.is_spread):
            raise InputError(f"its data has {own.known.outputs} classes, and the server's has {known.outputs}")
        local, cost = local_training(experiment, self.config.model, data, examples, self._device, is_client=True)
        if own.known and known.outputs < own.known.outputs:
            criterion = replace(local.evaluator.criterion, outputs=own.known.outputs)
            try:
                check_fit(local.module, examples, criterion)
            except InputError:
                raise InputError(
                    f"its data has the label {own.known.outputs - 1}, and the server's data, which sizes the model, "
                    f"has labels up to {known.outputs - 1}"
                ) from None
        signature = signature_of(local)
        identity = repr((signature.structure, signature.input_shape, str(self._device)))
        file = StateFile(self.config.state, hashlib.sha256(identity.encode()).hexdigest(), self._device)
        variants = all_variants(experiment, local, cost, examples)
        return OpenJob({name: self._client(v, file) for name, v in variants.items()}, signature, own.partition)

    def _samples(self, known: Preprocessing) -> Samples:
        """None at all, if they are too few to stand behind an update."""
        samples, holdout, least = self._held.samples(known), self._experiment.evaluate.holdout, self._min_rows
        training = len(training_rows(len(samples), holdout, self._experiment.seed, self.config.number))
        if training < least:
            log.warning("This site has fewer than deploy.min_rows = %d rows to train on, so it does not.", least)
            return samples.subset(np.arange(0))
        if holdout and len(samples) - training < least:
            log.warning("This site holds out fewer than deploy.min_rows = %d rows, so it sends no score.", least)
        return samples

    def _client(self, variant: Variant, file: StateFile) -> RealClient:
        strategy, reporter = self._experiment.strategy, self._reporter(variant.local, file)
        clients = {
            width: RealClient(
                number=self.config.number,
                local=own.local,
                pipeline=pipeline_of(self._experiment, own.local, windows=variant.windows),
                reporter=reporter,
                file=file,
                # The model's steps are the whole one's.
                down_codec=strategy.downlink if width == 1 else Dense(),
                up_bytes=strategy.codec.upload_bytes(own.local.layout),
                emulation=self._emulation(variant, width),
                keep_model=partial(self._keep_model, variant),
            )
            for width, own in variant.widths.items()
        }
        client = clients.pop(1.0)
        client.narrower = clients
        try:
            client.warm_up()
        except Exception as error:
            raise InputError(f"model: it cannot be trained on {self._device}: {describe(error)}") from error
        return client

    def _keep_model(self, variant: Variant, model: Weights, own: Mapping[str, Tensor]) -> None:
        folder = write_site_model(self.config.state, self._experiment, variant, self.config.number, model, own)
        events.info("This site's own model is in %s.", folder)

    def _reporter(self, local: LocalTraining, file: StateFile) -> Reporter:
        noise, seed = self._experiment.strategy.clustering.label_noise, self._experiment.seed
        if noise and self._held.partition is None:
            # The server knows the experiment's seed, and could subtract noise that was drawn from it.
            secret = file.values.setdefault("noise_seed", secrets.randbits(63))
            file.save()
            # With the same noise on other counts, the difference would show exactly.
            seed = secret + (zlib.crc32(repr(label_counts(local.data, [self.config.number])).encode()) << 64)
        return Reporter(local, noise, seed, self._min_rows)

    def _emulation(self, variant: Variant, width: float) -> Emulation | None:
        """The client draws the speeds, jitter and dropouts that the simulator would draw for it."""
        if (fleet := self.config.emulated) is None:
            return None
        client = [self.config.number]
        population = fleet_of(self._experiment.model_copy(update={"fleet": fleet}), np.ones(0, np.int64), variant)
        (name,), (max_batch,) = population.device_names(client), population.max_batch(client)
        threads = next(device.threads for device in fleet.devices if device.name == name)
        torch.set_num_threads(min(threads or 1024, torch.get_num_threads()))
        (widest,) = population.widths(client)
        return Emulation(
            name, lambda round: population.conditions(client, round, width)[0], max_batch, fleet.detect_s, widest
        )


def _adapted(known: Preprocessing, outputs: int, servers: Preprocessing | None) -> Preprocessing:
    """With the server's classes, and its order of any frame's columns."""
    if servers is not None:
        known = known.with_names(servers.input_names or known.input_names, servers.label_names or known.label_names)
    if not known.has_classes or outputs == known.outputs:
        return known
    return known.model_copy(update={"classes": [str(label) for label in range(outputs)]})
