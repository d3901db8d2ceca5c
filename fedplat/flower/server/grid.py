"""Flower's `Grid` over a SuperLink in this process."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from fedplat.flower import internals
from fedplat.flower.internals import Run
from fedplat.flower.server.pending import PendingMessages

_LONGEST_WAIT_S = 0.2


class SingleRunGrid(Grid):
    """What fedplat's grids have in common: they belong to one run."""

    def __init__(self, run: Run) -> None:
        self.set_run(run)
        #: What Flower would pass to a ServerApp beside the grid.
        self.context = Context(run.run_id, internals.SUPERLINK_NODE_ID, {}, RecordDict(), {})

    def set_run(self, run: Run) -> None:
        self._run = run
        internals.speak_as_server(run.run_id)

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)


class SuperLinkGrid(SingleRunGrid):
    def __init__(self, pending: PendingMessages) -> None:
        super().__init__(pending.core.run)
        self.pending = pending

    def get_node_ids(self) -> Iterable[int]:
        return self.pending.core.online()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return [self.pending.send(message) for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self.pending.collect(message_ids)

    def wait(self, most_s: float) -> None:
        """Return once a reply or a node may have come. Nothing signals a node's silence, so the wait is short."""
        self.pending.changed.wait(min(most_s, _LONGEST_WAIT_S))
        self.pending.changed.clear()

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        unanswered, replies = set(self.push_messages(messages)), list[Message]()
        until_s = time.monotonic() + (math.inf if timeout is None else timeout)
        while unanswered and time.monotonic() < until_s:
            self.wait(until_s - time.monotonic())
            replies += self.pull_messages(unanswered)
            unanswered -= {reply.metadata.reply_to_message_id for reply in replies}
        for message_id in unanswered:
            self.pending.withdraw(message_id)
        return replies
