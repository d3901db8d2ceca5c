"""Planners decide each client's batch size, steps, rate and time budget."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from fedplat.core.context import Context
from fedplat.core.messages import Plan, Reply, Task
from fedplat.core.traits import StrategyPart
from fedplat.core.work import steps_for


class Planner(StrategyPart):
    """Plans each client's training."""

    #: The kind of aggregator that goes with it, where the strategy names none.
    aggregator: ClassVar[str] = "mean"
    sets_shares: ClassVar[bool] = True

    @abstractmethod
    def plan(self, context: Context, cohort: Sequence[int]) -> Sequence[Plan]:
        """A plan for each client of `cohort`, in its order."""

    def observe(self, context: Context, replies: Sequence[Reply]) -> None:
        """Learn from the round's replies."""

    def observe_late(self, context: Context, tasks: Sequence[Task], waited_s: float) -> None:
        """Learn from the tasks that were still unanswered when the round closed."""


class Fixed(Planner):
    """Every client trains with the batch size, epochs and rate of [train]."""

    kind: str = "fixed"
    dp_safe: ClassVar[bool] = True

    @property
    def sets_shares(self) -> bool:  # type: ignore[override]
        return type(self).plan is not Fixed.plan

    def plan(self, context: Context, cohort: Sequence[int]) -> Sequence[Plan]:
        train, lr = context.train, context.lr
        return [
            Plan(batch_size=train.batch_size, steps=steps_for(train.epochs, samples, train.batch_size), lr=lr)
            for samples in context.population.samples(cohort)
        ]
