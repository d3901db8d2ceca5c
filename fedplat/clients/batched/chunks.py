"""Divides a cohort into chunks of clients that can share their steps with little padding."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from fedplat.clients.batched.forms import factored_rows
from fedplat.core.work import Work
from fedplat.models.cost import ModelCost

#: A chunk's working set. Larger ones fall out of the cache; smaller ones spend their time in Python.
CHUNK_BYTES = 16e6


def keep_freed_memory() -> None:
    """Stop glibc from returning a step's memory to the system, only to fault it in again for the next step.

    It keeps up to twice the largest block that it has seen freed, counting blocks of up to 32 MiB. So freeing
    one that large, never touched, is enough. Other allocators are not affected.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


class Chunker:
    def __init__(self, module: nn.Module, cost: ModelCost, momentum: bool) -> None:
        self._cost, self._copies = cost, 1 + momentum
        # Reading layer.weight would run a parametrisation, which may change the module.
        weights = (layer._parameters.get("weight") for layer in module.modules() if isinstance(layer, nn.Linear))
        self._matrices = [weight.shape for weight in weights if weight is not None and weight.requires_grad]

    def _client_bytes(self, batch: int, steps: int) -> float:
        rows, values = batch * steps, self._cost.trainable * self._copies
        for outputs, inputs in self._matrices:
            if rows <= factored_rows(outputs, inputs):
                values -= outputs * inputs * self._copies - rows * (outputs + inputs)
        return 4 * max(values, 0) + batch * self._cost.sample_bytes

    def split(self, work: Sequence[Work]) -> Iterator[list[Work]]:
        """Chunks of one round and one octave of batch sizes, each with its longest-running client first."""

        def bucket(one: Work) -> tuple[int, int]:
            return one.round, (min(one.batch_size, one.samples) - 1).bit_length()

        ordered = sorted(work, key=lambda one: (bucket(one), -one.steps, one.client))
        for _, group in itertools.groupby(ordered, bucket):
            left = list(group)
            batch = max(min(one.batch_size, one.samples) for one in left)
            while left:
                most = max(1, int(CHUNK_BYTES / self._client_bytes(batch, left[0].steps)))
                # Even chunks, so that the last is not a few clients paying for whole steps.
                size = -(-len(left) // -(-len(left) // most))
                yield left[:size]
                left = left[size:]
