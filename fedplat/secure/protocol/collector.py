"""The server's side of one sum. It ends with the exact sum of the vectors that came in time, or with none."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeVar

from fedplat.core.errors import MessageError
from fedplat.core.spool import Bytes
from fedplat.secure.protocol import shamir
from fedplat.secure.protocol.ciphers import KeyPair, commitment_to, own_mask_key
from fedplat.secure.protocol.graph import Graph, Tolerance
from fedplat.secure.protocol.messages import BOX_BYTES, Keys, Setup, Step, Subject, flags, pieces
from fedplat.secure.protocol.ring import Form, Vector

T = TypeVar("T")
B = TypeVar("B", bound=Bytes)
#: Given the cohort, the terms that all its clients are told, and the form of their vectors.
Describe = Callable[[Sequence[int]], tuple[bytes, Form]]


class _Void(Exception):
    """Its text says why there is no sum."""


class Collector:
    def __init__(self, tolerance: Tolerance, subject: Subject, describe: Describe) -> None:
        self._tolerance, self._subject, self._describe = tolerance, subject, describe
        #: The step whose answers come next.
        self.step = Step.KEYS
        #: At the end: the sum and the clients in it, or why there is none.
        self.total: Vector | None = None
        self.included: list[int] = []
        self.void = ""
        #: How many of the cohort are left when as many have dropped out as the tolerance allows.
        self.quorum = 0
        #: Why a client's message could not be used. From then on it counts as dropped.
        self.refused: dict[int, str] = {}
        self._asked: Collection[int] | None = None
        self._trial = KeyPair(shamir.new_secret())

    def requests(self, answers: Mapping[int, Bytes]) -> dict[int, bytes]:
        """Given one step's answers, the requests of the next. There are none at the end."""
        if self.void or self.total is not None:
            return {}
        try:
            if self.step == Step.MASKED:
                # These are large, and may lie on the disk.
                requests = self._lists(answers)
            else:
                take = {Step.KEYS: self._setups, Step.SHARES: self._forwarded, Step.UNMASK: self._unmask}[self.step]
                requests = take({client: bytes(own) for client, own in answers.items()})
        except _Void as cause:
            self.void, requests = str(cause), {}
        self._asked, self.step = set(requests), Step(min(self.step + 1, Step.UNMASK))
        return requests

    def _usable(self, answers: Mapping[int, B], read: Callable[[int, B], T]) -> Iterator[tuple[int, T]]:
        """Whoever missed one step is not heard in the next, so a late vector stays under its own mask."""
        for client in sorted(answers):
            if self._asked is None or client in self._asked:
                try:
                    yield client, read(client, answers[client])
                except MessageError as error:
                    self.refused[client] = str(error)

    def _checked(self, client: int, packed: bytes) -> Keys:
        """Keys that its neighbours would refuse would cost all of them the round."""
        keys = Keys.verified(packed, client, self._subject)
        for public in (keys.channel, keys.mask):
            self._trial.agreed(public, "trial", b"")
        return keys

    def _setups(self, answers: Mapping[int, bytes]) -> dict[int, bytes]:
        identities = set[bytes]()

        def read(client: int, packed: bytes) -> Keys:
            if (keys := self._checked(client, packed)).identity in identities:
                raise MessageError("another client has the same key")
            identities.add(keys.identity)
            return keys

        self._keys = dict(self._usable(answers, read))
        if (cohort := list(self._keys)) and len(cohort) >= self._tolerance.min_clients:
            terms, form = self._describe(cohort)
            self._sum, self._view = Vector(form), Setup(cohort, terms, b"").view(self._subject)
            if graph := Graph.of(cohort, self._tolerance, self._view):
                self._graph = graph
                self.quorum = max(len(cohort) - self._tolerance.dropouts_among(len(cohort)), graph.threshold)
                keys = (b"".join(answers[other] for other in graph.neighbours(client)) for client in cohort)
                return {client: Setup(cohort, terms, own).packed() for client, own in zip(cohort, keys, strict=True)}
        raise _Void(f"only {len(cohort)} clients sent their keys, which is too few to hide an update")

    def _forwarded(self, answers: Mapping[int, bytes]) -> dict[int, bytes]:
        near = self._graph.neighbours
        boxes = dict(self._usable(answers, lambda client, own: pieces(own, near(client), BOX_BYTES, "shares")))
        self._check_enough(boxes, boxes, "sent their shares")
        #: For each client that shared out its secrets: those of its holders that did too.
        self._holders = {client: [one for one in self._graph.holders(client) if one in boxes] for client in boxes}
        return {
            client: flags(near(client), boxes) + b"".join(boxes[one][client] for one in holders if one != client)
            for client, holders in self._holders.items()
        }

    def _lists(self, answers: Mapping[int, Bytes]) -> dict[int, bytes]:
        self._came = set[int]()
        for client, vector in self._usable(answers, lambda _, own: Vector.unpacked(self._sum.form, own)):
            self._sum.add(vector)
            self._came.add(client)
        self._check_enough(self._holders, self._came, "sent their updates")
        return {client: flags(self._holders[client], self._came) for client in sorted(self._came)}

    def _unmask(self, answers: Mapping[int, bytes]) -> dict[int, bytes]:
        length = shamir.SECRET_BYTES
        shares = dict(self._usable(answers, lambda client, own: pieces(own, self._holders[client], length, "shares")))
        self._check_enough(self._holders, shares, "helped to unmask the sum")
        self._remove_masks(shares)
        self.total, self.included = self._sum, sorted(self._came)
        return {}

    def _remove_masks(self, shares: Mapping[int, Mapping[int, bytes]]) -> None:
        """`shares` are by their holder, and then by their owner."""
        for owner, holders in self._holders.items():
            helpers = [holder for holder in holders if holder in shares][: self._graph.threshold]
            self._sum.add_masks(self._undoing(owner, shamir.combine({one: shares[one][owner] for one in helpers})))

    def _undoing(self, owner: int, secret: bytes) -> list[tuple[bytes, int]]:
        """The masks that cancel those which this secret left in the sum."""
        if owner in self._came:
            if commitment_to(secret) == self._keys[owner].commitment:
                return [(own_mask_key(secret), -1)]
        elif (pair := KeyPair(secret)).public == self._keys[owner].mask:
            others = (other for other in self._holders[owner] if other in self._came)
            return [(pair.mask_key(self._keys[other].mask, self._view), other - owner) for other in others]
        raise _Void(f"the shares of client {owner}'s secret do not fit together")

    def _check_enough(self, owners: Collection[int], left: Collection[int], deed: str) -> None:
        """It stops as soon as some secret is out of reach, and so asks for nothing that cannot lead to the sum."""
        fewest = min((sum(one in left for one in self._graph.holders(owner)) for owner in owners), default=0)
        if fewest < self._graph.threshold:
            raise _Void(f"only {fewest} of a client and its neighbours {deed}, and it takes {self._graph.threshold}")
