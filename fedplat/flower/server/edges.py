"""A root's transport when edges stand between it and the clients. The members of its roster are the edges."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedplat.compression import dense
from fedplat.core.errors import MessageError, OutOfRange, printable
from fedplat.core.run_format import Outcome, TaskRecord
from fedplat.core.transport import Population
from fedplat.flower.protocol import edges, messages
from fedplat.flower.protocol.edges import Assignment, Listed, Members
from fedplat.flower.protocol.messages import Payload
from fedplat.flower.protocol.validation import content_of
from fedplat.flower.server.roster import Expectation
from fedplat.flower.server.transport import FlowerTransport
from fedplat.server.lanes import Lane

events = logging.getLogger("fedplat.events")
_POLL_S = 0.1


class Leaves:
    """The clients behind the edges, as the edges last listed them."""

    def __init__(self) -> None:
        self.listed: dict[int, Listed] = {}
        #: The edge of each client that is connected now.
        self.edges: dict[int, int] = {}

    def samples(self, clients: Sequence[int]) -> list[int]:
        return [self.listed[client].samples for client in clients]

    def max_batch(self, clients: Sequence[int]) -> list[int]:
        return [self.listed[client].max_batch for client in clients]

    def device_names(self, clients: Sequence[int]) -> list[str]:
        return [self.listed[client].device for client in clients]


class TreeTransport(FlowerTransport):
    def __init__(self, leaves: Expectation, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._clients, self._partition = leaves.clients, leaves.partition
        # An edge must be able to give up on a client, and still answer.
        self._score_s += self._score_s + self._settings.silence_s
        self.leaves, self._said = Leaves(), set[str]()

    @property
    def population(self) -> Population:
        return self.leaves

    @property
    def present(self) -> list[int]:
        return sorted(self.leaves.edges)

    def available(self) -> NDArray[np.int64]:
        listed = self.leaves.listed
        return np.array([c for c in self.present if listed[c].samples and listed[c].max_batch], np.int64)

    def edge_of(self, client: int) -> int:
        return self.leaves.edges[client]

    def has(self, count: int) -> bool:
        self._listen()
        self._list_leaves()
        if not (enough := len(self.present) >= count and len(self.available()) > 0):
            time.sleep(_POLL_S)
        return enough

    def _list_leaves(self) -> None:
        roster, leaves = self.roster, self.leaves
        nodes = {edge: roster.members[edge].node or 0 for edge in roster.present}
        question = {node: messages.pack(roster.expected.hello) for node in nodes.values()}
        answers, leaves.edges = self._messenger.ask(messages.MEMBERS, question, self._settings.silence_s), {}
        for edge, node in nodes.items():
            try:
                members = messages.unpack(content_of(answers.get(node)), Members)[0].clients
            except MessageError as error:
                self._say(f"Edge {edge} did not list its clients: {error}.")
                if node not in answers:
                    roster.greet_again(node)
                continue
            for member in members:
                if member.client >= self._clients or leaves.edges.setdefault(member.client, edge) != edge:
                    self._say(
                        f"Edge {edge} lists client {member.client}, which is not of this run or has another edge."
                    )
                else:
                    leaves.listed[member.client] = member.model_copy(update={"device": printable(member.device, 60)})
        most = self._settings.max_samples or 0
        for client in leaves.edges if most else ():
            known = self._partition(client)
            if (member := leaves.listed[client]).samples > max(most, known[0] if known else 0):
                self._say(f"Client {client} claims more samples than deploy.max_samples lets it count for.")
                leaves.listed[client] = member.model_copy(update={"samples": most})

    def _say(self, text: str) -> None:
        if text not in self._said and len(self._said) < 1000:
            self._said.add(text)
            events.warning("%s", text)

    def _by_member(self, clients: Sequence[int]) -> dict[int, list[int]]:
        groups: dict[int, list[int]] = {}
        for client in clients:
            groups.setdefault(self.edge_of(client), []).append(client)
        return groups

    def play(self, round: int, lanes: Sequence[Lane]) -> None:
        if not lanes:
            return
        began_s, weights, contents = time.monotonic(), lanes[0].weights, {}
        payload, members = Payload(dense.encode(weights)), [self.roster.members[lane.cluster or 0] for lane in lanes]
        for lane, member in zip(lanes, members, strict=True):
            plans = [(client, edges.planned(plan)) for client, plan in lane.plans.items()]
            own = {"version": weights.version, "wanted": lane.wanted, "plans": plans}
            contents[member.node or 0] = messages.pack(
                Assignment.model_validate(self._request(member, round).model_dump() | own), payload
            )
            member.busy = True
        # An edge gives up on each of its own exchanges in time, so this limit is only for one that is stuck.
        exchanges = 2 * max(lane.rounds * (len(lane.plans) if lane.in_sequence else 1) for lane in lanes)
        nodes = list(contents)
        answers = self._messenger.ask(messages.LANE, contents, (exchanges + 1) * self._settings.task_s)
        self._clock_s += time.monotonic() - began_s
        for lane, member, node in zip(lanes, members, nodes, strict=True):
            member.busy, member.trouble, up_bytes = False, "", 0
            try:
                up_bytes = edges.read_report(
                    content_of(answers.get(node)), lane, round, self.leaves.listed, self._max_loss
                )
            except MessageError as error:
                member.trouble = str(error)
                self._lose(lane, round, str(error), is_refused=node in answers and not answers[node].has_error())
                if isinstance(error, OutOfRange):
                    self._note_heard(round)
            lane.root_bytes = up_bytes, dense.length(weights)
        self._note_raised(round, [record for lane in lanes for record in lane.records])

    def _lose(self, lane: Lane, round: int, cause: str, is_refused: bool) -> None:
        events.warning("Round %d: the share of edge %d is lost: %s.", round, lane.cluster, cause.rstrip("."))
        outcome, cause = Outcome.REFUSED if is_refused else Outcome.DROPPED, f"edge {lane.cluster}: {cause}"
        blanks = (edges.blank_record(lane, round, self.leaves.listed[client]) for client in lane.plans)
        lane.records = [replace(blank, outcome=outcome, cause=cause) for blank in blanks]

    def _note_raised(self, round: int, records: Sequence[TaskRecord]) -> None:
        if any(record.compute_s is not None for record in records):
            self._broken_rounds, self._broken_clients = set(), {}
            self._note_heard(round)
            return
        for record in records:
            self._note_unheard(round, record.client, record.cause or "it was late")
        if raised := {record.client: record.cause for record in records if "it raised" in record.cause}:
            self._broken_rounds.add(round)
            self._broken_clients |= raised
