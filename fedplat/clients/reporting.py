"""What clients tell the server beside their updates: label counts, and scores on their held-out samples."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import nn

from fedplat.clients.local import LocalTraining
from fedplat.core import seeding
from fedplat.core.messages import Score
from fedplat.core.weights import Weights
from fedplat.data.federated import label_counts
from fedplat.data.views import View, in_round
from fedplat.models.copies import copy_of

_CLIENTS_AT_ONCE, _BATCH = 200, 256


class Reporter:
    def __init__(self, local: LocalTraining, noise: float, noise_seed: int) -> None:
        self._local, self._noise, self._noise_seed = local, noise, noise_seed

    def label_counts(self, clients: Sequence[int], round: int) -> list[list[float]]:
        """A client's noise is the same in every report, so that it cannot be averaged away."""
        if not clients:
            return []
        counts = np.array(label_counts(in_round(self._local.data, round), clients), float)
        for row, client in zip(counts, clients if self._noise else (), strict=False):
            row += seeding.generator(self._noise_seed, "label-noise", client=client).laplace(0, self._noise, len(row))
        reported: list[list[float]] = counts.clip(min=0).round(2).tolist()
        return reported

    @cached_property
    def _module(self) -> nn.Module:
        return copy_of(self._local.module, self._local.device, training=False)

    def scores(self, clients: Sequence[int], weights: Weights, round: int) -> dict[int, Score]:
        """For those of the clients that hold any samples out."""
        local, judge, data, scores = self._local, self._local.judge, in_round(self._local.data, round), {}
        if not isinstance(data, View):
            return {}
        local.layout.write(self._module, weights)
        together = _CLIENTS_AT_ONCE if judge.goal.is_per_sample else 1
        for start in range(0, len(clients), together):
            pool, shards = data.held_out(some := clients[start : start + together])
            if not len(rows := torch.from_numpy(np.concatenate(shards))):
                continue
            with seeding.seeded_torch(local.seed, "evaluate", round, device=local.device):
                rated = judge.rate(self._module, pool, rows, _BATCH)
            for client, own, end in zip(some, shards, itertools.accumulate(map(len, shards)), strict=True):
                if len(own):
                    scores[client] = score = judge.score(rated.part(end - len(own), end))
                    # Only their sum is used, and a histogram for each client would be large.
                    total = next(iter(scores.values())).tallies
                    if total is not None and score.tallies is not None and total is not score.tallies:
                        total += score.tallies
                        scores[client] = score._replace(tallies=None)
        return scores
