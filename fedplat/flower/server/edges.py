"""A root's transport when edges stand between it and the clients. The members of its roster are the edges."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from flwr.app import Message
from numpy.typing import NDArray

from fedplat.core.errors import MessageError, printable
from fedplat.core.messages import EdgeReply, EdgeTask, Reply, Task
from fedplat.core.transport import Population
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Training
from fedplat.deployment.settings import Deploy
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.edges import Assignment, Listed, Members, planned, read_report
from fedplat.flower.protocol.messages import Request
from fedplat.flower.protocol.validation import Sent, content_of
from fedplat.flower.server.messenger import Messenger
from fedplat.flower.server.roster import Roster
from fedplat.flower.server.transport import FlowerTransport
from fedplat.strategies.clustering.tiers import Tiers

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
        question = {node: messages.pack(roster.job) for node in nodes.values()}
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
        return messages.ASSIGNMENT, Assignment(**common, version=task.version, wanted=task.wanted, plans=plans)

    def _limit_s(self, task: Task) -> float:
        """An edge gives up on each of its own exchanges in time, so this is only for one that is stuck."""
        assert isinstance(task, EdgeTask)
        exchanges = 2 * self._tiers.rounds * (len(task.plans) if self._tiers.in_sequence else 1)
        return (exchanges + 1) * self._settings.task_s

    def _read(self, answer: Message, sent: Sent) -> Reply:
        task, listed = sent.task, self.leaves.listed
        assert isinstance(task, EdgeTask)
        account, delta, raised = read_report(answer, task, sent.weights, self._tiers.rounds, listed, self._max_loss)
        reply = EdgeReply.of(task, self.now(), account)
        self.roster.members[task.client].trouble = ""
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
