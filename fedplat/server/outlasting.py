"""Exchanges whose tasks may outlast their round: one at a time, or in overlapping rounds."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch

from fedplat.core.messages import Account, Failure, Plan, Reply, Task
from fedplat.core.run_format import Outcome
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.server.contributions import Contributions
from fedplat.server.copies import Uplinks, grouped
from fedplat.server.exchange import Exchanges
from fedplat.server.round_context import RoundContext
from fedplat.server.waiting import Wait, Waiting
from fedplat.strategies.clustering.base import Group
from fedplat.strategies.schedules import Exchange

#: A task with no budget is overdue after so many planned rounds.
_UNPLANNED_ROUNDS = 3


def exchanges_for(round: RoundContext, group: Group, model: Weights, uplink: Uplinks) -> Exchanges:
    schedule = round.server.strategy.schedule
    kind = OneAtATime if schedule.replaces_at_once else Overlapping if schedule.is_asynchronous else Exchanges
    return kind(round, group, model, uplink)


class _Outlasting(Exchanges):
    """Under an asynchronous schedule. The first exchange has the tasks that end in this round, whenever they began."""

    def __init__(self, round: RoundContext, group: Group, model: Weights, uplink: Uplinks) -> None:
        super().__init__(round, group, model, uplink)
        self._in_flight, self._ended = round.state.in_flight, list[Task]()
        self._exchanges.append(Exchange(round.start_s, group.wanted, self._ended))
        #: By client, when each task that is out is due. That stays the same once the round waits for the task.
        self._due_s: dict[int, float] = {}

    def _next_answer(self, until_s: float) -> Waiting[bool]:
        """Returns whether one came. A place at work is idle while it is empty, or its client has dropped out."""
        exchange, out, since_s = self._exchanges[0], self._in_flight.tasks, self._transport.now()
        event = yield Wait(until_s, out)
        now_s, due_s = self._transport.now(), self._schedule.due_s
        if len(self._due_s) < len(out):
            self._due_s |= {client: due_s(task) for client, task in out.items() if client not in self._due_s}
        dues_s = np.fromiter(self._due_s.values(), float, len(out))
        at_work = int(np.count_nonzero(dues_s > since_s))
        places = max(min(exchange.wanted, len(self._transport.available())), at_work, 1)
        busy_s = float(np.maximum(np.minimum(dues_s, now_s) - since_s, 0.0).sum())
        if isinstance(event, Failure):
            exchange.noticed_s = self._in_flight.noticed_s = max(self._in_flight.noticed_s, now_s - event.task.sent_s)
            busy_s -= max(min(due_s(event.task), now_s) - event.left_s, 0.0)
        self._round.idle_s = (self._round.idle_s or 0.0) + now_s - since_s - busy_s / places
        exchange.now_s = now_s
        if event is not None:
            self._ended.append(out.pop(event.task.client))
            del self._due_s[event.task.client]
            exchange.add(event)
        return event is not None

    def dense_updates(self, replies: Sequence[Reply]) -> Iterator[Updates]:
        for _, together in sorted(grouped(replies, lambda reply: reply.task.round).items()):
            yield from self._copies.updates(together, self._in_flight.versions[together[0].task.version])

    def close(
        self,
        losses: Mapping[int, float],
        used: Collection[int],
        refused: Mapping[int, str],
        contributions: Contributions,
    ) -> Account:
        account, in_flight = super().close(losses, used, refused, contributions), self._in_flight
        account.late = []
        in_flight.forget_unused()
        benched = [record.client for record in account.records if record.outcome is Outcome.REFUSED]
        in_flight.benched = benched + ([] if used else in_flight.benched)
        return account


class OneAtATime(_Outlasting):
    """Each client that answers is replaced. It closes when the schedule has replies enough, or no client is left."""

    def send(self, plans: Mapping[int, Plan]) -> None:
        # Each goes on its own, so that a resume sends it in the same company.
        for task in self._tasks_for(plans):
            self._in_flight.send([task], self._model, self._copies.submit)

    def wait(self) -> Waiting[bool]:
        exchange = self._exchanges[0]
        if not (self._in_flight.tasks and (yield from self._next_answer(math.inf))):
            return self._end(exchange)
        return self._schedule.closes_at(exchange) is not None or self._end(exchange)

    def discounted(self, chunks: Iterable[Updates]) -> Iterator[Updates]:
        now, versions = self._model, {task.client: task.version for task in self._ended}
        for chunk in chunks:
            starts = (self._in_flight.versions[versions[work.client]] for work in chunk.work)
            rows = [
                self._schedule.discounted(delta, now.version - start.version, start.vector, now.vector)
                for delta, start in zip(chunk.deltas(), starts, strict=True)
            ]
            yield chunk.with_deltas(torch.stack(rows))


class Overlapping(_Outlasting):
    """Free places are filled when a round begins. It closes when the schedule says, whatever is still out."""

    def send(self, plans: Mapping[int, Plan]) -> None:
        exchange, in_flight, tasks = self._exchanges[0], self._in_flight, self._tasks_for(plans)
        if tasks:
            in_flight.round_s = max(plan.round_s or plan.budget_s or 0.0 for plan in plans.values()) or None
        # Tasks from before any time was planned must not keep their places until a dropout is noticed.
        for task in in_flight.tasks.values():
            task.expected_s = min(task.expected_s, _UNPLANNED_ROUNDS * (in_flight.round_s or math.inf))
        for task in tasks:
            is_for_one_round = (task.plan.budget_s or math.inf) <= (in_flight.round_s or 0.0)
            task.in_round_until_s = self._schedule.due_s(task) if is_for_one_round else task.sent_s
        in_flight.send(tasks, self._model, self._copies.submit)
        exchange.unanswered, exchange.round_s, exchange.noticed_s = (
            in_flight.tasks,
            in_flight.round_s,
            in_flight.noticed_s,
        )
        exchange.round, exchange.rounds_per_pass = self._round.number, self._round.rounds_per_pass

    def wait(self) -> Waiting[bool]:
        exchange = self._exchanges[0]
        while exchange.unanswered and (until_s := self._schedule.closes_at(exchange)) is not None:
            if not (yield from self._next_answer(until_s)):
                break
        return self._end(exchange)

    def discounted(self, chunks: Iterable[Updates]) -> Iterator[Updates]:
        ages, passes = (
            {task.client: self._model.version - task.version for task in self._ended},
            self._round.rounds_per_pass,
        )
        for chunk in chunks:
            yield chunk.scaled([self._schedule.weight(ages[work.client], passes) for work in chunk.work])
