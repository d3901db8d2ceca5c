"""Selectors decide who trains."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedplat.core.census import Census
from fedplat.core.context import Context
from fedplat.core.free_clients import FreeClients
from fedplat.core.messages import Reply, Task
from fedplat.core.traits import StrategyPart
from fedplat.core.transport import Population
from fedplat.strategies.client_table import ClientTable

#: A large population is first thinned at random, to so many clients for each place.
_CANDIDATES = 20


class Selector(StrategyPart):
    """Chooses a round's cohort."""

    #: Whether it has `weights`, which every part must then heed.
    gives_weights: ClassVar[bool] = False

    @property
    def needs_training(self) -> bool:  # type: ignore[override]
        return type(self).observe_losses is not Selector.observe_losses

    @property
    def needs_single_updates(self) -> bool:  # type: ignore[override]
        return type(self).observe_losses is not Selector.observe_losses

    @property
    def sets_shares(self) -> bool:  # type: ignore[override]
        return self.gives_weights

    @abstractmethod
    def select(self, context: Context, available: NDArray[np.int64], count: int) -> Sequence[int]:
        """At most `count` different clients out of `available`."""

    def weights(self, context: Context, cohort: Sequence[int]) -> Sequence[float] | None:
        """What the clients that were just selected count for in a mean; None for their samples."""
        return None

    def observe(self, context: Context, replies: Sequence[Reply]) -> None:
        """Learn from the round's replies."""

    def observe_late(self, context: Context, tasks: Sequence[Task], waited_s: float) -> None:
        """Learn from the tasks that were still unanswered when the round closed."""

    def observe_losses(self, context: Context, losses: Mapping[int, float]) -> None:
        """Learn from the mean training loss of each client whose update was accepted."""

    def observe_failed(self, context: Context, clients: Sequence[int]) -> None:
        """Learn from the clients that dropped out, or whose updates were refused."""


class Sampler(Selector):
    """A selector that looks only at the clients that it draws, so that it needs no array of all who are free."""

    @abstractmethod
    def sample(self, context: Context, free: FreeClients, count: int) -> Sequence[int]:
        """As `select`."""

    def select(self, context: Context, available: NDArray[np.int64], count: int) -> Sequence[int]:
        # A subclass may pass on its own choice of them, in any order.
        return self.sample(context, FreeClients(np.sort(np.asarray(available, np.int64))), count)


def select_among(selector: Selector, context: Context, free: FreeClients, count: int) -> Sequence[int]:
    if isinstance(selector, Sampler) and type(selector).select is Sampler.select:
        return selector.sample(context, free, count)
    return selector.select(context, free.array, count)


class Uniform(Sampler):
    """Every available client is equally likely."""

    kind: str = "uniform"

    def sample(self, context: Context, free: FreeClients, count: int) -> Sequence[int]:
        # The order is random too, so that ties between simultaneous replies favour nobody.
        cohort: list[int] = free.at(context.rng("select").choice(len(free), count, replace=False)).tolist()
        return cohort


