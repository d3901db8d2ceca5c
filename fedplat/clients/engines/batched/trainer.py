"""Trains one chunk of clients: each of its steps is one forward and one backward pass."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedplat.clients.algorithms.base import Algorithm
from fedplat.clients.engines.base import Batches, LocalTraining, OwnValues
from fedplat.clients.engines.batched import products
from fedplat.clients.engines.batched.client_tensor import ChunkStep, PerClient
from fedplat.clients.engines.batched.dropout import Streams
from fedplat.clients.engines.batched.function_mode import BatchedMode
from fedplat.clients.engines.batched.native import Kernels
from fedplat.clients.engines.batched.optimizer import StepRule
from fedplat.clients.engines.batched.padding import Padding
from fedplat.clients.engines.batched.parameters import ChunkParameter, clipped_step, joined
from fedplat.clients.engines.batched.tuning import Tuning
from fedplat.clients.engines.feed import Feed
from fedplat.clients.engines.replica import Replica
from fedplat.core import seeding, trees
from fedplat.core.trees import Tree
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.data.federated import Samples


class Trainer:
    """It has its own copy of the module, so each thread needs one. The caller seeds torch and suits it to vmap."""

    def __init__(
        self, local: LocalTraining, kernels: Kernels | None, tuning: Tuning, padding: Padding, is_trial: bool = False
    ) -> None:
        """In a trial, dropout keeps every element, and padded steps are not held to the recorded calls."""
        self._local, self._kernels, self._tuning, self._replica = local, kernels, tuning, Replica(local)
        self._padding, self._is_trial = padding, is_trial

    @property
    def module(self) -> nn.Module:
        return self._replica.module

    def _renew(self, frozen: frozenset[str]) -> None:
        self._replica.renew(frozen)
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
        own: OwnValues | None = None,
    ) -> Updates:
        """Train clients that are sorted by their number of steps, most first."""
        local, settings, own = self._local, self._local.settings, own or OwnValues({})
        self._renew(own.frozen)
        algorithm = own.algorithm or local.algorithm
        unpulled = StepRule(settings, weights.vector.new_tensor([one.lr for one in chunk]), self._kernels)
        lr, is_clipped = unpulled.lr, settings.clip_norm is not None
        rule = replace(unpulled, clipped_pull=algorithm.pull) if is_clipped else replace(unpulled, pull=algorithm.pull)
        widths = batches.counts.max(1).clip(min=local.smallest_batch).tolist()
        start = local.layout.views(weights.vector)
        stacks = {name: torch.stack([own.of[one.client][name] for one in chunk]).to(local.device) for name in own.names}
        # A local layer has no global value to be pulled toward.
        trained = {
            name: ChunkParameter(
                start.get(name, p.detach()),
                rule if name in start else unpulled,
                sum(widths) / widths[0],
                stacks.get(name),
            )
            for name, p in self._parameters.items()
            if name not in own.frozen
        }
        parameters = {id(self._parameters[name]): parameter for name, parameter in trained.items()}
        if offsets and start and (vectors := [vector for one in chunk if (vector := offsets[one.client]) is not None]):
            pushes = (torch.stack(vectors) * -lr[:, None]).split(local.layout.sizes, dim=1)
            for (name, shape), push in zip(local.layout.shapes.items(), pushes, strict=True):
                trained[name].push = push.reshape(len(chunk), *shape)
        buffers = {
            id(buffer): weights.buffers.get(name, buffer).expand(len(chunk), *buffer.shape).clone()
            for name, buffer in self._buffers.items()
            if name not in stacks
        }
        # A client's own value that does not train is to the engine as a buffer is.
        tensors = self._buffers | self._parameters
        buffers |= {id(tensors[name]): stack for name, stack in stacks.items() if name not in trained}
        for name in own.frozen - stacks.keys():
            tensors[name].detach().copy_(start[name])

        feed = Feed(local, chunk, pool, batches)
        counts = torch.from_numpy(batches.counts).to(local.device)
        real = (torch.arange(max(widths), device=local.device) < counts[:, :, None]).float()
        # With -lr in the loss, what the backward pass gives is each client's step.
        shares = real * (-lr / counts.clamp(min=1))[:, :, None]
        losses = torch.zeros_like(real)
        actives = (batches.counts > 0).sum(1).tolist()
        narrowest = batches.counts.min(1, where=batches.counts > 0, initial=2**62)
        keys = seeding.keys(local.seed, "dropout", chunk[0].stream, [one.client for one in chunk])
        for number, (width, active) in enumerate(zip(widths, actives, strict=True)):
            now = (number, slice(active), slice(width))
            padded = real[now] if narrowest[number] < width else None
            streams = Streams(
                keys[:active], number, self._padding.dropout_dims, self._is_trial, self._padding.is_ragged
            )
            is_last = self._tuning.layout == "channels-last"
            step = ChunkStep(parameters, buffers, active, padded, self._kernels, is_last, streams)
            if local.runs_data_code:
                own_batches = [feed.one(number, place) for place in range(active)]
                inputs, labels = self._padding.stacked(own_batches, batches.counts[number, :active].tolist(), width)
            else:
                inputs, labels = feed.together(number, active, width, partial(products.take, self._kernels))
            losses[now] = self._backward(step, algorithm, inputs, labels, shares[now], lr[:active], start)
            with torch.no_grad():
                if settings.clip_norm is not None:
                    clipped_step(parameters.values(), lr[:active], settings.clip_norm)
                    continue
                # Linear layers go first, since the inputs that they kept may be views of other parameters.
                for parameter in sorted(parameters.values(), key=lambda p: not p.products):
                    parameter.step(active)

        means, layout = (losses * real).sum((0, 2)) / counts.sum(0), local.layout
        if sums := [stack.reshape(len(chunk), -1).sum(1) for name, stack in stacks.items() if name in trained]:
            means.masked_fill_(~torch.stack(sums).isfinite().all(0), math.nan)
        # Copies, since a view would keep the whole chunk's values in memory for as long as any one client's are.
        columns = [torch.unbind_copy(stack.cpu()) for stack in stacks.values()]  # type: ignore[func-returns-value]
        return Updates(
            list(chunk),
            means,
            {name: buffers[id(self._buffers[name])] for name in layout.buffer_names},
            joined(
                [] if own.algorithm else [trained[name].storage.finish() for name in layout.shapes], layout.sizes, means
            ),
            [dict(zip(stacks, row, strict=True)) for row in zip(*columns, strict=True)],
        )

    def _backward(
        self,
        step: ChunkStep,
        algorithm: Algorithm,
        inputs: Tree,
        labels: Tree,
        shares: Tensor,
        lr: Tensor,
        start: dict[str, Tensor],
    ) -> Tensor:
        """One forward and backward pass. Returns each row's loss."""
        call, width = self._replica.criterion.call, shares.shape[1]
        given = inputs, labels if call.labels_as else None
        batch = trees.mapped(lambda tensor: PerClient(tensor.unflatten(0, shares.shape)), given)
        check = self._padding.check(width) if not self._is_trial and step.real is not None else None
        mode = BatchedMode(step, check)
        try:
            with mode, self._precision():
                scores = call(self.module, *batch)
            losses = self._losses(mode, step, scores, labels, width)
            if check is not None:
                check.finish()
            mode.check = None
            with mode, self._precision():
                local = self._parameters.keys() - start.keys() if algorithm.defines("penalty") else ()
                penalty = algorithm.penalty(self._parameters, start | {n: self._parameters[n].detach() for n in local})
        finally:
            self._adopt_assigned_buffers(step)
        if penalty is None:
            if step.parameters:
                losses.backward(shares.flatten())
        else:
            torch.autograd.backward([losses, step.stacked(penalty).reshape(-1)], [shares.flatten(), -lr])
        return losses.detach().view_as(shares)

    def _precision(self) -> AbstractContextManager[object]:
        is_mixed = self._tuning.precision == "mixed"
        return torch.autocast(self._local.device.type, torch.bfloat16) if is_mixed else nullcontext()

    def _losses(self, mode: BatchedMode, step: ChunkStep, scores: Any, labels: Tree, width: int) -> Tensor:
        """Of every row, client after client. A loss of a whole batch is given one client's."""
        criterion = self._replica.criterion
        if criterion.own_loss is None:
            return criterion.losses(step.stacked(scores).float(), labels, step.active * width)
        counts = [width] * step.active if step.real is None else step.real.sum(1).int().tolist()

        def of_clients(tensor: Tensor) -> Tensor:
            stack = step.stacked(tensor)
            # A squeeze() may have taken the dimension of a lone sample.
            stack = stack[:, None] if width == 1 and 1 not in stack.shape[1:3] else stack
            return stack.float() if stack.is_floating_point() else stack

        stacks = (
            trees.mapped(of_clients, scores),
            trees.mapped(lambda own: own.unflatten(0, (step.active, width)), criterion.users_labels(labels)),
        )
        if self._padding.takes_loss:
            # Unless padding is proven harmless, all have one count, and padding only repeats a lone sample.
            count = counts[0] if self._padding.obstacle else width
            batch = trees.mapped(
                lambda stack: PerClient(stack[:, :count] if stack.shape[1:2] == (width,) else stack), stacks
            )
            with mode:
                found = criterion.own_loss(*batch)
            found = step.stacked(found).reshape(step.active, -1)
            is_each = found.shape[1] > 1 and not self._padding.obstacle
            rows = found.view(step.active, count, -1).mean(2) if is_each else found.mean(1, keepdim=True)
        else:
            # Unbound first, since the gradient of each client's slice would be as large as all of them.
            apart = {id(stack): stack.unbind() for stack in trees.tensors(stacks)}

            def of_one(place: int, stack: Tensor) -> Tensor:
                own: Tensor = apart[id(stack)][place]
                return own[: counts[place]] if own.shape[:1] == (width,) else own

            batches = (trees.mapped(partial(of_one, place), stacks) for place in range(step.active))
            rows = torch.stack([criterion.own_loss(*batch).mean() for batch in batches])[:, None]
        return rows.expand(-1, width).flatten()

    def _adopt_assigned_buffers(self, step: ChunkStep) -> None:
        """After `self.buffer = new_value` in the module, keep the value and put the buffer itself back."""
        for layer, name, buffer in self._buffer_places:
            assigned = layer._buffers[name]
            if assigned is not buffer and assigned is not None:
                layer._buffers[name] = buffer
                step.stacked(buffer).copy_(step.stacked(assigned).detach())
