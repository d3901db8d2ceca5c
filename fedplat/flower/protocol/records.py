"""A message's content as Flower's records, which is how it crosses Flower's own SuperLink."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict

from fedplat.core.errors import MessageError
from fedplat.flower.protocol import content as contents
from fedplat.flower.protocol.content import HEADER_BYTES, Body, Content, ProtocolError
from fedplat.flower.protocol.payload import Payload

# Each Flower object costs a request. A small payload rides beside the header; a large one is an array, which Flower
# sends in chunks, and hashes and stores once for the whole cohort.
_INLINE_BYTES = 2**20
_RECORD, _ARRAYS, _RAW = "fedplat", "fedplat.payload", "fedplat.raw"
_AS_ARRAYS: WeakKeyDictionary[Payload, ArrayRecord] = WeakKeyDictionary()


def to_records(content: Content) -> RecordDict:
    payload, is_inline = content.payload, len(content.payload) <= _INLINE_BYTES
    inline = bytes(payload.data) if is_inline else b""
    records = RecordDict({_RECORD: ConfigRecord({"protocol": contents.PROTOCOL, "header": content.header})})
    records[_RECORD]["payload"] = inline  # type: ignore[assignment]
    if not is_inline:
        if payload not in _AS_ARRAYS:
            _AS_ARRAYS[payload] = ArrayRecord({_RECORD: Array("uint8", (len(payload),), _RAW, bytes(payload.data))})
        records[_ARRAYS] = _AS_ARRAYS[payload]
    return records


def from_records(records: RecordDict) -> Content:
    """They may hold anything."""
    # Flower's views by type, such as config_records, form cycles that would keep a payload until the collector runs.
    if not isinstance(record := records.get(_RECORD), ConfigRecord):
        raise MessageError("it is not a fedplat message")
    if (found := record.get("protocol")) != contents.PROTOCOL:
        raise ProtocolError(found)
    header, payload = record.get("header"), record.get("payload")
    if isinstance(arrays := records.get(_ARRAYS), ArrayRecord):
        array = arrays.get(_RECORD)
        is_raw = array is not None and (array.dtype, array.stype, array.shape) == ("uint8", _RAW, (len(array.data),))
        payload = array.data if array is not None and is_raw else None
    if not isinstance(payload, bytes):
        raise MessageError("its payload is not raw bytes")
    if not isinstance(header, str) or len(header) > HEADER_BYTES:
        raise MessageError(f"its header is not text of at most {HEADER_BYTES:,} characters")
    return Content(header, Payload(payload))


def reply_to(message: Message, body: Body | RecordDict) -> Message:
    """Flower would date a reply by this machine's clock, and the server drop it if that is far out."""
    reply = Message(to_records(body) if isinstance(body, Content) else body, reply_to=message)
    reply.metadata.created_at, reply.metadata.ttl = message.metadata.created_at, message.metadata.ttl
    return reply


def apology(client: int) -> RecordDict:
    """What every release answers to a message in another protocol."""
    return RecordDict({_RECORD: ConfigRecord({"protocol": contents.PROTOCOL, "client": client})})


def body_of(reply: Message) -> Body:
    """What cannot be read is an error that says why, and names the client if an apology does."""
    if reply.has_error():
        return reply.error
    try:
        return from_records(reply.content)
    except MessageError as error:
        record = reply.content.get(_RECORD)
        client = record.get("client") if isinstance(record, ConfigRecord) else None
        return Error(contents.REFUSED, f"client {client}: {error}" if isinstance(client, int) else str(error))