class BySamples(Selector):
    """A client's chance follows its samples, and its weight makes up for that: FedAvg's mean, with less noise."""

    kind: str = "by-samples"
    uniform: bool | Literal["auto"] = Field(
        "auto", description="select as uniform does; auto: only if another part weighs clients in its own way"
    )
    width_power: float = Field(2.0, ge=0, le=10, description="with narrow models, a chance also follows width ^ this")

    @property
    def gives_weights(self) -> bool:  # type: ignore[override]
        return self.uniform is not True

    def beside(self, parts: Iterable[StrategyPart]) -> Self:
        if self.uniform != "auto":
            return self
        return self.model_copy(update={"uniform": any(part.weighs_clients for part in parts)})

    def select(self, context: Context, available: NDArray[np.int64], count: int) -> Sequence[int]:
        if not self.gives_weights:
            return Uniform().select(context, available, count)
        rng = context.rng("select")
        candidates = rng.choice(available, min(len(available), max(_CANDIDATES * count, 1000)), replace=False)
        samples = np.array(context.population.samples(candidates.tolist()), float)
        # The outer channels are averaged over the wide clients alone, so a round needs more than their share of them.
        widths = np.array(context.population.widths(candidates.tolist()) if context.traffic.narrower else 1.0)
        chances = inclusion(samples * widths**self.width_power, count)
        # Systematic sampling: points that are 1 apart along the chances, of which none is longer than 1.
        ends = np.cumsum(chances)
        places = np.unique(np.searchsorted(ends, (rng.random() + np.arange(count)) * ends[-1] / count, side="right"))
        places = places[places < len(candidates)]
        # In units that do not depend on how many were drawn, since rounds mix tasks from several draws.
        weights = samples[places] / chances[places] * count / len(candidates)
        context.state["weights"] = dict(zip(candidates[places].tolist(), weights.tolist(), strict=True))
        return list(context.state["weights"])

    def weights(self, context: Context, cohort: Sequence[int]) -> Sequence[float] | None:
        weights = context.state.pop("weights", None)
        return weights and [weights[client] for client in cohort]


def inclusion(sizes: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """Chances that add up to `count`, and follow the sizes as far as a chance of at most 1 can."""
    is_sure = np.zeros(len(sizes), bool)
    while True:
        chances = np.where(is_sure, 1.0, sizes * (count - is_sure.sum()) / max(sizes[~is_sure].sum(), 1e-300))
        if not (chances > 1).any():
            return chances
        is_sure |= chances >= 1


class PowerOfChoice(Sampler):
    """Power-of-choice: draws candidates by their samples, and takes those whose last training loss was highest."""

    kind: str = "power-of-choice"
    candidates: float = Field(2.0, ge=1, le=1e6, description="candidates to draw for each client to select")

    def sample(self, context: Context, free: FreeClients, count: int) -> Sequence[int]:
        drawn = draw_by_samples(context.rng("select"), context.population, free, math.ceil(self.candidates * count))
        losses = ClientTable(context.state, "losses", 1).get(0, drawn, math.inf)
        return [drawn[place] for place in np.argsort(-losses, kind="stable")[:count].tolist()]

    def observe_losses(self, context: Context, losses: Mapping[int, float]) -> None:
        ClientTable(context.state, "losses", 1).put(list(losses), {0: list(losses.values())})

    def observe_failed(self, context: Context, clients: Sequence[int]) -> None:
        if clients:
            table = ClientTable(context.state, "losses", 1)
            table.put(clients, {0: table.values.min() if len(table.clients) else 0.0})


def draw(rng: np.random.Generator, clients: NDArray[np.int64], weights: NDArray[np.float64], count: int) -> list[int]:
    """At most `count` different clients, each next one with a chance that follows its weight."""
    keys = rng.exponential(size=len(clients)) / weights.clip(min=1e-300)
    if 0 < count < len(keys):
        is_early = keys <= np.partition(keys, count)[count]
        clients, keys = clients[is_early], keys[is_early]
    drawn: list[int] = clients[np.argsort(keys, kind="stable")[:count]].tolist()
    return drawn


def draw_by_samples(rng: np.random.Generator, population: Population, free: FreeClients, count: int) -> list[int]:
    """As `draw`, with each free client's samples as its weight.

    Where many are free, it draws samples, and takes each one's holder unless that is not free or has been taken. The
    chances are the same. If that takes too many tries, as when a few clients hold most samples, `draw` does the rest.
    """
    drawn: dict[int, None] = {}
    if len(free) > max(4 * count, 2000) and isinstance(population, Census):
        tries = count + count // 4 + 16
        while len(drawn) < count and tries < len(free):
            holders = population.draw_holders(rng, tries)
            drawn |= dict.fromkeys(holders[free.holds(holders)].tolist())
            tries *= 2
        if len(drawn) >= count:
            return list(drawn)[:count]
    rest = free.without(list(drawn)).array
    return [*drawn, *draw(rng, rest, np.array(population.samples(rest.tolist()), float), count - len(drawn))]
