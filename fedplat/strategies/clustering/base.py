"""What a clustering is. It divides each cohort into groups, and each group's updates are combined on their own."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedplat.core.context import Context
from fedplat.core.errors import RunError
from fedplat.core.network import EdgeNetwork
from fedplat.core.run_format import TaskRecord
from fedplat.core.traits import StrategyPart
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights


@dataclass
class Clusters:
    """What the server keeps about clusters, whatever the clustering."""

    #: Each client's latest cluster.
    owners: dict[int, int] = field(default_factory=dict)
    #: Each cluster's model; none if they all train the global one.
    models: dict[int, Weights] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ClusterContext(Context):
    """A `Context`, with what only a clustering is told."""

    clusters: Clusters
    #: The global model. Where clusters have their own, it is the largest cluster's.
    model: Weights
    #: How many clients there are, and how many updates a round wants.
    clients: int
    clients_per_round: int
    _reported: Callable[[Sequence[int], int], list[list[float]]] | None
    #: The edge process that a real client is connected to, if any.
    edge_of: Callable[[int], int | None]
    #: The edges, if they are processes or the fleet lists them. `Tiers.network` stands in for it otherwise.
    network: EdgeNetwork | None = None

    def label_counts(self, clients: Sequence[int], latest: bool = False) -> list[list[float]]:
        """What each client reported on joining, or with `latest`, in its reply of this round."""
        if self._reported is None:
            raise RunError("strategy.clustering asks for label counts, but has no label_noise, so none are reported.")
        return self._reported(clients, self.round if latest else 0)


@dataclass(frozen=True)
class Group:
    """Clients that are sent one model together, and whose updates become one delta."""

    clients: Sequence[int]
    #: How many of their replies are waited for.
    wanted: int
    #: The cluster whose own model they train; None for the global model.
    cluster: int | None = None
    #: Another model to send them, if their updates are only to be looked at.
    start: Weights | None = None
    #: Whether their updates are sent whole and all waited for, whatever the codec and the schedule.
    is_lossless: bool = False
    #: If they train behind edges: each edge's share of them. The server then gets one update from each edge.
    edges: Mapping[int, Group] | None = None


class Clustering(StrategyPart):
    """Gives each cluster of clients a model of its own. Define `assign`.

    A cluster's model begins as a copy of the global one, when a client is first assigned to it.
    """

    needs_cohort: ClassVar[bool] = True
    needs_training: ClassVar[bool] = True
    needs_single_updates: ClassVar[bool] = True
    needs_whole_model: ClassVar[bool] = True
    weighs_clients: ClassVar[bool] = True
    #: Whether each cluster has a model of its own.
    has_own_models: ClassVar[bool] = True
    #: Whether each cluster trains on an edge.
    has_edges: ClassVar[bool] = False
    #: Whether a client's edge is always the same, as it is when real clients connect to edge processes.
    is_fixed_tree: ClassVar[bool] = False
    #: Whether it puts each client on an edge that the client lists. Real clients are then told to move.
    moves_clients: ClassVar[bool] = False

    @property
    def suits_real_edges(self) -> bool:
        return self.is_fixed_tree or self.moves_clients

    @property
    def label_noise(self) -> float | None:
        """The scale of the noise on the label counts that clients report; None if they report none."""
        return None

    @property
    def named_clients(self) -> dict[str, list[int]]:
        """The clients that each of its settings names, which must exist."""
        return {}

    @abstractmethod
    def assign(self, context: ClusterContext, cohort: Sequence[int]) -> Sequence[int] | Mapping[int, int]:
        """The cluster of each client of `cohort`, as a number from 0: in its order, or as a dict by client."""

    def observe_updates(self, context: ClusterContext, group: Group, updates: Updates) -> Sequence[bool] | None:
        """Learn from a chunk of a group's updates. To leave some of them out, say for each whether it is used."""
        return None

    def extend(self, context: ClusterContext, selected: list[int], available: NDArray[np.int64]) -> list[int]:
        """The cohort, given the selector's choice."""
        return selected

    def groups(self, context: ClusterContext, cohort: Sequence[int]) -> list[Group]:
        members, clusters = self.members(context, cohort), context.clusters
        for cluster, clients in members.items():
            clusters.models.setdefault(cluster, context.model)
            clusters.owners.update(dict.fromkeys(clients, cluster))
        shares = shares_of(members, context.clients_per_round)
        return [Group(clients, shares[cluster], cluster) for cluster, clients in members.items()]

    def finish(self, context: ClusterContext, tasks: Sequence[TaskRecord]) -> dict[str, int]:
        """Learn from the round's tasks. It may give `drifted` and `moved`, for the round's record."""
        return {}

    def cluster_of(self, context: ClusterContext, client: int) -> int | None:
        """The cluster that a client belongs to for longer than a round, if any."""
        return context.clusters.owners.get(client)

    def findings(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """What clusters.json has beside the clusters, given the clustering's `context.state`."""
        return {"drift": [], "dendrogram": None}

    def members(self, context: ClusterContext, cohort: Sequence[int]) -> dict[int, list[int]]:
        """What `assign` gives, checked, and by cluster."""
        assigned = self.assign(context, cohort) if cohort else []
        if not isinstance(assigned, Iterable):
            raise RunError(
                f"strategy.clustering returned {assigned!r:.40} from assign, and not a cluster for each client."
            )
        owners = [assigned.get(client) for client in cohort] if isinstance(assigned, Mapping) else list(assigned)
        if len(owners) != len(cohort):
            raise RunError(f"strategy.clustering assigned {len(owners)} clusters to {len(cohort)} clients.")
        members: dict[int, list[int]] = {}
        for client, owner in zip(cohort, owners, strict=True):
            if not isinstance(owner, int | np.integer) or not 0 <= owner < 10**9:
                raise RunError(f"strategy.clustering put client {client} in {owner!r}. A cluster is an int from 0.")
            members.setdefault(int(owner), []).append(client)
        return members


def shares_of(members: Mapping[int, Sequence[int]], wanted: int) -> dict[int, int]:
    """How many replies each cluster waits for. If the schedule selects extra clients, that goes by their sizes."""
    shares = np.array([len(clients) for clients in members.values()], int)
    if wanted < shares.sum():
        shares, rests = np.divmod(shares * wanted, shares.sum())
        shares[np.argsort(-rests, kind="stable")[: wanted - shares.sum()]] += 1
    return dict(zip(members, shares.clip(min=1).tolist(), strict=True))


class NoClustering(Clustering):
    """Every client talks to the one server, and there is one model."""

    kind: str = "none"
    needs_cohort: ClassVar[bool] = False
    needs_training: ClassVar[bool] = False
    needs_single_updates: ClassVar[bool] = False
    needs_whole_model: ClassVar[bool] = False
    weighs_clients: ClassVar[bool] = False
    has_own_models: ClassVar[bool] = False
    dp_safe: ClassVar[bool] = True

    def assign(self, context: ClusterContext, cohort: Sequence[int]) -> Sequence[int]:
        return [0] * len(cohort)

    def groups(self, context: ClusterContext, cohort: Sequence[int]) -> list[Group]:
        return [Group(cohort, context.clients_per_round)]
