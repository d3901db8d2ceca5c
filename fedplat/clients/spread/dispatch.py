"""Has a team train some clients, until each one's result has come."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from fedplat.clients.spread.deltas import Holding
from fedplat.clients.spread.links import WorkerLost
from fedplat.clients.spread.messages import Job, Trained, as_arrays, copied
from fedplat.clients.spread.team import Member, Team
from fedplat.clients.state.base import StateStore
from fedplat.core.messages import Task
from fedplat.core.weights import Weights
from fedplat.core.work import Work

_JOB_NUMBERS = itertools.count()


class Dispatcher:
    """For one variant of the model.

    A worker holds the states of the clients that it trained last, and each new state is copied to `store`. So a state
    goes out only when its client changes workers, and neither a checkpoint nor a lost worker has anything to fetch.
    """

    def __init__(self, team: Team, variant: str, store: StateStore) -> None:
        self.team, self._variant, self._store = team, variant, store
        #: Who holds each client's last pending state, and whether that update was used, once that is known.
        self._holders: dict[int, Member] = {}
        self._outcomes: dict[int, bool] = {}

    def train(self, pairs: Sequence[tuple[Task, Work]], width: float, model: Weights) -> list[tuple[Holding, Trained]]:
        team, results = self.team, []
        while pairs:
            loads, holders = [work.seen for _, work in pairs], [self._holders.get(work.client) for _, work in pairs]
            asked = []
            for member, places in team.shares.divide(loads, team.ready(), holders).items():
                job = self._job(member, [pairs[place] for place in places], width)
                asked.append((member, job, places, member.link.ask("train", job, team.parcel_of(model))))
            undone, rates = list[tuple[Task, Work]](), {}
            for member, job, places, answer in asked:
                try:
                    trained: Trained = team.receive(answer)
                except WorkerLost as cause:
                    team.lose(member, cause)
                    undone += (pairs[place] for place in places)
                    continue
                team.note_success(member)
                rates[member] = sum(loads[place] for place in places) / trained.busy_s
                holding = Holding(member, job.number, [work.client for work in trained.work])
                results.append((holding, self._with_states_stored(member, trained)))
            team.shares.observe(rates)
            pairs = undone
        return results

    def note_commit(self, client: int, used: bool) -> None:
        """The worker commits its copy of the pending state when it next trains that client."""
        if client in self._holders:
            self._outcomes.setdefault(client, used)

    def forget(self, client: int) -> None:
        """No worker's copy of this client's state is of any more use."""
        self._holders.pop(client, None)
        self._outcomes.pop(client, None)

    def _job(self, member: Member, pairs: Sequence[tuple[Task, Work]], width: float) -> Job:
        outcomes, states = {}, {}
        for client in (task.client for task, _ in pairs):
            if self._holders.get(client) is member and client in self._outcomes:
                outcomes[client] = self._outcomes[client]
            elif state := self._store.kept(client):
                states[client] = as_arrays(state)
            self.forget(client)
        # The model goes as a parcel, so a task need not carry its own form of it.
        tasks = [task if task.catch_up is None else replace(task, catch_up=None) for task, _ in pairs]
        released = [member.released.pop() for _ in range(len(member.released))]
        work = [one for _, one in pairs]
        return Job(next(_JOB_NUMBERS), self._variant, width, tasks, work, outcomes, states, released)

    def _with_states_stored(self, member: Member, trained: Trained) -> Trained:
        pending = {client: copied(state) for client, state in trained.pending.items()}
        for client, state in pending.items():
            self._store.put_pending(client, state)
            self._holders[client] = member
        for client in trained.forgotten:
            if self._holders.get(client) is member:
                self.forget(client)
        return replace(trained, pending=pending)
