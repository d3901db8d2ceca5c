"""A schedule whose rounds end on time, and whose unanswered tasks go on and count in a later round."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field

from fedplat.core.messages import Task
from fedplat.core.traits import StrategyPart
from fedplat.strategies.schedules import Barrier, Exchange

#: How many times as long as any dropout went unnoticed a client must be silent, to be taken as slow.
_SURELY = 1.5
#: A task with no budget may be long for its many steps, so its client must miss this many turns to be taken as slow.
_UNPLANNED_TURNS = 4


class Overlap(Barrier):
    """A round ends when the planner meant it to. Slower work spans rounds, and a silent client is soon replaced."""

    kind: str = "overlap"
    spans: bool | Literal["auto"] = Field(
        "auto", description="whether tasks outlast their round; auto: unless a part needs a cohort; false: as barrier"
    )
    grace: float | None = Field(1.5, ge=1, description="as for barrier, where there is no planned time or no spanning")
    slack: float = Field(0.03, ge=0, le=100, description="share of its planned time by which a round may run over")
    min_share: float = Field(0.3, gt=0, le=1, description="a round waits for this share of clients_per_round")
    patience: int = Field(16, ge=1, description="after a task has been out for this many rounds, rounds wait for it")
    max_wait: float = Field(200.0, ge=0, description="they do so until it has been out for this many planned rounds")
    exponent: float = Field(0.0, ge=0, le=100, description="an update counts (1 + staleness) ^ -this")

    @property
    def is_asynchronous(self) -> bool:  # type: ignore[override]
        return self.spans is not False

    @property
    def replaces_at_once(self) -> bool:
        return False

    @property
    def dp_safe(self) -> bool:  # type: ignore[override]
        return False

    def beside(self, parts: Iterable[StrategyPart]) -> Self:
        if self.spans != "auto":
            return self
        return self.model_copy(update={"spans": not any(part.needs_cohort for part in parts)})

    def due_s(self, task: Task) -> float:
        return task.sent_s + (task.plan.budget_s or task.expected_s) * (1 + self.slack)

    def closes_at(self, exchange: Exchange) -> float | None:
        if not self.is_asynchronous:
            return super().closes_at(exchange)
        if not exchange.replies:
            return math.inf
        ends = [
            self._planned_end_s(exchange),
            *(self._wait_for_s(exchange, task) for task in exchange.unanswered.values()),
        ]
        return max((end_s for end_s in ends if end_s is not None and end_s >= exchange.now_s), default=None)

    def _planned_end_s(self, exchange: Exchange) -> float | None:
        out, start_s, replies = exchange.unanswered.values(), exchange.start_s, exchange.replies
        awaited = [due_s for due_s in map(self.due_s, out) if due_s > exchange.now_s]
        # A step on a few clients' updates is mostly noise.
        if awaited and len(replies) < self.min_share * exchange.wanted:
            return max(awaited)
        if exchange.round_s is not None:
            until_s = start_s + exchange.round_s * (1 + self.slack)
            ends = (task.sent_s + (task.plan.budget_s or math.inf) for task in out if self.due_s(task) > start_s)
            return until_s if any(end_s <= until_s for end_s in ends) else None
        middle = (len(replies) + len(awaited)) // 2
        if self.grace is None or len(replies) <= middle:
            return math.inf if awaited else None
        return start_s + self.grace * (replies[middle].at_s - start_s)

    def _wait_for_s(self, exchange: Exchange, task: Task) -> float:
        """A client that is silent for longer than any dropout was is slow. Rounds then double until it is heard."""
        age_s, rounds = exchange.start_s - task.sent_s, exchange.round - task.round
        is_planned, turn = task.plan.budget_s is not None, exchange.rounds_per_pass
        most_rounds = min(self.patience, 2 * turn) if is_planned else _UNPLANNED_TURNS * turn
        if rounds >= most_rounds and age_s > _SURELY * exchange.noticed_s:
            # Once one has been waited for in vain, silence is more likely to mean a dropout.
            until_s = min(own.sent_s for own in exchange.unanswered.values()) + self.max_wait * (
                exchange.round_s or math.inf
            )
            return min(exchange.start_s + age_s, until_s)
        return task.sent_s + task.plan.wait_s

    def weight(self, staleness: int, rounds_per_pass: float) -> float:
        """A client whose tasks take longer gets fewer of them, and each counts for that much more."""
        return (1 + min(staleness / rounds_per_pass, 1.0)) * math.pow(1 + staleness, -self.exponent)
