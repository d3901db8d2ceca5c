"""The reference engine: one client after another, through the user's module as it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fedplat.clients.engines.base import LocalTraining, Offsets, draw_batches, no_offsets
from fedplat.clients.engines.replica import Replica
from fedplat.core import seeding
from fedplat.core.updates import DenseDeltas, Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.models.single_sample import forward_single

Pacing = Callable[[list[int]], Iterator[int]]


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

    def train(self, work: Sequence[Work], weights: Weights, offsets: Offsets = no_offsets) -> Iterator[Updates]:
        for one in work:
            yield self.train_one(one, weights, offsets(one.client))

    def train_one(self, work: Work, weights: Weights, offset: Tensor | None = None) -> Updates:
        with seeding.seeded_module(self._local.seed, "layers", work.stream, work.client, self._local.device):
            try:
                return self._train(work, weights, offset)
            except BaseException:
                self.module.zero_grad()
                raise

    @torch.enable_grad()
    def _train(self, work: Work, weights: Weights, offset: Tensor | None) -> Updates:
        local, replica = self._local, self._replica
        replica.renew()
        # Buffers that are not saved do not travel, so each task finds them as the module was built.
        local.layout.write(self.module, Weights(weights.vector, self._first_buffers | weights.buffers))
        start = local.layout.views(weights.vector)
        offset_of = {} if offset is None else local.layout.views(offset)
        pool, shards = local.shards([work])
        batches = draw_batches(local.seed, [work], shards)
        kept: dict[str, Any] = {}
        loss_sum = weights.vector.new_zeros(1)
        rows, steps = torch.from_numpy(batches.rows[:, 0]), 0
        for count in self.pace(batches.counts[:, 0].tolist()):
            inputs, labels = pool.take(rows[steps, :count])
            scores = self.module(inputs) if count > 1 else forward_single(self.module, inputs, local.smallest_batch)
            loss = replica.criterion.loss(scores, labels)
            loss_sum += loss.detach() * count
            penalty = local.algorithm.penalty(replica.parameters, start)
            (loss if penalty is None else loss + penalty).backward()
            self._step(work.lr, start, offset_of, kept)
            steps += 1
        work, trained = replace(work, steps=steps), local.layout.read(self.module)
        return Updates(
            [work],
            loss_sum / work.seen,
            {name: buffer[None] for name, buffer in trained.buffers.items()},
            DenseDeltas(trained.vector.sub_(weights.vector)[None]),
        )

    @torch.no_grad()
    def _step(self, lr: float, start: dict[str, Tensor], offset_of: dict[str, Tensor], kept: dict[str, Any]) -> None:
        """The rule of torch.optim's SGD or Adam, with the algorithm's pull and offset added to the gradient."""
        settings, pull = self._local.settings, self._local.algorithm.pull
        # A rate past float32's range must diverge like any other, where torch would refuse to convert it.
        lr = min(lr, torch.finfo(torch.float32).max)
        for name, parameter in self._replica.parameters.items():
            if parameter.grad is None:
                continue
            gradient, parameter.grad = parameter.grad.to_dense(), None
            if offset_of:
                gradient = gradient + offset_of[name]
            if settings.weight_decay:
                gradient = gradient + settings.weight_decay * parameter
            if pull:
                gradient = gradient + pull * (parameter - start[name])
            if settings.momentum:
                if name in kept:
                    gradient = kept[name].mul_(settings.momentum).add_(gradient)
                kept[name] = gradient
            elif settings.optimizer == "adam":
                first, second, step = kept.get(name) or (torch.zeros_like(parameter), torch.zeros_like(parameter), 0)
                kept[name], gradient = (first, second, step + 1), settings.adam_step(first, second, gradient, step + 1)
            parameter.sub_(gradient, alpha=lr)
