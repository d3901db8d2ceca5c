"""The wire format: what is written is read back, and whatever else arrives is refused, cheaply."""

import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedplat.compression import bits, wire
from fedplat.compression.bits import Reader, varint
from fedplat.compression.quantisers import Form, Place
from fedplat.compression.selection import random_k
from fedplat.compression.wire_codec import Packing
from fedplat.core.errors import MessageError

PLACE = Place(0, 1, 2)
FORMS = [Form.FLOAT32, Form.FP16, Form.BF16, Form.SIGN, Form.QSGD, Form.DITHERED]
packing = st.builds(Packing, st.sampled_from(FORMS), st.integers(1, 127), st.integers(1, 600), st.booleans())


@st.composite
def messages(draw):
    size, rng = draw(st.integers(0, 3000)), np.random.default_rng(draw(st.integers(0, 99)))
    update = (rng.standard_cauchy(size) * draw(st.sampled_from([0, 1e-30, 1, 1e6]))).astype(np.float32)
    kind, count = draw(st.sampled_from(["all", "some", "clustered", "seeded"])), draw(st.integers(0, size))
    indices = {
        "all": None,
        "some": np.sort(rng.permutation(size)[:count]),
        "clustered": np.flatnonzero(np.arange(size) % 500 < count // 20),
        "seeded": random_k(size, count, PLACE),
    }[kind]
    return size, draw(packing).pack(update, indices, PLACE, seeded=kind == "seeded")


def as_vector(packet, size):
    vector = np.zeros(size, np.float32)
    packet.add_to(vector)
    return vector


@settings(max_examples=300)
@given(messages())
def test_the_receiver_gets_what_the_sender_thinks_it_does(case):
    size, encoded = case
    assert np.array_equal(as_vector(wire.read(encoded.message, size, PLACE), size), as_vector(encoded.packet, size))


@given(st.sets(st.integers(0, 2**34), min_size=1, max_size=200))
def test_indices_far_apart(chosen):
    indices, size = np.array(sorted(chosen)), 2**34 + 1
    assert np.array_equal(bits.read_gaps(Reader(bits.write_gaps(indices)), len(indices), size), indices)
    assert np.array_equal(bits.read_plain(Reader(bits.write_plain(indices, size)), len(indices), size), indices)


def test_format_1_byte_for_byte():
    update = np.zeros(300, np.float32)
    update[[2, 3, 200]] = 1, -2, 3
    chosen = np.flatnonzero(update)
    # Nine bits an index: 000000010 000000011 011001000.
    assert Packing(Form.BF16, entropy=False).pack(update, chosen, PLACE).message.hex(" ") == (
        "01 12 ac 02 03 01 00 d9 00 80 3f 00 c0 40 40"
    )
    # Gaps of 2, 0 and 196 in exp-Golomb of order 2 are 1 1 000001, 10 00 1001000. Then a scale and three signs.
    assert Packing(Form.SIGN, bucket=512).pack(update, chosen, PLACE).message.hex(" ") == (
        "01 23 ac 02 03 82 03 c1 89 00 02 80 04 00 00 00 40 00 05"
    )


def test_random_indices_cost_about_their_entropy():
    indices = random_k(10**6, 10**4, PLACE)
    assert 8.08 < 8 * len(bits.write_gaps(indices)) / len(indices) < 8.2


def plain(*indices):
    return b"\x01\x10" + varint(10, len(indices)) + bits.write_plain(np.array(indices), 10) + bytes(4 * len(indices))


def symbols(coded):
    return b"\x01\x04" + varint(10, 3, 10) + np.float32(1).tobytes() + coded


def deflated(data):
    return b"\x01" + bits.sized(zlib.compress(data, wbits=-15))


BAD = [
    (b"", "cut short"),
    (b"\x02\x00\x0a" + bytes(40), "wire format 2"),
    (b"\x01\x90", "unknown kind"),
    (b"\x01\x00\x0a" + bytes(39), "cut short"),
    (b"\x01\x00\x0a" + bytes(41), "1 bytes too many"),
    (b"\x01\x00" + varint(10**15), "about 1,000,000,000,000,000 values"),
    (b"\x01\x00" + b"\xff" * 20, "more than 63 bits"),
    (b"\x01\x30" + varint(10, 10**15), "1,000,000,000,000,000 entries"),
    (plain(3, 10), "out of range"),
    (plain(3, 3), "repeated"),
    (plain(4, 3), "out of order"),
    (b"\x01\x20" + varint(10, 1, 0, 10**15), "cut short"),
    (b"\x01\x20" + varint(10, 2, 0) + bits.sized(b"\x80"), "fewer indices"),
    (b"\x01\x20" + varint(10, 1, 0) + bits.sized(b"\x00\x01"), "out of range"),
    (b"\x01\x20" + varint(10, 1, 0) + bits.sized(b"\x80\x00") + bytes(4), "not as long"),
    (b"\x01\x00\x0a" + np.full(10, np.nan, "<f4").tobytes(), "not finite"),
    (b"\x01\x00\x0a" + np.full(10, 1e30, "<f4").tobytes(), "too large to add up"),
    (b"\x01\x04" + varint(10, 3, 0), "buckets of 0"),
    (b"\x01\x04" + varint(10, 3, 10) + np.float32(-1).tobytes(), "negative"),
    (symbols(b"\x00\xff\xff"), "symbol out of range"),
    (symbols(b"\x07"), "unknown coding"),
    (symbols(deflated(bytes(10**7))), "not as many"),
    (symbols(b"\x01" + bits.sized(b"\xff\xff")), "cannot be inflated"),
    (b"\x01\x07\x0a", "not expected here"),
    (wire.write_brief([1]), "not an update"),
]


@pytest.mark.parametrize(("message", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_message_is_refused_before_any_large_allocation(message, cause):
    tracemalloc.start()
    with pytest.raises(MessageError, match=cause):
        wire.read(message, 10, PLACE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


@settings(max_examples=120)
@given(messages(), st.integers(0, 99))
@pytest.mark.filterwarnings("error")
def test_fuzzed_messages_are_refused_or_sound(case, seed):
    (size, encoded), rng = case, np.random.default_rng(seed)
    with pytest.raises(MessageError):
        wire.read(encoded.message[: rng.integers(len(encoded.message))], size, PLACE)
    for _ in range(25):
        message = bytearray(encoded.message)
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(min(len(message), rng.choice([16, 10**9])) + 1)
            message[at : at + rng.integers(3)] = rng.bytes(rng.integers(3))
        try:
            packet = wire.read(bytes(message), size, PLACE)
        except MessageError:
            continue
        assert np.isfinite(as_vector(packet, size)).all()
        assert packet.indices is None or (np.diff(packet.indices, prepend=-1, append=size) > 0).all()
