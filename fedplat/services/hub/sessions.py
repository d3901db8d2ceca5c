"""A hub's connected sites, and what each has decided about the jobs that it has been offered."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from fedplat.core.errors import MessageError, printable
from fedplat.deployment.offers import Decision, Decisions, Offer, Offers
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import Body, Message, pack, unpack
from fedplat.flower.protocol.payload import Payload
from fedplat.flower.server.link import Outgoing
from fedplat.flower.server.nodes import Node

events = logging.getLogger("fedplat.events")
#: A site that has taken this long over its decisions no longer holds up the jobs behind them.
_DECIDING_S = 30.0
#: Each job that a site is to be offered, with its number as a client there.
Listing = Sequence[tuple[Offer, int]]


@dataclass(eq=False)
class Session:
    """A site, for as long as one node of it is connected."""

    node: Node
    name: str
    #: By the job's id.
    decisions: dict[str, Decision] = field(default_factory=dict)
    #: Its news and its jobs, as they were when it was last asked.
    asked: tuple[str, list[str]] | None = None
    #: When that was, while its answer is still to come.
    asked_s: float | None = None

    @property
    def is_deciding(self) -> bool:
        return self.asked_s is not None and time.monotonic() < self.asked_s + _DECIDING_S

    def doubt(self, job: str) -> None:
        """It has said that it is no longer at work on the job."""
        self.decisions.pop(job, None)
        self.asked = self.asked and ("", self.asked[1]) if self.asked_s else None

    def question(self, listing: Listing, payloads: dict[tuple[str, ...], Payload]) -> Outgoing | None:
        """The offers, unless it has decided on them as they are. Sites with the same ones share `payloads`."""
        ids = [offer.id for offer, _ in listing]
        if self.asked_s is not None or self.asked == (self.node.news, ids) or not self.node.news:
            return None
        self.asked, self.asked_s = (self.node.news, ids), time.monotonic()
        if (key := tuple(ids)) not in payloads:
            payloads[key] = Payload(f"[{','.join(offer.model_dump_json() for offer, _ in listing)}]".encode())
        content = pack(Offers(clients=[client for _, client in listing]), payloads[key])
        return Outgoing(secrets.token_hex(8), self.node.id, Message(messages.OFFERS, content), 0)

    def hear(self, answer: Body) -> str | None:
        """Gives the head of the site's audit log."""
        assert self.asked is not None
        self.asked_s, ids = None, self.asked[1]
        try:
            told = unpack(answer, Decisions)[0]
            if len(told.decisions) != len(ids):
                raise MessageError("it did not decide on each job")
        except MessageError as error:
            events.warning("Site %s gave no decisions: %s.", self.name, error)
            self.decisions = {}
            return None
        clean = (
            Decision.against(own.verdict, printable(own.rule), printable(own.reason, 1000)) for own in told.decisions
        )
        self.decisions = dict(zip(ids, clean, strict=True))
        return told.audit


class Sessions:
    def __init__(self, note: Callable[..., object]) -> None:
        self.by_name: dict[str, Session] = {}
        self.by_node: dict[int, Session] = {}
        self._note = note

    def follow(self, nodes: Sequence[Node], names: Mapping[int, str]) -> None:
        """Go by the nodes that are connected now."""
        for gone in self.by_node.keys() - {node.id for node in nodes}:
            del self.by_name[name := self.by_node.pop(gone).name]
            self._note("disconnected", site=name)
            events.warning("Site %s is gone.", name)
        for node in nodes:
            if node.id not in self.by_node and node.owner is not None:
                name = names.get(node.owner, f"client-{node.owner}")
                self.by_node[node.id] = self.by_name[name] = Session(node, name)
                self._note("connected", site=name)
                events.info("Site %s is connected.", name)
