"""Stand-ins for training and encoding, so that selection, planning and the clock can run alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fedplat.clients.engines.base import Corrections, uncorrected
from fedplat.compression.base import Codec, Compressor
from fedplat.core.messages import Task
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.server.strategy import Strategy
from fedplat.simulation.transport import SimulatedTransport
from fedplat.strategies.aggregators import Mean
from fedplat.strategies.optimizers import Sgd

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
        self, work: Sequence[Work], weights: Weights, corrections: Corrections = uncorrected
    ) -> Iterator[Updates]:
        size = max(1, int(_BUFFER_BYTES / (1 + sum(buffer.nbytes for buffer in weights.buffers.values()))))
        for first in range(0, len(work), size):
            chunk = list(work[first : first + size])
            buffers = {name: buffer.expand(len(chunk), *buffer.shape) for name, buffer in weights.buffers.items()}
            yield Updates(chunk, weights.vector.new_zeros(len(chunk)), buffers, _Zeros(len(chunk), weights.vector))


class _Estimate(Codec):
    """Has the length that `real` expects, and encodes nothing."""

    real: Codec

    def expected_bytes(self, size: int) -> int:
        return self.real.expected_bytes(size)


class _AdjustableEstimate(_Estimate):
    is_adjustable: ClassVar[bool] = True


def stand_in(strategy: Strategy) -> Strategy:
    """`strategy`, with the parts that only touch updates replaced by ones that cost nothing."""
    codec = (_AdjustableEstimate if strategy.codec.is_adjustable else _Estimate)(real=strategy.codec)
    return strategy.model_copy(update={"codec": codec, "aggregator": Mean(), "optimizer": Sgd()})


def is_estimated(strategy: Strategy) -> bool:
    return isinstance(strategy.codec, Compressor)


class BudgetedTransport(SimulatedTransport):
    """For a codec that meets byte budgets."""

    def _upload_bytes(self, task: Task) -> int:
        return min(self._up_bytes, task.plan.budget_bytes or self._up_bytes)
