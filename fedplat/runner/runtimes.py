"""The engine and the runtimes of simulated clients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedplat.clients.engines import select
from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.settings import Choice
from fedplat.clients.reporting import Reporter
from fedplat.clients.runtime import ClientRuntime
from fedplat.clients.state.base import StateStore
from fedplat.config.experiment import Experiment
from fedplat.runner.prepare import Prepared
from fedplat.runner.strategy import pipeline_of
from fedplat.runner.variants import Variant


@dataclass(frozen=True)
class Runtimes:
    """Where a simulation's clients train."""

    choice: Choice
    #: For a variant of the model and the clients' store, it gives a function that makes each width's runtime.
    of: Callable[[Variant, StateStore], Callable[[float], ClientRuntime]]
    #: What setup.json says of them.
    facts: dict[str, Any]


def engine_for(prepared: Prepared, earlier: Choice | None = None) -> Choice:
    """One for all variants of the model, tuned for the last."""
    experiment = prepared.experiment
    for variant in prepared.variants.values():
        choice = select.choose(experiment.engine, variant.local, variant.cost, experiment.wanted, earlier)
        if choice.engine != "batched":
            break
    return choice


def runtime_of(
    experiment: Experiment, choice: Choice, variant: Variant, store: StateStore, width: float
) -> ClientRuntime:
    own = variant.widths[width]
    engine, pipeline = (
        select.build(choice, own.local, own.cost),
        pipeline_of(experiment, own.local, True, variant.windows),
    )
    return ClientRuntime(own.local, engine, pipeline, store, reporter_of(experiment, own.local))


def reporter_of(experiment: Experiment, local: LocalTraining) -> Reporter:
    return Reporter(local, experiment.strategy.clustering.label_noise, experiment.seed)
