"""A client runtime whose training, with the pipeline's first message, is done by workers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from fedplat.clients.runtime import ClientRuntime
from fedplat.clients.spread.deltas import Holding, RemoteDeltas
from fedplat.clients.spread.dispatch import Dispatcher
from fedplat.core.messages import Task, Upload
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.pipeline.base import Outgoing


@dataclass(frozen=True)
class SpreadRuntime(ClientRuntime):
    """Its own engine serves only to make clients' personal models when they are scored or stored."""

    dispatcher: Dispatcher
    width: float
    #: For the updates that a worker holds.
    memory_bytes: float

    def run(self, tasks: Sequence[Task], work: Sequence[Work], model: Weights) -> Iterator[Outgoing]:
        """Each chunk is a wave, in which all workers take part."""
        team, pairs = self.dispatcher.team, list(zip(tasks, work, strict=True))
        team.keep_current(max((task.round for task in tasks), default=0))
        # A worker still holds one wave's updates while it trains the next.
        most = max(int(self.memory_bytes / max(2 * model.vector.nbytes, 1)), 1) * len(team.ready())
        waves = -(-len(pairs) // most)
        for wave in range(waves):
            yield self._wave(pairs[wave::waves], model)

    def _wave(self, pairs: Sequence[tuple[Task, Work]], model: Weights) -> Outgoing:
        pair_of, device = {task.client: (task, work) for task, work in pairs}, model.vector.device

        def train_again(clients: list[int]) -> list[Holding]:
            again = self.dispatcher.train([pair_of[client] for client in clients], self.width, model)
            return [holding for holding, _ in again]

        holdings, results = zip(*self.dispatcher.train(pairs, self.width, model), strict=True)
        work = [one for result in results for one in result.work]
        deltas = RemoteDeltas(
            team=self.dispatcher.team,
            holdings=list(holdings),
            train_again=train_again,
            row_of={one.client: row for row, one in enumerate(work)},
            are_finite=torch.tensor([flag for result in results for flag in result.finite], device=device),
            has_cheap_norms=all(result.are_norms_cheap for result in results),
            like=model.vector,
        )
        losses = torch.cat([result.losses.view() for result in results]).to(device)
        buffers = {
            name: torch.cat([result.buffers[name].view() for result in results]).to(device)
            for name in results[0].buffers
        }
        return Outgoing(
            tasks=[pair_of[one.client][0] for one in work],
            start=model,
            updates=Updates(work, losses, buffers, deltas),
            pending=[result.pending.get(one.client) for result in results for one in result.work],
            uploads=[upload for result in results for upload in result.uploads],
        )

    def answer(self, task: Task) -> Upload:
        self.dispatcher.forget(task.client)
        return super().answer(task)

    def commit(self, client: int, round: int, used: bool) -> None:
        self.dispatcher.note_commit(client, used)
        super().commit(client, round, used)

    def discard(self, client: int) -> None:
        self.dispatcher.forget(client)
        super().discard(client)
