"""What clients tell the server beside their updates: label counts, and scores on their held-out samples."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.replica import Scorer
from fedplat.core import seeding
from fedplat.core.messages import Score
from fedplat.core.weights import Weights
from fedplat.data.federated import label_counts
from fedplat.data.views import View, in_round
from fedplat.models.clone import is_stock

_CLIENTS_AT_ONCE, _BATCH = 200, 256


class Reporter:
    def __init__(self, local: LocalTraining, noise: float | None, noise_seed: int, min_rows: int = 1) -> None:
        """No count or score is reported that fewer than `min_rows` samples stand behind.

        `noise` is the scale of the noise on label counts; None if the strategy does not ask for those.
        """
        self._min_rows, self.reports_labels = min_rows, noise is not None
        self._local, self._noise, self._noise_seed = local, noise or 0.0, noise_seed

    def label_counts(self, clients: Sequence[int], round: int) -> list[list[float]]:
        """The same counts get the same noise, so that it cannot be averaged away. Changed counts get other noise."""
        if not clients:
            return []
        counts = np.array(label_counts(in_round(self._local.data, round), clients), float)
        changes = counts - label_counts(self._local.data, clients) if self._noise else ()
        # What is left out joins the largest class, since it would otherwise follow from the number of samples.
        rare = np.where(counts < self._min_rows, counts, 0)
        counts[np.arange(len(counts)), counts.argmax(1)] += rare.sum(1)
        counts -= rare
        for row, change, client in zip(counts, changes, clients, strict=False):
            draw = zlib.crc32(change.tobytes()) if change.any() else 0
            row += seeding.generator(self._noise_seed, "label-noise", draw, client).laplace(0, self._noise, len(row))
        reported: list[list[float]] = counts.clip(min=0).round(2).tolist()
        return reported

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._local)

    def scores(self, clients: Sequence[int], weights: Weights, round: int) -> dict[int, Score]:
        """For those of the clients that hold any samples out."""
        self._add(scores := dict[int, Score](), clients, weights, {}, round)
        return scores

    def own_scores(
        self, models: Iterable[tuple[int, Mapping[str, Tensor]]], weights: Weights, round: int
    ) -> dict[int, Score]:
        """The same, where each client has some tensors of its own in place of those of `weights`."""
        scores, alike = dict[int, Score](), list[int]()
        for client, own in models:
            self._add(scores, [client], weights, own, round) if own else alike.append(client)
        self._add(scores, alike, weights, {}, round)
        return scores

    def _add(
        self,
        scores: dict[int, Score],
        clients: Sequence[int],
        weights: Weights,
        tensors: Mapping[str, Tensor],
        round: int,
    ) -> None:
        local, data = self._local, in_round(self._local.data, round)
        if not (clients and isinstance(data, View)):
            return
        module, evaluator = self._scorer.ready(weights, tensors)
        # A user's code may mix the samples of a batch, which must then be one client's.
        is_apart = evaluator.criterion.own_loss is None and is_stock(module) and not data.is_lazy
        together = _CLIENTS_AT_ONCE if is_apart else 1
        for start in range(0, len(clients), together):
            pool, shards = data.held_out(some := clients[start : start + together])
            if not len(rows := torch.from_numpy(np.concatenate(shards))):
                continue
            with seeding.seeded_module(local.seed, "evaluate", round, some[0] * data.is_lazy, local.device):
                rated = evaluator.evaluate(module, pool, rows, _BATCH)
            for client, own, end in zip(some, shards, itertools.accumulate(map(len, shards)), strict=True):
                if len(own) >= self._min_rows:
                    scores[client] = score = evaluator.score(rated.part(end - len(own), end))
                    # Only their sum is used, and a histogram for each client would be large.
                    total = next(iter(scores.values())).tallies
                    if total is not None and score.tallies is not None and total is not score.tallies:
                        total += score.tallies
                        scores[client] = score._replace(tallies=None)
