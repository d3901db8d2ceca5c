"""Turns what happened in a round into its line of rounds.jsonl."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fedplat.core.messages import Account
from fedplat.core.run_format import Outcome, RoundRecord, mean_of

N = TypeVar("N", int, float)


@dataclass(frozen=True)
class RoundResult:
    round: int
    lr: float | None
    start_s: float
    end_s: float
    account: Account
    #: None unless the schedule is asynchronous.
    idle_s: float | None = None
    #: What the record says of clusters.
    clustering: Mapping[str, Any] = field(default_factory=dict)
    #: The growth in the downloads of tasks that have not ended.
    more_in_flight_bytes: int = 0

    def record(self, previous: RoundRecord | None) -> RoundRecord:
        """The round's line, without its evaluation and its wall time."""
        tasks = self.account.records
        outcomes = Counter(task.outcome for task in tasks)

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
            train_loss=mean_by_samples((task.loss, task.samples) for task in tasks),
            staleness=mean_of(task.staleness for task in tasks if task.loss is not None),
            asked_again=sum(task.second_s is not None for task in tasks),
            busy_s=total("busy_s", sum(task.busy_s for task in tasks)),
            wasted_s=total("wasted_s", sum(task.busy_s for task in tasks if task.outcome is not Outcome.AGGREGATED)),
            **self.clustering,
        )
        for key in {key for measures in self.account.measures for key in measures}:
            setattr(record, key, mean_of(measures.get(key) for measures in self.account.measures))
        # Under privacy for each record, each reply says what its client has spent.
        spent = (previous and previous.epsilon, *(reply.work.epsilon for reply in self.account.replies))
        record.epsilon = max((own for own in spent if isinstance(own, float)), default=None)
        if (relayed := self.account.root_bytes) or (previous and previous.root_down_bytes is not None):
            record.root_up_bytes = total("root_up_bytes", sum(up for up, _ in relayed))
            record.root_down_bytes = total("root_down_bytes", sum(down for _, down in relayed))
        return record

    def _idle_share(self) -> float:
        length_s, busy_s = self.end_s - self.start_s, defaultdict[int, float](float)
        if self.idle_s is not None:
            # A dropout is charged to the round in which it is noticed.
            return min(self.idle_s / length_s, 1.0) if length_s else 0.0
        for task in self.account.records:
            busy_s[task.client] += task.busy_s
        return sum(1 - own / length_s for own in busy_s.values()) / len(busy_s) if busy_s and length_s else 0.0


def mean_by_samples(pairs: Iterable[tuple[float | None, int]]) -> float | None:
    """Of the values that are known. A Flower app may report no samples, and then counts for one."""
    known = [(value, max(samples, 1)) for value, samples in pairs if value is not None]
    return sum(value * n for value, n in known) / sum(n for _, n in known) if known else None
