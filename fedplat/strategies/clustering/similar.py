"""A model for each cluster of similar clients, after FL+HC (Briggs, Fan and Andras, 2020).

In one round, the census, many clients train from the same model, and their updates are clustered. That model is kept
as the anchor. A client with no cluster trains once from the anchor, and joins the cluster whose updates were nearest.
So does, in the next round, a suspect: a client whose loss has jumped. Those updates add to the evidence, and the
clusters are formed again whenever there is a good deal more of it.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from fedplat.core.run_format import Outcome, TaskRecord
from fedplat.core.settings import bad_key
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.strategies.clustering import evidence
from fedplat.strategies.clustering.base import ClusterContext, Clustering, Group
from fedplat.strategies.clustering.succession import succeed

#: Losses near zero vary by large factors, which means nothing.
_LOSS_MARGIN = 0.1
#: The clusters are formed again once this many times as many clients have given evidence.
_GROWTH = 1.25


class Similar(Clustering):
    """After FL+HC: after some joint rounds, clients with similar updates get a model of their own."""

    kind: str = "similar"
    warmup: int = Field(5, ge=0, description="joint rounds before the one whose updates are clustered")
    census: int = Field(5000, ge=1, le=20_000, description="most clients that train in that round")
    compare: Literal["labels", "updates"] = Field(
        "labels", description="what each label means to a client, where the model shows that; or whole updates"
    )
    gather: int = Field(
        5000, ge=0, le=20_000, description="cluster again as later clients add evidence, up to this many clients"
    )
    clusters: int | None = Field(None, ge=1, le=1000, description="none: as many as the updates show")
    max_clusters: int = Field(12, ge=1, le=1000, description="the most that are found that way")
    min_gap: float = Field(1.5, ge=1, description="how clearly clusters must differ, as a ratio; higher makes fewer")
    drift_factor: float | None = Field(1.5, gt=1, description="a client whose loss rises this much is assigned anew")
    known: list[Annotated[list[int], Field(min_length=1)]] | None = Field(
        None, min_length=1, description="each cluster's clients, if you know them; any others join the first"
    )

    @field_validator("known")
    @classmethod
    def _once_each(cls, known: list[list[int]] | None) -> list[list[int]] | None:
        clients = [client for members in known or () for client in members]
        if len(set(clients)) < len(clients):
            raise bad_key("", "it names a client twice.")
        return known

    @property
    def named_clients(self) -> dict[str, list[int]]:
        return {"known": [client for members in self.known or () for client in members]}

    def extend(self, context: ClusterContext, selected: list[int], available: NDArray[np.int64]) -> list[int]:
        if self.known and self._is_census(context):
            owners = {client: number for number, members in enumerate(self.known) for client in members}
            _split(context, dict.fromkeys(range(context.clients), 0) | owners)
        others = np.setdiff1d(available, selected)
        if self._is_census(context):
            shuffled = context.rng("census").permutation(others)
            return [*selected, *shuffled[: max(self.census - len(selected), 0)].tolist()]
        return [*selected, *map(int, np.intersect1d(list(context.state.get("suspects", ())), others))]

    def assign(self, context: ClusterContext, cohort: Sequence[int]) -> Sequence[int]:
        return [context.clusters.owners[client] for client in cohort]

    def groups(self, context: ClusterContext, cohort: Sequence[int]) -> list[Group]:
        state = context.state
        if self._is_census(context):
            state["anchor"] = vars(context.model)
            return [Group(cohort, len(cohort), is_lossless=True)]
        if not context.clusters.models:
            return [Group(cohort, context.clients_per_round)]
        is_placed = {client: client in context.clusters.owners and client not in state["suspects"] for client in cohort}
        groups = super().groups(context, [client for client in cohort if is_placed[client]])
        if unplaced := [client for client in cohort if not is_placed[client]]:
            groups.append(Group(unplaced, len(unplaced), start=Weights(**state["anchor"]), is_lossless=True))
        places = {client: place for place, client in enumerate(cohort)}
        return sorted(groups, key=lambda group: places[group.clients[0]])

    def observe_updates(self, context: ClusterContext, group: Group, updates: Updates) -> Sequence[bool] | None:
        clients = [work.client for work in updates.work]
        if group.is_lossless:
            deltas = updates.deltas().cpu().numpy()
            if group.start is None and self.compare == "labels":
                evidence.look_for_layer(context, deltas)
            rows = evidence.read(context, deltas)
            context.state.setdefault("sketches", {}).update(zip(clients, rows, strict=True))
            return [group.start is None] * len(clients)
        if group.cluster is None or self.drift_factor is None or "anchor" not in context.state:
            return None
        # Leave out a client whose loss is far above its cluster's median, and above any that was a false alarm.
        state, keep = context.state, []
        for client, loss in zip(clients, updates.losses.tolist(), strict=True):
            expected = max(state["usual"].get(group.cluster, np.inf), state["losses"].get(client, 0.0))
            keep.append(loss <= self.drift_factor * expected + _LOSS_MARGIN)
            if not keep[-1]:
                state["losses"][client] = loss
                state.setdefault("jumped", []).append(client)
        return keep

    def finish(self, context: ClusterContext, tasks: Sequence[TaskRecord]) -> dict[str, int]:
        state = context.state
        sketches, jumped = dict(sorted(state.pop("sketches", {}).items())), sorted(state.pop("jumped", ()))
        if not context.clusters.models:
            if sketches:
                _split(context, self._cluster(context, sketches))
            return {}
        losses: dict[int, list[float]] = {}
        for task in tasks:
            if task.outcome is Outcome.AGGREGATED and task.cluster is not None and task.loss is not None:
                losses.setdefault(task.cluster, []).append(task.loss)
        state["usual"].update({cluster: statistics.median(own) for cluster, own in losses.items()})
        before = dict(context.clusters.owners) if sketches else {}
        self._place(context, sketches)
        moved = [client for client, cluster in before.items() if context.clusters.owners[client] != cluster]
        for client in moved:
            state["losses"].pop(client, None)
        for client in jumped:
            state["suspects"][client] = len(state.setdefault("drift", []))
            state["drift"].append({"round": context.round, "client": client, "from": context.clusters.owners[client]})
        return {"drifted": len(jumped), "moved": len(moved)}

    def findings(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {"drift": state.get("drift", []), "dendrogram": state.get("dendrogram")}

    def _is_census(self, context: ClusterContext) -> bool:
        return not context.clusters.models and context.round > self.warmup

    def _cluster(self, context: ClusterContext, known: dict[int, evidence.Evidence]) -> dict[int, int]:
        """The evidence is kept only if enough can be added to it for another time."""
        state, due = context.state, math.ceil(_GROWTH * len(known))
        state.pop("gathered", None)
        if due <= min(self.gather, context.clients):
            state.update(gathered=known, due=due)
        return evidence.cluster(context, known, self.clusters, self.max_clusters, self.min_gap)

    def _place(self, context: ClusterContext, sketches: Mapping[int, evidence.Evidence]) -> None:
        """Put clients in their nearest clusters, and then form the clusters again if that is due."""
        state, owners = context.state, context.clusters.owners
        for client, sketch in sketches.items():
            nearest = evidence.nearest(context, sketch)
            owners[client] = state["numbers"][nearest] if "numbers" in state else nearest
        if "gathered" in state:
            state["gathered"].update(sketches)
            if len(state["gathered"]) >= state["due"]:
                found = self._cluster(context, dict(sorted(state["gathered"].items())))
                state["numbers"] = succeed(context.clusters, found)
        for client in sketches:
            if (entry := state["suspects"].pop(client, None)) is not None:
                state["drift"][entry]["to"] = owners[client]


def _split(context: ClusterContext, owners: dict[int, int]) -> None:
    """Each cluster goes on from the global model."""
    context.clusters.owners = owners
    context.clusters.models = dict.fromkeys(sorted(set(owners.values())), context.model)
    context.state.update(usual={}, losses={}, suspects={})
