"""Where a simulation's clients train: in this process, or on Ray's workers."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from fedplat.clients.engines.settings import Choice
from fedplat.clients.runtime import ClientRuntime
from fedplat.clients.spread import ray_links
from fedplat.clients.spread.dispatch import Dispatcher
from fedplat.clients.spread.runtime import SpreadRuntime
from fedplat.clients.spread.team import Team
from fedplat.clients.state.base import StateStore
from fedplat.core.threads import torch_threads
from fedplat.runner.backend import RunStart
from fedplat.runner.briefing import RunBriefing
from fedplat.runner.runtimes import Runtimes, engine_for, runtime_of
from fedplat.runner.variants import Variant

log = logging.getLogger("fedplat")
#: For the updates that a worker holds, unless engine.memory_mb is set.
_HELD_MB = 1000.0


@contextmanager
def runtimes_for(start: RunStart) -> Iterator[Runtimes]:
    experiment, checkpoint = start.experiment, start.checkpoint
    earlier = Choice(checkpoint.engine, checkpoint.fallback, checkpoint.tuning) if checkpoint else None
    if experiment.engine.ray is not None and len(start.past) < experiment.rounds:
        with _on_workers(start, earlier) as runtimes:
            yield runtimes
    else:
        choice = engine_for(start.prepared, earlier)
        yield Runtimes(choice, lambda variant, store: partial(runtime_of, experiment, choice, variant, store), {})


@contextmanager
def _on_workers(start: RunStart, earlier: Choice | None) -> Iterator[Runtimes]:
    experiment, settings = start.experiment, start.experiment.engine
    cohort = experiment.strategy.schedule.cohort_size(experiment.wanted)
    with ray_links.ray_cluster_for(settings, cohort) as cluster:
        with torch_threads(settings.worker_threads):
            choice = engine_for(start.prepared, earlier)

        def of(variant: Variant, store: StateStore) -> Callable[[float], ClientRuntime]:
            dispatcher, memory_bytes = Dispatcher(team, variant.name, store), (settings.memory_mb or _HELD_MB) * 1e6

            def runtime(width: float) -> ClientRuntime:
                own = vars(runtime_of(experiment, choice, variant, store, width))
                return SpreadRuntime(**own, dispatcher=dispatcher, width=width, memory_bytes=memory_bytes)

            return runtime

        with closing(Team(cluster.start, RunBriefing(start.prepared, choice, cluster.has_gpus))) as team:
            ready = team.assemble(cluster.workers)
            log.info("Ray workers that are ready: %d of %d.", ready, cluster.workers)
            yield Runtimes(choice, of, {"ray": {"workers": ready, "device": "cuda" if cluster.has_gpus else "cpu"}})
