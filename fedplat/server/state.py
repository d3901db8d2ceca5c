"""A server: what stays the same from round to round, and what changes. Random streams derive from the round."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fedplat.core.network import EdgeNetwork
from fedplat.core.transport import Transport
from fedplat.core.weights import Layout, Weights, as_buffers, extras_in
from fedplat.core.work import Training
from fedplat.models.windows import Windows
from fedplat.pipeline.base import Pipeline
from fedplat.server.checkpoint import Checkpoint
from fedplat.server.in_flight import InFlight
from fedplat.server.strategy import Strategy
from fedplat.strategies.clustering.base import Clusters


class Shape(NamedTuple):
    """What a server needs for the model at one width."""

    pipeline: Pipeline
    layout: Layout
    up_bytes: int
    flops_share: float = 1.0


@dataclass(frozen=True)
class Server:
    strategy: Strategy
    pipeline: Pipeline
    transport: Transport
    layout: Layout
    train: Training
    seed: int
    clients: int
    clients_per_round: int
    #: About how long an upload is.
    up_bytes: int
    #: On an edge: the clients that the root chose for it, and which of the round's inner rounds this is.
    assigned: Sequence[int] | None = None
    inner: int = 0
    #: The narrow models by their widths, from the widest down, and where they lie in the whole one.
    narrower: Mapping[float, Shape] = field(default_factory=dict)
    windows: Windows | None = None
    #: With fewer scores from clients than this, a round has none.
    least_scores: int = 1
    #: On a root: its edges, if they are processes or the fleet lists them.
    network: EdgeNetwork | None = None

    def at_width(self, width: float) -> Shape:
        return self.narrower[width] if width < 1 else Shape(self.pipeline, self.layout, self.up_bytes)


@dataclass
class ServerState:
    weights: Weights
    #: The rounds that are done.
    round: int = 0
    #: The `context.state` of each part and stage. One that works for a cluster has the cluster's number in its name.
    parts: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    clusters: Clusters = field(default_factory=Clusters)
    in_flight: InFlight = field(default_factory=InFlight)

    def by_model(self, clients: Sequence[int]) -> list[tuple[Weights, list[int]]]:
        """The clients, in groups with the model that each group would be sent."""
        models, groups = self.clusters.models, dict[int | None, list[int]]()
        for client in clients:
            groups.setdefault(self.clusters.owners.get(client) if models else None, []).append(client)
        return [(self.weights if cluster is None else models[cluster], members) for cluster, members in groups.items()]

    def saved_clusters(self) -> dict[str, Any]:
        return {"owners": self.clusters.owners, "models": {n: vars(m) for n, m in self.clusters.models.items()}}

    def restore(self, checkpoint: Checkpoint) -> None:
        """All but the model, whose tensors go through its module."""
        saved = checkpoint.clusters
        self.round, self.parts = checkpoint.round, defaultdict(dict, checkpoint.parts)
        self.clusters = Clusters(saved.get("owners", {}), {n: Weights(**m) for n, m in saved.get("models", {}).items()})
        self.in_flight = InFlight.restored(checkpoint.in_flight)
        self.weights.buffers.update(as_buffers(extras_in(checkpoint.model)))


def state_name(part: str, cluster: int | None) -> str:
    return part if cluster is None else f"{part}-{cluster}"
