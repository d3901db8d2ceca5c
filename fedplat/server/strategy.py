"""A strategy is a record of small parts. A named method is a recipe file that fills it in."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator

from fedplat.clients.objectives import OBJECTIVES, Objective, Plain
from fedplat.compression.base import Codec, Dense
from fedplat.compression.codecs import CODECS, DOWNLINKS
from fedplat.compression.transforms import TRANSFORMS, NoTransform, Pufferfish
from fedplat.core.settings import FILE_FORMAT, Format, Part, Settings, Slot, bad_key
from fedplat.strategies.aggregators import AGGREGATORS, Aggregator, Mean
from fedplat.strategies.amble import Amble
from fedplat.strategies.clustering import CLUSTERINGS, NoClustering
from fedplat.strategies.optimizers import OPTIMIZERS, Optimizer, Sgd
from fedplat.strategies.planners import Fixed, Planner
from fedplat.strategies.schedules import SCHEDULES, Barrier, Schedule
from fedplat.strategies.selectors import SELECTORS, Selector, Uniform

PLANNERS: Slot[Planner] = Slot("strategy.planner", Fixed, Amble, base=Planner)
SLOTS: tuple[Slot[Any], ...] = (
    SELECTORS,
    PLANNERS,
    OBJECTIVES,
    CODECS,
    DOWNLINKS,
    TRANSFORMS,
    AGGREGATORS,
    CLUSTERINGS,
    OPTIMIZERS,
    SCHEDULES,
)


class Strategy(Settings):
    """The federated method: a recipe, and any of its parts that you override."""

    preset: str | None = Field("fedavg", description="a recipe in strategies/, or the path of your own")
    format: Format = FILE_FORMAT
    description: str = Field("", description="what the recipe does")
    selector: Annotated[SerializeAsAny[Selector], BeforeValidator(SELECTORS.parse)] = Uniform()
    planner: Annotated[SerializeAsAny[Planner], BeforeValidator(PLANNERS.parse)] = Fixed()
    objective: Annotated[SerializeAsAny[Objective], BeforeValidator(OBJECTIVES.parse)] = Plain()
    codec: Annotated[SerializeAsAny[Codec], BeforeValidator(CODECS.parse)] = Dense()
    downlink: Annotated[SerializeAsAny[Codec], BeforeValidator(DOWNLINKS.parse)] = Dense()
    transform: Annotated[SerializeAsAny[Part], BeforeValidator(TRANSFORMS.parse)] = NoTransform()
    aggregator: Annotated[SerializeAsAny[Aggregator], BeforeValidator(AGGREGATORS.parse)] = Mean()
    clustering: Annotated[SerializeAsAny[Part], BeforeValidator(CLUSTERINGS.parse)] = NoClustering()
    optimizer: Annotated[SerializeAsAny[Optimizer], BeforeValidator(OPTIMIZERS.parse)] = Sgd()
    schedule: Annotated[SerializeAsAny[Schedule], BeforeValidator(SCHEDULES.parse)] = Barrier()

    @field_validator("codec", mode="before")
    @classmethod
    def _no_transform(cls, table: object) -> object:
        if isinstance(table, dict) and table.get("kind") == "pufferfish":
            raise bad_key(
                "kind", "pufferfish changes the model, and goes with any codec. Set strategy.transform to it."
            )
        return table

    def lasting(self, rounds: int) -> Strategy:
        """With what follows from a run's length filled in, so that extending the run does not change it."""
        if isinstance(self.transform, Pufferfish) and self.transform.warmup is None:
            return self.model_copy(update={"transform": self.transform.model_copy(update={"warmup": rounds // 4})})
        return self
