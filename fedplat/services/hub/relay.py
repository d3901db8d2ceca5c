"""What a hub and the process of one of its jobs tell each other, and the job's `Link` through the hub."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fedplat.flower.protocol.content import Body
from fedplat.flower.server.link import Outgoing
from fedplat.services.hub.folder import Job, State
from fedplat.services.processes import Connect

_LONGEST_WAIT_S = 0.2


class Ended(NamedTuple):
    #: A job that is queued again goes on from its last round once it has sites.
    state: State
    cause: str = ""


class Order(NamedTuple):
    job: Job
    folder: Path
    run_folder: Path
    #: The nodes that have accepted the job, each with its number as a client.
    nodes: dict[int, int]
    #: If the job is not to go on, how it ends once its rounds so far have been made into a model.
    ending: Ended | None = None


class Nodes(NamedTuple):
    nodes: dict[int, int]


class Answers(NamedTuple):
    answers: list[tuple[str, Body]]


class Cancel(NamedTuple):
    pass


class Send(NamedTuple):
    messages: Sequence[Outgoing]


class Withdraw(NamedTuple):
    id: str


class Progress(NamedTuple):
    round: int
    accuracy: float | None


class Interrupted(Exception):
    """The job cannot go on now. It is no `RunError`, so that no code on the way takes it for a failed run."""

    def __init__(self, state: State) -> None:
        self.state = state


class RelayLink:
    def __init__(self, order: Order, connect: Connect) -> None:
        self.silence_s, self.spool = order.job.silence_s, order.folder
        self._nodes, self._least = order.nodes, order.job.min_clients or 1
        self._answers, self._changed = deque[tuple[str, Body]](), threading.Event()
        self._is_cancelled = self._is_detached = False
        self.channel = connect(self._hear)

    def _hear(self, value: object) -> None:
        if isinstance(value, Nodes):
            self._nodes = value.nodes
        elif isinstance(value, Answers):
            self._answers.extend(value.answers)
        elif isinstance(value, Cancel):
            self._is_cancelled = True
        self._changed.set()

    def detach(self) -> None:
        """From now on it has no nodes, and interrupts nothing."""
        self._is_detached = True

    def _check(self) -> None:
        """A round that loses the sites that it needs is not finished without them, but run again."""
        if not self._is_detached and (self._is_cancelled or len(self._nodes) < self._least):
            raise Interrupted("cancelled" if self._is_cancelled else "queued")

    def nodes(self) -> Mapping[int, int]:
        return {} if self._is_detached else self._nodes

    def awaited(self, clients: int) -> int:
        """The hub has already waited for the sites that are not here."""
        self._check()
        return max(min(clients, len(self._nodes)), self._least)

    def send(self, messages: Sequence[Outgoing]) -> None:
        self.channel.send(Send(messages))

    def withdraw(self, message_id: str) -> None:
        self.channel.send(Withdraw(message_id))

    def collect(self) -> list[tuple[str, Body]]:
        # The hub tells of a node's going before it fails that node's messages.
        answers = [self._answers.popleft() for _ in range(len(self._answers))]
        self._check()
        return answers

    def wait(self, most_s: float) -> None:
        self._changed.wait(min(max(most_s, 0.0), _LONGEST_WAIT_S))
        self._changed.clear()
