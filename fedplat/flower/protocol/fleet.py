"""How a fedplat server and its nodes use Flower's Fleet API.

A message carries its records itself, where Flower's SuperLink has each one fetched by a request of its own. A large
payload is left out of them, and its pieces are the objects in the message's tree.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from flwr.app import ConfigRecord, Error

from fedplat.core.errors import MessageError
from fedplat.core.spool import SMALL_BYTES
from fedplat.flower import internals
from fedplat.flower.internals import ObjectTree, message_pb2
from fedplat.flower.protocol.content import HEADER_BYTES, Body, Content
from fedplat.flower.protocol.payload import Assembly, Payload
from fedplat.flower.protocol.records import from_records, to_records

#: These HTTP headers add what the Fleet API lacks. Both sides state their protocol.
PROTOCOL_HEADER = "fedplat-protocol"
#: The id that the node was given when it was activated.
NODE_HEADER = "fedplat-node"
#: On a poll, the messages that the node is at work on. One that it lost on the way is sent again.
HOLDING_HEADER = "fedplat-holding"
#: On the answer, those of them that are no longer wanted.
WITHDRAWN_HEADER = "fedplat-withdrawn"
#: On a poll, the seconds that it may be held open. On the answer, what the server would like for the next.
HOLD_HEADER = "fedplat-hold"
#: On a poll, a word that changes whenever a site may have changed its mind about a job.
NEWS_HEADER = "fedplat-news"
#: On a registration, the invitation. On the answer, the site's name and the authority's certificate.
TOKEN_HEADER, NAME_HEADER, AUTHORITY_HEADER = "fedplat-token", "fedplat-name", "fedplat-authority"
#: The least and the most seconds that a poll is held.
HOLD_S, LONGEST_HOLD_S = 2.0, 25.0
#: The longest request that announces a reply. JSON's escapes and the list of pieces take room.
ANNOUNCEMENT_BYTES = 2 * HEADER_BYTES + SMALL_BYTES + 2**21
_SIZE_RECORD = "fedplat.pieces"


def to_proto(body: Body, metadata: message_pb2.Metadata) -> tuple[message_pb2.Message, ObjectTree]:
    tree = ObjectTree(object_id=metadata.message_id)
    if isinstance(body, Error):
        return message_pb2.Message(metadata=metadata, error=internals.error_to_proto(body)), tree
    pieces = body.payload.piece_ids
    records = to_records(Content(body.header) if pieces else body)
    if pieces:
        records[_SIZE_RECORD] = ConfigRecord({"bytes": len(body.payload)})
        tree.children.extend(ObjectTree(object_id=piece_id) for piece_id in pieces)
    return message_pb2.Message(metadata=metadata, content=internals.recorddict_to_proto(records)), tree


class Arriving(NamedTuple):
    """A message's body. If it has an `assembly`, its payload is still to come."""

    body: Body
    assembly: Assembly | None = None

    def whole(self) -> Body:
        if self.assembly is None or isinstance(self.body, Error):
            return self.body
        return Content(self.body.header, self.assembly.finish())


def from_proto(message: message_pb2.Message, tree: ObjectTree, most_bytes: int, spool: Path) -> Arriving:
    """They may hold anything."""
    if message.HasField("error"):
        return Arriving(Error(message.error.code, message.error.reason[:2000]))
    try:
        records = internals.recorddict_from_proto(message.content)
        size = records[_SIZE_RECORD]["bytes"] if tree.children else None
    except Exception as error:
        raise MessageError(f"Flower cannot read it ({type(error).__name__})") from error
    content = from_records(records)
    if not isinstance(size := len(content.payload) if size is None else size, int) or size > most_bytes:
        raise MessageError(f"it is larger than the {most_bytes:,} bytes that it may have")
    if not tree.children:
        return Arriving(content)
    assembly = Assembly(size, [child.object_id for child in tree.children], spool)
    return Arriving(Content(content.header, Payload()), assembly)
