"""A strategy is a record of small parts. A named method is a recipe file that fills it in."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import Field, model_validator

from fedplat.clients.algorithms.base import Algorithm, Plain
from fedplat.clients.algorithms.registry import ALGORITHMS
from fedplat.compression.base import Codec
from fedplat.compression.registry import CODECS, DOWNLINKS
from fedplat.compression.wire_codec import Dense
from fedplat.core.settings import (
    FILE_FORMAT,
    Format,
    KindSentToClients,
    NoEffect,
    SentToClients,
    SentToEdges,
    Settings,
    Slot,
    bad_key,
)
from fedplat.core.traits import StrategyPart
from fedplat.models.transforms.base import NoTransform, Transform
from fedplat.models.transforms.registry import TRANSFORMS
from fedplat.secure.settings import SECURE, Secure
from fedplat.strategies.aggregators import Aggregator, Mean
from fedplat.strategies.clustering.base import Clustering, NoClustering
from fedplat.strategies.optimizers import Optimizer, Sgd
from fedplat.strategies.planners import Fixed, Planner
from fedplat.strategies.registry import AGGREGATORS, CLUSTERINGS, OPTIMIZERS, PLANNERS, SCHEDULES, SELECTORS
from fedplat.strategies.schedules import Barrier, Schedule
from fedplat.strategies.selectors import Selector, Uniform

SLOTS: tuple[Slot[Any], ...] = (
    SELECTORS,
    PLANNERS,
    ALGORITHMS,
    CODECS,
    SECURE,
    DOWNLINKS,
    TRANSFORMS,
    AGGREGATORS,
    CLUSTERINGS,
    OPTIMIZERS,
    SCHEDULES,
)


class Strategy(Settings):
    """The federated method: a recipe, and any of its parts that you override."""

    preset: NoEffect[str | None] = Field("fedavg", description="a recipe in strategies/, or the path of your own")
    format: Format = FILE_FORMAT
    description: NoEffect[str] = Field("", description="what the recipe does")
    local: SentToClients[list[str]] = Field(
        [], description="layers that stay on each client, unless train.local is set"
    )
    selector: Annotated[Selector, SELECTORS] = Uniform()
    planner: Annotated[Planner, PLANNERS] = Fixed()
    objective: SentToClients[Annotated[Algorithm, ALGORITHMS]] = Plain()
    codec: SentToClients[Annotated[Codec, CODECS]] = Dense()
    secure: SentToClients[Annotated[Secure, SECURE]] = Secure()
    downlink: SentToClients[Annotated[Codec, DOWNLINKS]] = Dense()
    transform: KindSentToClients[Annotated[Transform, TRANSFORMS]] = NoTransform()
    aggregator: SentToEdges[Annotated[Aggregator, AGGREGATORS]] = Mean()
    clustering: KindSentToClients[SentToEdges[Annotated[Clustering, CLUSTERINGS]]] = NoClustering()
    optimizer: Annotated[Optimizer, OPTIMIZERS] = Sgd()
    schedule: SentToEdges[Annotated[Schedule, SCHEDULES]] = Barrier()

    @model_validator(mode="before")
    @classmethod
    def _kinds_in_their_places(cls, table: object) -> object:
        for slot in SLOTS if isinstance(table, dict) else ():
            name = slot.key.removeprefix("strategy.")
            part = table.get(name)  # type: ignore[attr-defined]
            kind = str(part.get("kind")) if isinstance(part, dict) and "kind" in part else slot.default
            homes = [other.key for other in SLOTS if kind in other.kinds]
            if homes and slot.key not in homes:
                raise bad_key(f"{name}.kind", f"{kind} is not a kind of {name}. Set {homes[0]} to it.")
        return table

    @model_validator(mode="before")
    @classmethod
    def _planners_aggregator(cls, table: object) -> object:
        """A planner that gives clients unequal work has an aggregator that makes up for it."""
        if not (isinstance(table, dict) and isinstance(aggregator := table.get("aggregator", {}), dict)):
            return table
        planner = table.get("planner")
        part = PLANNERS.kinds.get(str(planner.get("kind"))) if isinstance(planner, dict) else planner
        return table | {"aggregator": {"kind": getattr(part, "aggregator", "mean")} | aggregator}

    @property
    def parts(self) -> dict[str, StrategyPart]:
        return {name: part for name, part in self if isinstance(part, StrategyPart)}

    def for_run(self, rounds: int) -> Strategy:
        # A codec's traits are of the uplink.
        others = [part for name, part in self.parts.items() if name != "downlink"]
        return self.model_copy(update={name: part.for_run(rounds).beside(others) for name, part in self.parts.items()})
