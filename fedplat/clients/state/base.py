"""What a client runtime needs of a store, and the format that all stores share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from fedplat.clients.state.ledger import Ledger
from fedplat.pipeline.base import State

#: The version of a file of clients' state.
STATE_FORMAT = 2
#: Format 1 had no prefixes, since only built-in parts kept anything.
_RENAMED = {"sage": "codec.sage", "variate": "algorithm.variate", "next-variate": "next.variate"}


def from_format_1(state: Mapping[str, object]) -> State:
    return {_RENAMED.get(name, name): array for name, array in state.items()}


class StateStore(Protocol):
    """For each client, the state that it has kept, and the state that is pending until its update is used or not."""

    @property
    def ledger(self) -> Ledger: ...

    def kept(self, client: int) -> State:
        """It is not to be changed."""

    def keep(self, client: int, round: int, state: State) -> None: ...

    def put_pending(self, client: int, state: State) -> None: ...

    def take_pending(self, client: int) -> State | None: ...
