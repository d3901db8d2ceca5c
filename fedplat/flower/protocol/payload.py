"""The raw bytes of a message. A large payload travels in pieces, so that a cut transfer loses only one."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from fedplat.core import spool
from fedplat.core.errors import MessageError
from fedplat.core.spool import SMALL_BYTES, Bytes

MOST_PIECE_BYTES = 2**22
_USUAL_PIECES = 64


def piece_bytes(size: int) -> int:
    """Each piece costs a round trip, so those of a larger payload are larger."""
    return min(max(size // _USUAL_PIECES, SMALL_BYTES), MOST_PIECE_BYTES)


def _piece_id(place: int, piece: Bytes) -> str:
    digest = hashlib.sha256(place.to_bytes(8, "little"))
    digest.update(piece)
    return digest.hexdigest()


class Payload:
    """Bytes for one message or many. They are hashed once, however many messages hold them."""

    def __init__(self, data: Bytes = b"", piece_ids: Sequence[str] | None = None) -> None:
        self.data = data
        if piece_ids is not None:
            self.piece_ids = list(piece_ids)

    def __len__(self) -> int:
        return len(self.data)

    @cached_property
    def piece_ids(self) -> list[str]:
        """Each piece's hash. There are none if it is small enough to ride with its header."""
        count = 0 if len(self) <= SMALL_BYTES else -(-len(self) // piece_bytes(len(self)))
        return [_piece_id(place, self.piece(place)) for place in range(count)]

    @cached_property
    def places(self) -> dict[str, int]:
        return {piece_id: place for place, piece_id in enumerate(self.piece_ids)}

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256("".join(self.piece_ids).encode() if self.piece_ids else self.data).hexdigest()

    def piece(self, place: int) -> bytes:
        size = piece_bytes(len(self))
        piece = bytes(self.data[place * size : (place + 1) * size])
        spool.evict(self.data)
        return piece


class Assembly:
    """A payload that is arriving, into a file in `folder`. Its pieces come in their order."""

    def __init__(self, size: int, piece_ids: Sequence[str], folder: Path) -> None:
        if size <= SMALL_BYTES or len(piece_ids) != -(-size // piece_bytes(size)):
            raise MessageError(f"it has {len(piece_ids):,} pieces for {size:,} bytes")
        self.size, self.piece_ids, self._arrived = size, list(piece_ids), 0
        self._file = spool.new_file(folder)

    @property
    def missing(self) -> list[str]:
        return self.piece_ids[self._arrived :]

    def add(self, piece_id: str, piece: bytes) -> None:
        """A piece that has come before is passed over, since its sender may not have heard so."""
        if piece_id in self.piece_ids[: self._arrived]:
            return
        full = piece_bytes(self.size)
        length = min(full, self.size - self._arrived * full)
        if len(piece) != length or not piece_id == self.missing[0] == _piece_id(self._arrived, piece):
            raise MessageError("one of its pieces is damaged or out of order")
        self._file.write(piece)
        self._arrived += 1

    def finish(self) -> Payload:
        return Payload(spool.mapped(self._file), self.piece_ids)

    def discard(self) -> None:
        self._file.close()
