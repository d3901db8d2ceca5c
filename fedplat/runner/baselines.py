"""Training with no federation, to compare with: on everyone's samples together, or on each client's alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedplat.clients.engines import select
from fedplat.clients.engines.settings import Choice
from fedplat.clients.reporting import Reporter
from fedplat.core.errors import InputError
from fedplat.core.run_format import Mode
from fedplat.data.views import Merged, View
from fedplat.runner.simulated import Opening, Stage
from fedplat.server import record_filters
from fedplat.server.strategy import Strategy
from fedplat.simulation.population import SimulatedPopulation
from fedplat.simulation.transport import SimulatedTransport
from fedplat.strategies.clustering.base import Similar

_MOST_MODEL_BYTES = 4e9


class _OneTrains(SimulatedTransport):
    """Every client scores the model, and the first trains it."""

    def available(self) -> NDArray[np.int64]:
        return np.zeros(1, np.int64)


class Baseline:
    """Its clock is compute alone, on the fleet's devices with no links, dropouts or absences."""

    mode = Mode.SIMULATION

    @contextmanager
    def open(self, opening: Opening) -> Iterator[Stage]:
        experiment, local, cost = opening.experiment, opening.prepared.local, opening.prepared.cost
        sizes, is_pooled, strategy = local.data.sizes.copy(), experiment.baseline == "pooled", Strategy(preset=None)
        reporter = Reporter(local, 0.0, experiment.seed)
        if is_pooled:
            view = (
                local.data
                if isinstance(local.data, View)
                else View(local.data, sizes.copy(), experiment.labels, local.seed)
            )
            local, sizes[0] = replace(local, data=Merged(**vars(view))), sizes.sum()
        elif (needed := 2 * len(sizes) * cost.stored_bytes) > _MOST_MODEL_BYTES:
            raise InputError(
                f"baseline: a model for each of {len(sizes):,} clients needs {needed / 1e9:.0f} GB, and the most is 4."
            )
        else:
            alone = Similar(warmup=0, drift_factor=None, known=[[client] for client in range(len(sizes))])
            strategy = strategy.model_copy(update={"clustering": alone})
        unlinked = {"down_mbps": 1e30, "up_mbps": 1e30, "latency_ms": 0.0, "dropout": 0.0, "memory_mb": None}
        fleet = type(experiment.fleet)(
            devices=[device.model_copy(update=unlinked) for device in experiment.fleet.devices]
        )
        population = SimulatedPopulation(fleet, sizes, cost, experiment.train.moments, experiment.seed)
        # One client gains nothing from batching.
        choice = Choice("sequential")
        kind = _OneTrains if is_pooled else SimulatedTransport
        transport = kind(population, select.build(choice, local, cost), 0, fleet, opening.clock_s, reporter)
        facts = {"selectable_clients": len(population.able)}
        yield Stage(
            transport,
            lambda low_rank: transport,
            choice,
            experiment.output,
            facts,
            strategy=strategy,
            wanted=1 if is_pooled else len(sizes),
            redactions=[record_filters.unsent],
        )
