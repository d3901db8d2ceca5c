"""The simulated edges of a fleet. Each client's links to them are derived on demand from the seed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedplat.clients.devices import Conditions
from fedplat.core import seeding
from fedplat.core.network import RoundTrips
from fedplat.simulation.fleet import Fleet


class SimulatedEdges:
    """An `EdgeNetwork`. Only the simulator calls `through`, `links` and `lost_after_s`, which give the truth."""

    most_clients = math.inf

    def __init__(self, fleet: Fleet, seed: int) -> None:
        self._edges, self._links, self._detect_s, self._seed = fleet.edges, fleet.edge_links, fleet.detect_s, seed
        shares = np.array([edge.share for edge in fleet.edges])
        self._borders = np.cumsum(shares / shares.sum())[:-1]
        #: The edge of each client of the round in hand.
        self._placed: Mapping[int, int] = {}

    def connected(self, round: int) -> list[int]:
        """The root learns of a failure by losing the edge's share of the first round of it."""
        return [n for n, edge in enumerate(self._edges) if not (edge.is_down(round) and edge.is_down(round - 1))]

    def round_trips(self, clients: Sequence[int]) -> list[RoundTrips]:
        """Nearest first. They leave out the device's own delay, which is the same to every edge."""
        hops = self._hops(clients)
        reached = np.argsort(hops, axis=1, kind="stable")[:, : self._links.reach]
        trips_s = np.take_along_axis(hops, reached, 1) * 2e-3 * self._links.hop_ms
        return [dict(zip(*own, strict=True)) for own in zip(reached.tolist(), trips_s.tolist(), strict=True)]

    def place(self, round: int, wanted: Mapping[int, int]) -> Mapping[int, int]:
        self._placed = wanted
        return wanted

    def lost_after_s(self, edge: int, round: int) -> float | None:
        """If the edge is down, how long the root takes to notice."""
        return self._detect_s if self._edges[edge].is_down(round) else None

    def through(self, clients: Sequence[int], devices: Sequence[Conditions], round: int) -> list[Conditions]:
        """The conditions of clients that are sent their messages together, and so share their edges' capacities."""
        edges = np.array([self._placed[client] for client in clients])
        factors, delays_s, byte_s = self.links(clients, round)
        own, shared = (np.arange(len(edges)), edges), (byte_s * np.bincount(edges, minlength=len(byte_s)))[edges]
        return [
            device._replace(
                down_byte_s=max(device.down_byte_s * factor, least_s),
                up_byte_s=max(device.up_byte_s * factor, least_s),
                latency_s=device.latency_s + delay_s,
            )
            for device, factor, delay_s, least_s in zip(
                devices, factors[own].tolist(), delays_s[own].tolist(), shared.tolist(), strict=True
            )
        ]

    def links(
        self, clients: Sequence[int], round: int
    ) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
        """By client and edge, the factor on a byte's time and the added delay. Then each edge's time for a byte."""
        seed, ids = self._seed, np.asarray(clients)
        factors = np.exp(self._links.spread * seeding.normal(seed, "edge-link", 0, ids, len(self._edges))).T
        byte_s = np.array([8e-6 / edge.mbps for edge in self._edges])
        for number, edge in enumerate(self._edges):
            for draw, slowdown in enumerate(edge.slowdowns):
                if slowdown.covers(round) and slowdown.links is None:
                    byte_s[number] *= slowdown.factor
                elif slowdown.covers(round) and slowdown.links:
                    hit = seeding.uniform(seed, "edge-slowdown", number, ids, draw) < slowdown.links
                    factors[hit, number] *= slowdown.factor
        return factors, self._hops(clients) * 1e-3 * self._links.hop_ms, byte_s

    def _hops(self, clients: Sequence[int]) -> NDArray[np.float64]:
        """Each client's distance from each edge along the ring, on which neighbouring edges are 1 apart."""
        count = len(self._edges)
        nearest, offset = seeding.uniform(self._seed, "edge-place", 0, np.asarray(clients), np.arange(2)[:, None])
        apart = (np.searchsorted(self._borders, nearest) + offset - 0.5)[:, None] - np.arange(count)
        hops: NDArray[np.float64] = np.minimum(apart % count, -apart % count)
        return hops
