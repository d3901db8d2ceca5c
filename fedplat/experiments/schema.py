"""An experiment: every setting of a run."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from fedplat.clients.engines import EngineSettings
from fedplat.core.settings import FILE_FORMAT, NONE, Format, Settings, Slot, bad_key
from fedplat.core.work import Training
from fedplat.data.labels import Labels
from fedplat.data.partitions import PARTITIONS
from fedplat.data.sources import SOURCES, Digits, Source
from fedplat.flower.settings import Deploy
from fedplat.models.kinds import MODELS, Mlp, Model
from fedplat.server import strategy
from fedplat.server.output import Output
from fedplat.server.stopping import Evaluation
from fedplat.server.strategy import Strategy
from fedplat.simulation.fleet import Fleet
from fedplat.strategies.clustering import Edges, Similar

_ALL: tuple[Slot[Any], ...] = (SOURCES, PARTITIONS, MODELS, *strategy.SLOTS)
#: Every place that a part fills, by its dotted key.
SLOTS = {slot.key: slot for slot in _ALL}


class Experiment(Settings):
    """The top of an experiment file."""

    format: Format = FILE_FORMAT
    seed: int = Field(0, ge=0, lt=2**63, description="every random choice derives from it")
    rounds: int = Field(20, ge=1, le=10**9, description="rounds to run")
    clients_per_round: int = Field(10, ge=1, description="updates wanted in a round; by default at most data.clients")
    data: Annotated[SerializeAsAny[Source], BeforeValidator(SOURCES.parse)] = Digits()
    labels: Labels = Labels()
    model: Annotated[SerializeAsAny[Model], BeforeValidator(MODELS.parse)] = Mlp()
    train: Training = Training()
    fleet: Fleet = Fleet()
    strategy: Strategy = Strategy()
    evaluate: Evaluation = Evaluation()
    engine: EngineSettings = EngineSettings()
    output: Output = Output()
    deploy: Deploy = Deploy()

    @model_validator(mode="after")
    def _check_clients(self) -> Experiment:
        clients = self.data.clients
        if "clients_per_round" in self.model_fields_set and self.clients_per_round > clients:
            raise bad_key(
                "clients_per_round",
                f"found {self.clients_per_round:,}, but there are only {clients:,} clients. "
                "Use at most that, or raise data.clients.",
            )
        if (self.deploy.min_clients or 0) > clients:
            raise bad_key(
                "deploy.min_clients", f"found {self.deploy.min_clients:,}, but data.clients is only {clients:,}."
            )
        clustering = self.strategy.clustering
        named = {f"fleet.slowdowns[{n}].clients": slowdown.clients for n, slowdown in enumerate(self.fleet.slowdowns)}
        named |= {f"labels.drift[{n}].clients": drift.clients for n, drift in enumerate(self.labels.drift)}
        if isinstance(clustering, Similar):
            named["strategy.clustering.known"] = [client for members in clustering.known or () for client in members]
        for key, numbers in named.items():
            for client in numbers or ():
                if not 0 <= client < clients:
                    raise bad_key(key, f"found {client}, but clients run from 0 to {clients - 1}.")
        if self.deploy.edges and not isinstance(clustering, Edges):
            raise bad_key(
                "deploy.edges",
                f"an edge's cluster is the clients that are connected to it, and the clustering {clustering.kind!r} "
                "does not keep to that. Set strategy.clustering to edges, or run with no edges.",
            )
        return self

    @property
    def wanted(self) -> int:
        """Updates wanted in a round. Only the default can exceed the number of clients."""
        return min(self.clients_per_round, self.data.clients)

    def table(self) -> dict[str, Any]:
        """Every setting, as an experiment file would give it."""
        settings = self.model_dump(mode="json") | {"clients_per_round": self.wanted}
        return {"format": FILE_FORMAT, **spelt_out(settings)}


def spelt_out(value: Any) -> Any:
    """`value` with each None replaced by the word that stands for it in TOML."""
    if isinstance(value, dict):
        return {key: spelt_out(item) for key, item in value.items()}
    if isinstance(value, list):
        return [spelt_out(item) for item in value]
    return NONE if value is None else value
