"""The seam between a run and whatever carries its messages: our gateway, a hub, or Flower's own SuperLink."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from fedplat.flower.protocol.content import Body, Message


class Outgoing(NamedTuple):
    id: str
    node: int
    message: Message
    #: The largest payload that its answer may have.
    most_bytes: int
    #: How long its answer is waited for at most; None for no limit.
    wait_s: float | None = None


class Link(Protocol):
    """Each message that is not withdrawn gets one answer. It is an error if the node goes."""

    @property
    def silence_s(self) -> float:
        """The longest that a dead node stays listed."""

    @property
    def spool(self) -> Path | None:
        """The folder for large payloads; None if they are to be in memory."""

    def nodes(self) -> Mapping[int, int | None]:
        """Those that are connected, with the client that each one's key is for. It is one object until they change."""

    def awaited(self, clients: int) -> int:
        """How many to wait for, where a run would like so many. A hub knows that some will not come."""

    def send(self, messages: Sequence[Outgoing]) -> None: ...

    def withdraw(self, message_id: str) -> None: ...

    def collect(self) -> list[tuple[str, Body]]:
        """The answers that have come since the last call, by the ids of their messages."""

    def wait(self, most_s: float) -> None:
        """Return once an answer or a node may have come, or sooner."""
