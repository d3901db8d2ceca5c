"""The union of clients' sets of strings, from the sum of their tables. It shows neither who has one, nor how many do.

It is an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011). A string is cut into pieces, and each piece
is added to a few cells, modulo a prime and times a random factor. A cell with one piece in it gives that away, and
taking it out of its other cells frees more.
"""

from __future__ import annotations

import hashlib
import itertools
import secrets
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

_PRIME = 2**31 - 1
#: A piece has its string's hash, its place in it, some of its bytes, and a check. A cell holds three bytes in a word.
_NAME, _PLACE, _BODY, _CHECK = 8, 3, 28, 6
WORDS = 1 + (_NAME + _PLACE + _BODY + _CHECK) // 3
_COPIES = 5
#: No byte of UTF-8 is this one, so it can fill a last piece.
_FILL = b"\xff"


def cells_for(pieces: int) -> int:
    """Five copies need 1.43 cells a piece. The rest makes it most unlikely that a small table cannot be read."""
    return _COPIES * (2 * pieces // _COPIES + 80)


def pieces_of(strings: Iterable[str]) -> Iterator[bytes]:
    for text in (string.encode() for string in strings):
        for place, start in enumerate(range(0, len(text) + 1, _BODY)):
            piece = _hash(text, _NAME) + place.to_bytes(_PLACE) + text[start : start + _BODY].ljust(_BODY, _FILL)
            yield piece + _hash(piece, _CHECK)


def table_of(strings: Iterable[str], cells: int) -> NDArray[np.int64]:
    table = np.zeros((cells, WORDS), np.int64)
    for piece in pieces_of(strings):
        words = np.array([1, *(int.from_bytes(piece[at : at + 3]) for at in range(0, len(piece), 3))])
        table[_cells_of(piece, cells)] += words * secrets.randbelow(_PRIME) % _PRIME
    # A sum of the remainders alone would show about how many clients have a piece in the cell.
    carries = np.frombuffer(secrets.token_bytes(2 * table.size), "<u2").reshape(table.shape).astype(np.int64)
    return table % _PRIME + carries * _PRIME


def union_in(total: NDArray[np.int64]) -> set[str] | None:
    """None if the table is too full to read."""
    table, pieces = total.reshape(-1, WORDS) % _PRIME, set[bytes]()
    waiting = np.flatnonzero(table[:, 0]).tolist()
    while waiting:
        if not (cell := table[at := waiting.pop()].copy())[0]:
            continue
        words = cell[1:] * pow(int(cell[0]), -1, _PRIME) % _PRIME
        piece = b"".join(word.to_bytes(3) for word in (words % 2**24).tolist())
        is_alone = piece[-_CHECK:] == _hash(piece[:-_CHECK], _CHECK)
        if is_alone and piece not in pieces and at in (own := _cells_of(piece, len(table))):
            pieces.add(piece)
            table[own] = (table[own] - cell) % _PRIME
            waiting += own
    if table.any():
        return None
    each = itertools.groupby(sorted(pieces), lambda piece: piece[:_NAME])
    texts = (b"".join(piece[_NAME + _PLACE : -_CHECK] for piece in own) for _, own in each)
    return {text.rstrip(_FILL).decode(errors="replace") for text in texts}


def _hash(data: bytes, length: int) -> bytes:
    return hashlib.blake2b(data, digest_size=length).digest()


def _cells_of(piece: bytes, cells: int) -> list[int]:
    """One in each of `_COPIES` parts of the table."""
    part = cells // _COPIES
    draws = np.frombuffer(_hash(piece, 4 * _COPIES), "<u4").tolist()
    return [copy * part + draw % part for copy, draw in enumerate(draws)]
