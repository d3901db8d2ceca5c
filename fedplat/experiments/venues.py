"""Where a run's clients are. The simulator is one venue, and a deployment another."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from fedplat.clients.engines import Choice
from fedplat.core.records import Mode, RoundRecord
from fedplat.core.transport import Transport
from fedplat.experiments.preparation import Prepared, fleet_of
from fedplat.experiments.schema import Experiment
from fedplat.server.checkpoint import Checkpoint
from fedplat.server.output import Output
from fedplat.simulation.transport import SimulatedTransport

log = logging.getLogger("fedplat")


@dataclass(frozen=True)
class Opening:
    """A run that is about to begin or go on."""

    experiment: Experiment
    prepared: Prepared
    checkpoint: Checkpoint | None
    past: list[RoundRecord]
    folder: Path

    @property
    def clock_s(self) -> float:
        return self.past[-1].clock_s if self.past else 0.0


@dataclass(frozen=True)
class Stage:
    """Clients that are ready for rounds."""

    transport: Transport
    choice: Choice
    output: Output
    #: What setup.json says of the clients.
    facts: dict[str, Any]
    gather: Callable[[threading.Event], None] | None = None
    on_round: Callable[[RoundRecord], None] = lambda record: None


class Venue(Protocol):
    @property
    def mode(self) -> Mode: ...

    def open(self, opening: Opening) -> AbstractContextManager[Stage]: ...


class Simulator:
    mode = Mode.SIMULATION

    @contextmanager
    def open(self, opening: Opening) -> Iterator[Stage]:
        experiment, local, checkpoint = opening.experiment, opening.prepared.local, opening.checkpoint
        cost, strategy = opening.prepared.cost, experiment.strategy
        population = fleet_of(experiment, local.data.sizes, cost)
        able = len(population.able)
        earlier = Choice(checkpoint.engine, checkpoint.fallback) if checkpoint else None
        choice = experiment.engine.choose(local, cost, earlier)
        if (asked := strategy.schedule.cohort_size(experiment.wanted)) > able:
            log.warning("A round would select %d clients, but only %d can train, so it takes them all.", asked, able)
        up_bytes = strategy.codec.message_bytes(local.layout)
        transport = SimulatedTransport(
            population, choice.build(local, cost), up_bytes, experiment.fleet, opening.clock_s
        )
        yield Stage(transport, choice, experiment.output, {"selectable_clients": able})
