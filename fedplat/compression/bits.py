"""Whole numbers as bytes: varints, bit fields, gaps between indices, and symbols of a small alphabet."""

from __future__ import annotations

import zlib

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fedplat.core.errors import MessageError

Ints = NDArray[np.int64]
_WIDEST = 48
_RICE, _EXP_GOLOMB = 0, 1
_PACKED, _DEFLATED = 0, 1


def varint(*values: int) -> bytes:
    """Seven bits to a byte, the lowest first. A byte's top bit says that another follows."""
    out = bytearray()
    for value in values:
        while value > 0x7F:
            out.append(value & 0x7F | 0x80)
            value >>= 7
        out.append(value)
    return bytes(out)


def sized(data: bytes) -> bytes:
    return varint(len(data)) + data


class Reader:
    """Reads bytes that may hold anything. It never gives, or allocates for, more than is there."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._rest = memoryview(data)

    def __len__(self) -> int:
        return len(self._rest)

    def take(self, count: int) -> memoryview:
        if count > len(self._rest):
            raise MessageError(f"it is cut short: {count:,} more bytes should follow, and {len(self._rest):,} do")
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def byte(self) -> int:
        return self.take(1)[0]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 63, 7):
            value |= ((byte := self.byte()) & 0x7F) << shift
            if byte < 0x80:
                return value
        raise MessageError("it holds a number of more than 63 bits")

    def sized(self) -> memoryview:
        return self.take(self.varint())

    def array(self, dtype: DTypeLike, count: int) -> NDArray[np.generic]:
        return np.frombuffer(self.take(count * np.dtype(dtype).itemsize), dtype)

    def end(self) -> None:
        if len(self._rest):
            raise MessageError(f"it has {len(self._rest):,} bytes too many")


def _write_fields(values: Ints, widths: Ints, start: int = 0) -> NDArray[np.uint8]:
    """After `start` zero bits, each value in its `width` bits, the highest first. It must fit in them."""
    ends, fields = start + np.cumsum(widths), values.astype(np.uint64)
    length = int(ends[-1]) if len(ends) else start
    # A field ends in one word, and may begin in the one before. Word 0 stands before the data, and gets only zeros.
    words, last, spare = np.zeros(2 + length // 64, np.uint64), (ends + 63) >> 6, (-ends & 63).view(np.uint64)
    np.add.at(words, last, fields << spare)
    np.add.at(words, last - 1, fields >> np.uint64(1) >> (np.uint64(63) - spare))
    return words[1:].astype(">u8").view(np.uint8)[: -(-length // 8)]


def _read_fields(data: memoryview, start: int, widths: Ints) -> Ints:
    """The fields from bit `start` on, which must fill `data` to its last byte."""
    ends = start + np.cumsum(widths)
    if -(-int(ends[-1]) // 8) != len(data):
        raise MessageError("its indices are not as long as it says")
    starts = ends - widths
    windows = np.ndarray((len(data) + 1,), ">u8", bytes(data) + bytes(8), strides=(1,))
    aligned = windows[starts >> 3] << (starts & 7).astype(np.uint64)
    # In two steps, since a shift by all 64 bits is not defined.
    fields: Ints = (aligned >> np.uint64(1) >> (63 - widths).astype(np.uint64)).astype(np.int64)
    return fields


def _index_width(size: int) -> int:
    return max(size - 1, 1).bit_length()


def write_plain(indices: Ints, size: int) -> bytes:
    return _write_fields(indices, np.full(len(indices), _index_width(size))).tobytes()


def read_plain(reader: Reader, count: int, size: int) -> Ints:
    data = reader.take(-(-count * _index_width(size) // 8))
    return _read_fields(data, 0, np.full(count, _index_width(size)))


def _split(gaps: Ints, code: int, order: int) -> tuple[Ints, Ints, Ints]:
    """Each gap's unary part, and the value and width of its binary part."""
    if code == _RICE:
        return gaps >> order, gaps, np.full(len(gaps), order)
    shifted = gaps + (1 << order)
    widths = np.frexp(shifted)[1].astype(np.int64) - 1
    return widths - order, shifted, widths


