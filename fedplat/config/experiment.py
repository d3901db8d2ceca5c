"""An experiment: every setting of a run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr, model_validator

from fedplat.clients.engines.settings import EngineSettings
from fedplat.core.errors import InputError
from fedplat.core.settings import (
    FILE_FORMAT,
    NONE,
    Format,
    FreeOnResume,
    NoEffect,
    SentToClients,
    SentToEdges,
    Settings,
    Slot,
    bad_key,
)
from fedplat.core.work import Training
from fedplat.data.attacks import Attack
from fedplat.data.builtin import Digits
from fedplat.data.labels import Labels
from fedplat.data.partitions import PARTITIONS
from fedplat.data.preprocessing import LoadOptions
from fedplat.data.registry import SOURCES
from fedplat.data.sources import FromPython, Source
from fedplat.deployment.settings import Deploy
from fedplat.models.registry import MODELS, Mlp, Model
from fedplat.models.task import TaskSettings
from fedplat.server import strategy
from fedplat.server.output import Output
from fedplat.server.stopping import Evaluation
from fedplat.server.strategy import Strategy
from fedplat.simulation.fleet import Fleet
from fedplat.strategies.privacy import Privacy

_HOLDOUT = 0.2
_ALL: tuple[Slot[Any], ...] = (SOURCES, PARTITIONS, MODELS, *strategy.SLOTS)
#: Every place that a part fills, by its dotted key.
SLOTS = {slot.key: slot for slot in _ALL}


class Experiment(Settings):
    """The top of an experiment file."""

    format: Format = FILE_FORMAT
    seed: SentToClients[int] = Field(0, ge=0, lt=2**63, description="every random choice derives from it")
    rounds: FreeOnResume[int] = Field(20, ge=1, le=10**9, description="rounds to run")
    clients_per_round: int = Field(10, ge=1, description="updates wanted in a round; by default at most data.clients")
    baseline: Literal["none", "pooled", "local"] = Field(
        "none", description="in place of the strategy, train on all samples together, or each client alone"
    )
    data: SentToClients[Annotated[Source, SOURCES]] = Digits()
    labels: SentToClients[Labels] = Labels()
    model: SentToClients[Annotated[Model, MODELS]] = Mlp()
    task: SentToClients[TaskSettings] = TaskSettings()
    train: SentToEdges[Training] = Training()
    fleet: Fleet = Fleet()
    strategy: Strategy = Strategy()
    attack: Attack = Attack()
    privacy: Privacy = Privacy()
    evaluate: Evaluation = Evaluation()
    engine: FreeOnResume[EngineSettings] = EngineSettings()
    output: FreeOnResume[Output] = Output()
    deploy: NoEffect[Deploy] = Deploy()

    _is_counted: bool = PrivateAttr(False)

    @model_validator(mode="after")
    def _check(self) -> Experiment:
        for key, problem in self._miscounts() if self.knows_its_clients else ():
            raise bad_key(key, problem)
        return self

    def _miscounts(self) -> Iterator[tuple[str, str]]:
        clients, clustering = self.data.clients, self.strategy.clustering
        if "clients_per_round" in self.model_fields_set and self.clients_per_round > clients and not self._is_counted:
            problem = f"found {self.clients_per_round:,}, but there are only {clients:,} clients."
            yield "clients_per_round", f"{problem} Use at most that, or raise data.clients."
        if (self.deploy.min_clients or 0) > clients:
            yield "deploy.min_clients", f"found {self.deploy.min_clients:,}, but data.clients is only {clients:,}."
        named = {f"fleet.{key}.clients": change.clients for key, change in self.fleet.changes.items()}
        named |= {f"labels.drift[{n}].clients": drift.clients for n, drift in enumerate(self.labels.drift)}
        named["attack.clients"] = self.attack.clients
        named |= {f"strategy.clustering.{key}": numbers for key, numbers in clustering.named_clients.items()}
        for key, numbers in named.items():
            for client in (client for client in numbers or () if not 0 <= client < clients):
                yield key, f"found {client}, but clients run from 0 to {clients - 1}."

    @property
    def knows_its_clients(self) -> bool:
        return self._is_counted or not self.data.counts_itself

    def counted(self, clients: int) -> Experiment:
        """With the number of clients that its data turned out to have."""
        if self.knows_its_clients:
            return self
        counted = self.model_copy(update={"data": self.data.model_copy(update={"clients": clients})})
        counted._is_counted = True
        for key, problem in counted._miscounts():
            raise InputError(f"{key}: {problem}")
        return counted

    def with_defaults(self) -> Experiment:
        """With the defaults that follow from other settings."""
        strategy, evaluate = self.strategy.for_run(self.rounds), self.evaluate
        wants_own_scores = (
            self.baseline == "local" or self.is_personal or not (self.privacy.is_asked_for or self.data.has_test)
        )
        if wants_own_scores and "holdout" not in evaluate.model_fields_set:
            evaluate = evaluate.model_copy(update={"holdout": _HOLDOUT})
        if self.baseline == "local" and not evaluate.holdout:
            raise InputError(
                "evaluate.holdout: under the baseline local, each client scores its own model. Set it above 0."
            )
        return self.model_copy(
            update={"strategy": strategy, "train": self.train.for_run(self.rounds), "evaluate": evaluate}
        )

    @property
    def strategy_at_work(self) -> Strategy:
        """A baseline takes the place of the strategy."""
        return self.strategy if self.baseline == "none" else Strategy(preset=None)

    @property
    def local_layers(self) -> tuple[str, list[str]]:
        """The setting that names the layers which stay on each client, and its patterns. A baseline has none."""
        if self.train.local is None or self.baseline != "none":
            return "strategy.local", self.strategy_at_work.local
        return "train.local", self.train.local

    @property
    def is_personal(self) -> bool:
        """Whether each client has a model of its own."""
        return bool(self.local_layers[1]) or self.strategy_at_work.objective.has_personal_model

    @property
    def clients_keep_state(self) -> bool:
        strategy = self.strategy
        keeps_own = bool(self.local_layers[1]) or len(strategy.objective.phases()) > 1
        return keeps_own or any(part.keeps_state for part in (strategy.codec, strategy.objective, strategy.secure))

    def turns(self, rounds: int) -> int:
        """The most of so many rounds that one client is in, where clients take turns."""
        return -(-rounds * self.wanted // self.data.clients)

    @property
    def reading(self) -> LoadOptions:
        options = LoadOptions(self.task.kind, self.evaluate.holdout, self.deploy.min_rows, self.model.own_tokenizer)
        asks_for_classes = self.strategy.clustering.label_noise is not None
        options = replace(
            options, loss=self.task.loss, needs_classes=asks_for_classes or self.labels != Labels() or self.attack.is_on
        )
        data = self.data
        return replace(options, lazy=data.lazy, memory_mb=data.memory_mb) if isinstance(data, FromPython) else options

    @property
    def wanted(self) -> int:
        """Updates wanted in a round. The default, or data that counts its own clients, can have fewer clients."""
        return min(self.clients_per_round, self.data.clients) if self.knows_its_clients else self.clients_per_round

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
