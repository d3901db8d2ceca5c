"""Clusterings whose clusters train the one global model, each on an edge. `server.edges` runs the edges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from fedplat.core.errors import RunError
from fedplat.core.network import EdgeNetwork, EqualEdges
from fedplat.strategies.clustering.base import ClusterContext, Clustering, Group, shares_of


class Tiers(Clustering):
    """Each cluster trains from the global model on its own, and the root averages the clusters' models by samples."""

    clusters: int = Field(4, ge=1, le=10**6, description="clusters; a smaller cohort has one for each client")
    rounds: int = Field(3, ge=1, le=10**4, description="inner rounds of a cluster in one round")
    in_sequence: bool = Field(False, description="members train one after another, each from the last one's model")

    needs_training: ClassVar[bool] = False
    has_own_models: ClassVar[bool] = False
    has_edges: ClassVar[bool] = True

    @property
    def needs_single_updates(self) -> bool:  # type: ignore[override]
        return self.in_sequence or self.label_noise is not None

    def groups(self, context: ClusterContext, cohort: Sequence[int]) -> list[Group]:
        members = dict(sorted(self.members(context, cohort).items()))
        if context.network is not None and cohort:
            members = self._arrived(context.network, context.round, members)
        context.clusters.owners = {client: edge for edge, clients in members.items() for client in clients}
        shares = shares_of(members, context.clients_per_round)
        edges = {edge: Group(clients, shares[edge]) for edge, clients in members.items()}
        return [Group(cohort, len(edges), edges=edges)]

    def network(self, context: ClusterContext) -> EdgeNetwork:
        return context.network or EqualEdges(self.clusters)

    def _arrived(self, network: EdgeNetwork, round: int, members: dict[int, list[int]]) -> dict[int, list[int]]:
        """Send the clients to their edges. Gives each edge's members as they then are."""
        wanted = {client: edge for edge, clients in members.items() for client in clients}
        for (client, edge), listed in zip(wanted.items(), network.round_trips(list(wanted)), strict=True):
            if edge not in listed:
                raise RunError(
                    f"strategy.clustering put client {client} on edge {edge}, and its edges are {sorted(listed)}."
                )
        arrived: dict[int, list[int]] = {}
        for client, edge in network.place(round, wanted).items():
            arrived.setdefault(edge, []).append(client)
        return dict(sorted(arrived.items()))

    def cluster_of(self, context: ClusterContext, client: int) -> int | None:
        return next(iter(self.members(context, [client]))) if self.is_fixed_tree else None

    def edge_of(self, client: int, clients: int) -> int:
        """In a fixed tree that no real connections decide, the clients are divided evenly, in order."""
        return client * min(self.clusters, clients) // clients


class Random(Tiers):
    """The control for balanced: each round's cohort is split at random."""

    kind: str = "random"

    def assign(self, context: ClusterContext, cohort: Sequence[int]) -> Sequence[int]:
        owners: list[int] = (context.rng("clusters").permutation(len(cohort)) % self.clusters).tolist()
        return owners


class Edges(Tiers):
    """A fixed tree: the clients, in order of their numbers, are divided evenly among the edges."""

    kind: str = "edges"
    clusters: int = Field(2, ge=1, le=10**6, description="edges")
    is_fixed_tree: ClassVar[bool] = True

    def assign(self, context: ClusterContext, cohort: Sequence[int]) -> Sequence[int]:
        connected = ((client, context.edge_of(client)) for client in cohort)
        return [self.edge_of(client, context.clients) if edge is None else edge for client, edge in connected]
