"""Which node is which client. A client's number is its own to state, so it does not depend on when it joins."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from flwr.app import Error
from numpy.typing import NDArray

from fedplat.core.errors import MessageError, printable
from fedplat.core.messages import Reply, Task
from fedplat.data.preprocessing import Preprocessing
from fedplat.deployment.job import JobSpec, ModelSignature
from fedplat.deployment.signature import difference
from fedplat.flower.internals import ErrorCode
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import (
    Body,
    error_text,
    pack,
    unpack,
)
from fedplat.flower.protocol.messages import Farewell, Introduction
from fedplat.flower.protocol.payload import Payload
from fedplat.flower.server.messenger import Envelope, Messenger

events = logging.getLogger("fedplat.events")
_FAREWELL_S = 5.0


@dataclass(frozen=True)
class Expectation:
    """What the server knows of its clients before any has joined."""

    clients: int
    job: JobSpec
    signature: ModelSignature
    #: A numbered partition's size and hash; None if the server does not have the data set.
    partition: Callable[[int], tuple[int, str] | None]
    max_samples: int | None
    wants_labels: bool = False
    #: Whether the members are edges, and not clients.
    wants_edges: bool = False
    tally_size: int = 0
    #: For clients that read files of their own, or have frames.
    preprocessing: Preprocessing | None = None


@dataclass
class Member:
    introduction: Introduction
    node: int | None
    max_batch: int
    #: What its claim counts for. It changes only between rounds.
    samples: int = 0
    task: Task | None = None
    busy: bool = False
    reply: Reply | None = None
    label_counts: list[float] | None = None
    #: Why its latest task failed.
    trouble: str = ""

    @property
    def device(self) -> str:
        return printable(self.introduction.device, 60) or "device"


class Roster:
    """The `Population` of a deployment."""

    def __init__(self, messenger: Messenger, expected: Expectation) -> None:
        self._messenger, self.expected = messenger, expected
        #: The expected job, with the id that the transport gives it.
        self.job = expected.job
        self.members: dict[int, Member] = {}
        #: Why the latest nodes were turned away.
        self.refusals: list[str] = []
        self._greeted: set[int] = set()
        self._online: Mapping[int, int | None] = {}
        # Nodes that claim a number in use. Its holder may be dead, and not yet missed.
        self._queued: dict[int, tuple[Introduction, float]] = {}
        self._capped: set[int] = set()
        self._noun = "edge" if expected.wants_edges else "client"

    def samples(self, clients: Sequence[int]) -> list[int]:
        return [self.members[client].samples for client in clients]

    def max_batch(self, clients: Sequence[int]) -> list[int]:
        return [self.members[client].max_batch for client in clients]

    def widths(self, clients: Sequence[int]) -> list[float]:
        return [self.members[client].introduction.width for client in clients]

    def device_names(self, clients: Sequence[int]) -> list[str]:
        return [self.members[client].device for client in clients]

    @property
    def present(self) -> list[int]:
        return sorted(client for client, member in self.members.items() if member.node is not None)

    def able(self) -> NDArray[np.int64]:
        """The clients that could train now. This also settles what each one's samples count for."""
        most = self.expected.max_samples
        for client, member in self.members.items():
            claim = member.introduction.samples
            member.samples = claim if member.introduction.partition is not None else min(claim, most or claim)
            if member.samples < claim and client not in self._capped:
                self._capped.add(client)
                events.warning(
                    "Client %d claims %s samples, and counts for %s. deploy.max_samples sets that limit.",
                    *(client, f"{claim:,}", f"{member.samples:,}"),
                )
        return np.array([c for c in self.present if self.members[c].samples and self.members[c].max_batch], np.int64)

    def refresh(self) -> None:
        """Notice who has gone, and greet who has come."""
        online = self._messenger.link.nodes()
        if online is self._online and not self._queued and len(self._greeted) == len(online):
            return
        self._online = online
        for client, member in self.members.items():
            if member.node is not None and member.node not in online:
                member.node = None
                events.warning("%s %d is gone.", self._noun.title(), client)
        for node, (introduction, until_s) in list(self._queued.items()):
            if node not in online:
                del self._queued[node]
            elif self.members[introduction.client].node is None or time.monotonic() > until_s:
                del self._queued[node]
                self._seat(node, introduction)
        newcomers, self._greeted = online.keys() - self._greeted, set(online)
        if newcomers:
            known = self.expected.preprocessing
            hello = pack(self.job, Payload(known.as_json().encode() if known else b""))
            self._messenger.send(
                [Envelope(node, messages.HELLO, hello, partial(self._hear, node)) for node in newcomers]
            )

    def greet_again(self, node: int) -> None:
        """The node is no longer the client that was accepted."""
        self._greeted.discard(node)
        for member in self.members.values():
            if member.node == node:
                member.node = None

    def _hear(self, node: int, answer: Body) -> None:
        if node not in self._messenger.link.nodes():
            self._greeted.discard(node)
            return
        owner = self._messenger.owner_of(node)
        name = "a node" if owner is None else f"{self._noun} {owner}"
        if isinstance(answer, Error):
            if answer.code == ErrorCode.NODE_UNAVAILABLE:
                self._greeted.discard(node)
            else:
                signed = re.fullmatch(r"(client \d+): (.*)", text := error_text(answer))
                self._refuse(node, signed[1] if signed and owner is None else name, signed[2] if signed else text)
            return
        try:
            introduction, _ = unpack(answer, Introduction)
        except MessageError as error:
            self._refuse(node, name, str(error))
            return
        client = introduction.client
        if objection := self._objection(introduction, owner):
            self._refuse(node, f"{self._noun} {client if owner is None else owner}", objection)
        elif client in self.members and self.members[client].node is not None:
            self._queued[node] = introduction, time.monotonic() + self._messenger.link.silence_s + 1
        else:
            self._seat(node, introduction)

    def _objection(self, introduction: Introduction, owner: int | None) -> str | None:
        expected, client = self.expected, introduction.client
        if owner is not None and client != owner:
            return f"it has the key of client {owner}, and claims to be client {client}"
        if introduction.is_edge != expected.wants_edges:
            return (
                "this server takes edges alone"
                if expected.wants_edges
                else "it is an edge, and the server has no --edges"
            )
        if client >= expected.clients:
            if expected.wants_edges:
                return (
                    f"the experiment's edges run from 0 to {expected.clients - 1}. Raise strategy.clustering.clusters"
                )
            return f"the experiment's clients run from 0 to {expected.clients - 1}. Raise data.clients on the server"
        if introduction.is_edge:
            return difference(expected.signature, introduction.signature)
        own_data = introduction.partition is None
        known = None if own_data else expected.partition(client)
        if not own_data and known is None:
            return "it uses a partition of a data set that the server does not have. Give it its own data"
        if unlike := difference(expected.signature, introduction.signature):
            return unlike
        others = (member.introduction.signature.columns for number, member in self.members.items() if number != client)
        if introduction.signature.columns and set(others) - {"", introduction.signature.columns}:
            return (
                "its frame's columns are not the other clients', or are in another order. Give the server a frame as "
                "test_data, and every client then takes the order of that"
            )
        if len(introduction.label_counts or ()) != (expected.job.classes if expected.wants_labels else 0):
            return f"it reports label counts for {len(introduction.label_counts or ())} classes"
        if known is not None and known != (introduction.samples, introduction.partition):
            return (
                f"its partition of {introduction.samples:,} samples is not the server's of {known[0]:,}. "
                "Give both the same copy of the data set"
            )
        return None

    def _seat(self, node: int, introduction: Introduction) -> None:
        client = introduction.client
        before = self.members.get(client)
        if before and before.node is not None:
            self._refuse(node, f"{self._noun} {client}", "another node with that number is connected")
            return
        member = self.members[client] = replace(before or Member(introduction, node, 0), introduction=introduction)
        member.node, member.max_batch = node, introduction.max_batch
        if introduction.is_edge:
            events.info("Edge %d %s.", client, "is back" if before else "joined")
            return
        idle = "" if introduction.samples and introduction.max_batch else " It cannot train, and is never selected."
        events.info(
            "Client %d %s, with %s samples on %s%s.%s",
            *(client, "is back" if before else "joined", f"{introduction.samples:,}", member.device),
            *("" if introduction.max_batch else ", whose memory is too small", idle),
        )

    def _refuse(self, node: int, name: str, reason: str) -> None:
        self.refusals = [*self.refusals[-2:], f"Refused {name}: {reason.rstrip('.')}."]
        events.warning("%s", self.refusals[-1])
        farewell = pack(Farewell(refusal=reason.rstrip(".")))
        self._messenger.send([Envelope(node, messages.FAREWELL, farewell)])

    def dismiss(self) -> None:
        """Tell the nodes that the run is over, and give them a moment to hear it. Stock nodes stay for the next."""
        stock = {member.node for member in self.members.values() if not member.introduction.long_lived}
        nodes = self._messenger.link.nodes().keys() - stock
        self._messenger.ask(messages.FAREWELL, dict.fromkeys(nodes, pack(Farewell())), _FAREWELL_S)
