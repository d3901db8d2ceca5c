"""An edge's side of the protocol. It is a client of the root, and runs the round loop over its own clients."""

from __future__ import annotations

import copy
import logging
import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fedplat.clients.state.site_file import StateFile
from fedplat.compression import dense
from fedplat.core.errors import JobRefused, MessageError
from fedplat.core.messages import EdgeTask
from fedplat.core.run_format import Outcome
from fedplat.core.weights import Weights
from fedplat.deployment.job import JobSpec
from fedplat.deployment.policy import Policy
from fedplat.flower.node.handler import Handler
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import (
    Body,
    Content,
    Message,
    pack,
    unpack,
)
from fedplat.flower.protocol.edges import MOVES, USES, Assignment, Listed, Members, Moves, Use, Uses, pack_report
from fedplat.flower.protocol.messages import EvaluateRequest, Introduction, Request
from fedplat.flower.server.edge_clients import EdgeClients
from fedplat.flower.server.status import StatusFile
from fedplat.server.edges import run_edge
from fedplat.server.state import Server
from fedplat.server.waiting import run_to_end

events = logging.getLogger("fedplat.events")
_HEADERS: dict[str, type[Request]] = {messages.ASSIGNMENT: Assignment, messages.EVALUATE: EvaluateRequest}


class EdgeVariant(NamedTuple):
    """For one variant of the model: the server that runs it, and weights of its shapes."""

    server: Server
    like: Weights


@dataclass(eq=False)
class EdgeHandler(Handler):
    number: int
    transport: EdgeClients
    policy: Policy
    variants: Mapping[str, EdgeVariant]
    file: StateFile
    status_file: StatusFile
    noun = "edge"

    def __post_init__(self) -> None:
        super().__init__(self.number, self.file.folder)
        #: What the root said before its latest request for scores.
        self._uses: list[Use] = []

    def _introduce(self, job: JobSpec, preprocessing: bytes) -> Introduction:
        own = self.transport.roster.expected
        self.policy.check(job)
        if job.classes != own.job.classes:
            raise JobRefused(f"it has {own.job.classes} classes, and the root {job.classes}")
        if job.preprocessing != own.job.preprocessing:
            raise JobRefused("it prepares the data otherwise than the root. Give both the same files")
        return Introduction(
            client=self.number,
            samples=1,
            max_batch=1,
            device="edge",
            partition=None,
            long_lived=True,
            signature=own.signature,
            is_edge=True,
        )

    def _work(self, message: Message, began_s: float, withdrawn: threading.Event) -> Body:
        kind, transport = message.kind, self.transport
        if kind == messages.MEMBERS:
            return pack(self._members())
        if kind == MOVES:
            targets = dict(unpack(message.content, Moves)[0].moves)
            return pack(Moves(moves=[(client, targets[client]) for client in transport.send_away(targets)]))
        if kind == USES:
            self._uses = unpack(message.content, Uses)[0].uses
            return Content()
        if kind not in _HEADERS:
            raise MessageError("it was sent a kind of message that an edge does not take")
        request, payload = unpack(message.content, _HEADERS[kind])
        if error := self._is_stranger(request):
            return error
        if (variant := self.variants.get(request.variant)) is None:
            raise MessageError("it was sent a variant of the model that its experiment does not have")
        transport.switch(request.variant)
        transport.withdrawn = withdrawn
        model = dense.decode(payload, variant.like)
        if isinstance(request, Assignment):
            return self._run(request, variant.server, Weights(model.vector, model.buffers, request.version))
        assert isinstance(request, EvaluateRequest)
        asked = [client for client in transport.present if client in request.clients]
        # After a restart, only the file knows whose updates were used.
        transport.restore(self._state_before(request, request.round + 1)["clients"], 0.0)
        transport.note_uses(self._uses)
        if request.is_final:
            transport.hand_over([(model, asked)], request.round)
            return messages.pack_scores({})
        return messages.pack_scores(transport.evaluate([(model, asked)], request.round))

    def _members(self) -> Members:
        self.status_file.waiting = not self.transport.has(1)
        self.transport.turn_away_strays(self.number)
        members = ((client, self.transport.roster.members[client]) for client in self.transport.present)
        return Members(
            clients=[
                Listed(
                    client=client,
                    samples=member.samples,
                    max_batch=member.max_batch,
                    device=member.device,
                    width=getattr(member.introduction, "width", 1.0),
                    edges=member.introduction.edges,
                )
                for client, member in members
            ]
        )

    def _run(self, assignment: Assignment, server: Server, model: Weights) -> Content:
        transport, round = self.transport, assignment.round
        plans = {client: planned.plan() for client, planned in assignment.plans}
        if strangers := plans.keys() - transport.roster.members.keys():
            raise MessageError(f"it has restarted, and client {min(strangers)} is not back yet")
        task = EdgeTask.of(round, self.number, model, plans, assignment.wanted, sent_s=0.0)
        before = self._state_before(assignment, round)
        state = copy.deepcopy(before)
        transport.restore(state["clients"], task.sent_s)
        transport.note_uses(assignment.uses)
        parts = defaultdict(dict, state["parts"])
        try:
            account, delta = run_to_end(transport, run_edge(server, task, model, parts))
        finally:
            transport.withdraw_all()
        with transport.checkpointing() as clients:
            after = {"clients": clients, "parts": dict(parts)}
            self.file.values.update(key=assignment.state_key, round=round, before=before, after=after)
            self.file.save()
        self.tasks, self.status_file.round = self.tasks + 1, round
        used = {record.client for record in account.records if record.outcome is Outcome.AGGREGATED}
        events.info("Round %d: %d of %d clients took part.", round, len(used), len(plans))
        return pack_report(task, account, delta, transport.watch.raised, self.spool)

    def _state_before(self, request: Request, round: int) -> dict[str, Any]:
        """A root that resumes may ask for the last round again, so the state before that is kept too."""
        values = self.file.values
        if values.get("key") != request.state_key:
            return {"clients": {"run": request.job.id}, "parts": {}}
        state: dict[str, Any] = values["before" if values["round"] >= round else "after"]
        return state
