"""A model for each cluster of similar clients: the census that finds them, late joiners, and drift.

The model that the census started from is kept as the anchor. A client with no cluster trains once from that, and joins
the cluster whose updates were nearest. So does, in the next round, a client whose loss has jumped.
"""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedplat.core.messages import ANCHOR, Plan
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.server.lanes import Lane, Lanes
from fedplat.server.organisers import Organiser
from fedplat.server.state import ServerState
from fedplat.strategies.clustering import similar
from fedplat.strategies.clustering.base import Similar

#: Losses near zero vary by large factors, which means nothing.
_LOSS_MARGIN = 0.1


def models_of(own: Mapping[str, Any]) -> list[Weights]:
    """Each cluster's model, from a clustering's state; none if there is one model."""
    return [Weights(**model) for model in own.get("models", ())]


def clusters_of(own: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each cluster's number and members."""
    clusters: list[dict[str, Any]] = [
        {"cluster": number, "members": []} for number in range(len(own.get("models", ())))
    ]
    for client, owner in sorted(own.get("owners", {}).items()):
        clusters[owner]["members"].append(client)
    return clusters or [dict(cluster) for cluster in own.get("clusters", ())]


class SimilarOrganiser(Organiser):
    def __init__(self, lanes: Lanes, state: ServerState, settings: Similar) -> None:
        super().__init__(lanes, state)
        self._settings, self._sketches, self._suspects = settings, dict[int, NDArray[np.float64]](), list[int]()
        self._losses: dict[int, float] = {}
        self._is_census = "models" not in self._own and lanes.round > settings.warmup
        if self._is_census and settings.known:
            owners = {client: number for number, members in enumerate(settings.known) for client in members}
            self._split(dict.fromkeys(range(self._server.clients), 0) | owners, len(settings.known))
            self._is_census = False

    def _split(self, owners: dict[int, int], count: int) -> None:
        self._own.update(owners=owners, models=[vars(self._state.weights)] * count, usual={}, losses={}, suspects={})

    def cohort(self, selected: list[int], available: NDArray[np.int64]) -> list[int]:
        if self._is_census:
            others = self._lanes.context("clustering").rng("census").permutation(np.setdiff1d(available, selected))
            return [*selected, *others[: max(self._settings.census - len(selected), 0)].tolist()]
        suspects = np.intersect1d(list(self._own.get("suspects", ())), np.setdiff1d(available, selected))
        return [*selected, *map(int, suspects)]

    def divide(self, plans: dict[int, Plan]) -> list[Lane]:
        own = self._own
        if self._is_census:
            return [Lane(self._state.weights, plans, len(plans), model=ANCHOR, screen=partial(self._sketch, True))]
        if "models" not in own:
            return super().divide(plans)
        groups: dict[int | None, dict[int, Plan]] = {}
        for client, plan in plans.items():
            groups.setdefault(None if client in own["suspects"] else own["owners"].get(client), {})[client] = plan
        models, lanes = models_of(own), []
        for cluster, members in groups.items():
            if cluster is None:
                anchor = Weights(**own["anchor"])
                lanes.append(Lane(anchor, members, len(members), model=ANCHOR, screen=partial(self._sketch, False)))
            else:
                watch = partial(self._watch, cluster)
                lanes.append(
                    Lane(
                        models[cluster],
                        members,
                        len(members),
                        cluster,
                        model=ANCHOR + 1 + cluster,
                        screen=watch,
                    )
                )
        self._waiting_for_enough([lane for lane in lanes if lane.cluster is not None])
        return lanes

    def _sketch(self, is_used: bool, chunk: Updates) -> list[bool]:
        rows = similar.sketches(chunk.deltas().cpu().numpy(), self._server.seed)
        self._sketches.update(zip((work.client for work in chunk.work), rows, strict=True))
        return [is_used] * len(rows)

    def _watch(self, cluster: int, chunk: Updates) -> list[bool]:
        """Leave out a client whose loss is far above its cluster's median, and above any that was a false alarm."""
        own, factor, keep = self._own, self._settings.drift_factor, []
        for work, loss in zip(chunk.work, chunk.losses.tolist(), strict=True):
            expected = max(own["usual"].get(cluster, np.inf), own["losses"].get(work.client, 0.0))
            keep.append(factor is None or "anchor" not in own or loss <= factor * expected + _LOSS_MARGIN)
            self._losses[work.client] = loss
            if not keep[-1]:
                own["losses"][work.client] = loss
                self._suspects.append(work.client)
        return keep

    def commit(self, lanes: Sequence[Lane]) -> dict[str, Any]:
        own, before = self._own, self._state.weights
        if "models" not in own:
            super().commit(lanes)
            if not self._sketches:
                return {}
            clients = sorted(self._sketches)
            found = similar.cluster(np.stack([self._sketches[client] for client in clients]), self._settings)
            self._split(dict(zip(clients, found.owners.tolist(), strict=True)), len(found.centres))
            own.update(anchor=vars(before), centres=found.centres, dendrogram=found.dendrogram)
            return {"clusters": len(found.centres)}
        for lane in lanes:
            if lane.cluster is not None and lane.delta is not None:
                own["models"][lane.cluster] = vars(self._stepped(lane.weights, lane.delta, lane.buffers, lane.cluster))
                own["usual"][lane.cluster] = statistics.median(self._losses[client] for client in lane.used)
        moved = sum(self._assign(client, row) for client, row in sorted(self._sketches.items()))
        for client in sorted(self._suspects):
            own["suspects"][client] = len(own.setdefault("drift", []))
            own["drift"].append({"round": self._lanes.round, "client": client, "from": own["owners"][client]})
        sizes = Counter(own["owners"].values())
        self._state.weights = models_of(own)[min(sizes, key=lambda cluster: (-sizes[cluster], cluster))]
        return {"clusters": len(sizes), "drifted": len(self._suspects), "moved": moved}

    def _assign(self, client: int, sketch: NDArray[np.float64]) -> bool:
        """Whether the client has left another cluster for its nearest."""
        own, cluster = self._own, similar.nearest(sketch, self._own["centres"])
        if (entry := own["suspects"].pop(client, None)) is not None:
            own["drift"][entry]["to"] = cluster
        has_moved: bool = own["owners"].get(client, cluster) != cluster
        own["owners"][client] = cluster
        if has_moved:
            own["losses"].pop(client, None)
        return has_moved
