import json
import time

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from hypothesis import example, given
from hypothesis import strategies as st

from fedplat.compression import dense
from fedplat.core.errors import InputError, MessageError, printable
from fedplat.core.weights import Weights
from fedplat.deployment.address import Address
from fedplat.deployment.job import JobSpec
from fedplat.deployment.keys import Keys
from fedplat.flower import internals
from fedplat.flower.protocol import messages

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
    record = ConfigRecord({"protocol": messages.PROTOCOL, "header": json.dumps(fields), "payload": b""})
    try:
        result, _ = messages.unpack(message_of(RecordDict({"fedplat": record})), messages.Result)
    except MessageError as error:
        assert f"malformed ({key}" in str(error)  # noqa: PT017
    else:
        # A loss may be negative, and label counts are a list.
        assert getattr(result, key) == value
        assert key == "loss" or all(0 <= number <= 1e40 for number in np.ravel(value or 0))


@pytest.mark.parametrize("size", [0, 5, 2**20, 2**20 + 1, internals.CHUNK_BYTES * 2 + 3])
def test_a_payload_survives_flowers_objects(size):
    data = torch.randint(256, (size,), dtype=torch.uint8).numpy().tobytes()
    tree, objects = internals.deflate(message_of(messages.pack(JobSpec(classes=3), messages.Payload(data))))
    contents = {name: item.deflate() for name, item in objects.items()}
    assert list(contents) == internals.object_ids(tree)
    assert sum(map(len, contents.values())) < size + 1500
    received = internals.inflate(tree.object_id, contents, size + 1000)
    assert messages.unpack(received, JobSpec) == (JobSpec(classes=3), data)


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


def test_a_new_key_works_at_once(tmp_path):
    keys = Keys.create(tmp_path / "keys", Address.parse("localhost:9460", ""))
    keys.issue(1)
    assert keys.client_of((keys.folder / "allowed/0.pub").read_bytes()) == 0
    time.sleep(0.02)
    keys.issue(2)
    assert keys.client_of((keys.folder / "allowed/1.pub").read_bytes()) == 1
