"""Where a run's clients are. The simulator is one venue, and a deployment another."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from fedplat.clients.engines import select
from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.settings import Choice
from fedplat.clients.reporting import Reporter
from fedplat.clients.state.spilling import FeedbackStore
from fedplat.compression.base import Compressor
from fedplat.config.experiment import Experiment
from fedplat.core.run_format import FEEDBACK, Mode, RoundRecord
from fedplat.core.transport import Transport
from fedplat.data.views import View
from fedplat.models.cost import ModelCost
from fedplat.pipeline.attack import Tampering
from fedplat.pipeline.device_topk import uploader_for
from fedplat.runner.factorising import LowRank
from fedplat.runner.prepare import Prepared, fleet_of
from fedplat.server import record_filters
from fedplat.server.checkpoint import Checkpoint
from fedplat.server.lanes import RealEdges
from fedplat.server.output import Output
from fedplat.server.strategy import Strategy
from fedplat.simulation import dry_run, heterogeneity
from fedplat.simulation.compressing import CompressingTransport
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

    @property
    def clients(self) -> dict[str, Any]:
        """What the transport had the checkpoint keep."""
        return self.checkpoint.clients if self.checkpoint else {}


@dataclass(frozen=True)
class Stage:
    """Clients that are ready for rounds."""

    transport: Transport
    #: Has the clients go on with a factorised model, and gives the transport for that.
    factorise: Callable[[LowRank], Transport]
    choice: Choice
    output: Output
    #: What setup.json says of the clients.
    facts: dict[str, Any]
    gather: Callable[[threading.Event], None] | None = None
    on_round: Callable[[RoundRecord], None] = lambda record: None
    edges: RealEdges | None = None
    #: Whether the prepared data is the clients' own, so that the run's files can show their labels.
    has_labels: bool = True
    #: What the loop runs in place of the experiment's strategy.
    strategy: Strategy | None = None
    wanted: int | None = None
    redactions: Sequence[record_filters.Redact] = ()
    check_replies: Callable[[bool], None] = lambda is_ending: None


class Venue(Protocol):
    @property
    def mode(self) -> Mode: ...

    def open(self, opening: Opening) -> AbstractContextManager[Stage]: ...


class Simulator:
    mode = Mode.SIMULATION

    @contextmanager
    def open(self, opening: Opening) -> Iterator[Stage]:
        experiment, prepared, checkpoint = opening.experiment, opening.prepared, opening.checkpoint
        strategy, settings = experiment.strategy, experiment.engine
        earlier = Choice(checkpoint.engine, checkpoint.fallback, checkpoint.tuning) if checkpoint else None
        facts = _fleet_facts(opening)
        choice = engine_for(prepared, earlier)
        # A run with no rounds left is only reopened, which it can be once its feedback has been deleted.
        is_due = len(opening.past) < experiment.rounds
        folder, budget_bytes = opening.folder / FEEDBACK, settings.feedback_mb * 1e6
        store = FeedbackStore(folder, budget_bytes, len(opening.past), opening.clients) if is_due else None

        def transport_for(local: LocalTraining, cost: ModelCost, clock_s: float) -> SimulatedTransport:
            codec, layout, population = strategy.uplink, local.layout, fleet_of(experiment, local.data.sizes, cost)
            up_bytes = codec.upload_bytes(layout)
            engine, reporter = select.build(choice, local, cost), _reporter(experiment, local)
            if isinstance(local.data, View) and local.data.attackers and experiment.attack.changes_updates:
                engine = Tampering(engine, local.data.attackers)
            common = population, engine, up_bytes, experiment.fleet, clock_s, reporter
            if store is None or not isinstance(codec, Compressor):
                return SimulatedTransport(*common)
            return CompressingTransport(*common, uploader_for(codec, local), store)

        def factorise(low_rank: LowRank) -> Transport:
            if store is not None:
                store.forget_until(low_rank.warmup)
            return transport_for(low_rank.local, low_rank.cost, transport.now())

        transport = transport_for(prepared.local, prepared.cost, opening.clock_s)
        yield Stage(transport, factorise, choice, experiment.output, facts)


class DryRun:
    """The simulator's fleet and clock, with clients that do not train."""

    mode = Mode.DRY_RUN

    @contextmanager
    def open(self, opening: Opening) -> Iterator[Stage]:
        experiment, prepared = opening.experiment, opening.prepared
        experiment.check_dry()
        strategy = dry_run.stand_in(experiment.strategy)

        def transport_for(local: LocalTraining, cost: ModelCost, clock_s: float) -> SimulatedTransport:
            population, up_bytes = (
                fleet_of(experiment, local.data.sizes, cost),
                strategy.codec.upload_bytes(local.layout),
            )
            kind = dry_run.BudgetedTransport if strategy.codec.is_adjustable else SimulatedTransport
            return kind(
                population, dry_run.IdleEngine(), up_bytes, experiment.fleet, clock_s, _reporter(experiment, local)
            )

        def factorise(low_rank: LowRank) -> Transport:
            return transport_for(low_rank.local, low_rank.cost, transport.now())

        transport = transport_for(prepared.local, prepared.cost, opening.clock_s)
        facts = _fleet_facts(opening) | {"up_bytes_estimated": dry_run.is_estimated(experiment.strategy)}
        yield Stage(
            transport,
            factorise,
            Choice("none"),
            experiment.output,
            facts,
            strategy=strategy,
            redactions=[record_filters.untrained],
        )


def engine_for(prepared: Prepared, earlier: Choice | None = None) -> Choice:
    """One for both forms of a model that will be factorised, tuned for the later."""
    experiment = prepared.experiment
    choice = select.choose(experiment.engine, prepared.local, prepared.cost, experiment.wanted, earlier)
    if (low_rank := prepared.low_rank) and choice.engine == "batched":
        choice = select.choose(experiment.engine, low_rank.local, low_rank.cost, experiment.wanted, earlier)
    return choice


def _reporter(experiment: Experiment, local: LocalTraining) -> Reporter:
    return Reporter(local, experiment.strategy.clustering.label_noise or 0.0, experiment.seed)


def _fleet_facts(opening: Opening) -> dict[str, Any]:
    experiment, data = opening.experiment, opening.prepared.local.data
    population = fleet_of(experiment, data.sizes, opening.prepared.cost)
    if (asked := experiment.strategy.schedule.cohort_size(experiment.wanted)) > (able := len(population.able)):
        log.warning("A round would select %d clients, but only %d can train, so it takes them all.", asked, able)
    if experiment.privacy.noise is not None:
        return {"selectable_clients": experiment.data.clients}
    attackers = sorted(data.attackers.members) if isinstance(data, View) and data.attackers else []
    measured = heterogeneity.measure(data, population, experiment.train.batch_size)
    return {"selectable_clients": able, "heterogeneity": measured, "attackers": attackers}
