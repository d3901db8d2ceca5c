"""The site of `fedplat client`. It accepts only the job of its own experiment file."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fedplat.clients.engines.settings import find_device
from fedplat.config import compatibility
from fedplat.config.experiment import Experiment
from fedplat.core import run_format
from fedplat.core.errors import InputError, JobRefused
from fedplat.core.files import make_private, write_atomically
from fedplat.core.threads import torch_threads
from fedplat.data.federated import Samples, example, single_client_data, zeros_like
from fedplat.data.preprocessing import Preprocessing
from fedplat.data.views import training_rows
from fedplat.deployment.job import JobSpec
from fedplat.deployment.signature import signature_of
from fedplat.deployment.site import MissingPreprocessing, OpenJob, Site, SiteConfig
from fedplat.models.checks import check_fit
from fedplat.runner import secure
from fedplat.runner.job import policy_of
from fedplat.runner.prepare import all_variants, local_training
from fedplat.runner.real_clients import ClientMaker
from fedplat.runner.record_privacy import check_smallest
from fedplat.runner.site_data import held

if TYPE_CHECKING:
    from fedplat.data.tables.summaries import Summary

log = logging.getLogger("fedplat")


@contextmanager
def open_site(experiment: Experiment, config: SiteConfig) -> Iterator[Site]:
    compatibility.check_real(experiment)
    with torch_threads(experiment.engine.threads):
        yield ExperimentSite(experiment, config)


class ExperimentSite:
    def __init__(self, experiment: Experiment, config: SiteConfig) -> None:
        self.config, name = config, config.device
        self._device = experiment.engine.torch_device() if name is None else find_device(name, "--device")
        self.held = held(experiment, config.number, config.data)
        self.experiment, has_own_data = self.held.experiment, self.held.partition is None
        self._policy = policy_of(self.experiment, has_partition=not has_own_data)
        # A numbered partition is of a data set that the server has too.
        self._min_rows = experiment.deploy.min_rows if has_own_data else 1
        #: The one job that is open, under its classes and the hash of its preprocessing.
        self._open: dict[tuple[int | None, str], OpenJob] = {}
        make_private(config.state)
        self.secrecy = secure.secrecy_of(self.experiment, config)
        if known := self.held.known:
            # Its best guess, so that a fault shows before any server is there. It may not have seen every class.
            guess = self._prepare(known)
            # The module's outputs may have shown what the labels are.
            known = next(iter(guess.clients.values())).local.data.preprocessing
            self.held, self._open[known.outputs, ""] = replace(self.held, known=known), guess

    def summary(self, job: JobSpec) -> Summary:
        from fedplat.data.tables.disclosure import warn_of_withheld

        self._policy.check(job.model_copy(update={"classes": None}))
        if self.held.summary is None:
            raise JobRefused("the server's data is a table, and its own experiment's is not")
        warn_of_withheld(self.held.summary)
        return self.held.summary

    def open(self, job: JobSpec, preprocessing: bytes = b"") -> OpenJob:
        self._policy.check(job)
        if job.classes is None:
            raise JobRefused("the server does not say how many outputs the model has")
        own = self.held.known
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
        experiment, own, samples = self.experiment, self.held, self._samples(known)
        data = single_client_data(samples.under(known), self.config.number, known)
        examples = own.examples or (example(data, 4) if len(samples) else zeros_like(known))
        examples = examples.under(known)
        if own.known and known.outputs < own.known.outputs and (data.is_lazy or known.is_spread):
            raise InputError(f"its data has {own.known.outputs} classes, and the server's has {known.outputs}")
        model, is_charged = self.config.model, self.config.is_charged
        local, cost = local_training(
            experiment, model, data, examples, self._device, is_client=True, ends_with_run=is_charged
        )
        check_smallest(local)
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
        maker = ClientMaker(
            experiment, self.config, own.partition is None, self._min_rows, self.secrecy[1] if self.secrecy else None
        )
        clients = maker.clients(all_variants(experiment, local, cost, examples), signature)
        return OpenJob(clients, signature, own.partition)

    def _samples(self, known: Preprocessing) -> Samples:
        """None at all, if they are too few to stand behind an update."""
        samples, holdout, least = self.held.samples(known), self.experiment.evaluate.holdout, self._min_rows
        training = len(training_rows(len(samples), holdout, self.experiment.seed, self.config.number))
        if training < least:
            log.warning("This site has fewer than deploy.min_rows = %d rows to train on, so it does not.", least)
            return samples.subset(np.arange(0))
        if holdout and len(samples) - training < least:
            log.warning("This site holds out fewer than deploy.min_rows = %d rows, so it sends no score.", least)
        return samples


def _adapted(known: Preprocessing, outputs: int, servers: Preprocessing | None) -> Preprocessing:
    """With the server's classes, and its order of any frame's columns."""
    if servers is not None:
        known = known.with_names(servers.input_names or known.input_names, servers.label_names or known.label_names)
    if not known.has_classes or outputs == known.outputs:
        return known
    return known.model_copy(update={"classes": [str(label) for label in range(outputs)]})
