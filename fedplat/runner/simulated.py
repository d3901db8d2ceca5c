"""The backends of simulated clients: the simulator, and its dry run."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from fedplat.clients.algorithms.base import Plain
from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.settings import Choice
from fedplat.clients.runtime import ClientRuntime
from fedplat.clients.state.spilling import SpillingStore
from fedplat.config import compatibility
from fedplat.config.experiment import Experiment
from fedplat.core.errors import InputError
from fedplat.core.messages import Task
from fedplat.core.run_format import FEEDBACK, Mode
from fedplat.core.weights import WHOLE
from fedplat.data.views import View
from fedplat.pipeline.base import Pipeline
from fedplat.runner.backend import Connected, RunStart
from fedplat.runner.narrow import untrained_channels
from fedplat.runner.own_models import write_own_models
from fedplat.runner.placement import runtimes_for
from fedplat.runner.prepare import fleet_of
from fedplat.runner.record_privacy import check_smallest
from fedplat.runner.runtimes import reporter_of
from fedplat.runner.strategy import server_of, upload_bytes, with_edges
from fedplat.runner.variants import Variant
from fedplat.server.client_scores import scored
from fedplat.server.record_filters import Untrained
from fedplat.server.state import Server, ServerState
from fedplat.simulation import heterogeneity
from fedplat.simulation.dry_run import IdleEngine
from fedplat.simulation.edges import SimulatedEdges
from fedplat.simulation.fleet import Fleet
from fedplat.simulation.transport import SimulatedClients, SimulatedTransport
from fedplat.strategies.aggregators import Mean
from fedplat.strategies.optimizers import Sgd

log = logging.getLogger("fedplat")


class Simulator:
    mode = Mode.SIMULATION

    @contextmanager
    def open(self, start: RunStart) -> Iterator[Connected]:
        experiment, facts = start.experiment, _fleet_facts(start)

        def clients_of(variant: Variant, store: SpillingStore) -> SimulatedClients:
            return _clients(experiment, variant, runtimes.of(variant, store), meets_budgets=False)

        def server(local: LocalTraining, state: ServerState) -> Server:
            flat = server_of(experiment, local, transport, start.variant)
            return with_edges(flat, state, experiment.fleet.relay_s, transport.edges)

        def hand_over(state: ServerState) -> None:
            """The scored clients are together as they were when scored, so that each gets that very model."""
            first = scored(transport.enrolled(), experiment.seed, experiment.evaluate.clients)
            groups = [*state.by_model(first), *state.by_model(sorted(set(transport.store.clients) - set(first)))]
            models = (own for model, members in groups for own in transport.own_models(model, members, state.round))
            write_own_models(start.folder, start.prepared.local, models)

        with runtimes_for(start) as runtimes:
            transport = simulated_transport(start, experiment.fleet, clients_of)
            yield Connected(server, runtimes.choice, facts | runtimes.facts, hand_over=hand_over)


class DryRun:
    """The simulator's fleet and clock, with clients that neither train nor encode."""

    mode = Mode.DRY_RUN

    @contextmanager
    def open(self, start: RunStart) -> Iterator[Connected]:
        compatibility.check_dry(experiment := start.experiment)
        codec = experiment.strategy.codec

        def clients_of(variant: Variant, store: SpillingStore) -> SimulatedClients:
            def runtime(width: float) -> ClientRuntime:
                local = variant.widths[width].local
                idle = replace(local.all_shared(), algorithm=Plain())
                return ClientRuntime(idle, IdleEngine(), Pipeline(), store, reporter_of(experiment, local))

            return _clients(experiment, variant, runtime, meets_budgets=codec.is_adjustable)

        def server(local: LocalTraining, state: ServerState) -> Server:
            real = server_of(experiment, local, transport, start.variant)
            # These only touch updates, and others could cost time or fail on zeros.
            strategy = real.strategy.model_copy(update={"aggregator": Mean(), "optimizer": Sgd()})
            strategy = strategy.model_copy(update={"downlink": strategy.downlink.for_dry_run()})
            narrower = {width: shape._replace(pipeline=Pipeline()) for width, shape in real.narrower.items()}
            dry = replace(real, strategy=strategy, pipeline=Pipeline(), narrower=narrower)
            return with_edges(dry, state, experiment.fleet.relay_s, transport.edges)

        transport = simulated_transport(start, experiment.fleet, clients_of)
        facts = _fleet_facts(start) | {"up_bytes_estimated": not codec.is_plain}
        yield Connected(server, Choice("none"), facts, [Untrained()])


def simulated_transport(
    start: RunStart, fleet: Fleet, clients_of: Callable[[Variant, SpillingStore], SimulatedClients]
) -> SimulatedTransport:
    done, budget_bytes = len(start.past), start.experiment.engine.feedback_mb * 1e6
    store = SpillingStore(start.folder / FEEDBACK, budget_bytes, done, start.saved)
    if done < start.experiment.rounds or start.experiment.is_personal:
        store.reopen()

    def named(name: str) -> SimulatedClients:
        if (variant := start.prepared.variants[name]).reshaped:
            store.forget_until(variant.reshaped.after_round)
        return clients_of(variant, store)

    has_edges = fleet.edges and start.experiment.strategy_at_work.clustering.has_edges
    edges = SimulatedEdges(fleet, start.experiment.seed) if has_edges else None
    return SimulatedTransport(fleet, named, start.variant.name, store, start.clock_s, edges)


def _clients(
    experiment: Experiment, variant: Variant, runtime_of: Callable[[float], ClientRuntime], meets_budgets: bool
) -> SimulatedClients:
    """A width's runtime is built when it is first needed. With `meets_budgets`, a task's budget caps its upload."""
    lengths = {width: upload_bytes(experiment, own.local.layout) for width, own in variant.widths.items()}
    runtime = cache(runtime_of)

    def up_bytes(task: Task) -> int:
        full = lengths[task.plan.width]
        return min(full, task.plan.budget_bytes or full) if meets_budgets else full

    return SimulatedClients(fleet_of(experiment, variant.local.data.sizes, variant), runtime(1.0), up_bytes, runtime)


def _fleet_facts(start: RunStart) -> dict[str, Any]:
    experiment, data = start.experiment, start.prepared.local.data
    check_smallest(start.prepared.local)
    population = fleet_of(experiment, data.sizes, start.prepared.variants[WHOLE])
    if (asked := experiment.strategy.schedule.cohort_size(experiment.wanted)) > (able := len(population.able)):
        log.warning("A round would select %d clients, but only %d can train, so it takes them all.", asked, able)
    if problem := untrained_channels(experiment, start.prepared.variants[WHOLE], population, population.able.tolist()):
        raise InputError(f"fleet: {problem}")
    attackers = sorted(data.attackers.members) if isinstance(data, View) and data.attackers else []
    measured = heterogeneity.measure(data, population, experiment.train.batch_size)
    return {"selectable_clients": able, "heterogeneity": measured, "attackers": attackers}
