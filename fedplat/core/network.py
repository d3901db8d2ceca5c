"""The seam between a clustering and the edges. It shows only what a real root could observe."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

#: The edges that one client may use, each with the seconds of a round trip to it; math.inf if it gave no answer.
RoundTrips = Mapping[int, float]


class EdgeNetwork(Protocol):
    @property
    def most_clients(self) -> float:
        """How many clients one edge can take in a round."""

    def connected(self, round: int) -> list[int]:
        """The edges that the root is in touch with as `round` begins, in ascending order."""

    def round_trips(self, clients: Sequence[int]) -> list[RoundTrips]:
        """What each client says of the edges that it may use."""

    def place(self, round: int, wanted: Mapping[int, int]) -> Mapping[int, int]:
        """Have each client go to its `wanted` edge. Gives the edge that each is at then, since a move may fail."""


@dataclass(frozen=True)
class EqualEdges:
    """Edges of which nothing is known but their number. Every client reaches each of them at once."""

    count: int
    most_clients: float = math.inf

    def connected(self, round: int) -> list[int]:
        return list(range(self.count))

    def round_trips(self, clients: Sequence[int]) -> list[RoundTrips]:
        return [dict.fromkeys(range(self.count), 0.0)] * len(clients)

    def place(self, round: int, wanted: Mapping[int, int]) -> Mapping[int, int]:
        return wanted
