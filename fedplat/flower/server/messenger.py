"""Sends messages over any `Grid`, and hands each answer to whoever asked, once."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from fedplat.core.errors import RunError
from fedplat.flower.internals import ErrorCode
from fedplat.flower.server.grid import SuperLinkGrid

_STOCK_POLL_S = 0.1
#: How much longer than it is waited for a message is kept.
SPARE_TTL_S = 3600.0
#: Flower's own SuperLink counts a node as online for two heartbeats of 30 s.
_STOCK_SILENCE_S = 60.0


@dataclass(frozen=True)
class Envelope:
    node: int
    kind: str
    content: RecordDict
    on_answer: Callable[[Message], None]


class Messenger:
    """A grid of Flower's own cannot withdraw a message, wake us, or say whose key a node has. Ours can."""

    def __init__(self, grid: Grid, silence_s: float) -> None:
        self._grid = grid
        self._pending = grid.pending if isinstance(grid, SuperLinkGrid) else None
        self._waiting: dict[str, Callable[[Message], None]] = {}
        #: The longest that a dead node stays listed.
        self.silence_s = silence_s if self._pending else _STOCK_SILENCE_S

    def nodes(self) -> set[int]:
        return set(self._grid.get_node_ids())

    def allow_payloads(self, size: int) -> None:
        if self._pending:
            self._pending.payload_bytes = size

    def owner_of(self, node: int) -> int | None:
        return self._pending.owners.get(node) if self._pending else None

    def name(self, node: int, name: str) -> None:
        if self._pending:
            self._pending.names[node] = name

    def send(self, envelopes: Sequence[Envelope], ttl_s: float | None = None) -> list[str]:
        messages = [Message(envelope.content, envelope.node, envelope.kind, ttl=ttl_s) for envelope in envelopes]
        ids = list(self._grid.push_messages(messages)) if messages else []
        if len(ids) != len(envelopes):
            raise RunError(f"the SuperLink took {len(ids)} of {len(envelopes)} messages. Its own log says why.")
        for message_id, message, envelope in zip(ids, messages, envelopes, strict=True):
            if message_id:
                self._waiting[message_id] = envelope.on_answer
            else:
                envelope.on_answer(Message(Error(ErrorCode.NODE_UNAVAILABLE), reply_to=message))
        return ids

    def ask(self, kind: str, contents: Mapping[int, RecordDict], most_s: float) -> dict[int, Message]:
        """Send each node a message, and wait. A node that is gone answers with an error, and a slow one not at all."""
        answers: dict[int, Message] = {}
        envelopes = [
            Envelope(node, kind, content, partial(answers.__setitem__, node)) for node, content in contents.items()
        ]
        ids = self.send(envelopes, most_s + SPARE_TTL_S)
        until_s = time.monotonic() + most_s
        try:
            self.deliver()
            while len(answers) < len(envelopes) and time.monotonic() < until_s:
                self.wait(until_s - time.monotonic())
                self.deliver()
        finally:
            for message_id in ids:
                self.withdraw(message_id)
        return answers

    def withdraw(self, message_id: str) -> None:
        if self._pending:
            self._waiting.pop(message_id, None)
            self._pending.withdraw(message_id)
        elif message_id in self._waiting:
            # The late answer is still collected, or the SuperLink would keep it.
            self._waiting[message_id] = lambda answer: None

    def deliver(self) -> None:
        for answer in self._grid.pull_messages(list(self._waiting)) if self._waiting else ():
            if on_answer := self._waiting.pop(answer.metadata.reply_to_message_id, None):
                on_answer(answer)

    def wait(self, most_s: float) -> None:
        if isinstance(self._grid, SuperLinkGrid):
            self._grid.wait(max(most_s, 0.0))
        else:
            time.sleep(min(max(most_s, 0.0), _STOCK_POLL_S))
