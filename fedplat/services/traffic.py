"""Writes a hub's or a site's messages into its audit log, and counts them for its metrics."""

from __future__ import annotations

from collections import Counter
from typing import Literal

from fedplat.core.errors import printable
from fedplat.deployment.audit import Entry
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import Body, Error, size_and_hash

Direction = Literal["sent", "received"]
#: What people call each kind of message, and its answer.
KINDS = {
    messages.OFFERS: ("offers", "decisions"),
    messages.SURVEY: ("statistics request", "statistics"),
    messages.HELLO: ("greeting", "introduction"),
    messages.TRAIN: ("task", "update"),
    messages.FOLLOW_UP: ("follow-up", "follow-up answer"),
    messages.EVALUATE: ("scores request", "scores"),
    messages.SUM: ("secure sum request", "secure sum answer"),
    messages.FAREWELL: ("farewell", "farewell answer"),
}


def kind_of(asked: str, answer: Body | None = None) -> str:
    """Of a message, or of its answer."""
    return "error" if isinstance(answer, Error) else KINDS.get(asked, ("other", "other"))[answer is not None]


class Traffic:
    def __init__(self) -> None:
        self.messages, self.bytes = Counter[tuple[str, str]](), Counter[tuple[str, str]]()

    def entry(self, direction: Direction, kind: str, body: Body, job: int | None, **facts: object) -> Entry:
        size, digest = size_and_hash(body)
        self.messages[direction, kind] += 1
        self.bytes[direction, kind] += size
        said = {"reason": printable(body.reason or "")} if isinstance(body, Error) else {}
        return {"event": direction, "job": job, "kind": kind, "bytes": size, "sha256": digest, **said, **facts}
