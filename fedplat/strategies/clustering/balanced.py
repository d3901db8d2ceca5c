"""Splits a cohort into clusters whose pooled labels resemble the cohort's.

CCFed (Lee, Yu, Yoon and Oh, ScaDL 2023) poses this as a set partition. The objective and the method are ours: with H_c
a cluster's counts and H the cohort's, minimise the sum of |H_c - H / K|^2, greedily and then by swaps.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedplat.core.run_format import TaskRecord
from fedplat.core.settings import SentToClients
from fedplat.strategies.clustering.base import ClusterContext
from fedplat.strategies.clustering.tiers import Tiers

Counts = NDArray[np.float64]
Owners = NDArray[np.int64]
_MOST_SWEEPS = 10
#: A client has drifted once this share of the samples that it reports has changed class.
_DRIFT_SHARE = 0.1


class Balanced(Tiers):
    """After CCFed: each round's cohort is split so that every cluster's labels resemble the cohort's."""

    kind: str = "balanced"
    noise: SentToClients[float] = Field(
        0.0, ge=0, le=1e9, description="scale of the Laplace noise that clients add to each label count"
    )

    @property
    def label_noise(self) -> float:
        return self.noise

    def assign(self, context: ClusterContext, cohort: Sequence[int]) -> Sequence[int]:
        owners: list[int] = balance(np.array(_known_counts(context, cohort)), min(self.clusters, len(cohort))).tolist()
        return owners

    def finish(self, context: ClusterContext, tasks: Sequence[TaskRecord]) -> dict[str, int]:
        """Clients report their counts with each reply. Later cohorts are balanced by the new ones."""
        clients, drifted = sorted({task.client for task in tasks if task.compute_s is not None}), 0
        reports = context.label_counts(clients, latest=True)
        for client, known, reported in zip(clients, _known_counts(context, clients), reports, strict=True):
            if np.abs(np.subtract(reported, known)).sum() / 2 > _DRIFT_SHARE * sum(known):
                context.state.setdefault("counts", {})[client] = reported
                context.state.setdefault("drift", []).append({"round": context.round, "client": client})
                drifted += 1
        return {"drifted": drifted}

    def findings(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {"drift": state.get("drift", []), "dendrogram": None}


def _known_counts(context: ClusterContext, clients: Sequence[int]) -> list[list[float]]:
    changed, joined = context.state.get("counts", {}), context.label_counts(clients)
    return [changed.get(client, counts) for client, counts in zip(clients, joined, strict=True)]


def pooled(counts: Counts, owners: Owners, clusters: int) -> Counts:
    totals = np.zeros((clusters, counts.shape[1]))
    np.add.at(totals, owners, counts)
    return totals


def greedy(counts: Counts, clusters: int) -> Owners:
    """The largest first, each client joins the cluster with room that it overlaps least. Sizes differ by at most 1."""
    owners, totals = np.zeros(len(counts), np.int64), np.zeros((clusters, counts.shape[1]))
    sizes, (least, spare) = np.zeros(clusters, np.int64), divmod(len(counts), clusters)
    for client in np.argsort(-np.square(counts).sum(1), kind="stable"):
        has_room = sizes < least + (np.count_nonzero(sizes > least) < spare)
        owners[client] = cluster = np.where(has_room, (totals * counts[client]).sum(1), np.inf).argmin()
        totals[cluster] += counts[client]
        sizes[cluster] += 1
    return owners


def swapped(counts: Counts, owners: Owners, clusters: int) -> Owners:
    """Each client in turn makes its best swap, for as long as one lowers the objective."""
    owners, totals = owners.copy(), pooled(counts, owners, clusters)
    for _ in range(_MOST_SWEEPS):
        before = owners.copy()
        for client in range(len(counts)):
            # Half of the objective's change, if this client's cluster gained `moved` and the other's lost it.
            moved = counts - counts[client]
            change = (moved * (moved + totals[owners[client]] - totals[owners])).sum(1)
            if change[other := change.argmin()] < -1e-9:
                totals[owners[client]] += moved[other]
                totals[owners[other]] -= moved[other]
                owners[client], owners[other] = owners[other], owners[client]
        if np.array_equal(before, owners):
            break
    return owners


def balance(counts: Counts, clusters: int) -> Owners:
    return swapped(counts, greedy(counts, clusters), clusters)
