"""The reference engine: one client after another, through the user's module as it is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn

from fedplat.clients.algorithms.base import Start
from fedplat.clients.algorithms.stage import unchanged
from fedplat.clients.engines.base import LocalTraining, Starts, no_starts
from fedplat.clients.engines.local_task import Pacing, SequentialTask
from fedplat.clients.engines.replica import Replica
from fedplat.core import seeding
from fedplat.core.updates import DenseDeltas, Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work


class SequentialEngine:
    def __init__(self, local: LocalTraining) -> None:
        self._local = local
        self._replica = Replica(local)
        #: It is given each step's batch size, and passes on those of the steps to take. A real client sets it.
        self.pace: Pacing = iter
        self._first_buffers = {name: buffer.clone() for name, buffer in self.module.named_buffers()}

    @property
    def module(self) -> nn.Module:
        return self._replica.module

    def train(self, work: Sequence[Work], weights: Weights, starts: Starts = no_starts) -> Iterator[Updates]:
        for one in work:
            yield self.train_one(one, weights, starts(one.client))

    def train_one(self, work: Work, weights: Weights, start: Start | None = None) -> Updates:
        with seeding.seeded_module(self._local.seed, "layers", work.stream, work.client, self._local.device):
            try:
                return self._train(work, weights, start)
            except BaseException:
                self.module.zero_grad()
                raise

    @torch.enable_grad()
    def _train(self, work: Work, weights: Weights, start: Start | None) -> Updates:
        local = self._local
        self._replica.renew()
        # Buffers that are not saved do not travel, so each task finds them as the module was built.
        local.layout.write(self.module, Weights(weights.vector, self._first_buffers | weights.buffers))
        task = SequentialTask(local, self._replica, work, weights, start, self.pace)
        with unchanged(task.start, "train"):
            loss = task.run()
        trained = local.layout.read(self.module)
        return Updates(
            [replace(work, steps=task.steps)],
            loss,
            {name: buffer[None] for name, buffer in trained.buffers.items()},
            DenseDeltas(trained.vector.sub_(weights.vector)[None]),
        )
