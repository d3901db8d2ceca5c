"""A strategy is a record of small parts. A named method is a recipe file that fills it in."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from fedplat.clients.algorithms.base import OBJECTIVES, Objective, Plain
from fedplat.compression.base import Codec, Compressor, Dense, Whole
from fedplat.compression.registry import CODECS, DOWNLINKS
from fedplat.core.errors import InputError
from fedplat.core.settings import FILE_FORMAT, Format, Part, Settings, Slot, bad_key
from fedplat.models.transforms.pufferfish import TRANSFORMS, NoTransform, Pufferfish
from fedplat.strategies.aggregators import Aggregator, Fair, Mean, Normalised, Nova
from fedplat.strategies.amble import Amble
from fedplat.strategies.asynchronous import Asynchronous, Buffered, Mixing
from fedplat.strategies.clustering.base import CLUSTERINGS, Clustering, NoClustering, Similar
from fedplat.strategies.oort import Oort
from fedplat.strategies.optimizers import OPTIMIZERS, Optimizer, Sgd
from fedplat.strategies.planners import Fixed, Planner
from fedplat.strategies.robust import Clipped, Median, MultiKrum, TrimmedMean
from fedplat.strategies.schedules import Barrier, Deadline, Schedule
from fedplat.strategies.selectors import PowerOfChoice, Selector, Uniform

SELECTORS: Slot[Selector] = Slot("strategy.selector", Uniform, PowerOfChoice, Oort, base=Selector)
SCHEDULES: Slot[Schedule] = Slot("strategy.schedule", Barrier, Deadline, Buffered, Mixing, base=Schedule)
AGGREGATORS: Slot[Aggregator] = Slot(
    "strategy.aggregator", Mean, Fair, Normalised, Nova, Clipped, Median, TrimmedMean, MultiKrum, base=Aggregator
)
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
    clustering: Annotated[SerializeAsAny[Clustering], BeforeValidator(CLUSTERINGS.parse)] = NoClustering()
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

    @model_validator(mode="before")
    @classmethod
    def _planners_aggregator(cls, table: object) -> object:
        """A planner that gives clients unequal work has an aggregator that makes up for it."""
        if not (isinstance(table, dict) and isinstance(aggregator := table.get("aggregator", {}), dict)):
            return table
        planner = table.get("planner")
        part = PLANNERS.kinds.get(str(planner.get("kind"))) if isinstance(planner, dict) else planner
        return table | {"aggregator": {"kind": getattr(part, "aggregator", "mean")} | aggregator}

    @model_validator(mode="after")
    def _parts_fit(self) -> Strategy:
        if isinstance(self.schedule, Asynchronous):
            why = f"and the schedule {self.schedule.kind!r} sends tasks one at a time"
            if isinstance(self.codec, Compressor) and self.codec.asks_again:
                raise bad_key(
                    "codec", f"{self.codec.kind} needs a cohort that answers together, {why}. Use topk or sage."
                )
            if isinstance(self.planner, Amble):
                raise bad_key("planner", f"amble has a cohort finish together, {why}. Use fixed, or a barrier.")
        clashes = {
            "schedule": isinstance(self.schedule, Asynchronous) and "has no cohort to divide",
            "downlink": isinstance(self.downlink, Compressor) and "sends the steps of one model",
            "objective": self.objective.is_controlled and "keeps control variates for one model",
            "transform": isinstance(self.transform, Pufferfish)
            and isinstance(self.clustering, Similar)
            and "factorises one model",
        }
        for name, clash in clashes.items():
            if clash and not isinstance(self.clustering, NoClustering):
                kind, ours = getattr(self, name).kind, self.clustering.kind
                raise bad_key(name, f"{kind} {clash}, and under the clustering {ours!r} each cluster trains its own.")
        return self

    @property
    def uplink(self) -> Codec:
        """The codec at work. A client that keeps a control variate must learn what became of each upload."""
        return Whole() if self.objective.is_controlled and isinstance(self.codec, Dense) else self.codec

    @property
    def clients_keep_state(self) -> bool:
        return self.codec.keeps_state or self.objective.is_controlled

    def check_dry(self) -> None:
        """Refuse parts whose effect on the clock depends on what training gives."""
        needs = {
            "selector": type(self.selector).observe_losses is not Selector.observe_losses and "chooses by losses",
            "clustering": isinstance(self.clustering, Similar) and "compares updates",
            "codec": isinstance(self.codec, Compressor)
            and self.codec.asks_again
            and "has a second exchange that depends on the updates",
            "downlink": isinstance(self.downlink, Compressor) and "encodes the model's real steps",
        }
        for name, need in needs.items():
            if need:
                raise InputError(
                    f"strategy.{name}: {getattr(self, name).kind} {need}, and a dry run trains nothing. "
                    "Choose another, or run it in full."
                )

    def lasting(self, rounds: int) -> Strategy:
        """With what follows from a run's length filled in, so that extending the run does not change it."""
        if isinstance(self.transform, Pufferfish) and self.transform.warmup is None:
            return self.model_copy(update={"transform": self.transform.model_copy(update={"warmup": rounds // 4})})
        return self
