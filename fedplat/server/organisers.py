"""Divides a cohort into lanes, and makes the next model from what they bring: with one lane, or with tiers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedplat.core.errors import DivergedError
from fedplat.core.messages import Plan
from fedplat.core.updates import DenseDeltas, Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.server import exchange, guards
from fedplat.server.lanes import Lane, Lanes
from fedplat.server.state import ServerState
from fedplat.server.validation import Validated
from fedplat.strategies.aggregators import Mean
from fedplat.strategies.clustering.balanced import balance
from fedplat.strategies.clustering.base import Balanced, Edges, Tiers

#: A client has drifted once this share of the samples that it reports has changed class.
_DRIFT_SHARE = 0.1


class Organiser:
    """One lane, and one model. A clustering's own state has its `clusters`, each with its `members`."""

    def __init__(self, lanes: Lanes, state: ServerState) -> None:
        self._lanes, self._server, self._state, self._own = lanes, lanes.server, state, state.parts["clustering"]

    def cohort(self, selected: list[int], available: NDArray[np.int64]) -> list[int]:
        return selected

    def divide(self, plans: dict[int, Plan]) -> list[Lane]:
        return [Lane(self._state.weights, plans, self._server.clients_per_round)]

    def play(self, lanes: Sequence[Lane]) -> None:
        exchange.side_by_side(
            self._server.transport, self._server.strategy.schedule, list(map(self._lanes.play, lanes))
        )

    def commit(self, lanes: Sequence[Lane]) -> dict[str, Any]:
        """Step the model. Returns what the round's record says of clusters."""
        if (delta := lanes[0].delta) is not None:
            self._state.weights = self._stepped(self._state.weights, delta, lanes[0].buffers)
        return {}

    def _stepped(
        self, weights: Weights, delta: Tensor, buffers: dict[str, Tensor], cluster: int | None = None
    ) -> Weights:
        stepped = self._server.strategy.optimizer.step(self._lanes.context("optimizer", cluster), weights.vector, delta)
        vector = self._lanes.downlink.publish(guards.vector(stepped, weights, "optimizer"))
        if not vector.isfinite().all():
            raise DivergedError(f"the global model is not finite after round {self._lanes.round}")
        return Weights(vector, buffers, weights.version + 1)

    def _waiting_for_enough(self, lanes: list[Lane]) -> list[Lane]:
        """If the schedule selects extra clients, divide the replies that are wanted among the lanes by their sizes."""
        sizes = np.array([len(lane.plans) for lane in lanes], int)
        if (wanted := self._server.clients_per_round) < sizes.sum():
            shares, rests = np.divmod(sizes * wanted, sizes.sum())
            shares[np.argsort(-rests, kind="stable")[: wanted - shares.sum()]] += 1
            for lane, share in zip(lanes, shares.tolist(), strict=True):
                lane.wanted = max(share, 1)
        return lanes


class TierOrganiser(Organiser):
    def __init__(self, lanes: Lanes, state: ServerState, settings: Tiers) -> None:
        super().__init__(lanes, state)
        self._settings = settings

    def divide(self, plans: dict[int, Plan]) -> list[Lane]:
        settings, groups = self._settings, dict[int, list[int]]()
        for client, owner in zip(plans, self._owners(list(plans)) if plans else (), strict=True):
            groups.setdefault(owner, []).append(client)
        self._own["clusters"] = [{"cluster": owner, "members": sorted(groups[owner])} for owner in sorted(groups)]
        weights, inner = self._state.weights, (settings.rounds, settings.in_sequence)
        lanes = [
            Lane(weights, {c: plans[c] for c in own}, len(own), owner, *inner) for owner, own in sorted(groups.items())
        ]
        return self._waiting_for_enough(lanes)

    def _owners(self, cohort: list[int]) -> list[int]:
        server, settings, count = self._server, self._settings, min(self._settings.clusters, len(cohort))
        if isinstance(settings, Edges):
            return [server.fixed_cluster(client) or 0 for client in cohort]
        if isinstance(settings, Balanced):
            owners = balance(np.array(self._known_counts(cohort)), count)
        else:
            owners = self._lanes.context("clustering").rng("clusters").permutation(len(cohort)) % count
        return list(map(int, owners))

    def _known_counts(self, clients: Sequence[int]) -> list[list[float]]:
        changed, joined = self._own.get("counts", {}), self._server.transport.label_counts(clients, 0)
        return [changed.get(client, counts) for client, counts in zip(clients, joined, strict=True)]

    def play(self, lanes: Sequence[Lane]) -> None:
        server = self._server
        if server.edges:
            server.edges.play(self._lanes.round, lanes)
        else:
            scripts = [self._lanes.behind_edge(lane, len(lanes)) for lane in lanes]
            exchange.side_by_side(server.transport, server.strategy.schedule, scripts)

    def commit(self, lanes: Sequence[Lane]) -> dict[str, Any]:
        weights = self._state.weights
        intake = Validated((_as_update(lane, lane.delta) for lane in lanes if lane.delta is not None), weights)
        if (delta := Mean().combine(self._lanes.context("clustering"), intake)) is not None:
            self._state.weights = self._stepped(weights, delta, intake.mean_buffers())
        elif intake.refused:
            raise DivergedError(f"no cluster's model is finite after round {self._lanes.round}")
        return {
            "clusters": len(lanes),
            "drifted": self._notice_drift(lanes) if isinstance(self._settings, Balanced) else 0,
        }

    def _notice_drift(self, lanes: Sequence[Lane]) -> int:
        """Clients report their counts with each reply. Later cohorts are balanced by the new ones."""
        clients, round, drifted = (
            sorted({reply.task.client for lane in lanes for reply in lane.replies}),
            self._lanes.round,
            0,
        )
        reports = self._server.transport.label_counts(clients, round)
        for client, known, reported in zip(clients, self._known_counts(clients), reports, strict=True):
            if np.abs(np.subtract(reported, known)).sum() / 2 > _DRIFT_SHARE * sum(known):
                self._own.setdefault("counts", {})[client] = reported
                self._own.setdefault("drift", []).append({"round": round, "client": client})
                drifted += 1
        return drifted


def _as_update(lane: Lane, delta: Tensor) -> Updates:
    """A cluster's delta, as if it were one client with all of its members' samples."""
    work = Work(0, lane.cluster or 0, sum(lane.used.values()), 1, 1, 0.0)
    buffers = {name: buffer[None] for name, buffer in lane.buffers.items()}
    return Updates([work], torch.zeros(1, device=delta.device), buffers, DenseDeltas(delta[None]))
