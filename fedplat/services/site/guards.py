"""A site and a handler that hold a job to those rules which need the data, or the message in hand."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedplat.clients.private.accountant import Accountant
from fedplat.clients.real import RealClient
from fedplat.core import seeding, usercode
from fedplat.core.errors import InputError, MessageError, RuleBroken, describe
from fedplat.core.threads import torch_threads
from fedplat.core.weights import WHOLE, Weights
from fedplat.data.federated import Samples
from fedplat.data.from_python import train_and_test
from fedplat.data.preprocessing import Preprocessing
from fedplat.deployment.job import JobSpec
from fedplat.deployment.offers import Offer
from fedplat.deployment.site import OpenJob, SiteConfig
from fedplat.flower.node.client import ClientHandler
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import Body, Content, Message, unpack
from fedplat.models.metrics import Error as RegressionError
from fedplat.runner.site import ExperimentSite
from fedplat.services.site.offered import check_columns, experiment_of, terms_of
from fedplat.services.site.settings import SiteFile
from fedplat.services.site.splits import Split, check_split

if TYPE_CHECKING:
    from fedplat.data.tables.summaries import Summary


@contextmanager
def guarded(
    offer: Offer, client: int, site: SiteFile, state: Path, is_preview: bool = False
) -> Iterator[GuardedHandler]:
    with torch_threads(site.limits.most_threads):
        yield GuardedHandler(offer, client, site, state, is_preview)


class _GuardedSite(ExperimentSite):
    def __init__(self, offer: Offer, client: int, site: SiteFile, state: Path, is_preview: bool) -> None:
        self._offer, self._site, self._data, self._is_preview = offer, site, site.data.get(offer.data), is_preview
        experiment = experiment_of(offer, site)
        self.terms = terms_of(offer, experiment)
        scores_all = offer.kind == "evaluation" and not experiment.evaluate.holdout
        device = site.device
        config = SiteConfig(
            number=client,
            state=state,
            data=self._own(experiment.seed),
            device=device,
            scores_all=scores_all,
            is_charged=True,
        )
        super().__init__(experiment, config)

    @property
    def least_rows(self) -> int:
        """Behind an update. A public data set has nothing to hide."""
        return self._min_rows

    @property
    def opened(self) -> OpenJob:
        return next(iter(self._open.values()))

    def _own(self, seed: int) -> object:
        assert self._data is not None
        if self._data.loader is None:
            return None if self._data.is_public else self._data.path
        try:
            with seeding.seeded_torch(seed, "loader"):
                return train_and_test(usercode.load(self._data.loader)())[0]  # type: ignore[operator]
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"data.{self._offer.data}.loader: it raised {describe(error)}") from error

    def summary(self, job: JobSpec) -> Summary:
        summary = super().summary(job)
        self._check_rows(summary.rows, self.held.rows)
        return summary

    def _samples(self, known: Preprocessing) -> Samples:
        assert self._data is not None
        check_columns([column.name for column in known.columns or () if column.width], self._data, self._offer.data)
        return super()._samples(known)

    def _prepare(self, known: Preprocessing) -> OpenJob:
        opened = super()._prepare(known)
        client: RealClient = opened.clients[WHOLE]
        has_counts = any(not isinstance(metric, RegressionError) for metric in client.local.evaluator.metrics)
        if has_counts and "scores" in self.terms.sends and "metrics" not in self._site.policy.sends:
            raise RuleBroken("policy.sends", "the job needs metrics")
        whole = getattr(client.local.data, "whole", client.local.data)
        self._check_rows(client.samples, int(whole.sizes[client.number]) * ("scores" in self.terms.sends))
        if isinstance(rule := client.local.step_rule, Accountant) and client.samples and "updates" in self.terms.sends:
            self.terms = replace(self.terms, steps=rule.of_run(client.samples))
        return opened

    def _check_rows(self, training: int, rows: int) -> None:
        """`rows` is all that it has, or 0 if no statistic or score of them leaves."""
        policy, experiment = self._site.policy, self.experiment
        if self.held.partition is not None:
            return
        if training < (least := max(policy.min_rows, policy.min_group)):
            rule = "policy.min_rows" if least == policy.min_rows else "policy.min_group"
            raise RuleBroken(rule, f"it has fewer than {least:,} rows to train on")
        if rows:
            split = Split(rows, experiment.evaluate.holdout, experiment.seed, self.config.number)
            check_split(split, policy.min_group, self._site.folder, keeps=not self._is_preview)


class GuardedHandler(ClientHandler):
    def __init__(self, offer: Offer, client: int, site: SiteFile, state: Path, is_preview: bool) -> None:
        super().__init__(own := _GuardedSite(offer, client, site, state, is_preview))
        self.site, self._terms, self._least_rows = own, own.terms, own.least_rows
        self._kinds = {
            messages.SURVEY: "statistics" in own.terms.sends,
            messages.HELLO: offer.kind != "statistics",
            messages.TRAIN: "updates" in own.terms.sends,
            messages.FOLLOW_UP: "updates" in own.terms.sends,
            messages.SUM: not own.terms.sends.isdisjoint(("statistics", "scores")),
            # With no rows held out it has no score to give, and only stores its own model.
            messages.EVALUATE: offer.kind != "statistics",
        }

    def _handle(self, message: Message, began_s: float, withdrawn: threading.Event) -> Body:
        if not self._kinds.get(message.kind):
            raise MessageError("it was sent a kind of message that this job does not have")
        return super()._handle(message, began_s, withdrawn)

    def _train(
        self,
        client: RealClient,
        request: messages.TrainRequest,
        model: Weights,
        down_bytes: int,
        began_s: float,
        withdrawn: threading.Event,
    ) -> Content:
        if request.round > self._terms.rounds:
            raise MessageError(f"it was sent round {request.round:,} of a job that has {self._terms.rounds:,}")
        content = super()._train(client, request, model, down_bytes, began_s, withdrawn)
        result, _ = unpack(content, messages.Result)
        # A time budget may have cut the task short, so only the work that was done can tell.
        if result.batch_size * result.steps < self._least_rows:
            client.discard()
            raise MessageError(f"policy.min_group: its update would be of fewer than {self._least_rows:,} rows")
        return content
