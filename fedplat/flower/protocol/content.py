"""What a message holds: a JSON header and raw bytes. An answer may be an error instead."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from typing import TypeVar

from flwr.app import Error as Error
from pydantic import ValidationError

from fedplat.core.errors import MessageError, printable
from fedplat.core.spool import Bytes
from fedplat.deployment.job import Header
from fedplat.flower.internals import ErrorCode
from fedplat.flower.protocol.payload import Payload

#: The version of the protocol. Both sides must have the same.
PROTOCOL = 4
#: The longest header.
HEADER_BYTES = 2**18
#: Error codes of our own, beside Flower's.
REFUSED, STRANGER, STALE = 100, 101, 102
H = TypeVar("H", bound=Header)


@dataclass
class Content:
    header: str = ""
    payload: Payload = field(default_factory=Payload)


Body = Content | Error


@dataclass
class Message:
    """From a server to a node."""

    kind: str
    content: Content
    #: Which of a hub's jobs it belongs to.
    job: str = ""


class ProtocolError(MessageError):
    """The other side speaks another version."""

    def __init__(self, found: object) -> None:
        super().__init__(
            f"it speaks protocol {printable(str(found), 20)}, and this side {PROTOCOL}. "
            "Install the same release of fedplat on both"
        )


def pack(header: Header, payload: Payload | None = None) -> Content:
    return Content(json.dumps(header.model_dump()), Payload() if payload is None else payload)


def unpack(body: Body | None, kind: type[H]) -> tuple[H, Bytes]:
    """The header and payload of what may hold anything, be an error, or never have come."""
    content = content_of(body)
    try:
        return kind.model_validate_json(content.header), content.payload.data
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"].lower()])
        raise MessageError(f"its header is malformed ({printable(cause, 120)})") from None


def content_of(body: Body | None) -> Content:
    if not isinstance(body, Content):
        raise MessageError("it did not answer in time" if body is None else error_text(body))
    return body


def error_text(error: Error) -> str:
    if error.code == ErrorCode.NODE_UNAVAILABLE:
        return printable(error.reason or "") or "it went silent or lost its connection"
    return printable(error.reason or "") or f"it failed with Flower's error code {error.code}"


def size_and_hash(body: Body) -> tuple[int, str]:
    """For an audit log. Both ends of a message work out the same."""
    if isinstance(body, Error):
        text, size, rest = (body.reason or "").encode(), 0, str(int(body.code))
    else:
        text, size, rest = body.header.encode(), len(body.payload), body.payload.digest
    return len(text) + size, hashlib.sha256(text + b"\0" + rest.encode()).hexdigest()
