"""What the root has learnt of edges' capacities and clients' links, from the records of tasks alone.

In each direction, a byte takes the longer of two times: that of the client's own link to the edge, and the edge's own
time multiplied by its load, which is the number of its clients. A task shows only the longer one. So the fastest
client of an edge bounds the edge's capacity, and any client that is clearly slower has shown its own link.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedplat.core.network import RoundTrips
from fedplat.core.run_format import Outcome, TaskRecord

Floats = NDArray[np.float64]
#: A byte's time until anything has been measured. It is the same for every edge, so its size hardly matters.
_FIRST_BYTE_S = 1e-7
_LEAST_BYTE_S = 1e-15
#: Times within this factor of each other count as the same.
_ALIKE = 1.1
#: An edge has slowed down if even its fastest client takes this many times as long as expected.
_SURPRISE = 1.25
#: So many clients are unlikely all to have slow links of their own.
_WITNESSES = 3
#: A late task is taken to need this many times as long as it was waited for.
_LATE = 1.5
#: How many of the latest measurements stand in for a client that has never replied.
_RECENT = 128


@dataclass(frozen=True)
class Forecast:
    """The times of a cohort's tasks. The arrays go by client, by edge and by direction, as far as they have those."""

    #: Training and delays; math.inf where a client cannot use an edge.
    fixed_s: Floats
    #: The transfers, on the client's own link and on the edge's whole capacity.
    link_s: Floats
    edge_s: Floats

    def times_s(self, rows: Any, edges: Any, loads: Any) -> Floats:
        """Of these clients, at these edges with these loads. The three broadcast."""
        shared_s = self.edge_s[edges] * np.asarray(loads)[..., None]
        times_s: Floats = self.fixed_s[rows, edges] + np.maximum(self.link_s[rows, edges], shared_s).sum(-1)
        return times_s


