"""Turns what happened in a round into its records."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fedplat.core.messages import Failure, Reply, Task
from fedplat.core.records import Outcome, RoundRecord, TaskRecord
from fedplat.core.transport import Population
from fedplat.core.work import samples_seen
from fedplat.strategies.schedules import Exchange


class _Share(NamedTuple):
    """One client's share of an exchange."""

    task: Task
    reply: Reply | None
    failure: Failure | None
    busy_s: float


def _shares(exchange: Exchange) -> dict[int, _Share]:
    replies = {reply.task.client: reply for reply in exchange.replies}
    failures = {failure.task.client: failure for failure in exchange.failures}
    shares = {}
    for task in exchange.tasks:
        reply, failure = replies.get(task.client), failures.get(task.client)
        left_s = reply.at_s if reply else failure.left_s if failure else exchange.end_s
        shares[task.client] = _Share(task, reply, failure, left_s - task.sent_s)
    return shares


@dataclass(frozen=True)
class RoundAccount:
    round: int
    lr: float
    first: Exchange
    #: It has no tasks unless the codec asked for more.
    second: Exchange
    losses: Mapping[int, float]
    used: Collection[int]
    refused: Mapping[int, str]
    compression: Mapping[str, Any]
    #: The version that the updates were applied to; None unless the schedule is asynchronous.
    version: int | None
    #: The growth in the downloads of tasks that have not ended.
    more_in_flight_bytes: int

    def task_records(self, population: Population) -> list[TaskRecord]:
        firsts, seconds = _shares(self.first), _shares(self.second)
        clients, records = list(firsts), []
        for client, samples, device in zip(
            clients, population.samples(clients), population.device_names(clients), strict=True
        ):
            (task, reply, _, busy_s), second = firsts[client], seconds.get(client)
            outcome, cause = self._outcome(second or firsts[client])
            done = reply.work if reply else task.plan
            record = TaskRecord(
                round=self.round,
                client=client,
                device=device,
                outcome=outcome,
                samples=samples,
                batch_size=done.batch_size,
                steps=done.steps,
                epochs=samples_seen(samples, done.batch_size, done.steps) / samples,
                lr=done.lr,
                budget_s=task.plan.budget_s,
                busy_s=busy_s,
                down_bytes=task.down_bytes,
                budget_bytes=task.plan.budget_bytes,
                loss=self.losses.get(client),
                staleness=None if self.version is None else self.version - task.version,
                cause=cause,
            )
            if reply:
                record.download_s, record.probe_s = reply.download_s, reply.probe_s
                record.compute_s, record.upload_s, record.up_bytes = reply.compute_s, reply.upload_s, reply.up_bytes
            if second:
                record.second_s = second.busy_s
                record.busy_s += second.busy_s
                record.down_bytes += second.task.down_bytes
                record.up_bytes += second.reply.up_bytes if second.reply else 0
            records.append(record)
        return records

    def _outcome(self, last: _Share) -> tuple[Outcome, str]:
        client, where = last.task.client, "in the second exchange" if last.task.second else ""
        if last.failure:
            cause = ", ".join(filter(None, (where, last.failure.cause)))
            return Outcome.REFUSED if last.failure.refused else Outcome.DROPPED, cause
        if not last.reply:
            return Outcome.LATE, where
        if client in self.refused:
            return Outcome.REFUSED, self.refused[client]
        return Outcome.AGGREGATED if client in self.used else Outcome.UNUSED, ""

    def round_record(self, tasks: list[TaskRecord], previous: RoundRecord | None) -> RoundRecord:
        """The round's line, without its evaluation and its wall time."""
        outcomes, length_s = Counter(task.outcome for task in tasks), self.second.end_s - self.first.start_s
        losses = [(task.loss, task.samples) for task in tasks if task.loss is not None]
        stale = [task.staleness for task in tasks if task.staleness is not None and task.loss is not None]
        waits = bool(tasks and length_s) and self.version is None
        return RoundRecord(
            round=self.round,
            clock_s=self.second.end_s,
            wall_s=0.0,
            up_bytes=(previous.up_bytes if previous else 0) + sum(task.up_bytes for task in tasks),
            down_bytes=(previous.down_bytes if previous else 0)
            + sum(task.down_bytes for task in tasks)
            + self.more_in_flight_bytes,
            selected=len(tasks),
            aggregated=outcomes[Outcome.AGGREGATED],
            late=outcomes[Outcome.LATE],
            dropped=outcomes[Outcome.DROPPED],
            refused=outcomes[Outcome.REFUSED],
            idle_share=sum(1 - task.busy_s / length_s for task in tasks) / len(tasks) if waits else 0.0,
            lr=self.lr,
            train_loss=sum(loss * n for loss, n in losses) / sum(n for _, n in losses) if losses else None,
            staleness=sum(stale) / len(stale) if stale else None,
            **self.compression,
        )
