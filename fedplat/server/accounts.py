"""Turns what happened in a round into its records."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from fedplat.core.records import Outcome, RoundRecord, TaskRecord
from fedplat.core.transport import Population
from fedplat.core.work import samples_seen
from fedplat.server.intake import Intake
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
        failed_s = {failure.task.client: failure.left_s for failure in exchange.failures}
        clients = [task.client for task in exchange.tasks]
        records = []
        for task, samples, device in zip(
            exchange.tasks, population.samples(clients), population.device_names(clients), strict=True
        ):
            client, reply = task.client, replies.get(task.client)
            done = reply.work if reply else task.plan
            record = TaskRecord(
                round=self.round,
                client=client,
                device=device,
                outcome=self._outcome(client) if reply else Outcome.DROPPED if client in failed_s else Outcome.LATE,
                samples=samples,
                batch_size=done.batch_size,
                steps=done.steps,
                epochs=samples_seen(samples, done.batch_size, done.steps) / samples,
                lr=done.lr,
                budget_s=task.plan.budget_s,
                busy_s=(reply.at_s if reply else failed_s.get(client, self.end_s)) - exchange.start_s,
                loss=self.intake.losses.get(client),
            )
            if reply:
                record.download_s, record.probe_s = reply.download_s, reply.probe_s
                record.compute_s, record.upload_s = reply.compute_s, reply.upload_s
            records.append(record)
        return records

    def _outcome(self, client: int) -> Outcome:
        if client in self.intake.refused:
            return Outcome.REFUSED
        return Outcome.AGGREGATED if self.committed and client in self.intake.losses else Outcome.UNUSED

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
