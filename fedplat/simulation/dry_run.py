"""A stand-in for training, so that selection, planning and the clock can run alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedplat.clients.engines.base import OwnValues, Starts, no_starts
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work

_BUFFER_BYTES = 16e6


@dataclass
class _Zeros:
    clients: int
    like: Tensor

    def finite(self) -> Tensor:
        return self.like.new_ones(self.clients, dtype=torch.bool)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return torch.zeros_like(self.like)

    def dense(self) -> Tensor:
        return self.like.new_zeros(self.clients, len(self.like))


class IdleEngine:
    """Every client returns the model as it got it."""

    def train(
        self, work: Sequence[Work], weights: Weights, starts: Starts = no_starts, own: OwnValues | None = None
    ) -> Iterator[Updates]:
        size = max(1, int(_BUFFER_BYTES / (1 + sum(buffer.nbytes for buffer in weights.buffers.values()))))
        for first in range(0, len(work), size):
            chunk = list(work[first : first + size])
            buffers = {name: buffer.expand(len(chunk), *buffer.shape) for name, buffer in weights.buffers.items()}
            yield Updates(chunk, weights.vector.new_zeros(len(chunk)), buffers, _Zeros(len(chunk), weights.vector))
