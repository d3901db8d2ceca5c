"""Which edge each client of a cohort is on, and the search for a placement that is forecast to end sooner."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedplat.strategies.clustering.link_estimates import Floats, Forecast

#: Moves are compared by the sum of the edges' ends to this power. The last edge counts most, and the others break ties.
_POWER = 8
#: How many times as late an edge is taken to end, if it has more clients than it can take.
_OVERFULL = 1e3
#: The search ends after this many moves in a row that gain nothing.
_LOOK_AHEAD = 24
_OWN_WEIGHT, _ROUNDING = 0.1, 1e-3


class Placement:
    """Clients go by their rows in the forecast. `edges` has each one's edge, or -1 while it has none."""

    def __init__(self, forecast: Forecast, edges: Sequence[int], most_clients: float = math.inf) -> None:
        self.edges, self._forecast, self._most = np.array(edges), forecast, most_clients
        count = len(forecast.edge_s)
        self._all, self._loads = np.arange(count), np.zeros(count, np.int64)
        #: When each edge ends, and when its present clients would if it had one more.
        self._ends_s, self._crowded_s = np.zeros(count), np.zeros(count)
        for edge in range(count):
            self._update(edge)

    @property
    def end_s(self) -> float:
        return float(self._ends_s.max())

    def move(self, row: int, edge: int) -> None:
        before, self.edges[row] = int(self.edges[row]), edge
        for changed in {before, edge} - {-1}:
            self._update(changed)

    def place(self, row: int, preferred: int | None, margin: float) -> None:
        """On the edge that then ends soonest, or on a `preferred` one that is within `margin` of that."""
        ends_s = np.maximum(self._times_s(np.array([row]), self._all, self._loads + 1), self._crowded_s)
        edge = int(ends_s.argmin())
        self.move(row, edge if preferred is None or ends_s[edge] < ends_s[preferred] * (1 - margin) else preferred)

    def improve(self, movable: NDArray[np.bool_], most_moves: int, margin: float) -> None:
        """Move clients off whichever edge ends last, each at most once, if that leads to a gain of over `margin`.

        A move may gain nothing by itself, as the first of a swap does, or that of one of several slow clients. So the
        search looks beyond `most_moves`, and then keeps the start of its way, for later rounds to go on from.
        """
        movable, undo, ends_s = movable.copy(), list[tuple[int, int]](), [self.end_s]
        best_s, best = ends_s[0] * (1 - margin), 0
        while best < most_moves and len(undo) < best + _LOOK_AHEAD and (found := self._best_move(movable)):
            row, edge = found
            undo.append((row, int(self.edges[row])))
            self.move(row, edge)
            movable[row] = False
            ends_s.append(self.end_s)
            if ends_s[-1] < best_s * (1 - _ROUNDING):
                best_s, best = ends_s[-1], len(undo)
        allowed_s = np.array(ends_s[: min(best, most_moves) + 1])
        kept = np.flatnonzero(allowed_s <= allowed_s.min() * (1 + _ROUNDING))[-1]
        for row, edge in reversed(undo[kept:]):
            self.move(row, edge)

    def _best_move(self, movable: NDArray[np.bool_]) -> tuple[int, int] | None:
        last, scale_s = int(self._ends_s.argmax()), self.end_s
        rows = np.flatnonzero(self.edges == last)
        if not (len(rows) and scale_s):
            return None
        relieved_s = self._times_s(rows, last, len(rows) - 1)
        own_s = self._times_s(np.expand_dims(rows, 1), self._all, self._loads + 1)
        second_s, first_s = np.sort(np.append(relieved_s, 0.0))[-2:]
        left_s = np.full(len(rows), first_s)
        left_s[relieved_s.argmax()] = second_s
        costs = (left_s[:, None] / scale_s) ** _POWER + (np.maximum(own_s, self._crowded_s) / scale_s) ** _POWER
        costs -= (self._ends_s / scale_s) ** _POWER
        # Of moves that leave the edges' ends alike, the best is the one that helps its own client most.
        costs += _OWN_WEIGHT * ((own_s / scale_s) ** _POWER - (relieved_s[:, None] / scale_s) ** _POWER)
        costs[:, last] = costs[~movable[rows]] = math.inf
        place, edge = divmod(int(costs.argmin()), len(self._all))
        return (int(rows[place]), edge) if costs[place, edge] < math.inf else None

    def _times_s(
        self, rows: NDArray[np.int64], edges: int | NDArray[np.int64], loads: int | NDArray[np.int64]
    ) -> Floats:
        return self._forecast.times_s(rows, edges, loads) * np.where(loads > self._most, _OVERFULL, 1.0)

    def _update(self, edge: int) -> None:
        rows = np.flatnonzero(self.edges == edge)
        self._loads[edge] = len(rows)
        ends_s = self._times_s(rows[:, None], edge, len(rows) + np.arange(2)).max(0, initial=0.0)
        self._ends_s[edge], self._crowded_s[edge] = ends_s
