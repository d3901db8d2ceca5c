"""Trains one chunk of clients: each of its steps is one forward and one backward pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from fedplat.clients.engines.base import Batches, LocalTraining
from fedplat.clients.engines.batched import products
from fedplat.clients.engines.batched.client_tensor import ChunkStep, PerClient
from fedplat.clients.engines.batched.function_mode import BatchedMode
from fedplat.clients.engines.batched.native import Kernels
from fedplat.clients.engines.batched.padding import Padding
from fedplat.clients.engines.batched.parameters import ChunkParameter, JoinedDeltas, clipped_step
from fedplat.clients.engines.batched.tuning import Tuning
from fedplat.clients.engines.batched.weight_forms import StepRule
from fedplat.clients.engines.replica import Replica
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.data.federated import Samples


class Trainer:
    """It has its own copy of the module, so each thread needs one. The caller seeds torch and suits it to vmap."""

    def __init__(
        self, local: LocalTraining, kernels: Kernels | None, tuning: Tuning, padding: Padding, is_checked: bool = True
    ) -> None:
        self._local, self._kernels, self._tuning, self._replica = local, kernels, tuning, Replica(local)
        self._padding, self._is_checked = padding, is_checked

    @property
    def module(self) -> nn.Module:
        return self._replica.module

    def _renew(self) -> None:
        self._replica.renew()
        self._parameters = self._replica.parameters
        self._buffers = dict(self.module.named_buffers())
        self._buffer_places = [
            (layer, name, buffer)
            for layer in self.module.modules()
            for name, buffer in layer.named_buffers(recurse=False)
        ]

    @torch.enable_grad()
    def train(
        self,
        chunk: Sequence[Work],
        pool: Samples,
        batches: Batches,
        weights: Weights,
        offsets: Mapping[int, Tensor | None] | None = None,
    ) -> Updates:
        """Train clients that are sorted by their number of steps, most first."""
        local, settings = self._local, self._local.settings
        self._renew()
        lr = weights.vector.new_tensor([one.lr for one in chunk])
        adam, lr = ((settings, lr), torch.ones_like(lr)) if settings.is_adam else (None, lr)
        pull, is_clipped = local.algorithm.pull, settings.clip_norm is not None
        rule = StepRule(
            lr, settings.momentum, settings.coupled_decay, 0.0 if is_clipped else pull, adam, self._kernels, is_clipped
        )
        widths = batches.counts.max(1).clip(min=local.smallest_batch).tolist()
        start = local.layout.views(weights.vector)
        parameters = {
            id(p): ChunkParameter(start[name], rule, sum(widths) / widths[0]) for name, p in self._parameters.items()
        }
        if offsets and (vectors := [vector for one in chunk if (vector := offsets[one.client]) is not None]):
            pushes = (torch.stack(vectors) * -lr[:, None]).split(local.layout.sizes, dim=1)
            for parameter, push, shape in zip(parameters.values(), pushes, local.layout.shapes.values(), strict=True):
                parameter.push = push.reshape(len(chunk), *shape)
        buffers = {
            id(buffer): weights.buffers.get(name, buffer).expand(len(chunk), *buffer.shape).clone()
            for name, buffer in self._buffers.items()
        }

        rows = torch.from_numpy(batches.rows).to(pool.inputs.device)
        counts = torch.from_numpy(batches.counts).to(local.device)
        real = (torch.arange(max(widths), device=local.device) < counts[:, :, None]).float()
        # With -lr in the loss, what the backward pass gives is each client's step.
        shares = real * (-lr / counts.clamp(min=1))[:, :, None]
        losses = torch.zeros_like(real)
        actives = (batches.counts > 0).sum(1).tolist()
        narrowest = batches.counts.min(1, where=batches.counts > 0, initial=2**62)
        for number, (width, active) in enumerate(zip(widths, actives, strict=True)):
            now = (number, slice(active), slice(width))
            padded = real[now] if narrowest[number] < width else None
            step = ChunkStep(parameters, buffers, active, padded, self._kernels, self._tuning.layout == "channels-last")
            inputs, labels = products.take(self._kernels, pool, rows[now].flatten())
            losses[now] = self._backward(step, inputs, labels, shares[now], lr[:active], start)
            with torch.no_grad():
                if settings.clip_norm is not None:
                    clipped_step(parameters.values(), lr[:active], pull, settings.clip_norm)
                    continue
                # Linear layers go first, since the inputs that they kept may be views of other parameters.
                for parameter in sorted(parameters.values(), key=lambda p: not p.products):
                    parameter.step(active)

        return Updates(
            list(chunk),
            (losses * real).sum((0, 2)) / counts.sum(0),
            {name: buffers[id(self._buffers[name])] for name in local.layout.buffer_names},
            JoinedDeltas([parameter.storage.finish() for parameter in parameters.values()]),
        )

    def _backward(
        self, step: ChunkStep, inputs: Tensor, labels: Tensor, shares: Tensor, lr: Tensor, start: dict[str, Tensor]
    ) -> Tensor:
        """One forward and backward pass. Returns each row's loss."""
        batch, width = PerClient(inputs.unflatten(0, shares.shape)), shares.shape[1]
        check = self._padding.check(width) if self._is_checked and step.real is not None else None
        mode = BatchedMode(step, check)
        try:
            with mode, self._precision():
                scores = self.module(batch)
            losses = self._losses(mode, step, scores, labels, width)
            if check is not None:
                check.finish()
            mode.check = None
            with mode, self._precision():
                penalty = self._local.algorithm.penalty(self._parameters, start)
        finally:
            self._adopt_assigned_buffers(step)
        if penalty is None:
            losses.backward(shares.flatten())
        else:
            torch.autograd.backward([losses, step.stacked(penalty).reshape(-1)], [shares.flatten(), -lr])
        return losses.detach().view_as(shares)

    def _precision(self) -> AbstractContextManager[object]:
        is_mixed = self._tuning.precision == "mixed"
        return torch.autocast(self._local.device.type, torch.bfloat16) if is_mixed else nullcontext()

    def _losses(self, mode: BatchedMode, step: ChunkStep, scores: Tensor, labels: Tensor, width: int) -> Tensor:
        """Of every row, client after client. A user's loss is given one client's batch."""
        criterion, outputs = self._replica.criterion, step.stacked(scores).float()
        if criterion.own_loss is None:
            return criterion.losses(outputs, labels)
        # A squeeze() may have taken the dimension of a lone sample.
        outputs = outputs if outputs.shape[1:2] == (width,) else outputs[:, None]
        labels = criterion.users_labels(labels).unflatten(0, (step.active, width))
        counts = [width] * step.active if step.real is None else step.real.sum(1).int().tolist()
        if self._padding.takes_loss:
            # Unless padding is proven harmless, all have one count, and padding only repeats a lone sample.
            count = counts[0] if self._padding.obstacle else width
            batch = PerClient(outputs[:, :count]), PerClient(labels[:, :count])
            with mode:
                found = criterion.own_loss(*batch)
            found = step.stacked(found).reshape(step.active, -1)
            rows = found.view(step.active, count, -1).mean(2) if found.shape[1] > 1 else found
        else:
            batches = zip(outputs.unbind(), labels.unbind(), counts, strict=True)
            rows = torch.stack([criterion.own_loss(own[:n], right[:n]).mean() for own, right, n in batches])[:, None]
        return rows.expand(-1, width).flatten()

    def _adopt_assigned_buffers(self, step: ChunkStep) -> None:
        """After `self.buffer = new_value` in the module, keep the value and put the buffer itself back."""
        for layer, name, buffer in self._buffer_places:
            assigned = layer._buffers[name]
            if assigned is not buffer and assigned is not None:
                layer._buffers[name] = buffer
                step.stacked(buffer).copy_(step.stacked(assigned).detach())
