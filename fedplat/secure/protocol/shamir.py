"""Shamir's secret sharing. A client's share is a random polynomial's value at the client's number plus one."""

from __future__ import annotations

import functools
import math
import secrets
from collections.abc import Iterable, Mapping

PRIME, SECRET_BYTES = 2**255 - 19, 32


def new_secret() -> bytes:
    return _bytes(secrets.randbelow(PRIME))


def split(secret: bytes, holders: Iterable[int], threshold: int) -> dict[int, bytes]:
    """Any `threshold` of the shares give the secret, and fewer say nothing of it."""
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret, "little")]
    shares = {}
    for holder in holders:
        value = 0
        for coefficient in coefficients:
            value = value * (holder + 1) + coefficient
        shares[holder] = _bytes(value % PRIME)
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Too few shares, or a wrong one, give a wrong secret. The caller must check it."""
    values = (int.from_bytes(share, "little") for share in shares.values())
    return _bytes(sum(value * weight for value, weight in zip(values, _weights(tuple(shares)), strict=True)) % PRIME)


@functools.lru_cache(maxsize=4)
def _weights(holders: tuple[int, ...]) -> list[int]:
    """Lagrange's, at zero."""
    product = math.prod(holder + 1 for holder in holders)
    gaps = (math.prod(other - holder for other in holders if other != holder) * (holder + 1) for holder in holders)
    return [product * pow(gap, -1, PRIME) % PRIME for gap in gaps]


def _bytes(value: int) -> bytes:
    return value.to_bytes(SECRET_BYTES, "little")
