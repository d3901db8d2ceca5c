"""Turns what happened in a round into its records."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from fedplat.core.messages import Failure, Reply, Task
from fedplat.core.run_format import Outcome, RoundRecord, TaskRecord
from fedplat.core.transport import Population
from fedplat.core.work import samples_seen
from fedplat.strategies.schedules import Exchange

N = TypeVar("N", int, float)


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
class StepAccount:
    """What happened between one model going out and the updates to it being combined."""

    round: int
    cluster: int | None
    #: When the round began.
    origin_s: float
    first: Exchange
    #: It has no tasks unless the codec asked for more.
    second: Exchange
    losses: Mapping[int, float]
    used: Collection[int]
    refused: Mapping[int, str]
    #: The version that the updates were applied to; None unless the schedule is asynchronous.
    version: int | None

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
                cluster=self.cluster,
                inner=task.inner,
                start_s=task.sent_s - self.origin_s,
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


@dataclass(frozen=True)
class RoundAccount:
    round: int
    lr: float
    start_s: float
    end_s: float
    #: None unless the schedule is asynchronous.
    idle_s: float | None
    tasks: list[TaskRecord]
    #: What each step's codec measured, and what the clustering has to say.
    compression: Sequence[Mapping[str, Any]]
    clustering: Mapping[str, Any]
    #: The bytes to and from the root, if there are tiers.
    root_bytes: tuple[int, int] | None
    #: The growth in the downloads of tasks that have not ended.
    more_in_flight_bytes: int

    def record(self, previous: RoundRecord | None) -> RoundRecord:
        """The round's line, without its evaluation and its wall time."""
        tasks, outcomes = self.tasks, Counter(task.outcome for task in self.tasks)
        losses = [(task.loss, task.samples) for task in tasks if task.loss is not None]

        def total(key: str, more: N) -> N:
            before: N = getattr(previous, key, None) or 0
            return before + more

        record = RoundRecord(
            round=self.round,
            clock_s=self.end_s,
            wall_s=0.0,
            up_bytes=total("up_bytes", sum(task.up_bytes for task in tasks)),
            down_bytes=total("down_bytes", sum(task.down_bytes for task in tasks) + self.more_in_flight_bytes),
            selected=len(tasks),
            aggregated=outcomes[Outcome.AGGREGATED],
            late=outcomes[Outcome.LATE],
            dropped=outcomes[Outcome.DROPPED],
            refused=outcomes[Outcome.REFUSED],
            idle_share=self._idle_share(),
            lr=self.lr,
            train_loss=sum(loss * n for loss, n in losses) / sum(n for _, n in losses) if losses else None,
            staleness=mean_of(task.staleness for task in tasks if task.loss is not None),
            asked_again=sum(task.second_s is not None for task in tasks),
            busy_s=total("busy_s", sum(task.busy_s for task in tasks)),
            wasted_s=total("wasted_s", sum(task.busy_s for task in tasks if task.outcome is not Outcome.AGGREGATED)),
            **self.clustering,
        )
        for key in {key for measures in self.compression for key in measures}:
            setattr(record, key, mean_of(measures.get(key) for measures in self.compression))
        if self.root_bytes or (previous and previous.root_down_bytes is not None):
            up, down = self.root_bytes or (0, 0)
            record.root_up_bytes, record.root_down_bytes = total("root_up_bytes", up), total("root_down_bytes", down)
        return record

    def _idle_share(self) -> float:
        length_s, busy_s = self.end_s - self.start_s, defaultdict[int, float](float)
        if self.idle_s is not None:
            return self.idle_s / length_s if length_s else 0.0
        for task in self.tasks:
            busy_s[task.client] += task.busy_s
        return sum(1 - own / length_s for own in busy_s.values()) / len(busy_s) if busy_s and length_s else 0.0


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
