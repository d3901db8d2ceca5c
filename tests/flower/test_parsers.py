import json
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Message, RecordDict
from hypothesis import example, given
from hypothesis import strategies as st

from fedplat.compression import dense
from fedplat.core.errors import InputError, MessageError, printable
from fedplat.core.updates import DenseDeltas
from fedplat.core.weights import Weights
from fedplat.deployment.address import Address
from fedplat.deployment.job import JobSpec
from fedplat.flower import internals
from fedplat.flower.protocol import fleet, messages, records
from fedplat.flower.protocol.content import Content, pack, size_and_hash, unpack
from fedplat.flower.protocol.payload import Payload
from fedplat.flower.protocol.stored_delta import StoredDelta

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


def message_of(content):
    internals.speak_as_server(1)
    return Message(content, 5, "train")


@given(
    st.ip_addresses().map(str) | st.from_regex(r"[a-z]{1,9}(\.[a-z]{1,9}){0,2}", fullmatch=True), st.integers(0, 65535)
)
def test_an_address_reads_as_it_prints(host, port):
    assert Address.parse(str(Address(host, port)), "") == (host, port)


@given(st.text() | st.text("0123456789.:[]af"))
def test_any_text_is_an_address_or_a_clear_error(text):
    try:
        address = Address.parse(text, "--listen")
    except InputError as error:
        assert str(error).startswith("--listen: found")  # noqa: PT017
    else:
        assert Address.parse(str(address), "") == address


@pytest.mark.parametrize(
    ("text", "loopback"),
    [
        *((text, True) for text in ("9000", "LocalHost", "127.1.2.3:1", "[::1]:5")),
        *((text, False) for text in ("0.0.0.0", "[::]:1", "localhost.example.org", "127.0.0.1.example.org")),
    ],
)
def test_what_is_loopback(text, loopback):
    assert Address.parse(text, "").is_loopback == loopback


VALID_RESULT = dict.fromkeys(messages.Result.model_fields, 1) | {"label_counts": [1, 0]}


@given(st.sampled_from(list(messages.Result.model_fields)), JSON)
@example("steps", 2)
def test_any_value_in_a_header_is_read_or_refused(key, value):
    fields = VALID_RESULT | {key: value}
    try:
        result, _ = unpack(Content(json.dumps(fields)), messages.Result)
    except MessageError as error:
        assert f"malformed ({key}" in str(error)  # noqa: PT017
    else:
        # A loss may be negative, and label counts are a list.
        assert getattr(result, key) == value
        assert key == "loss" or all(0 <= number <= 1e40 for number in np.ravel(value or 0))


@pytest.mark.parametrize("size", [0, 5, 2**20, 2**20 + 1, 11 * 2**20])
def test_a_payload_survives_flowers_objects(size):
    data = torch.randint(256, (size,), dtype=torch.uint8).numpy().tobytes()
    tree, objects = internals.deflate(message_of(records.to_records(pack(JobSpec(classes=3), Payload(data)))))
    contents = {name: item.deflate() for name, item in objects.items()}
    assert list(contents) == internals.object_ids(tree)
    assert sum(map(len, contents.values())) < size + 1500
    received = internals.inflate(tree.object_id, contents, size + 1000)
    assert unpack(records.body_of(received), JobSpec) == (JobSpec(classes=3), data)


@given(st.integers(0, 2**21) | st.sampled_from([2**18, 2**18 + 1, 2**19, 2**24 + 64]), st.booleans())
def test_a_payload_survives_its_pieces(size, is_blank):
    content = Content("header", Payload(bytes(size) if is_blank else np.random.default_rng(size).bytes(size)))
    arriving = fleet.from_proto(*fleet.to_proto(content, internals.message_pb2.Metadata()), size, Path())
    for piece_id in content.payload.piece_ids:
        arriving.assembly.add(piece_id, content.payload.piece(content.payload.places[piece_id]))
    whole = arriving.whole()
    assert (bytes(whole.payload.data), size_and_hash(whole)) == (content.payload.data, size_and_hash(content))


class Bomb(Array):
    """An array that names its one chunk thousands of times."""

    def slice_array(self):
        return super().slice_array() * 5000


Bomb.__qualname__ = "Array"


def arrays(array):
    (record := ArrayRecord())["fedplat"] = array
    return lambda found: found.update({"fedplat.payload": record})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda found: found["fedplat"].update(payload="text"), "its payload is not raw bytes"),
        (arrays(Array("float64", (8,), "fedplat.raw", bytes(8))), "its payload is not raw bytes"),
        (arrays(Array("uint8", (10**12,), "fedplat.raw", bytes(8))), "its payload is not raw bytes"),
        (lambda found: found["fedplat"].update(protocol=7, client=3), "client 3: it speaks protocol 7"),
        (lambda found: found.clear(), "it is not a fedplat message"),
    ],
)
def test_records_that_are_not_ours_become_a_refusal(change, cause):
    change(found := records.to_records(Content()))
    assert records.body_of(message_of(found)).reason.startswith(cause)


def test_a_small_message_cannot_unpack_to_a_large_one():
    arrays(Bomb("uint8", (1,), "fedplat.raw", bytes(100_000)))(found := RecordDict())
    tree, objects = internals.deflate(message_of(found))
    with pytest.raises(MessageError, match="its arrays would unpack to 500,"):
        internals.inflate(tree.object_id, {name: item.deflate() for name, item in objects.items()}, 10**6)


@given(st.integers(1, 9) | st.just(2**20 + 3), st.floats(-3, 3))
def test_a_stored_delta_is_the_dense_one(size, weight):
    delta, factors = torch.randn(size), torch.rand(size)
    vector, _ = dense.parse(dense.encode(like := Weights(delta, {}), Path()), like)
    stored, held, weights = StoredDelta(vector, delta), DenseDeltas(delta[None]), torch.tensor([weight])
    assert torch.equal(stored.weighted_sum(weights), held.weighted_sum(weights))
    assert torch.equal(stored.dense(), held.dense())
    torch.testing.assert_close(stored.norms([0], factors), held.norms([0], factors), rtol=1e-3, atol=0)


@given(st.binary(max_size=50) | st.sampled_from([b"Array  2\0{}", b"Message  0\0", b"RecordDict  2\0{}"]))
def test_any_bytes_are_a_message_or_refused(content):
    with pytest.raises(MessageError):
        internals.inflate("root", {"root": content}, 1000)


DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]


@given(
    st.integers(1, 9), st.lists(st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=2)), max_size=4)
)
def test_dense_bytes_give_back_every_tensor(size, buffers):
    weights = Weights(
        torch.randn(size), {str(n): (9 * torch.rand(shape)).to(t) for n, (t, shape) in enumerate(buffers)}
    )
    data = dense.encode(weights)
    assert len(data) == 3 + 4 * size + sum(buffer.nbytes for buffer in weights.buffers.values())
    like = Weights(torch.zeros(size), {name: torch.zeros_like(buffer) for name, buffer in weights.buffers.items()})
    torch.testing.assert_close(vars(dense.decode(data, like)), vars(weights), rtol=0, atol=0)


@given(st.text())
def test_foreign_text_stays_on_one_short_line(text):
    shown = printable(text, 20)
    assert shown.isprintable()
    assert len(shown) <= 20
