"""The reference engine: one client after another, through the user's module as it is."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from fedplat.clients.algorithms.base import Start
from fedplat.clients.algorithms.stage import unchanged
from fedplat.clients.engines.base import LocalTraining, OwnValues, Pacing, Starts, no_starts
from fedplat.clients.engines.local_task import SequentialTask
from fedplat.clients.engines.replica import Replica
from fedplat.core import seeding
from fedplat.core.updates import DenseDeltas, Updates
from fedplat.core.weights import Weights, assign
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

    def train(
        self, work: Sequence[Work], weights: Weights, starts: Starts = no_starts, own: OwnValues | None = None
    ) -> Iterator[Updates]:
        for one in work:
            yield self.train_one(one, weights, starts(one.client), own)

    def train_one(
        self, work: Work, weights: Weights, start: Start | None = None, own: OwnValues | None = None
    ) -> Updates:
        with seeding.seeded_module(self._local.seed, "layers", work.stream, work.client, self._local.device):
            try:
                return self._train(work, weights, start, own or OwnValues({}))
            except BaseException:
                self.module.zero_grad()
                raise

    @torch.enable_grad()
    def _train(self, work: Work, weights: Weights, start: Start | None, own: OwnValues) -> Updates:
        local, values = self._local, own.of.get(work.client, {})
        self._replica.renew(own.frozen)
        # Buffers that are not saved do not travel, so each task finds them as the module was built.
        local.layout.write(self.module, Weights(weights.vector, self._first_buffers | weights.buffers))
        assign(self.module, values)
        local = replace(local, algorithm=own.algorithm) if own.algorithm else local
        task = SequentialTask(local, self._replica, work, weights, start, self.pace, values)
        with unchanged(task.start, "train"):
            loss = task.run()
        done, ends = [replace(work, steps=task.steps)], [_read(self.module, values)] if values else []
        trainable = self._replica.parameters
        if sums := [value.sum() for end in ends for name, value in end.items() if name in trainable]:
            loss = loss.masked_fill(~torch.stack(sums).isfinite().all().to(loss.device), math.nan)
        if own.algorithm:
            return Updates(done, loss, {}, DenseDeltas(loss.new_zeros(1, 0)), ends)
        trained = local.layout.read(self.module)
        buffers = {name: buffer[None] for name, buffer in trained.buffers.items()}
        return Updates(
            done, loss, buffers, DenseDeltas(trained.vector.to(weights.vector).sub_(weights.vector)[None]), ends
        )


def _read(module: nn.Module, names: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = dict[str, Tensor]((*module.named_parameters(), *module.named_buffers(remove_duplicate=False)))
    return {name: tensors[name].detach().to("cpu", copy=True) for name in names}
