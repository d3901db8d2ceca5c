"""The server's side of secure aggregation: from clients' keys, through three more exchanges, to their mean."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedplat.core.context import Context
from fedplat.core.errors import NOT_FINITE, RunError
from fedplat.core.messages import Reply, Task
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.pipeline.base import Receiver
from fedplat.secure import buffers
from fedplat.secure.code import Code, Reading, Update, VoidSum
from fedplat.secure.protocol.collector import Collector, Describe
from fedplat.secure.protocol.ring import Form

log = logging.getLogger("fedplat")
#: The buffers of a chunk are averaged as a matrix, which is to have about so many values.
_CHUNK_VALUES = 4_000_000


class SumReceiver(Receiver):
    def __init__(
        self, collector_for: Callable[[Task, Describe], Collector], code: Code, context: Context, model: Weights
    ) -> None:
        super().__init__()
        self._collector_for, self._code, self._context, self._model = collector_for, code, context, model
        self._collector: Collector | None = None
        self._reading: Reading | None = None
        self._mean: Update | None = None
        self._work: dict[int, Work] = {}

    def prepare(self, tasks: Sequence[Task]) -> None:
        self._collector = self._collector_for(tasks[0], self._describe)

    def _describe(self, cohort: Sequence[int]) -> tuple[bytes, Form]:
        self._places = {client: place for place, client in enumerate(cohort)}
        self._reading = self._code.reading(self._context, [self._work[client] for client in cohort])
        return self._reading.terms, self._reading.form

    def requests(self, replies: Sequence[Reply]) -> Mapping[int, bytes]:
        if (collector := self._collector) is None:
            return {}
        answers = {}
        for reply in replies:
            assert reply.upload is not None
            self._work.setdefault(client := reply.task.client, reply.work)
            if reply.task.exchange or len(reply.upload.payload):
                answers[client] = reply.upload.payload
            else:
                self.refused[client] = NOT_FINITE
        requests = collector.requests(answers)
        self.refused |= collector.refused
        self.quorum = collector.quorum
        if not requests:
            self._read(collector)
        return requests

    def _read(self, collector: Collector) -> None:
        try:
            if collector.total is None or self._reading is None:
                raise VoidSum(collector.void)
            self._mean = self._reading.mean(collector.total, [self._places[client] for client in collector.included])
        except VoidSum as cause:
            self.void = f"the secure sum is void, since {cause}"
            log.warning("Round %d: %s.", self._context.round, self.void)

    def updates(self, chunks: Iterable[Updates]) -> Iterator[Updates]:
        """Each client of the sum, with the mean of them all in place of its own delta, loss and buffers."""
        if self._collector is None or (mean := self._mean) is None:
            return
        delta, ends = (
            torch.from_numpy(mean.delta).to(self._model.vector),
            buffers.changed(self._model.buffers, mean.buffers),
        )
        included, most = self._collector.included, _CHUNK_VALUES // (len(mean.buffers) + 1) + 1
        for start in range(0, len(included), most):
            work = [self._work[client] for client in included[start : start + most]]
            rows = {name: end.expand(len(work), *end.shape) for name, end in ends.items()}
            yield Updates(work, delta.new_full((len(work),), mean.loss), rows, _Pooled(delta, len(work)))

    def measures(self) -> dict[str, Any]:
        return ({} if self._reading is None else self._reading.measures()) | {"void": float(bool(self.void))}


@dataclass
class _Pooled:
    """The clients were weighted as the aggregator weighs them, so its sums come out as they would of single deltas."""

    mean: Tensor
    clients: int

    def finite(self) -> Tensor:
        return self.mean.isfinite().all().expand(self.clients)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self.mean * weights.sum()

    def dense(self) -> Tensor:
        raise RunError("strategy.secure: a part asked for single updates, and the server has only their sum.")
