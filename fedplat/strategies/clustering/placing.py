"""Tiers that place each client on one of the edges that it can reach, and the two plain ways to do so."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedplat.core.network import RoundTrips
from fedplat.core.run_format import TaskRecord
from fedplat.strategies.clustering.base import ClusterContext
from fedplat.strategies.clustering.tiers import Tiers

#: A client does not move for less than this, since a real round trip differs each time that it is timed.
_SAME_S = 1e-3


class Placing(Tiers):
    """Keeps each client's last edge, and chooses among the edges that a client lists and that have not failed."""

    clusters: int = Field(2, ge=1, le=256, description="edges")
    rounds: int = Field(1, ge=1, le=10**4, description="inner rounds of an edge in one round")

    moves_clients: ClassVar[bool] = True

    @abstractmethod
    def choose(
        self, context: ClusterContext, cohort: Sequence[int], options: Sequence[RoundTrips], homes: Sequence[int | None]
    ) -> Sequence[int]:
        """An edge for each client, from its `options`. Its home is the one of those that it is at, if any."""

    def extend(self, context: ClusterContext, selected: list[int], available: NDArray[np.int64]) -> list[int]:
        """A client sits a round out if all of its edges have failed."""
        return [client for client, own in zip(selected, self._options(context, selected), strict=True) if own]

    def assign(self, context: ClusterContext, cohort: Sequence[int]) -> Sequence[int]:
        options, lasts = self._options(context, cohort), (self.cluster_of(context, client) for client in cohort)
        homes = [last if last in own else None for last, own in zip(lasts, options, strict=True)]
        return self.choose(context, cohort, options, homes)

    def finish(self, context: ClusterContext, tasks: Sequence[TaskRecord]) -> dict[str, int]:
        lasts, owners = context.state.setdefault("edges", {}), context.clusters.owners
        moved = sum(lasts.get(client, edge) != edge for client, edge in owners.items())
        lasts.update(owners)
        return {"moved": moved}

    def cluster_of(self, context: ClusterContext, client: int) -> int | None:
        connected = context.edge_of(client)
        return context.state.get("edges", {}).get(client) if connected is None else connected

    def _options(self, context: ClusterContext, clients: Sequence[int]) -> list[RoundTrips]:
        network = self.network(context)
        connected = set(network.connected(context.round))
        return [{edge: own[edge] for edge in own if edge in connected} for own in network.round_trips(clients)]


class Nearest(Placing):
    """A baseline for measured: each client goes to the edge with the shortest round trip."""

    kind: str = "nearest"

    def choose(
        self, context: ClusterContext, cohort: Sequence[int], options: Sequence[RoundTrips], homes: Sequence[int | None]
    ) -> Sequence[int]:
        return [
            home if home is not None and own[home] < min(own.values()) + _SAME_S else min(own, key=own.__getitem__)
            for own, home in zip(options, homes, strict=True)
        ]


class Even(Placing):
    """A baseline for measured: each cohort is split among the edges as evenly as the clients' reach allows."""

    kind: str = "even"

    def choose(
        self, context: ClusterContext, cohort: Sequence[int], options: Sequence[RoundTrips], homes: Sequence[int | None]
    ) -> Sequence[int]:
        members: dict[int, list[int]] = {edge: [] for own in options for edge in own}
        for row, (own, home) in enumerate(zip(options, homes, strict=True)):
            members[min(own, key=lambda edge: len(members[edge])) if home is None else home].append(row)
        while any(_pass_on(edge, members, options) for edge in sorted(members, key=lambda edge: -len(members[edge]))):
            pass
        edges = {row: edge for edge, rows in members.items() for row in rows}
        return [edges[row] for row in range(len(cohort))]


def _pass_on(start: int, members: dict[int, list[int]], options: Sequence[RoundTrips]) -> bool:
    """Pass a client on from edge to edge, by the shortest chain from `start` to an edge that has two fewer."""
    if len(members[start]) < min(map(len, members.values())) + 2:
        return False
    reached, came_from = [start], dict[int, tuple[int, int]]()
    for edge in reached:
        if len(members[edge]) <= len(members[start]) - 2:
            target = edge
            while target != start:
                source, row = came_from[target]
                members[source].remove(row)
                members[target].append(row)
                target = source
            return True
        for row in members[edge]:
            for other in options[row]:
                if other != start and other not in came_from:
                    came_from[other] = edge, row
                    reached.append(other)
    return False
