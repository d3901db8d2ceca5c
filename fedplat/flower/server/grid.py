"""A `Link` over one of Flower's own grids, as under `flwr run`."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from flwr.app import Error, Message
from flwr.serverapp import Grid

from fedplat.core.errors import RunError
from fedplat.flower.internals import ErrorCode
from fedplat.flower.protocol import records
from fedplat.flower.protocol.content import Body
from fedplat.flower.server.link import Outgoing

_POLL_S = 0.1
#: How much longer than it is waited for a message is kept.
_SPARE_TTL_S = 3600.0


class GridLink:
    """Such a grid cannot withdraw a message, wake us, limit an answer, or say whose key a node has."""

    #: Flower's own SuperLink counts a node as online for two heartbeats of 30 s.
    silence_s = 60.0
    spool = None

    def __init__(self, grid: Grid) -> None:
        self._grid, self._nodes = grid, dict[int, None]()
        #: Our id of each message, by Flower's. A withdrawn one is still collected, or the SuperLink would keep it.
        self._ids: dict[str, str] = {}
        self._unsent: list[tuple[str, Body]] = []

    def nodes(self) -> Mapping[int, None]:
        if (found := dict.fromkeys(self._grid.get_node_ids())) != self._nodes:
            self._nodes = found
        return self._nodes

    def awaited(self, clients: int) -> int:
        return clients

    def send(self, messages: Sequence[Outgoing]) -> None:
        theirs = [
            Message(
                records.to_records(sent.message.content),
                sent.node,
                sent.message.kind,
                ttl=None if sent.wait_s is None else sent.wait_s + _SPARE_TTL_S,
            )
            for sent in messages
        ]
        ids = list(self._grid.push_messages(theirs)) if theirs else []
        if len(ids) != len(messages):
            raise RunError(f"the SuperLink took {len(ids)} of {len(messages)} messages. Its own log says why.")
        for their_id, sent in zip(ids, messages, strict=True):
            if their_id:
                self._ids[their_id] = sent.id
            else:
                self._unsent.append((sent.id, Error(ErrorCode.NODE_UNAVAILABLE)))

    def withdraw(self, message_id: str) -> None:
        pass

    def collect(self) -> list[tuple[str, Body]]:
        answers, self._unsent = self._unsent, []
        for reply in self._grid.pull_messages(list(self._ids)) if self._ids else ():
            if own_id := self._ids.pop(reply.metadata.reply_to_message_id, None):
                answers.append((own_id, records.body_of(reply)))
        return answers

    def wait(self, most_s: float) -> None:
        time.sleep(min(max(most_s, 0.0), _POLL_S))
