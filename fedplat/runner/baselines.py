"""Training with no federation, to compare with: on everyone's samples together, or on each client's alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedplat.clients.engines import select
from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.settings import Choice
from fedplat.clients.reporting import Reporter
from fedplat.clients.runtime import ClientRuntime
from fedplat.clients.state.spilling import SpillingStore
from fedplat.core.context import Context
from fedplat.core.errors import InputError
from fedplat.core.run_format import Mode, RoundRecord, TaskRecord
from fedplat.data.views import Merged, View
from fedplat.pipeline.base import Pipeline
from fedplat.runner.backend import Connected, RunStart
from fedplat.runner.simulated import simulated_transport
from fedplat.runner.strategy import server_of
from fedplat.runner.variants import Variant
from fedplat.server.record_filters import RecordFilter, Records
from fedplat.server.state import Server, ServerState
from fedplat.simulation.fleet import Fleet
from fedplat.simulation.population import SimulatedPopulation
from fedplat.simulation.transport import SimulatedClients
from fedplat.strategies.clustering.similar import Similar
from fedplat.strategies.selectors import Selector

_MOST_MODEL_BYTES = 4e9
_UNLINKED = {"down_mbps": 1e30, "up_mbps": 1e30, "latency_ms": 0.0, "dropout": 0.0, "memory_mb": None}


class _FirstClient(Selector):
    """It holds the pooled samples. Every client still scores the model on its own."""

    def select(self, context: Context, available: NDArray[np.int64], count: int) -> Sequence[int]:
        return [0]


class _NothingSent(RecordFilter):
    def round(self, record: RoundRecord, tasks: list[TaskRecord]) -> Records:
        return replace(record, up_bytes=0, down_bytes=0), [replace(task, up_bytes=0, down_bytes=0) for task in tasks]


class Baseline:
    """Its clock is compute alone, on the fleet's devices with no links, dropouts or absences."""

    mode = Mode.SIMULATION

    @contextmanager
    def open(self, start: RunStart) -> Iterator[Connected]:
        experiment, local, cost = start.experiment, start.prepared.local, start.prepared.cost
        sizes, reporter = local.data.sizes.copy(), Reporter(local, None, experiment.seed)
        parts: dict[str, object]
        if experiment.baseline == "pooled":
            data = local.data
            view = data if isinstance(data, View) else View(data, sizes.copy(), experiment.labels, local.seed)
            local, sizes[0] = replace(local, data=Merged(**vars(view))), sizes.sum()
            parts, wanted = {"selector": _FirstClient()}, 1
        elif (needed := 2 * len(sizes) * cost.stored_bytes) > _MOST_MODEL_BYTES:
            raise InputError(
                f"baseline: a model for each of {len(sizes):,} clients needs {needed / 1e9:.0f} GB, and the most is 4."
            )
        else:
            alone = Similar(warmup=0, drift_factor=None, known=[[client] for client in range(len(sizes))])
            parts, wanted = {"clustering": alone}, len(sizes)
        fleet = Fleet(devices=[device.model_copy(update=_UNLINKED) for device in experiment.fleet.devices])
        population = SimulatedPopulation(fleet, sizes, cost, experiment.train.moments, experiment.seed)
        # One client gains nothing from batching.
        choice = Choice("sequential")

        def clients_of(variant: Variant, store: SpillingStore) -> SimulatedClients:
            runtime = ClientRuntime(local, select.build(choice, local, cost), Pipeline(), store, reporter)
            return SimulatedClients(population, runtime, lambda task: 0)

        def server(local: LocalTraining, state: ServerState) -> Server:
            plain = server_of(experiment, local, transport)
            return replace(plain, strategy=plain.strategy.model_copy(update=parts), clients_per_round=wanted)

        transport = simulated_transport(start, fleet, clients_of)
        yield Connected(server, choice, {"selectable_clients": len(population.able)}, [_NothingSent()])
