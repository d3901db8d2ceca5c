"""Who masks with whom, and how many shares recover a secret."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

#: The chances, in a round within its tolerance, that some client's vector is exposed, and that the sum is lost.
EXPOSED, LOST = 2.0**-40, 2.0**-20


@dataclass(frozen=True)
class Tolerance:
    """What a round must withstand. The server and all clients have the same."""

    #: The shares of the cohort that may leave after their keys came, and that may work with the server.
    dropouts: float
    colluders: float
    #: The fewest vectors in a sum.
    min_clients: int
    #: A server chooses the cohort, so by trying many it can put its colluders beside one client. This prevents that.
    all_neighbours: bool = False

    def dropouts_among(self, clients: int) -> int:
        return math.floor(self.dropouts * clients + 1e-9)

    def colluders_among(self, clients: int) -> int:
        return math.floor(self.colluders * clients + 1e-9)


@functools.cache
def degree_and_threshold(clients: int, tolerance: Tolerance) -> tuple[int, int] | None:
    """The fewest neighbours that will do, and the highest threshold for them. None if no number will do.

    A client's secrets are held by itself and its neighbours. A server that lies can ask some of the honest holders for
    one secret and the rest for the other, while colluders give both. So twice the threshold must be more than the
    holders and the colluders among them together.
    """
    dropouts, colluders = tolerance.dropouts_among(clients), tolerance.colluders_among(clients)
    for degree in () if tolerance.all_neighbours else range(2, clients - 1, 2):
        threshold = max(degree - _most_among(degree, dropouts, clients - 1, LOST / clients), 0)
        # The ring falls apart only where half a neighbourhood in a row is gone or colludes.
        is_whole = clients * ((dropouts + colluders) / (clients - 1)) ** (degree // 2) <= EXPOSED / 2
        if is_whole and threshold >= tolerance.min_clients:
            near = _most_among(degree, colluders, clients - 1, EXPOSED / 2 / clients)
            if 2 * threshold > degree + 1 + near:
                return degree, threshold
    threshold = max(clients - dropouts, tolerance.min_clients)
    return (clients - 1, threshold) if threshold <= clients < 2 * threshold - colluders else None


def _most_among(drawn: int, marked: int, population: int, chance: float) -> int:
    """The number of marked ones that a draw without replacement exceeds with at most this chance."""
    most, tail, draws = min(drawn, marked), 0, math.comb(population, drawn)
    while (
        most
        and (tail := tail + math.comb(marked, most) * math.comb(population - marked, drawn - most)) / draws <= chance
    ):
        most -= 1
    return most


class Graph:
    """The cohort stands in a ring, in an order that follows from `seed`. A client's neighbours are the nearest."""

    def __init__(self, cohort: Sequence[int], degree: int, threshold: int, seed: bytes) -> None:
        self.degree, self.threshold = degree, threshold
        self._ring = sorted(cohort, key=lambda client: hashlib.sha256(seed + client.to_bytes(4, "little")).digest())
        self._places = {client: place for place, client in enumerate(self._ring)}
        self.holders = functools.cache(self._holders)

    @classmethod
    def of(cls, cohort: Sequence[int], tolerance: Tolerance, seed: bytes) -> Graph | None:
        found = degree_and_threshold(len(cohort), tolerance)
        return found and cls(cohort, *found, seed)

    def _holders(self, client: int) -> list[int]:
        """The client and its neighbours, by number. It holds a share of each one's secrets, and they of its."""
        count, place, reach = len(self._ring), self._places[client], (self.degree + 1) // 2
        return sorted({self._ring[(place + offset) % count] for offset in range(-reach, reach + 1)})

    def neighbours(self, client: int) -> list[int]:
        return [other for other in self.holders(client) if other != client]
