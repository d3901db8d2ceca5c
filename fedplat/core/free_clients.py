"""The clients that could take a task now, as those that are available less those that are busy."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]


def places_in(ascending: Ints, clients: Ints) -> tuple[Ints, NDArray[np.bool_]]:
    """Whether each client is among the `ascending` ones, after its place if it is."""
    if len(ascending) and ascending[-1] - ascending[0] == len(ascending) - 1:
        places = clients - ascending[0]
        return places, (places >= 0) & (places < len(ascending))
    places = np.searchsorted(ascending, clients)
    return places, ascending.take(places, mode="clip") == clients if len(ascending) else np.zeros(len(clients), bool)


class FreeClients:
    """They are in ascending order. Only `array` takes a time that follows their number."""

    def __init__(self, available: Ints, busy: ArrayLike = ()) -> None:
        """`available` is in ascending order. Any client may be `busy`, but only once."""
        self._available, self._busy = available, np.sort(np.asarray(busy, np.int64))
        places, is_available = places_in(available, self._busy)
        self._skipped = places[is_available]

    def __len__(self) -> int:
        return len(self._available) - len(self._skipped)

    @cached_property
    def array(self) -> Ints:
        return np.delete(self._available, self._skipped) if len(self._skipped) else self._available

    def at(self, places: Ints) -> Ints:
        """What `array[places]` is."""
        free_before = self._skipped - np.arange(len(self._skipped))
        clients: Ints = self._available[places + np.searchsorted(free_before, places, side="right")]
        return clients

    def holds(self, clients: ArrayLike) -> NDArray[np.bool_]:
        """For each client, whether it is free."""
        wanted = np.asarray(clients, np.int64)
        return places_in(self._available, wanted)[1] & ~places_in(self._busy, wanted)[1]

    def without(self, clients: ArrayLike) -> FreeClients:
        """Each of `clients` is free, and is given once."""
        return FreeClients(self._available, np.concatenate([self._busy, np.asarray(clients, np.int64)]))
