"""Sends one group's tasks and gathers the answers: behind a barrier, or one at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch

from fedplat.core.messages import Account, EdgeTask, Plan, Reply, Task
from fedplat.core.run_format import Outcome
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.pipeline.base import Uplink
from fedplat.server.round_context import RoundContext
from fedplat.server.task_records import Outcomes, account_of
from fedplat.server.waiting import Wait, Waiting
from fedplat.strategies.clustering.base import Group
from fedplat.strategies.schedules import Exchange

#: A task's `model` is 0 for the global one, and this much above a cluster's number. Stored residuals go by that.
_FIRST_CLUSTER_MODEL = 2


def exchanges_for(round: RoundContext, group: Group, model: Weights, uplink: Uplink) -> Exchanges:
    kind = OneAtATime if round.server.strategy.schedule.is_asynchronous else Exchanges
    return kind(round, group, model, uplink)


class Exchanges:
    """A group's exchanges in one round. The first has the tasks, and each later one a stage's requests."""

    def __init__(self, round: RoundContext, group: Group, model: Weights, uplink: Uplink) -> None:
        self._round, self._group, self._model, self._uplink = round, group, model, uplink
        self._transport, self._schedule = round.server.transport, round.server.strategy.schedule
        self._exchanges: list[Exchange] = []

    @property
    def tasks(self) -> Sequence[Task]:
        return self._exchanges[0].tasks

    @property
    def replies(self) -> list[Reply]:
        return self._exchanges[0].in_order()

    @property
    def latest_replies(self) -> list[Reply]:
        return self._exchanges[-1].in_order()

    def send(self, plans: Mapping[int, Plan]) -> None:
        self._open(self._tasks_for(plans), self._group.wanted)

    def wait(self) -> Waiting[bool]:
        """Wait for answers. Returns whether the exchange is still open, and has room for more tasks."""
        exchange = self._exchanges[-1]
        while (until_s := self._closes_at(exchange)) is not None:
            if (event := (yield Wait(until_s, exchange.unanswered))) is None:
                break
            exchange.add(event)
        self._transport.cancel(list(exchange.unanswered.values()))
        return self._end(exchange)

    def follow_up(self, stage: str, requests: Mapping[int, bytes]) -> Waiting[None]:
        number, now_s = len(self._exchanges), self._transport.now()
        asked = [task for task in self.tasks if task.client in requests]
        self._open([task.follow_up(number, stage, requests[task.client], now_s) for task in asked], len(asked))
        yield from Exchanges.wait(self)

    def dense_updates(self) -> Iterator[Updates]:
        if replies := self.replies:
            yield from self._transport.updates(replies, self._model)

    def discounted(self, chunks: Iterable[Updates]) -> Iterable[Updates]:
        return chunks

    def close(self, losses: Mapping[int, float], used: Collection[int], refused: Mapping[int, str]) -> Account:
        version = self._model.version if self._schedule.is_asynchronous else None
        outcomes = Outcomes(
            self._round.number, self._round.start_s, self._group.cluster, version, losses, used, refused
        )
        account = account_of(self._exchanges, outcomes, self._transport.population)
        account.measures.append(self._uplink.measures())
        return account

    def _tasks_for(self, plans: Mapping[int, Plan]) -> list[Task]:
        group, round, version, now_s = self._group, self._round, self._model.version, self._transport.now()
        tasks: list[Task] = []
        if group.edges is not None:
            for edge, share in group.edges.items():
                own = {client: plans[client] for client in share.clients}
                tasks.append(EdgeTask.of(round.number, edge, self._model, own, share.wanted, now_s))
                tasks[-1].down_bytes = round.downlink.full_bytes
            return tasks
        model = 0 if group.cluster is None else _FIRST_CLUSTER_MODEL + group.cluster
        for client, plan in plans.items():
            task = Task(round.number, client, version, plan, round.downlink.size(client), sent_s=now_s, model=model)
            task.catch_up, task.inner = round.downlink.catch_up(client), round.server.inner
            task.is_lossless = group.is_lossless
            tasks.append(task)
        self._uplink.prepare(tasks)
        return tasks

    def _open(self, tasks: Sequence[Task], wanted: int) -> None:
        # A whole update may never fit a deadline that was set for compressed ones. An edge keeps its own time.
        is_patient = self._group.is_lossless or self._group.edges is not None
        self._exchanges.append(Exchange(self._transport.now(), wanted, tasks, is_patient=is_patient))
        self._transport.submit(tasks, self._model)

    def _closes_at(self, exchange: Exchange) -> float | None:
        if not exchange.unanswered:
            return None
        if exchange.is_patient:
            return math.inf
        until_s = self._schedule.closes_at(exchange)
        return None if until_s is None else min(until_s, exchange.start_s + self._schedule.longest_s)

    def _end(self, exchange: Exchange) -> bool:
        exchange.end_s = self._transport.now()
        self._round.downlink.note_received({reply.task.client: reply.task.version for reply in exchange.in_order()})
        return False


class OneAtATime(Exchanges):
    """Under an asynchronous schedule. The first exchange has the tasks that ended in this round, whenever they began.

    It closes when the schedule has replies enough, or no client is left to wait for.
    """

    def __init__(self, round: RoundContext, group: Group, model: Weights, uplink: Uplink) -> None:
        super().__init__(round, group, model, uplink)
        self._in_flight, self._ended = round.state.in_flight, list[Task]()
        self._exchanges.append(Exchange(round.start_s, group.wanted, self._ended))

    def send(self, plans: Mapping[int, Plan]) -> None:
        for task in self._tasks_for(plans):
            self._in_flight.send(task, self._model, self._transport)

    def wait(self) -> Waiting[bool]:
        exchange, out, since_s = self._exchanges[0], self._in_flight.tasks, self._transport.now()
        places = max(min(exchange.wanted, len(self._transport.available())), len(out))
        if not out or (event := (yield Wait(math.inf, out))) is None:
            return self._end(exchange)
        self._round.idle_s = (self._round.idle_s or 0.0) + (self._transport.now() - since_s) * (1 - len(out) / places)
        self._ended.append(out.pop(event.task.client))
        exchange.add(event)
        return self._schedule.closes_at(exchange) is not None or self._end(exchange)

    def dense_updates(self) -> Iterator[Updates]:
        def round_sent(reply: Reply) -> int:
            return reply.task.round

        for _, replies in itertools.groupby(sorted(self.replies, key=round_sent), round_sent):
            together = list(replies)
            yield from self._transport.updates(together, self._in_flight.versions[together[0].task.version])

    def discounted(self, chunks: Iterable[Updates]) -> Iterator[Updates]:
        now, versions = self._model, {task.client: task.version for task in self._ended}
        for chunk in chunks:
            starts = (self._in_flight.versions[versions[work.client]] for work in chunk.work)
            rows = [
                self._schedule.discounted(delta, now.version - start.version, start.vector, now.vector)
                for delta, start in zip(chunk.deltas(), starts, strict=True)
            ]
            yield chunk.with_deltas(torch.stack(rows))

    def close(self, losses: Mapping[int, float], used: Collection[int], refused: Mapping[int, str]) -> Account:
        account, in_flight = super().close(losses, used, refused), self._in_flight
        in_flight.forget_unused()
        benched = [record.client for record in account.records if record.outcome is Outcome.REFUSED]
        in_flight.benched = benched + ([] if used else in_flight.benched)
        return account