class LinkEstimates:
    """A view of the estimates that a clustering keeps in its state. A pair holds a byte's time down, and up."""

    def __init__(self, state: dict[str, Any], smoothing: float) -> None:
        self._state, self._smoothing = state, smoothing
        self._capacities: dict[int, list[float]] = state.setdefault("capacities", {})
        #: By client and edge: a pair, and for each of its two whether the link has shown it, or is only no slower.
        self._links: dict[int, dict[int, list[list[float]]]] = state.setdefault("links", {})
        self._epoch_s: dict[int, float] = state.setdefault("epoch_s", {})
        #: For each direction.
        self._recent_links: list[list[float]] = state.setdefault("recent_links", [[], []])
        self._recent_sample_s: list[float] = state.setdefault("recent_sample_s", [])
        self._typical = np.array([np.median(recent or [_LEAST_BYTE_S]) for recent in self._recent_links])

    def knows(self, client: int) -> bool:
        return client in self._epoch_s or client in self._links

    def forecast(
        self, clients: Sequence[int], samples: Sequence[int], options: Sequence[RoundTrips], edges: int, epochs: float
    ) -> Forecast:
        sizes, sample_s = np.array(self._state.get("bytes", [1, 1])), np.median(self._recent_sample_s or [0.0])
        fixed_s, byte_s = np.full((len(clients), edges), math.inf), np.empty((len(clients), edges, 2))
        for row, (client, own) in enumerate(zip(clients, options, strict=True)):
            training_s = epochs * self._epoch_s.get(client, sample_s * samples[row])
            fixed_s[row, list(own)] = [training_s + _trip_s(own, edge) for edge in own]
            byte_s[row] = guess = self._guess(client)
            for edge in self._links.get(client, ()):
                byte_s[row, edge] = self._link(client, edge, guess)
        if not self._capacities:
            return Forecast(fixed_s, byte_s, np.full((edges, 2), 1e6 * _FIRST_BYTE_S))
        usual = np.median(list(self._capacities.values()), axis=0)
        return Forecast(
            fixed_s, byte_s * sizes, np.array([self._capacities.get(e, usual) for e in range(edges)]) * sizes
        )

    def learn(self, edge: int, tasks: Sequence[TaskRecord], options: Sequence[RoundTrips]) -> None:
        """From the tasks that one edge sent together."""
        trips_s = {task.client: _trip_s(own, edge) for task, own in zip(tasks, options, strict=True)}
        if replied := [task for task in tasks if task.compute_s is not None]:
            self._learn_training(replied)
            sizes = np.array([(task.down_bytes, task.up_bytes) for task in replied]).clip(min=1)
            times_s = np.array([(t.download_s or 0.0, (t.upload_s or 0.0) + (t.second_s or 0.0)) for t in replied])
            # A round trip that was timed at a bad moment must not leave the bytes no time at all.
            times_s = np.maximum(times_s - np.array([[trips_s[t.client] / 2] for t in replied]), times_s / 10)
            self._state["bytes"] = sizes.mean(0).tolist()
            self._learn_rates(edge, [t.client for t in replied], (times_s / sizes).clip(min=_LEAST_BYTE_S), len(tasks))
        for task in tasks:
            if task.outcome is Outcome.LATE and task.compute_s is None:
                self._learn_late(edge, task, trips_s[task.client], len(tasks), blames_edge=not replied)

    def _learn_training(self, tasks: Sequence[TaskRecord]) -> None:
        for task in tasks:
            epoch_s = (task.compute_s or 0.0) / max(task.epochs, 1e-9)
            before_s = self._epoch_s.get(task.client, epoch_s)
            self._epoch_s[task.client] = before_s + self._smoothing * (epoch_s - before_s)
            self._recent_sample_s.append(epoch_s / max(task.samples, 1))
        del self._recent_sample_s[:-_RECENT]

    def _learn_rates(self, edge: int, clients: Sequence[int], byte_s: Floats, load: int) -> None:
        expected, fastest = np.array([self._link(c, edge, self._guess(c)) for c in clients]), byte_s.min(0)
        earlier = [self._links.get(client, {}).get(edge) for client in clients]
        capacity = np.array(self._capacities.get(edge, fastest / load))
        has_slowed = fastest > _SURPRISE * np.maximum(expected, capacity * load).min(0)
        has_slowed &= any(earlier) or len(clients) >= _WITNESSES
        capacity = np.where(has_slowed, fastest / load, np.minimum(capacity, fastest / load))
        self._capacities[edge] = capacity.tolist()
        before, was_shown = np.array([link or [[math.inf] * 2, [0, 0]] for link in earlier]).transpose(1, 0, 2)
        is_shown = byte_s > _ALIKE * capacity * load
        followed = np.where(was_shown, expected + self._smoothing * (byte_s - expected), byte_s)
        pairs = np.where(is_shown, followed, np.minimum(before, byte_s))
        links = np.stack([pairs, np.maximum(is_shown, was_shown)], 1)
        for client, link in zip(clients, links.tolist(), strict=True):
            self._links.setdefault(client, {})[edge] = link
        for recent, found, counts in zip(
            self._recent_links, byte_s.T, (is_shown | (byte_s < self._typical)).T, strict=True
        ):
            recent.extend(found[counts].tolist())
            del recent[:-_RECENT]

    def _learn_late(self, edge: int, task: TaskRecord, trip_s: float, load: int, blames_edge: bool) -> None:
        """All that is known is a time that was too short."""
        sizes = np.array(self._state.setdefault("bytes", [max(task.down_bytes, 1)] * 2))
        left_s = task.busy_s - trip_s - task.epochs * self._epoch_s.get(task.client, 0.0)
        link = self._link(task.client, edge, self._guess(task.client))
        capacity = np.array(self._capacities.get(edge, [_LEAST_BYTE_S] * 2))
        if np.maximum(link, capacity * load) @ sizes >= left_s:
            return
        byte_s = _LATE * left_s / sizes.sum()
        if blames_edge:
            self._capacities[edge] = np.maximum(capacity, byte_s / load).tolist()
        else:
            self._links.setdefault(task.client, {})[edge] = [np.maximum(link, byte_s).tolist(), [1.0, 1.0]]

    def _link(self, client: int, edge: int, guess: Floats) -> Floats:
        if (link := self._links.get(client, {}).get(edge)) is None:
            return guess
        return np.where(link[1], link[0], np.minimum(link[0], guess))

    def _guess(self, client: int) -> Floats:
        """An untried link is between the client's others and a typical one. So a client with a slow link tries more."""
        known = [self._link(client, edge, self._typical) for edge in self._links.get(client, ())]
        guess: Floats = np.exp(np.log([self._typical, *known]).mean(0)) if known else self._typical
        return guess


def _trip_s(own: RoundTrips, edge: int) -> float:
    """An edge that gave no answer counts as the client's farthest."""
    trip_s = own.get(edge, math.inf)
    return trip_s if trip_s < math.inf else max((other for other in own.values() if other < math.inf), default=0.0)
