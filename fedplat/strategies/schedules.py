"""Schedules decide how many tasks a round sends, and when it stops waiting for them."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pydantic import Field

from fedplat.core.messages import Failure, Reply, Task
from fedplat.core.settings import Part, Slot


@dataclass
class Exchange:
    """Tasks that were sent together, and the answers so far, in the order of their arrival."""

    start_s: float
    wanted: int
    tasks: Sequence[Task]
    replies: list[Reply] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    @cached_property
    def longest_budget_s(self) -> float:
        return max((task.plan.budget_s or 0.0 for task in self.tasks), default=0.0)


class Schedule(Part):
    """Times a round. Every round also ends once no task is left to wait for."""

    def cohort_size(self, wanted: int) -> int:
        """How many clients to select when the experiment wants `wanted` updates a round."""
        return wanted

    @abstractmethod
    def closes_at(self, exchange: Exchange) -> float | None:
        """The clock time to wait until, which may be math.inf, or None to close now. Asked after every answer."""


class Barrier(Schedule):
    """Waits for clients_per_round replies."""

    kind: str = "barrier"
    extra: float = Field(0.0, ge=0, le=100, description="share of extra clients to select; the slowest are dropped")
    grace: float | None = Field(
        None, ge=1, description="wait at most this many times the longer of the budget and a majority's time to reply"
    )

    def cohort_size(self, wanted: int) -> int:
        return math.ceil(wanted * (1 + self.extra) - 1e-9)

    def closes_at(self, exchange: Exchange) -> float | None:
        if len(exchange.replies) >= exchange.wanted:
            return None
        middle = len(exchange.tasks) // 2
        if self.grace is None or len(exchange.replies) <= middle:
            return math.inf
        majority_s = exchange.replies[middle].at_s - exchange.start_s
        return exchange.start_s + self.grace * max(majority_s, exchange.longest_budget_s)


class Deadline(Barrier):
    """As barrier, but a round lasts at most deadline_s. Replies that would come later are lost."""

    kind: str = "deadline"
    deadline_s: float = Field(10.0, gt=0, description="longest round, in seconds on the clock")

    def closes_at(self, exchange: Exchange) -> float | None:
        barrier_s = super().closes_at(exchange)
        return None if barrier_s is None else min(barrier_s, exchange.start_s + self.deadline_s)


SCHEDULES: Slot[Schedule] = Slot("strategy.schedule", Barrier, Deadline, base=Schedule)
