"""Sends messages over any `Link`, and hands each answer to whoever asked, once."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from fedplat.flower.protocol.content import Body, Content, Message
from fedplat.flower.server.link import Link, Outgoing


@dataclass(frozen=True)
class Envelope:
    node: int
    kind: str
    content: Content
    on_answer: Callable[[Body], None] = lambda answer: None


class Messenger:
    def __init__(self, link: Link, most_bytes: int) -> None:
        """`most_bytes` is the largest payload that an answer may have."""
        self.link, self._most_bytes = link, most_bytes
        self._waiting: dict[str, Callable[[Body], None]] = {}

    def owner_of(self, node: int) -> int | None:
        return self.link.nodes().get(node)

    def send(self, envelopes: Sequence[Envelope], wait_s: float | None = None) -> list[str]:
        messages = []
        for envelope in envelopes:
            self._waiting[message_id := secrets.token_hex(8)] = envelope.on_answer
            message = Message(envelope.kind, envelope.content)
            messages.append(Outgoing(message_id, envelope.node, message, self._most_bytes, wait_s))
        if messages:
            self.link.send(messages)
        return [message.id for message in messages]

    def ask(self, kind: str, contents: Mapping[int, Content], most_s: float) -> dict[int, Body]:
        """Send each node a message, and wait. A node that is gone answers with an error, and a slow one not at all."""
        answers: dict[int, Body] = {}
        envelopes = [
            Envelope(node, kind, content, partial(answers.__setitem__, node)) for node, content in contents.items()
        ]
        ids, until_s = self.send(envelopes, most_s), time.monotonic() + most_s
        try:
            self.deliver()
            while len(answers) < len(envelopes) and time.monotonic() < until_s:
                self.link.wait(until_s - time.monotonic())
                self.deliver()
        finally:
            for message_id in ids:
                self.withdraw(message_id)
        return answers

    def withdraw(self, message_id: str) -> None:
        if self._waiting.pop(message_id, None):
            self.link.withdraw(message_id)

    def deliver(self) -> None:
        for message_id, answer in self.link.collect():
            if on_answer := self._waiting.pop(message_id, None):
                on_answer(answer)
