"""The client's half of a round. The same runtime serves one real client or a million simulated ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from fedplat.clients.algorithms.base import Start
from fedplat.clients.algorithms.stage import AlgorithmStage
from fedplat.clients.engines.base import Engine, LocalTraining, StepRule, no_starts
from fedplat.clients.personal.state import Own
from fedplat.clients.personal.training import PersonalTraining
from fedplat.clients.reporting import Reporter
from fedplat.clients.state.base import StateStore
from fedplat.core.errors import MessageError
from fedplat.core.messages import Task, Upload
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.pipeline.base import Outgoing, Pipeline


@dataclass(frozen=True)
class ClientRuntime:
    local: LocalTraining
    engine: Engine
    pipeline: Pipeline
    store: StateStore
    reporter: Reporter

    @cached_property
    def personal(self) -> PersonalTraining:
        return PersonalTraining(self.local, self.engine)

    def run(self, tasks: Sequence[Task], work: Sequence[Work], model: Weights) -> Iterator[Outgoing]:
        """Train the tasks' clients from `model`, and pass their updates through the pipeline, a chunk at a time."""
        algorithm, task_of = self.local.algorithm, {task.client: task for task in tasks}
        stage, has_own_steps = AlgorithmStage(algorithm, self.local.settings), algorithm.defines("train")
        started: dict[int, Start] = {}

        def start_of(client: int) -> Start:
            start = stage.start(model, self.store.kept(client))
            if has_own_steps:
                started[client] = start
            return start

        rule, asked = self.local.step_rule, work
        work = [rule.admitted(one, self.store.ledger) for one in work] if rule else work
        starts = start_of if has_own_steps or algorithm.defines("offset") else no_starts
        trained: Iterator[tuple[Updates, list[Own]]] = (
            self.personal.train(work, model, self.store.kept, starts)
            if self.local.keeps_own
            else ((updates, []) for updates in self.engine.train(work, model, starts))
        )
        for updates, ends in trained:
            clients = [one.client for one in updates.work]
            if rule:
                self._charge(rule, updates.work, asked)
            states = [
                stage.trained(self.store.kept(c), started.pop(c)) if c in started else self.store.kept(c)
                for c in clients
            ]
            if ends:
                states, updates.own = list(map(Own.pending_in, ends, states)), []
            chunk = Outgoing([task_of[client] for client in clients], model, updates, list(states))
            self.pipeline.send(chunk)
            for client, pending in zip(clients, chunk.pending, strict=True):
                if pending:
                    self.store.put_pending(client, pending)
            yield chunk

    def _charge(self, rule: StepRule, done: Sequence[Work], asked: Sequence[Work]) -> None:
        """Before any stage sees the updates. A simulated client's reply holds the work that it was asked for."""
        epsilons = {one.client: rule.charge(one, self.store.ledger) for one in done}
        for one in (*done, *asked):
            one.epsilon, one.secret = epsilons.get(one.client, one.epsilon), b""

    def objection(self, work: Work) -> str | None:
        """Why its client would decline the work."""
        return self.local.step_rule.objection(work, self.store.ledger) if self.local.step_rule else None

    def answer(self, task: Task) -> Upload:
        """A further message about the update that a client has just sent."""
        if (pending := self.store.take_pending(task.client)) is None:
            raise MessageError("it was asked about an update that it no longer has")
        try:
            upload, pending = self.pipeline.answer(task, pending)
        finally:
            self.store.put_pending(task.client, pending)
        return upload

    def commit(self, client: int, round: int, used: bool) -> None:
        """Turn a client's pending state into the one that it keeps."""
        if (pending := self.store.take_pending(client)) is not None:
            self.store.keep(client, round, self.pipeline.commit(pending, used))

    def discard(self, client: int) -> None:
        """Leave a client's state as it was before its last task."""
        self.store.take_pending(client)
