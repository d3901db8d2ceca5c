"""Schedules decide how many tasks a round sends, and when it stops waiting for them."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedplat.core.messages import Event, Failure, Reply, Task
from fedplat.core.traits import StrategyPart

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Exchange:
    """Tasks that were sent together, and the answers so far, in the order of their arrival."""

    #: When the tasks were sent, in seconds on the run's clock.
    start_s: float
    #: How many replies the experiment wants of it.
    wanted: int
    tasks: Sequence[Task]
    replies: list[Reply] = field(default_factory=list)
    #: The tasks that are known to have no usable answer.
    failures: list[Failure] = field(default_factory=list)
    #: When it closed.
    end_s: float = math.inf
    #: Whether it waits for every answer, whatever the schedule.
    is_patient: bool = False
    #: A grace lasts at least this long. A round's later exchange gets as long as its first took.
    patience_s: float = 0.0

    def __post_init__(self) -> None:
        self.unanswered = {task.client: task for task in self.tasks}
        #: When the schedule is being asked.
        self.now_s = self.start_s
        #: The rest are for overlapping rounds. This is how long the planner means the round to be.
        self.round_s: float | None = None
        self.round, self.rounds_per_pass = 0, math.inf
        #: The longest that a task has been out before it was known to have failed.
        self.noticed_s = 0.0

    def add(self, event: Event) -> None:
        self.now_s = event.at_s
        self.unanswered.pop(event.task.client, None)
        if isinstance(event, Reply):
            self.replies.append(event)
        else:
            self.failures.append(event)

    def in_order(self) -> list[Reply]:
        """The replies in the order of the tasks, for whatever must not depend on the order of arrival."""
        arrived = {reply.task.client: reply for reply in self.replies}
        return [arrived[task.client] for task in self.tasks if task.client in arrived]

    @cached_property
    def longest_budget_s(self) -> float:
        return max((task.plan.budget_s or 0.0 for task in self.tasks), default=0.0)

    @cached_property
    def least_wait_s(self) -> float:
        return max((self.patience_s, *(task.plan.wait_s for task in self.tasks)))


class Schedule(StrategyPart):
    """Times a round, or each exchange of a round that has several. One also ends once no task is left to wait for."""

    #: Whether unanswered tasks go on into later rounds.
    is_asynchronous: ClassVar[bool] = False

    @property
    def replaces_at_once(self) -> bool:
        """Whether each client that answers is replaced then, and not when the next round begins."""
        return self.is_asynchronous

    @property
    def longest_s(self) -> float:
        """No exchange lasts longer. Planners are told, so that they can keep within it."""
        return math.inf

    def cohort_size(self, wanted: int) -> int:
        """How many clients to select when the experiment wants `wanted` updates a round."""
        return wanted

    @abstractmethod
    def closes_at(self, exchange: Exchange) -> float | None:
        """The clock time to wait until, which may be math.inf, or None to close now. Asked after every answer."""

    def due_s(self, task: Task) -> float:
        """If asynchronous: the time after which an unanswered task keeps no other client from work."""
        return math.inf

    def weight(self, staleness: int, rounds_per_pass: float) -> float:
        """If asynchronous, and clients are not replaced at once: the factor on a delta."""
        return 1.0

    def discounted(self, delta: Tensor, staleness: int, start: Tensor, now: Tensor) -> Tensor:
        """If clients are replaced at once: what the aggregator gets for a `delta` from `start`, when it is `now`."""
        return delta


class Barrier(Schedule):
    """Waits for clients_per_round replies."""

    kind: str = "barrier"
    extra: float = Field(0.0, ge=0, le=100, description="share of extra clients to select; the slowest are dropped")
    grace: float | None = Field(
        None, ge=1, description="wait at most this many times the budget, or without one a majority's time to reply"
    )

    @property
    def dp_safe(self) -> bool:  # type: ignore[override]
        # With either, whether one client's update counts depends on how soon the others reply.
        return not (self.extra or self.grace)

    def cohort_size(self, wanted: int) -> int:
        return math.ceil(wanted * (1 + self.extra) - 1e-9)

    def closes_at(self, exchange: Exchange) -> float | None:
        if len(exchange.replies) >= exchange.wanted:
            return None
        if self.grace is None:
            return math.inf
        if exchange.longest_budget_s:
            return exchange.start_s + max(self.grace * exchange.longest_budget_s, exchange.least_wait_s)
        middle = (len(exchange.tasks) - len(exchange.failures)) // 2
        if len(exchange.replies) <= middle:
            return math.inf
        majority_s = exchange.replies[middle].at_s - exchange.start_s
        return exchange.start_s + max(self.grace * majority_s, exchange.least_wait_s)


class Deadline(Barrier):
    """As barrier, but a round lasts at most deadline_s. Replies that would come later are lost."""

    kind: str = "deadline"
    deadline_s: float = Field(10.0, gt=0, description="longest round, in seconds on the clock")

    @property
    def longest_s(self) -> float:
        return self.deadline_s
