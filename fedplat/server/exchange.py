"""Sends one group's tasks and gathers the answers behind a barrier. `outlasting` has the other ways."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from fedplat.compression import dense, rounded
from fedplat.core.messages import Account, EdgeTask, Plan, Reply, Task
from fedplat.core.run_format import mean_of
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.server.contributions import Contributions
from fedplat.server.copies import Copies, Uplinks
from fedplat.server.round_context import RoundContext
from fedplat.server.task_records import Outcomes, account_of
from fedplat.server.waiting import Wait, Waiting
from fedplat.strategies.clustering.base import Group
from fedplat.strategies.schedules import Exchange

#: A task's `model` is 0 for the global one, and this much above a cluster's number. Stored residuals go by that.
_FIRST_CLUSTER_MODEL = 2


class Exchanges:
    """A group's exchanges in one round. The first has the tasks, and each later one a stage's requests."""

    def __init__(self, round: RoundContext, group: Group, model: Weights, uplink: Uplinks) -> None:
        self._round, self._group, self._model, self._uplink = round, group, model, uplink
        self._transport, self._schedule = round.server.transport, round.server.strategy.schedule
        self._exchanges, self._copies = list[Exchange](), Copies(round.server)

    @property
    def tasks(self) -> Sequence[Task]:
        return self._exchanges[0].tasks

    @property
    def replies(self) -> list[Reply]:
        return self._exchanges[0].in_order()

    @property
    def latest_replies(self) -> list[Reply]:
        return self._exchanges[-1].in_order()

    @property
    def staleness(self) -> float:
        return mean_of(self._model.version - reply.task.version for reply in self._exchanges[0].replies) or 0.0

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
        self._exchanges[-1].patience_s = self._exchanges[0].end_s - self._exchanges[0].start_s
        yield from Exchanges.wait(self)

    def dense_updates(self, replies: Sequence[Reply]) -> Iterator[Updates]:
        return self._copies.updates(replies, self._model)

    def discounted(self, chunks: Iterable[Updates]) -> Iterable[Updates]:
        return chunks

    def close(
        self,
        losses: Mapping[int, float],
        used: Collection[int],
        refused: Mapping[int, str],
        contributions: Contributions,
    ) -> Account:
        version = self._model.version if self._schedule.is_asynchronous else None
        outcomes = Outcomes(
            self._round.number, self._round.start_s, self._group.cluster, version, losses, used, refused, contributions
        )
        account = account_of(self._exchanges, outcomes._replace(void=self._uplink.void), self._transport.population)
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
            if group.is_lossless and plan.down_bits:
                plan = replace(plan, down_bits=rounded.EXACT)
            task = Task(round.number, client, version, plan, 0, sent_s=now_s, model=model, inner=round.server.inner)
            if plan.width == 1 and plan.down_bits is None:
                task.catch_up, task.down_bytes = round.downlink.catch_up(client), round.downlink.size(client)
            else:
                copy = self._copies.of(task, self._model)
                task.down_bytes = len(copy.message) if copy.message else dense.length(copy.weights)
            task.is_lossless, task.weight = group.is_lossless, round.weights.get(client)
            tasks.append(task)
        self._uplink.prepare(tasks)
        return tasks

    def _open(self, tasks: Sequence[Task], wanted: int) -> None:
        # A whole update may never fit a deadline that was set for compressed ones. An edge keeps its own time.
        is_patient = self._group.is_lossless or self._group.edges is not None
        self._exchanges.append(Exchange(self._transport.now(), wanted, tasks, is_patient=is_patient))
        self._copies.submit(tasks, self._model)

    def _closes_at(self, exchange: Exchange) -> float | None:
        if not exchange.unanswered:
            return None
        if exchange.is_patient or 0 < self._uplink.quorum - len(exchange.replies) <= len(exchange.unanswered):
            return math.inf
        until_s = self._schedule.closes_at(exchange)
        return None if until_s is None else min(until_s, exchange.start_s + self._schedule.longest_s)

    def _end(self, exchange: Exchange) -> bool:
        exchange.end_s = self._transport.now()
        whole = (reply.task for reply in exchange.in_order() if reply.task.plan.width == 1)
        self._round.downlink.note_received({task.client: task.version for task in whole})
        return False
