"""A client's side of one sum. It takes nothing on the server's word."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedplat.core.errors import MessageError
from fedplat.secure.protocol import shamir
from fedplat.secure.protocol.ciphers import KeyPair, commitment_to, opened, own_mask_key, sealed
from fedplat.secure.protocol.graph import Graph, Tolerance
from fedplat.secure.protocol.ledger import SumLedger
from fedplat.secure.protocol.messages import BOX_BYTES, KEYS_BYTES, Keys, Setup, Step, Subject, flagged, pieces
from fedplat.secure.protocol.ring import Vector


@dataclass(frozen=True)
class Trust:
    """What a site holds for itself. None of it may come from the server."""

    key: Ed25519PrivateKey
    #: The public keys of the sites that it accepts as neighbours.
    roster: Container[bytes]
    ledger: SumLedger
    #: The fewest vectors that it lets its own be summed among.
    min_clients: int


class Participant:
    """It answers each step once, in order, and nothing after a refusal.

    Its secrets are never stored. So after a restart a client has no share to give, and counts as dropped.
    """

    def __init__(self, client: int, trust: Trust, tolerance: Tolerance, subject: Subject) -> None:
        trust.ledger.check(subject)
        self._client, self._trust, self._tolerance, self._subject = client, trust, tolerance, subject
        self._seed, self._pair_secret = shamir.new_secret(), shamir.new_secret()
        self._channel, self._mask = KeyPair(shamir.new_secret()), KeyPair(self._pair_secret)
        self._identity = trust.key.public_key().public_bytes_raw()
        own = Keys(self._identity, self._channel.public, self._mask.public, commitment_to(self._seed))
        self.keys = own.signed(trust.key, client, subject)
        self._due: int | None = Step.SHARES

    def answer(self, step: int, request: bytes, contribute: Callable[[Setup], Vector]) -> bytes:
        due, self._due = self._due, None
        if step != due:
            raise MessageError("it asks for a step of the secure sum a second time, or out of turn")
        if step == Step.UNMASK:
            return self._unmasking_shares(request)
        answer = self._boxes(Setup.unpacked(request)) if step == Step.SHARES else self._masked(request, contribute)
        self._due = step + 1
        return answer

    def _boxes(self, setup: Setup) -> bytes:
        if self._client not in setup.cohort:
            raise MessageError("its cohort does not hold this client")
        self._setup, self._view = setup, setup.view(self._subject)
        if (graph := Graph.of(setup.cohort, self._tolerance, self._view)) is None:
            raise MessageError(f"a cohort of {len(setup.cohort)} is too small to hide an update")
        self._threshold = graph.threshold
        if graph.threshold < self._trust.min_clients:
            # Its neighbours would unmask it in such a sum, whatever it did itself.
            raise MessageError(
                f"the sum could be of {graph.threshold} clients, and this client's least is {self._trust.min_clients}"
            )
        self._neighbours = self._checked(pieces(setup.keys, graph.neighbours(self._client), KEYS_BYTES, "keys"))
        self._channels = {
            other: self._channel.agreed(keys.channel, "channel", self._view) for other, keys in self._neighbours.items()
        }
        holders = graph.holders(self._client)
        own, pairs = (shamir.split(secret, holders, graph.threshold) for secret in (self._seed, self._pair_secret))
        #: By their owner: this client's share of the own mask's seed, and then of the pairs' secret.
        self._held = {self._client: own[self._client] + pairs[self._client]}
        return b"".join(sealed(key, self._client, own[other] + pairs[other]) for other, key in self._channels.items())

    def _checked(self, packed: dict[int, bytes]) -> dict[int, Keys]:
        neighbours = {other: Keys.verified(own, other, self._subject) for other, own in packed.items()}
        for other, keys in neighbours.items():
            if keys.identity not in self._trust.roster:
                raise MessageError(f"client {other}'s key is not in this client's roster")
        if len({self._identity, *(keys.identity for keys in neighbours.values())}) <= len(neighbours):
            raise MessageError("one site stands in its cohort under two numbers")
        return neighbours

    def _masked(self, request: bytes, contribute: Callable[[Setup], Vector]) -> bytes:
        senders, rest = flagged(list(self._neighbours), request)
        self._check_enough(len(senders) + 1)
        for other, box in pieces(rest, senders, BOX_BYTES, "shares").items():
            self._held[other] = opened(self._channels[other], other, box)
        vector = contribute(self._setup)
        pairs = [(self._mask.mask_key(self._neighbours[one].mask, self._view), one - self._client) for one in senders]
        vector.add_masks([(own_mask_key(self._seed), 1), *pairs])
        self._trust.ledger.enter(self._subject)
        return vector.packed()

    def _unmasking_shares(self, request: bytes) -> bytes:
        included, rest = flagged(owners := sorted(self._held), request)
        if rest:
            raise MessageError("its list of clients is too long")
        if self._client not in included:
            raise MessageError("it counts this client as dropped")
        self._check_enough(len(included))
        chosen, cut = set(included), shamir.SECRET_BYTES
        return b"".join(self._held[owner][:cut] if owner in chosen else self._held[owner][cut:] for owner in owners)

    def _check_enough(self, count: int) -> None:
        if count < self._threshold:
            raise MessageError(
                f"only {count} of this client and its neighbours are left, and it needs {self._threshold}"
            )
