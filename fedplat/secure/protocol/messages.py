"""The bytes of the four exchanges. Both sides know the order of a list, so it holds no client numbers."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Container, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from fedplat.core.errors import MessageError
from fedplat.secure.protocol.ciphers import TAG_BYTES
from fedplat.secure.protocol.shamir import SECRET_BYTES

_KEYS, _COUNTS = struct.Struct("32s32s32s32s64s"), struct.Struct("<II")
KEYS_BYTES = _KEYS.size
#: A neighbour's shares of both secrets, sealed.
BOX_BYTES = 2 * SECRET_BYTES + TAG_BYTES


class Step(IntEnum):
    #: A client sends its signed `Keys`.
    KEYS = 0
    #: It is sent a `Setup`, and sends a box for each neighbour.
    SHARES = 1
    #: It is sent which neighbours sent boxes, and theirs for it. It sends its masked vector.
    MASKED = 2
    #: It is sent whose vectors came, of itself and those neighbours. It sends one share for each of them.
    UNMASK = 3


class Subject(NamedTuple):
    """What one sum is about. Each side works it out for itself."""

    #: A hash of the job's settings.
    job: bytes
    #: It rises from each of the job's sums to the next.
    number: int
    #: A hash of the model that the client was sent.
    model: bytes

    @property
    def digest(self) -> bytes:
        return digest_of(self.job, str(self.number).encode(), self.model)


def digest_of(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(len(part).to_bytes(8, "little") + part for part in parts)).digest()


class Keys(NamedTuple):
    #: The public half of the site's lasting key. The rest is for one sum.
    identity: bytes
    #: The public keys for the boxes and for the pairs' masks.
    channel: bytes
    mask: bytes
    #: To the seed of the client's own mask.
    commitment: bytes
    signature: bytes = b""

    def signed(self, key: Ed25519PrivateKey, client: int, subject: Subject) -> bytes:
        return _KEYS.pack(*self[:4], key.sign(self._statement(client, subject)))

    @classmethod
    def verified(cls, packed: bytes, client: int, subject: Subject) -> Keys:
        if len(packed) != KEYS_BYTES:
            raise MessageError(f"client {client}'s keys have {len(packed):,} bytes, and not {KEYS_BYTES}")
        keys = cls(*_KEYS.unpack(packed))
        try:
            Ed25519PublicKey.from_public_bytes(keys.identity).verify(keys.signature, keys._statement(client, subject))
        except InvalidSignature:
            raise MessageError(f"client {client}'s keys are not signed for this job, round and model") from None
        return keys

    def _statement(self, client: int, subject: Subject) -> bytes:
        return digest_of(b"fedplat round keys", subject.digest, str(client).encode(), *self[:4])


class Setup(NamedTuple):
    #: The clients whose keys came, by number.
    cohort: list[int]
    #: What the server tells all of them alike, such as a scale.
    terms: bytes
    #: Those of the receiver's neighbours.
    keys: bytes

    def view(self, subject: Subject) -> bytes:
        """Neighbours can open each other's boxes only if they have the same."""
        return digest_of(subject.digest, self._numbers, self.terms)

    @property
    def _numbers(self) -> bytes:
        return np.array(self.cohort, "<u4").tobytes()

    def packed(self) -> bytes:
        return _COUNTS.pack(len(self.cohort), len(self.terms)) + self._numbers + self.terms + self.keys

    @classmethod
    def unpacked(cls, packed: bytes) -> Setup:
        clients, length = _COUNTS.unpack_from(packed.ljust(_COUNTS.size, b"\xff"))
        if len(packed) < (end := (start := _COUNTS.size + 4 * clients) + length):
            raise MessageError("its cohort is cut short")
        cohort: list[int] = np.frombuffer(packed, "<u4", clients, _COUNTS.size).tolist()
        if cohort != sorted(set(cohort)):
            raise MessageError("its cohort is not in order, or has a client twice")
        return cls(cohort, packed[start:end], packed[end:])


def pieces(packed: bytes, owners: Sequence[int], length: int, name: str) -> dict[int, bytes]:
    if len(packed) != len(owners) * length:
        raise MessageError(f"its {name} have {len(packed):,} bytes, and not {len(owners) * length:,}")
    return {owner: packed[place * length : (place + 1) * length] for place, owner in enumerate(owners)}


def flags(clients: Sequence[int], chosen: Container[int]) -> bytes:
    """One bit for each client, so no message can ask for both of a client's secrets."""
    return np.packbits(np.array([client in chosen for client in clients], bool)).tobytes()


def flagged(clients: Sequence[int], packed: bytes) -> tuple[list[int], bytes]:
    """The chosen clients, and the bytes after the flags."""
    if len(packed) < (length := -(-len(clients) // 8)):
        raise MessageError("its list of clients is cut short")
    bits = np.unpackbits(np.frombuffer(packed, np.uint8, length), count=len(clients))
    return [client for client, bit in zip(clients, bits, strict=True) if bit], packed[length:]
