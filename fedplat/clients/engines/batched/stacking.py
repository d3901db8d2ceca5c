"""Joins clients' batches, which the user's code has made one by one, into a step of the batched engine.

Where samples differ in length, each client's batch is as long as its own longest. Padding it further, as the data's
collate function would, is right only for a module and a loss that ignore padding, and whose dropout finds each
real element at the same indices. That is tried before the run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.batched.client_tensor import NotBatchable
from fedplat.clients.engines.replica import Replica
from fedplat.core import seeding, trees
from fedplat.core.dispatch_mode import MasksByIndex
from fedplat.core.trees import Batch
from fedplat.data.collation import joined
from fedplat.data.federated import Samples, example

_CPU = torch.device("cpu")


class Stacker:
    def __init__(self, local: LocalTraining) -> None:
        #: What each tensor of a batch is padded with; None where it may not be.
        self._padding: list[float | None] = []
        #: Why only batches of one shape can be joined, where samples differ in theirs.
        self.obstacle: str | None = None
        if local.data.preprocessing.is_ragged:
            examples = example(local.data, 4).to(_CPU)
            with seeding.seeded_module(local.seed, "stacking", 0, 0, _CPU):
                self._padding = _padding_of(examples)
                if not self._is_ignored(replace(local, device=_CPU), examples):
                    self._padding = []
                    self.obstacle = (
                        "its samples differ in size, and padding a batch further changes its loss or its dropout"
                    )

    def __call__(self, batches: Sequence[Batch], counts: Sequence[int], width: int) -> Batch:
        """Client after client, each with its first sample repeated up to `width`."""
        if not all(map(trees.has_rows, batches, counts)):
            raise NotBatchable("a batch holds more than tensors that have a row for each sample")
        slots, paddings = torch.arange(width), iter(self._padding)
        rows = [slots * (slots < count) for count in counts]

        def join(*tensors: Tensor) -> Tensor:
            if (padding := next(paddings, None)) is None and len({tensor.shape[1:] for tensor in tensors}) > 1:
                raise NotBatchable("clients' batches have other shapes")
            return joined(
                [own if len(own) == width else own[at] for own, at in zip(tensors, rows, strict=True)], padding or 0
            )

        batch: Batch = trees.zipped(join, *batches)
        return batch

    @torch.enable_grad()
    def _is_ignored(self, local: LocalTraining, examples: Samples) -> bool:
        """Whether each example gives the same loss and gradients when it is padded as in a batch of them all."""
        replica, whole = Replica(local), examples.take(torch.arange(4))
        with torch.no_grad():
            # A layer that starts at zero would hide what comes before it.
            for parameter in replica.parameters.values():
                parameter.add_(torch.randn_like(parameter) * 0.02)

        def result(batch: Batch) -> Tensor:
            with MasksByIndex():
                loss = replica.criterion.loss(replica.criterion.call(replica.module, *batch), batch[1])
            gradients = torch.autograd.grad(loss, list(replica.parameters.values()), materialize_grads=True)
            return torch.cat([own.to_dense().flatten() for own in (loss, *gradients)])

        def is_same(alone: Batch) -> bool:
            padded = trees.mapped(lambda tensor: tensor[:2].clone(), self([alone, whole], [2, 4], 4))
            if trees.size(padded) == trees.size(alone):
                return True
            found, plain = result(padded), result(alone)
            return all((found[at] - plain[at]).norm() <= 1e-4 * plain[at].norm() for at in (0, slice(1, None)))

        try:
            return all(is_same(examples.take(torch.tensor([row, row]))) for row in range(4))
        except Exception:
            return False


def _padding_of(examples: Samples) -> list[float | None]:
    """By comparing each sample alone with its row in a batch of all."""
    whole = trees.tensors(examples.take(torch.arange(len(examples))))
    found: list[set[float | None]] = [set() for _ in whole]
    for row in range(len(examples)):
        for values, batch, alone in zip(found, whole, trees.tensors(examples.take(torch.tensor([row]))), strict=False):
            if batch.shape[1:] == alone.shape[1:] or batch.shape[:1] != (len(examples),) or batch.ndim != alone.ndim:
                continue
            is_padding = torch.ones_like(batch[row], dtype=torch.bool)
            is_padding[tuple(map(slice, alone.shape[1:]))] = False
            values.update(batch[row][is_padding].unique()[:2].tolist())
    return [values.pop() if len(values) == 1 else None for values in found]
