"""Numbers that a part keeps for each client that it has heard of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedplat.core.free_clients import places_in


class ClientTable:
    """A view of `state[name]`. It holds two arrays, so that a pass over it and a checkpoint of it need no Python."""

    def __init__(self, state: dict[str, Any], name: str, fields: int) -> None:
        if "clients" not in (stored := state.get(name, {})):
            # An earlier release's checkpoint has a dict by client.
            clients = sorted(stored)
            values = np.array([stored[client] for client in clients], float).reshape(-1, fields).T.copy()
            state[name] = {"clients": np.array(clients, np.int64), "values": values}
        self._stored: dict[str, NDArray[Any]] = state[name]

    @property
    def clients(self) -> NDArray[np.int64]:
        """In ascending order."""
        return self._stored["clients"]

    @property
    def values(self) -> NDArray[np.float64]:
        """A row for each field, and a column for each client."""
        return self._stored["values"]

    def get(self, field: int, clients: Sequence[int], missing: float) -> NDArray[np.float64]:
        places, is_known = places_in(self.clients, np.array(clients, np.int64))
        found = np.full(len(clients), missing)
        found[is_known] = self.values[field, places[is_known]]
        return found

    def put(self, clients: Sequence[int], fields: dict[int, float | Sequence[float]]) -> None:
        """A new client's other fields are 0."""
        wanted = np.array(clients, np.int64)
        if len(new := np.unique(wanted[~places_in(self.clients, wanted)[1]])):
            places = np.searchsorted(self.clients, new)
            values = np.stack([np.insert(row, places, 0.0) for row in self.values])
            self._stored.update(clients=np.insert(self.clients, places, new), values=values)
        places = places_in(self.clients, wanted)[0]
        for field, given in fields.items():
            self.values[field, places] = given
