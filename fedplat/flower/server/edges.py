"""A root's transport when edges stand between it and the clients. The members of its roster are the edges."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedplat.core.errors import MessageError, printable
from fedplat.core.messages import EdgeReply, EdgeTask, Reply, Score, Task
from fedplat.core.network import RoundTrips
from fedplat.core.run_format import Outcome
from fedplat.core.transport import Population
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Training
from fedplat.deployment.settings import Deploy
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import (
    Body,
    pack,
    unpack,
)
from fedplat.flower.protocol.edges import (
    MOST_TASKS,
    MOVES,
    USES,
    Assignment,
    Listed,
    Members,
    Moves,
    Use,
    Uses,
    planned,
    read_report,
)
from fedplat.flower.protocol.messages import Request
from fedplat.flower.protocol.validation import Sent
from fedplat.flower.server.messenger import Messenger
from fedplat.flower.server.roster import Roster
from fedplat.flower.server.transport import FlowerTransport
from fedplat.strategies.clustering.tiers import Tiers

events = logging.getLogger("fedplat.events")
_POLL_S, _ARRIVAL_POLL_S = 0.1, 0.02
#: A client that failed to move to an edge is not sent there for this many rounds. Each further failure doubles that.
_BARRED_ROUNDS = 4


class Leaves:
    """The clients behind the edges, as the edges last listed them."""

    def __init__(self) -> None:
        self.listed: dict[int, Listed] = {}
        #: The edge of each client that is connected now.
        self.edges: dict[int, int] = {}
        #: The edges that answered.
        self.answered: list[int] = []

    def samples(self, clients: Sequence[int]) -> list[int]:
        return [self.listed[client].samples for client in clients]

    def max_batch(self, clients: Sequence[int]) -> list[int]:
        return [self.listed[client].max_batch for client in clients]

    def widths(self, clients: Sequence[int]) -> list[float]:
        return [self.listed[client].width for client in clients]

    def device_names(self, clients: Sequence[int]) -> list[str]:
        return [self.listed[client].device for client in clients]


class TreeTransport(FlowerTransport):
    """It is the root's `EdgeNetwork` too."""

    def __init__(
        self,
        messenger: Messenger,
        roster: Roster,
        settings: Deploy,
        train: Training,
        max_loss: float,
        clients: int,
        tiers: Tiers,
    ) -> None:
        super().__init__(messenger, roster, settings, train, max_loss, is_dense=True)
        self._clients, self._tiers = clients, tiers
        # An edge must be able to give up on a client, and still answer.
        self._score_s += self._score_s + self._settings.silence_s
        self.leaves, self._said = Leaves(), set[str]()
        #: When each client's update was last used. An edge knows that only of the tasks that it sent itself.
        self._uses: dict[int, tuple[int, int]] = {}
        #: The same, from the reports of the round in hand, by edge.
        self._reported_uses: dict[int, dict[int, tuple[int, int]]] = {}
        #: By client and edge: its failed moves there, and the last round in which it is not sent there again.
        self._barred: dict[tuple[int, int], tuple[int, int]] = {}
        self._round = 0

    def restore(self, saved: Mapping[str, Any], clock_s: float) -> None:
        super().restore(saved, clock_s)
        self._uses = saved.get("clients_used_rounds", {})

    @contextmanager
    def checkpointing(self) -> Iterator[dict[str, Any]]:
        with super().checkpointing() as saved:
            yield saved | {"clients_used_rounds": self._uses}

    def begin(self, round: int, may_wait: bool) -> None:
        super().begin(round, may_wait)
        self._round = round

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

    @property
    def most_clients(self) -> float:
        return MOST_TASKS // self._tiers.rounds

    def connected(self, round: int) -> list[int]:
        return self.leaves.answered

    def round_trips(self, clients: Sequence[int]) -> list[RoundTrips]:
        return [self._round_trips(client) for client in clients]

    def _round_trips(self, client: int) -> RoundTrips:
        """The edge that it is at is always among them."""
        at = self.leaves.edges.get(client)
        trips = {
            edge: math.inf if trip_s is None else trip_s
            for edge, trip_s in self.leaves.listed[client].edges
            if edge == at or self._barred.get((client, edge), (0, 0))[1] < self._round
        }
        return trips if at is None or at in trips else trips | {at: 0.0}

    def place(self, round: int, wanted: Mapping[int, int]) -> Mapping[int, int]:
        before = dict(self.leaves.edges)
        if not (targets := {client: edge for client, edge in wanted.items() if edge != before[client]}):
            return wanted
        leaving = self._send_away(targets)
        until_s = time.monotonic() + self._settings.move_s
        while leaving and time.monotonic() < until_s:
            time.sleep(_ARRIVAL_POLL_S)
            self._listen()
            self._list_leaves()
            leaving -= self.leaves.edges.keys()
        for client, edge in targets.items():
            if self.leaves.edges.get(client) == edge:
                self._barred.pop((client, edge), None)
                events.info("Round %d: client %d moved from edge %d to edge %d.", round, client, before[client], edge)
            else:
                failures = self._barred.get((client, edge), (0, 0))[0]
                self._barred[client, edge] = failures + 1, round + _BARRED_ROUNDS * 2**failures
                events.warning("Round %d: client %d could not be moved to edge %d.", round, client, edge)
        # One that is still on its way is dropped by the edge that it left.
        return {client: self.leaves.edges.get(client, before[client]) for client in wanted}

    def _send_away(self, targets: Mapping[int, int]) -> set[int]:
        """Gives the clients that are on their way."""
        orders = {
            self.roster.members[edge].node or 0: pack(Moves(moves=[(c, targets[c]) for c in clients]))
            for edge, clients in self._by_member(list(targets)).items()
        }
        leaving, most_s = set[int](), self._settings.move_s + self._settings.silence_s
        for answer in self._messenger.ask(MOVES, orders, most_s).values():
            try:
                leaving.update(client for client, _ in unpack(answer, Moves)[0].moves)
            except MessageError as error:
                self._say(f"An edge did not move its clients: {error}.")
        return leaving & targets.keys()

    def has(self, count: int) -> bool:
        self._listen()
        self._list_leaves()
        if not (enough := len(self.present) >= count and len(self.available()) > 0):
            time.sleep(_POLL_S)
        return enough

    def _list_leaves(self) -> None:
        roster, leaves = self.roster, self.leaves
        nodes = {edge: roster.members[edge].node or 0 for edge in roster.present}
        question = {node: pack(roster.job) for node in nodes.values()}
        answers, leaves.edges = self._messenger.ask(messages.MEMBERS, question, self._settings.silence_s), {}
        leaves.answered = []
        for edge, node in nodes.items():
            try:
                members = unpack(answers.get(node), Members)[0].clients
            except MessageError as error:
                self._say(f"Edge {edge} did not list its clients: {error}.")
                if node not in answers:
                    roster.greet_again(node)
                continue
            leaves.answered.append(edge)
            for member in members:
                if member.client >= self._clients or leaves.edges.setdefault(member.client, edge) != edge:
                    self._say(
                        f"Edge {edge} lists client {member.client}, which is not of this run or has another edge."
                    )
                else:
                    leaves.listed[member.client] = member.model_copy(update={"device": printable(member.device, 60)})
        most = self._settings.max_samples or 0
        for client in leaves.edges if most else ():
            known = roster.expected.partition(client)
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

    def updates(self, replies: Sequence[Reply], weights: Weights) -> Iterator[Updates]:
        return super().updates([reply for reply in replies if reply.task.client in self._updates], weights)

    def _header(self, task: Task, common: dict[str, Any]) -> tuple[str, Request]:
        assert isinstance(task, EdgeTask)
        plans = [(client, planned(plan)) for client, plan in task.plans.items()]
        uses = self._uses_of(task.plans)
        return messages.ASSIGNMENT, Assignment(
            **common, version=task.version, wanted=task.wanted, plans=plans, uses=uses
        )

    def _uses_of(self, clients: Iterable[int]) -> list[Use]:
        return [(c, *self._uses[c]) for c in clients if c in self._uses and self.leaves.listed[c].edges]

    def _ask_about(
        self, groups: Sequence[tuple[Weights, Sequence[int]]], round: int, is_final: bool
    ) -> dict[int, Score]:
        """A client's own model depends on whether its last update was used, so its edge is told that first."""
        members = self._by_member([client for _, clients in groups for client in clients])
        uses = {self.roster.members[edge].node or 0: self._uses_of(clients) for edge, clients in members.items()}
        if any(uses.values()):
            told = {node: pack(Uses(uses=own)) for node, own in uses.items()}
            self._messenger.ask(USES, told, self._settings.silence_s)
        return super()._ask_about(groups, round, is_final)

    def commit(self, round: int, tasks: Sequence[Task], used: Collection[int], refused: Mapping[int, str]) -> None:
        super().commit(round, tasks, used, refused)
        for task in tasks:
            assert isinstance(task, EdgeTask)
            reported = self._reported_uses.pop(task.client, {})
            for client in task.plans:
                self._uses.setdefault(client, (0, 0))
            if task.client in used:
                self._uses.update(reported)

    def _limit_s(self, task: Task) -> float:
        """An edge gives up on each of its own exchanges in time, so this is only for one that is stuck."""
        assert isinstance(task, EdgeTask)
        exchanges = 4 * self._tiers.rounds * (len(task.plans) if self._tiers.in_sequence else 1)
        return (exchanges + 1) * self._settings.task_s

    def _read(self, answer: Body, sent: Sent) -> Reply:
        task, listed = sent.task, self.leaves.listed
        assert isinstance(task, EdgeTask)
        account, delta, raised = read_report(answer, task, sent.weights, self._tiers.rounds, listed, self._max_loss)
        reply = EdgeReply.of(task, self.now(), account)
        self.roster.members[task.client].trouble = ""
        aggregated = sorted((r.inner, r.client) for r in account.records if r.outcome is Outcome.AGGREGATED)
        self._reported_uses[task.client] = {client: (task.round, inner) for inner, client in aggregated}
        if delta is not None:
            self._updates[task.client] = Updates.of_one(reply.work, 0.0, delta)
        if account.replies:
            self.watch.note_answer()
            self.watch.note_heard(task.round)
        for record in () if account.replies else account.records:
            self.watch.note_unheard(task.round, [record.client], record.cause or "it was late", record.client in raised)
        return reply

    def _tell(self, round: int, client: int, cause: str, refused: bool) -> None:
        self.roster.members[client].trouble = cause
        events.warning("Round %d: the share of edge %d is lost: %s.", round, client, cause.rstrip("."))
