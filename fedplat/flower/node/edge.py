"""An edge: a client of the root that runs each lane on its own clients, as the root would."""

from __future__ import annotations

import copy
import logging
import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from flwr.app import Error, Message, RecordDict

from fedplat.clients.state.site_file import ClientMemory
from fedplat.compression import dense
from fedplat.core.errors import MessageError
from fedplat.core.weights import Weights
from fedplat.flower.node.handler import Handler
from fedplat.flower.protocol import edges, messages
from fedplat.flower.protocol.edges import Assignment, Listed, Members
from fedplat.flower.protocol.messages import EvaluateRequest, Hello, Introduction, Request, Terms
from fedplat.flower.server.status import StatusFile
from fedplat.flower.server.transport import FlowerTransport
from fedplat.server import exchange
from fedplat.server.lanes import Lane, Lanes, Server
from fedplat.strategies.clustering.base import Tiers

events = logging.getLogger("fedplat.events")
_HEADERS: dict[str, type[Request]] = {messages.LANE: Assignment, messages.EVALUATE: EvaluateRequest}


class Form(NamedTuple):
    """The model, whole or factorised: what runs it, and weights of its shapes."""

    server: Server
    like: Weights


@dataclass(eq=False)
class Edge(Handler):
    number: int
    transport: FlowerTransport
    terms: Terms
    tiers: Tiers
    whole: Form
    low_rank: Form | None
    memory: ClientMemory
    status_file: StatusFile
    noun = "edge"

    def __post_init__(self) -> None:
        super().__init__(self.number)

    def _introduce(self, hello: Hello, preprocessing: bytes) -> Introduction:
        if hello.classes != (own := self.transport.roster.expected.hello).classes:
            raise MessageError(f"it has {own.classes:,} classes, and the root {hello.classes:,}")
        if hello.offer.labels != own.offer.labels:
            raise MessageError("it reads labels in another way than the root. Give both the same experiment file")
        if hello.preprocessing != own.preprocessing:
            raise MessageError("it prepares the data otherwise than the root. Give both the same files")
        return Introduction(
            client=self.number,
            samples=1,
            max_batch=1,
            device="edge",
            partition=None,
            long_lived=True,
            terms=self.terms,
            is_edge=True,
        )

    def _work(self, message: Message, began_s: float, withdrawn: threading.Event) -> RecordDict | Error:
        kind, transport = message.metadata.message_type, self.transport
        if kind == messages.MEMBERS:
            return messages.pack(self._members())
        if kind not in _HEADERS:
            raise MessageError("it was sent a kind of message that an edge does not take")
        request, payload = messages.unpack(message, _HEADERS[kind])
        if error := self._is_stranger(request):
            return error
        if (form := self.low_rank if request.factorised else self.whole) is None:
            raise MessageError("it was sent a factorised model, and its experiment has none")
        transport.factorised, transport.withdrawn, model = (
            request.factorised,
            withdrawn,
            dense.decode(payload, form.like),
        )
        if isinstance(request, Assignment):
            return self._play(request, form.server, Weights(model.vector, model.buffers, request.version))
        asked = [
            client for client in transport.present if isinstance(request, EvaluateRequest) and client in request.clients
        ]
        return messages.pack_scores(transport.evaluate([(model, asked)], request.round))

    def _members(self) -> Members:
        self.status_file.waiting = not self.transport.has(1)
        members = ((client, self.transport.roster.members[client]) for client in self.transport.present)
        return Members(
            clients=[Listed(client=c, samples=m.samples, max_batch=m.max_batch, device=m.device) for c, m in members]
        )

    def _play(self, assignment: Assignment, server: Server, weights: Weights) -> RecordDict:
        plans, tiers = {client: planned.plan() for client, planned in assignment.plans}, self.tiers
        if strangers := plans.keys() - self.transport.roster.members.keys():
            raise MessageError(f"it has restarted, and client {min(strangers)} is not back yet")
        lane = Lane(weights, plans, assignment.wanted, self.number, tiers.rounds, tiers.in_sequence)
        before = self._state_before(assignment)
        state = copy.deepcopy(before)
        self.transport.restore(state["clients"])
        parts = defaultdict(dict, state["parts"])
        try:
            lanes = Lanes(server, assignment.round, weights, parts)
            exchange.side_by_side(self.transport, server.strategy.schedule, [lanes.play(lane)])
        finally:
            self.transport.withdraw_all()
        with self.transport.checkpointing() as clients:
            after = {"clients": clients, "parts": dict(parts)}
            self.memory.values.update(era=assignment.era, round=assignment.round, before=before, after=after)
            self.memory.save()
        self.tasks, self.status_file.round = self.tasks + 1, assignment.round
        events.info("Round %d: %d of %d clients took part.", assignment.round, len(lane.used), len(plans))
        return edges.report_of(lane, assignment.round)

    def _state_before(self, assignment: Assignment) -> dict[str, Any]:
        """A root that resumes may ask for the last round again, so the state before that is kept too."""
        values = self.memory.values
        if values.get("era") != assignment.era:
            return {"clients": {"run": assignment.run}, "parts": {}}
        state: dict[str, Any] = values["before" if values["round"] >= assignment.round else "after"]
        return state
