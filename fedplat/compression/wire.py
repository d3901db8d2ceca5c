"""The one format of models and updates on the wire. docs/reference/wire-format.md describes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from fedplat.compression import bits
from fedplat.compression.bits import Ints, Reader, varint
from fedplat.compression.loops import PORTABLE, Loops
from fedplat.compression.norms import is_tame
from fedplat.compression.quantisers import FLOAT_TYPES, Coded, Floats, Form, Place, restore
from fedplat.compression.selection import random_k
from fedplat.core.errors import NOT_FINITE, MessageError

WIRE_FORMAT = 1
_MOST_NUMBERS = 2**20


class Indexing(IntEnum):
    """The upper half of a message's second byte. The last five are whole kinds of message."""

    ALL = 0
    PLAIN = 1
    GAPS = 2
    SEEDED = 3
    #: A whole model with its weights rounded.
    ROUNDED = 11
    #: What follows is in the format of a user's own codec.
    OWN = 12
    BRIEF = 13
    CATCH_UP = 14
    #: Stands for an update that is not finite.
    VOID = 15


@dataclass(frozen=True)
class Packet:
    """Values at ascending `indices` of a vector that is zero elsewhere; with None, at every index."""

    indices: Ints | None
    values: Floats

    def add_to(self, vector: Floats, factor: float = 1.0) -> None:
        if self.indices is None:
            vector += np.float32(factor) * self.values
        else:
            np.add.at(vector, self.indices, np.float32(factor) * self.values)


def start(indexing: Indexing, form: Form = Form.FLOAT32) -> bytes:
    return bytes([WIRE_FORMAT, indexing << 4 | form])


def read_start(reader: Reader) -> tuple[Indexing, Form]:
    if (version := reader.byte()) != WIRE_FORMAT:
        raise MessageError(f"it has wire format {version}, and this release reads format {WIRE_FORMAT}")
    indexing, form = divmod(reader.byte(), 16)
    try:
        return Indexing(indexing), Form(form)
    except ValueError:
        raise MessageError(f"it is of the unknown kind {indexing}.{form}") from None


def dense_header(size: int) -> bytes:
    return start(Indexing.ALL) + varint(size)


def write(
    size: int,
    indices: Ints | None,
    coded: Coded | None,
    *,
    entropy: bool,
    seeded: bool = False,
    loops: Loops = PORTABLE,
) -> bytes:
    """With `seeded`, the indices are those of `random_k`, and only their number is sent."""
    form = Form.NONE if coded is None else coded.form
    if indices is None or len(indices) == size:
        parts = [start(Indexing.ALL, form), varint(size)]
    else:
        indexing = Indexing.SEEDED if seeded else Indexing.GAPS if entropy else Indexing.PLAIN
        parts = [start(indexing, form), varint(size, len(indices))]
        if len(indices) and not seeded:
            parts.append(loops.write_gaps(indices) if entropy else bits.write_plain(indices, size))
    if coded is not None and len(coded.data):
        if coded.scales is None:
            parts.append(coded.data.tobytes())
        else:
            parts += [varint(coded.alphabet, coded.bucket), coded.scales.tobytes()]
            parts.append(b"" if coded.checks is None else coded.checks.tobytes())
            parts.append(bits.write_symbols(coded.data, coded.alphabet, entropy))
    return b"".join(parts)


def parse(message: bytes | memoryview, size: int, place: Place, loops: Loops = PORTABLE) -> tuple[Ints | None, Coded]:
    """The indices and coded values of a message about a vector of `size`. What it allocates follows from `size`."""
    reader = Reader(message)
    indexing, form = read_start(reader)
    if indexing is Indexing.VOID:
        raise MessageError(NOT_FINITE)
    if indexing > Indexing.SEEDED:
        raise MessageError("it is not an update")
    if (claimed := reader.varint()) != size:
        raise MessageError(f"it is about {claimed:,} values, where there are {size:,}")
    if (count := size if indexing is Indexing.ALL else reader.varint()) > size:
        raise MessageError(f"it has {count:,} entries, where there are only {size:,} values")
    indices = _read_indices(reader, indexing, count, size, loops)
    coded = _read_values(reader, form, count)
    reader.end()
    return random_k(size, count, place) if indexing is Indexing.SEEDED else indices, coded


def _read_indices(reader: Reader, indexing: Indexing, count: int, size: int, loops: Loops) -> Ints | None:
    if indexing in (Indexing.ALL, Indexing.SEEDED):
        return None
    if not count:
        return np.zeros(0, np.int64)
    indices = (loops.read_gaps if indexing is Indexing.GAPS else bits.read_plain)(reader, count, size)
    if indices.max() >= size:
        raise MessageError("it has an index out of range")
    if (indices[1:] <= indices[:-1]).any():
        raise MessageError("it has an index that is repeated or out of order")
    return indices


def _read_values(reader: Reader, form: Form, count: int) -> Coded:
    if form is Form.NONE or not count:
        return Coded(form if form is Form.NONE else Form.FLOAT32, np.zeros(0, np.float32))
    if form in FLOAT_TYPES:
        return Coded(form, reader.array(FLOAT_TYPES[form], count))
    alphabet, bucket = reader.varint(), reader.varint()
    if not 0 < bucket < 2**40 or not (alphabet == 2 if form is Form.SIGN else 3 <= alphabet <= 255 and alphabet % 2):
        raise MessageError(f"it has an alphabet of {alphabet:,} in buckets of {bucket:,}")
    buckets = -(-count // bucket)
    scales = reader.array("<f4", buckets).astype(np.float32)
    if not (np.isfinite(scales) & (scales >= 0)).all():
        raise MessageError("it has a scale that is negative or not finite")
    checks = reader.array("<u4", buckets).astype(np.uint32) if form is Form.NESTED else None
    return Coded(form, bits.read_symbols(reader, count, alphabet), alphabet, bucket, scales, checks)


def read(message: bytes | memoryview, size: int, place: Place, loops: Loops = PORTABLE) -> Packet:
    """A message whose values need no side information."""
    indices, coded = parse(message, size, place, loops)
    if coded.form in (Form.NESTED, Form.NONE):
        raise MessageError(f"its values have the form {coded.form.name.lower()}, which is not expected here")
    return Packet(indices, checked_values(coded, place))


def checked_values(coded: Coded, place: Place) -> Floats:
    with np.errstate(all="ignore"):
        values = restore(coded, place)
        if not is_tame(values):
            raise MessageError("its update is too large to add up" if np.isfinite(values).all() else NOT_FINITE)
    return values


def read_indices(message: bytes | memoryview, size: int, place: Place, loops: Loops = PORTABLE) -> Ints:
    indices, coded = parse(message, size, place, loops)
    if coded.form is not Form.NONE:
        raise MessageError("it has values, where only indices are expected")
    return np.arange(size) if indices is None else indices


def write_brief(numbers: Sequence[int], threshold: float = 0.0) -> bytes:
    """What a codec's server side tells one client with its task."""
    return start(Indexing.BRIEF) + varint(len(numbers), *numbers) + np.float32(threshold).tobytes()


def read_brief(message: bytes, least: int) -> tuple[list[int], float]:
    reader = Reader(message)
    if read_start(reader)[0] is not Indexing.BRIEF or not least <= (count := reader.varint()) <= _MOST_NUMBERS:
        raise MessageError("its brief is not one for this codec")
    numbers, threshold = [reader.varint() for _ in range(count)], reader.array("<f4", 1).item()
    reader.end()
    return numbers, threshold
