"""Turns what happened in a round into its records."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from fedplat.core.messages import Failure
from fedplat.core.records import Outcome, RoundRecord, TaskRecord
from fedplat.core.transport import Population
from fedplat.core.work import samples_seen
from fedplat.server.intake import NOT_FINITE, Intake
from fedplat.strategies.schedules import Exchange


@dataclass(frozen=True)
class RoundAccount:
    round: int
    lr: float
    exchange: Exchange
    end_s: float
    intake: Intake
    committed: bool

    def task_records(self, population: Population) -> list[TaskRecord]:
        exchange = self.exchange
        replies = {reply.task.client: reply for reply in exchange.replies}
        failures = {failure.task.client: failure for failure in exchange.failures}
        clients = [task.client for task in exchange.tasks]
        records = []
        for task, samples, device in zip(
            exchange.tasks, population.samples(clients), population.device_names(clients), strict=True
        ):
            client, reply, failure = task.client, replies.get(task.client), failures.get(task.client)
            outcome, cause = self._outcome(client, bool(reply), failure)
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
                busy_s=(reply.at_s if reply else failure.left_s if failure else self.end_s) - exchange.start_s,
                loss=self.intake.losses.get(client),
                cause=cause,
            )
            if reply:
                record.download_s, record.probe_s = reply.download_s, reply.probe_s
                record.compute_s, record.upload_s = reply.compute_s, reply.upload_s
            records.append(record)
        return records

    def _outcome(self, client: int, replied: bool, failure: Failure | None) -> tuple[Outcome, str]:
        if failure:
            return Outcome.REFUSED if failure.refused else Outcome.DROPPED, failure.cause
        if not replied:
            return Outcome.LATE, ""
        if client in self.intake.refused:
            return Outcome.REFUSED, NOT_FINITE
        return Outcome.AGGREGATED if self.committed and client in self.intake.losses else Outcome.UNUSED, ""

    def round_record(self, tasks: list[TaskRecord], previous: RoundRecord | None) -> RoundRecord:
        """The round's line, without its evaluation and its wall time."""
        exchange, outcomes = self.exchange, Counter(task.outcome for task in tasks)
        length_s = self.end_s - exchange.start_s
        losses = [(task.loss, task.samples) for task in tasks if task.loss is not None]
        return RoundRecord(
            round=self.round,
            clock_s=self.end_s,
            wall_s=0.0,
            up_bytes=(previous.up_bytes if previous else 0) + sum(reply.up_bytes for reply in exchange.replies),
            down_bytes=(previous.down_bytes if previous else 0) + sum(task.down_bytes for task in exchange.tasks),
            selected=len(tasks),
            aggregated=outcomes[Outcome.AGGREGATED],
            late=outcomes[Outcome.LATE],
            dropped=outcomes[Outcome.DROPPED],
            refused=outcomes[Outcome.REFUSED],
            idle_share=sum(1 - task.busy_s / length_s for task in tasks) / len(tasks) if tasks and length_s else 0.0,
            lr=self.lr,
            train_loss=sum(loss * n for loss, n in losses) / sum(n for _, n in losses) if losses else None,
        )
