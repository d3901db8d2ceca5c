"""What clients tell the server beside their updates: label counts, and scores on their held-out samples."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fedplat.clients.local import LocalTraining
from fedplat.core import seeding
from fedplat.core.messages import Score
from fedplat.core.weights import Weights
from fedplat.data.federated import label_counts
from fedplat.data.views import View, in_round
from fedplat.models.copies import copy_of
from fedplat.models.lone import score_lone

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

    @torch.no_grad()
    def scores(self, clients: Sequence[int], weights: Weights, round: int) -> dict[int, Score]:
        """For those of the clients that hold any samples out."""
        local, data, scores = self._local, in_round(self._local.data, round), {}
        if not isinstance(data, View):
            return {}
        local.layout.write(self._module, weights)
        for start in range(0, len(clients), _CLIENTS_AT_ONCE):
            pool, shards = data.held_out(some := clients[start : start + _CLIENTS_AT_ONCE])
            rows, results = torch.from_numpy(np.concatenate(shards)), [torch.zeros(2, 0, dtype=torch.float64)]
            with seeding.seeded_torch(local.seed, "evaluate", round, device=local.device):
                for batch in rows.split(_BATCH) if len(rows) else ():
                    inputs, labels = pool.take(batch)
                    outputs = self._module(inputs) if len(batch) > 1 else score_lone(self._module, inputs, 2)
                    losses = functional.cross_entropy(outputs, labels, reduction="none")
                    results.append(torch.stack([outputs.argmax(1) == labels, losses]).cpu().double())
            for client, own in zip(some, torch.cat(results, 1).split(list(map(len, shards)), 1), strict=True):
                if own.shape[1]:
                    scores[client] = Score(own.shape[1], int(own[0].sum()), float(own[1].sum()))
        return scores
