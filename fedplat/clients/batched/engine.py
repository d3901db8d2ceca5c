"""The batched engine: every step of a chunk of clients is one forward and one backward pass."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedplat.clients.batched.chunks import Chunker
from fedplat.clients.batched.forms import StepRule
from fedplat.clients.batched.mode import ManyClients, suited_to_vmap
from fedplat.clients.batched.native import Kernels
from fedplat.clients.batched.parameters import ChunkParameter, JoinedDeltas
from fedplat.clients.batched.stage import PerClient, Stage
from fedplat.clients.local import Batches, Corrections, LocalTraining, draw_batches, uncorrected
from fedplat.clients.sequential import SequentialEngine
from fedplat.core import seeding
from fedplat.core.errors import describe
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.data.federated import Samples
from fedplat.models.copies import copy_of
from fedplat.models.cost import ModelCost

log = logging.getLogger("fedplat")


class BatchedEngine:
    def __init__(self, local: LocalTraining, cost: ModelCost, kernels: Kernels | None = None) -> None:
        self._local, self._kernels = local, kernels
        self._chunker = Chunker(local.module, cost, local.settings.moments, kernels is not None)
        self._spare: SequentialEngine | None = None
        self.module = copy_of(local.module, local.device)
        named = dict(self.module.named_parameters())
        self._parameters: dict[str, Tensor] = {name: named[name] for name in local.layout.shapes}
        self._buffers = dict(self.module.named_buffers())
        self._buffer_places = [
            (layer, name, buffer)
            for layer in self.module.modules()
            for name, buffer in layer.named_buffers(recurse=False)
        ]

    def train(
        self, work: Sequence[Work], weights: Weights, corrections: Corrections = uncorrected
    ) -> Iterator[Updates]:
        local = self._local
        for chunk in self._chunker.split(work):
            pool, shards = local.shards(chunk)
            try:
                updates = self.train_chunk(chunk, pool, draw_batches(local.seed, chunk, shards), weights, corrections)
            except Exception as error:
                # Clients that agreed on a branch in the trial may disagree here. If the fault is the
                # module's own, the sequential engine meets it too, and raises it.
                yield from self._train_one_by_one(chunk, weights, corrections, error)
            else:
                yield updates

    def _train_one_by_one(
        self, chunk: Sequence[Work], weights: Weights, corrections: Corrections, cause: Exception
    ) -> Iterator[Updates]:
        first_time = self._spare is None
        self._spare = self._spare or SequentialEngine(self._local)
        yield from self._spare.train(chunk, weights, corrections)
        if first_time:
            log.warning("Some clients are trained one by one, since the batched engine met %s", describe(cause))

    @torch.enable_grad()
    @suited_to_vmap()
    def train_chunk(
        self,
        chunk: Sequence[Work],
        pool: Samples,
        batches: Batches,
        weights: Weights,
        corrections: Corrections = uncorrected,
    ) -> Updates:
        """Train clients that are sorted by their number of steps, most first."""
        local, settings = self._local, self._local.settings
        lr = weights.vector.new_tensor([one.lr for one in chunk])
        adam, lr = ((settings, lr), torch.ones_like(lr)) if settings.optimizer == "adam" else (None, lr)
        rule = StepRule(lr, settings.momentum, settings.weight_decay, local.objective.pull, adam)
        widths = batches.counts.max(1).clip(min=local.smallest_batch).tolist()
        start = local.layout.views(weights.vector)
        parameters = {
            id(p): ChunkParameter(start[name], rule, sum(widths) / widths[0]) for name, p in self._parameters.items()
        }
        if vectors := [vector for one in chunk if (vector := corrections(one.client)) is not None]:
            pushes = (torch.stack(vectors) * -lr[:, None]).split(local.layout.sizes, dim=1)
            for parameter, push, shape in zip(parameters.values(), pushes, local.layout.shapes.values(), strict=True):
                parameter.push = push.reshape(len(chunk), *shape)
        buffers = {
            id(buffer): weights.buffers.get(name, buffer).expand(len(chunk), *buffer.shape).clone()
            for name, buffer in self._buffers.items()
        }

        rows, counts = torch.from_numpy(batches.rows), torch.from_numpy(batches.counts).to(local.device)
        real = (torch.arange(max(widths), device=local.device) < counts[:, :, None]).float()
        # With -lr in the loss, what the backward pass gives is each client's step.
        shares = real * (-lr / counts.clamp(min=1))[:, :, None]
        losses = torch.zeros_like(real)
        with seeding.seeded_torch(local.seed, "layers", chunk[0].stream, chunk[0].client, local.device):
            for step, width in enumerate(widths):
                sizes = batches.counts[step]
                active = int((sizes > 0).sum())
                now = (step, slice(active), slice(width))
                padded = real[now] if sizes[:active].min() < width else None
                stage = Stage(parameters, buffers, active, padded, self._kernels)
                losses[now] = self._backward(stage, *pool.take(rows[now].flatten()), shares[now], lr[:active], start)
                # Linear layers go first, since the inputs that they kept may be views of other parameters.
                for parameter in sorted(parameters.values(), key=lambda p: not p.products):
                    parameter.step(active)

        return Updates(
            list(chunk),
            (losses * real).sum((0, 2)) / counts.sum(0),
            {name: buffers[id(self._buffers[name])] for name in local.layout.buffer_names},
            JoinedDeltas([parameter.form.finish() for parameter in parameters.values()]),
        )

    def _backward(
        self, stage: Stage, inputs: Tensor, labels: Tensor, shares: Tensor, lr: Tensor, start: dict[str, Tensor]
    ) -> Tensor:
        """One forward and backward pass. Returns each row's loss."""
        batch = PerClient(inputs.unflatten(0, shares.shape))
        try:
            with ManyClients(stage):
                scores = self.module(batch)
                penalty = self._local.objective.penalty(self._parameters, start)
        finally:
            self._adopt_assigned_buffers(stage)
        losses = self._losses(stage, stage.stacked(scores), labels)
        if penalty is None:
            losses.backward(shares.flatten())
        else:
            torch.autograd.backward([losses, stage.stacked(penalty).reshape(-1)], [shares.flatten(), -lr])
        return losses.detach().view_as(shares)

    def _losses(self, stage: Stage, outputs: Tensor, labels: Tensor) -> Tensor:
        goal = self._local.judge.goal
        if goal.is_per_sample:
            return goal.losses(outputs, labels)
        width = len(labels) // stage.active
        counts = [width] * stage.active if stage.real is None else stage.real.sum(1).int().tolist()
        batches = zip(goal.shaped(outputs, labels).split(width), labels.split(width), counts, strict=True)
        return torch.stack([goal.loss(own[:count], right[:count]) for own, right, count in batches]).repeat_interleave(
            width
        )

    def _adopt_assigned_buffers(self, stage: Stage) -> None:
        """After `self.buffer = new_value` in the module, keep the value and put the buffer itself back."""
        for layer, name, buffer in self._buffer_places:
            assigned = layer._buffers[name]
            if assigned is not buffer and assigned is not None:
                layer._buffers[name] = buffer
                stage.stacked(buffer).copy_(stage.stacked(assigned).detach())
