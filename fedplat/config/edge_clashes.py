"""The refusals of a fleet's edges that do not go with the rest of an experiment."""

from __future__ import annotations

from collections.abc import Iterator

from fedplat.config.experiment import Experiment
from fedplat.core.errors import InputError
from fedplat.strategies.clustering.tiers import Tiers


def check_emulated(experiment: Experiment) -> None:
    if experiment.fleet.edges and experiment.strategy.clustering.has_edges:
        raise InputError(
            "fleet.edges: an emulating client cannot follow an edge's capacity or its failures. "
            "Use `fedplat simulate`, or emulate a fleet that lists no edges."
        )


def with_fleets_edges(experiment: Experiment) -> Iterator[tuple[str, str]]:
    tiers, count, links = (
        experiment.strategy_at_work.clustering,
        len(experiment.fleet.edges),
        experiment.fleet.edge_links,
    )
    if not count and links != type(links)():
        yield "fleet.edge_links", "it describes the links to fleet.edges, and there are none. List some."
    if not (count and isinstance(tiers, Tiers)):
        return
    if tiers.clusters != count:
        yield (
            "strategy.clustering.clusters",
            f"found {tiers.clusters}, but fleet.edges lists {count}. Set it to {count}.",
        )
    if (links.reach or count) < count and not tiers.moves_clients:
        yield (
            "fleet.edge_links.reach",
            f"the clustering {tiers.kind!r} could put a client on an edge that it cannot reach. Use measured, even or "
            "nearest, or let every client reach every edge.",
        )
