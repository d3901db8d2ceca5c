"""Vectors of integers that wrap around, their masks, and their bytes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from fedplat.core.errors import MessageError
from fedplat.core.spool import Bytes

#: A piece of a mask is this long, so that it stays in the cache until it is added.
_PIECE_BYTES = 2**17
_ZEROS = memoryview(bytes(_PIECE_BYTES))


class Section(NamedTuple):
    """`size` integers modulo 2 ** `bits`, of at most 64 bits."""

    size: int
    bits: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"<u{next(width for width in (1, 2, 4, 8) if 8 * width >= self.bits)}")

    @property
    def packed_bytes(self) -> int:
        return self.bits // 8 * self.size + self.bits % 8 * -(-self.size // 8)


Form = Sequence[Section]


class Vector:
    """It computes in words that may be wider than a section's bits. The spare bits are never sent or read."""

    def __init__(self, form: Form, values: Iterable[NDArray[Any]] | None = None) -> None:
        self.form = form
        values = (np.zeros(section.size, section.dtype) for section in form) if values is None else values
        self._words = [
            own.astype(section.dtype).reshape(section.size) for section, own in zip(form, values, strict=True)
        ]

    def add(self, other: Vector) -> None:
        for own, more in zip(self._words, other._words, strict=True):
            own += more

    def add_masks(self, masks: Iterable[tuple[bytes, int]]) -> None:
        """Each is the AES-CTR stream of a key, which is added or, with a negative sign, subtracted."""
        streams = [(Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), sign) for key, sign in masks]
        buffer = bytearray(_PIECE_BYTES + 16)
        for words in self._words:
            for start in range(0, len(words), step := _PIECE_BYTES // words.itemsize):
                piece = words[start : start + step]
                mask = np.frombuffer(buffer, words.dtype, len(piece))
                for stream, sign in streams:
                    stream.update_into(_ZEROS[: piece.nbytes], buffer)
                    (np.add if sign > 0 else np.subtract)(piece, mask, out=piece)

    def signed(self) -> list[NDArray[np.int64]]:
        """Each section's values, from -2 ** (bits - 1) up."""
        spare = (64 - section.bits for section in self.form)
        return [(own.astype(np.int64) << bits) >> bits for own, bits in zip(self._words, spare, strict=True)]

    def packed(self) -> bytes:
        """For each section, the values' whole bytes from the lowest up, and then each remaining bit of all of them."""
        planes: list[NDArray[np.uint8]] = []
        for (_, bits), words in zip(self.form, self._words, strict=True):
            columns = [(words >> shift).astype(np.uint8) for shift in range(0, bits, 8)]
            planes += columns[: bits // 8]
            planes += [np.packbits(columns[-1] & (1 << bit)) for bit in range(bits % 8)]
        return b"".join(plane.tobytes() for plane in planes)

    @classmethod
    def unpacked(cls, form: Form, packed: Bytes) -> Vector:
        if len(packed) != (expected := sum(section.packed_bytes for section in form)):
            raise MessageError(f"its masked vector has {len(packed):,} bytes, and not {expected:,}")
        vector, rest = cls(form), np.frombuffer(packed, np.uint8)
        for (size, bits), words in zip(form, vector._words, strict=True):
            for shift in range(0, bits, 8):
                if bits - shift >= 8:
                    column, rest = rest[:size], rest[size:]
                else:
                    column, length = np.zeros(size, np.uint8), -(-size // 8)
                    for bit in range(bits - shift):
                        column += np.unpackbits(rest[:length], count=size) * np.uint8(1 << bit)
                        rest = rest[length:]
                words |= column.astype(words.dtype) << shift
        return vector
