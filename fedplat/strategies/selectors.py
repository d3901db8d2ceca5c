"""Selectors decide who trains."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedplat.core.context import Context
from fedplat.core.messages import Reply, Task
from fedplat.core.traits import StrategyPart


class Selector(StrategyPart):
    """Chooses a round's cohort."""

    @property
    def needs_training(self) -> bool:  # type: ignore[override]
        return type(self).observe_losses is not Selector.observe_losses

    @abstractmethod
    def select(self, context: Context, available: NDArray[np.int64], count: int) -> Sequence[int]:
        """At most `count` different clients out of `available`."""

    def observe(self, context: Context, replies: Sequence[Reply]) -> None:
        """Learn from the round's replies."""

    def observe_late(self, context: Context, tasks: Sequence[Task], waited_s: float) -> None:
        """Learn from the tasks that were still unanswered when the round closed."""

    def observe_losses(self, context: Context, losses: Mapping[int, float]) -> None:
        """Learn from the mean training loss of each client whose update was accepted."""

    def observe_failed(self, context: Context, clients: Sequence[int]) -> None:
        """Learn from the clients that dropped out, or whose updates were refused."""


class Uniform(Selector):
    """Every available client is equally likely."""

    kind: str = "uniform"

    def select(self, context: Context, available: NDArray[np.int64], count: int) -> Sequence[int]:
        # The order is random too, so that ties between simultaneous replies favour nobody.
        cohort: list[int] = context.rng("select").choice(available, count, replace=False).tolist()
        return cohort


class PowerOfChoice(Selector):
    """Power-of-choice: draws candidates by their samples, and takes those whose last training loss was highest."""

    kind: str = "power-of-choice"
    candidates: float = Field(2.0, ge=1, le=1e6, description="candidates to draw for each client to select")

    def select(self, context: Context, available: NDArray[np.int64], count: int) -> Sequence[int]:
        samples = np.array(context.population.samples(available.tolist()), float)
        drawn = draw(context.rng("select"), available, samples, math.ceil(self.candidates * count))
        losses = context.state.get("losses", {})
        return sorted(drawn, key=lambda client: -losses.get(client, math.inf))[:count]

    def observe_losses(self, context: Context, losses: Mapping[int, float]) -> None:
        context.state.setdefault("losses", {}).update(losses)

    def observe_failed(self, context: Context, clients: Sequence[int]) -> None:
        losses = context.state.setdefault("losses", {})
        losses.update(dict.fromkeys(clients, min(losses.values(), default=0.0)) if clients else {})


def draw(rng: np.random.Generator, clients: NDArray[np.int64], weights: NDArray[np.float64], count: int) -> list[int]:
    """At most `count` different clients, each next one with a chance that follows its weight."""
    keys = rng.exponential(size=len(clients)) / weights.clip(min=1e-300)
    drawn: list[int] = clients[np.argsort(keys, kind="stable")[:count]].tolist()
    return drawn
