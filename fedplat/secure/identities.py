"""A site's lasting key, and the roster of the sites that it accepts as neighbours. The server has a part in neither."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedplat.secure.protocol.ledger import SumLedger
from fedplat.secure.protocol.participant import Trust


def simulated_trust(min_clients: int) -> Callable[[int], Trust]:
    """Each simulated client gets a key when it is first selected, and all of them trust each other."""
    roster = set[bytes]()

    def new() -> Trust:
        key = Ed25519PrivateKey.generate()
        roster.add(key.public_key().public_bytes_raw())
        return Trust(key, roster, SumLedger(), min_clients)

    return defaultdict[int, Trust](new).__getitem__