def write_gaps(indices: Ints) -> bytes:
    """Rice's code suits indices that fall at random, and exp-Golomb those that cluster. This takes the shorter.

    All unary parts come first and all binary parts after, so that neither has to be read one at a time.
    """
    gaps = np.diff(indices, prepend=-1) - 1
    sample = gaps[:: len(gaps) // 4096 + 1]
    mean, median = (
        int(gaps.mean()).bit_length(),
        int(np.partition(sample, len(sample) // 2)[len(sample) // 2]).bit_length(),
    )
    options = [(_RICE, max(mean - less, 0)) for less in (1, 2)] + [
        (_EXP_GOLOMB, max(median - less, 0)) for less in (0, 1, 2)
    ]

    def length(option: tuple[int, int]) -> int:
        unary, _, widths = _split(sample, *option)
        return int(unary.sum() + widths.sum())

    code, order = min(dict.fromkeys(options), key=length)
    unary, values, widths = _split(gaps, code, order)
    stops = np.cumsum(unary + 1)
    marks = np.zeros(stops[-1], np.uint8)
    marks[stops - 1] = 1
    data, unary_bytes = _write_fields(values & ((1 << widths) - 1), widths, len(marks)), np.packbits(marks)
    data[: len(unary_bytes)] |= unary_bytes
    return bytes([code << 7 | order]) + sized(data.tobytes())


def most_gap_bytes(count: int, size: int) -> int:
    return 12 * count + size // 8 + 1


def read_gaps(reader: Reader, count: int, size: int) -> Ints:
    code, order = divmod(reader.byte(), 128)
    data = reader.sized()
    if order > _WIDEST or len(data) > most_gap_bytes(count, size):
        raise MessageError("its indices are longer than any that could be meant")
    # The marks are counted a byte at a time first, so that only the unary part is unpacked.
    octets = np.frombuffer(data, np.uint8)
    last = int(np.searchsorted(np.cumsum(np.bitwise_count(octets), dtype=np.int64), count))
    if last == len(octets):
        raise MessageError("it has fewer indices than it says")
    stops = np.flatnonzero(np.unpackbits(octets[: last + 1]).view(bool))[:count]
    unary = np.diff(stops, prepend=-1) - 1
    if int(unary.max()) > (size >> order if code == _RICE else _WIDEST - order):
        raise MessageError("it has an index out of range")
    widths = np.full(count, order) if code == _RICE else unary + order
    rests = _read_fields(data, int(stops[-1]) + 1, widths)
    gaps = (unary << order) + rests if code == _RICE else (1 << widths) + rests - (1 << order)
    indices: Ints = np.cumsum(np.minimum(gaps, size) + 1) - 1
    return indices


def _powers(alphabet: int, dtype: type[np.unsignedinteger]) -> NDArray[np.unsignedinteger]:
    """The place values of as many symbols as fit in a word."""
    bits = 8 * np.dtype(dtype).itemsize
    return np.array([alphabet**place for place in range(bits) if alphabet ** (place + 1) <= 2**bits], dtype)


def _word(alphabet: int) -> type[np.unsignedinteger]:
    return np.uint8 if 4 * len(_powers(alphabet, np.uint8)) == len(_powers(alphabet, np.uint32)) else np.uint32


def _pack(symbols: NDArray[np.uint8], alphabet: int, word: type[np.unsignedinteger]) -> bytes:
    if alphabet == 2:
        return np.packbits(symbols, bitorder="little").tobytes()
    powers = _powers(alphabet, word)
    words = np.zeros(-(-len(symbols) // len(powers)), word)
    for place, power in enumerate(powers):
        digits = symbols[place :: len(powers)]
        words[: len(digits)] += digits * power
    return words.tobytes()


def _unpack(data: bytes | memoryview, count: int, alphabet: int, word: type[np.unsignedinteger]) -> NDArray[np.uint8]:
    words = np.frombuffer(data, word)
    if alphabet == 2:
        return np.unpackbits(words, count=count, bitorder="little")
    places = len(_powers(alphabet, word))
    digits = np.empty((len(words), places), np.uint8)
    for place in range(places):
        higher = words // alphabet
        digits[:, place], words = words - higher * alphabet, higher
    if words.any():
        raise MessageError("it has a symbol out of range")
    return digits.reshape(-1)[:count]


def _packed_bytes(count: int, alphabet: int, word: type[np.unsignedinteger]) -> int:
    return -(-count // len(_powers(alphabet, word))) * np.dtype(word).itemsize


def write_symbols(symbols: NDArray[np.uint8], alphabet: int, entropy: bool) -> bytes:
    """As digits of words in base `alphabet`; or with `entropy`, if shorter, as digits of bytes that are deflated."""
    word = _word(alphabet)
    if entropy and (packed_bytes := _packed_bytes(len(symbols), alphabet, word)) >= 31:
        # Runs and Huffman codes only: a search for repeats would cost much and find none.
        deflater = zlib.compressobj(wbits=-15, memLevel=9, strategy=zlib.Z_RLE)
        deflated = sized(deflater.compress(_pack(symbols, alphabet, np.uint8)) + deflater.flush())
        if len(deflated) < packed_bytes:
            return bytes([_DEFLATED]) + deflated
    return bytes([_PACKED]) + _pack(symbols, alphabet, word)


def read_symbols(reader: Reader, count: int, alphabet: int) -> NDArray[np.uint8]:
    if (coding := reader.byte()) == _PACKED:
        word = _word(alphabet)
        return _unpack(reader.take(_packed_bytes(count, alphabet, word)), count, alphabet, word)
    if coding != _DEFLATED:
        raise MessageError(f"its symbols have the unknown coding {coding}")
    inflater, expected = zlib.decompressobj(wbits=-15), _packed_bytes(count, alphabet, np.uint8)
    try:
        data = inflater.decompress(reader.sized(), expected + 1)
    except zlib.error:
        raise MessageError("its symbols cannot be inflated") from None
    if len(data) != expected or not inflater.eof or inflater.unused_data:
        raise MessageError("its symbols are not as many as it says")
    return _unpack(data, count, alphabet, np.uint8)
