"""The simulator's transport under a compressing codec.

An upload's time follows from its real length, so clients train and encode on submission. Only those that drop out are
spared. A late client that had finished training keeps its whole update as its residual, as a real one does.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from fedplat.clients.devices import Conditions
from fedplat.clients.engines.base import Engine
from fedplat.clients.reporting import Reporter
from fedplat.clients.state.spilling import FeedbackStore
from fedplat.clients.uploads import Uploader
from fedplat.core.messages import Event, Failure, Reply, Task, Upload
from fedplat.core.weights import Weights
from fedplat.simulation.fleet import Fleet
from fedplat.simulation.population import SimulatedPopulation
from fedplat.simulation.transport import SimulatedTransport


class CompressingTransport(SimulatedTransport):
    def __init__(
        self,
        population: SimulatedPopulation,
        engine: Engine,
        up_bytes: int,
        fleet: Fleet,
        clock_s: float,
        reporter: Reporter,
        uploader: Uploader,
        store: FeedbackStore,
    ) -> None:
        """`up_bytes` is an estimate, and decides only when a dropout happens."""
        super().__init__(population, engine, up_bytes, fleet, clock_s, reporter)
        self._uploader, self._store = uploader, store
        #: The replies whose clients have a draft.
        self._unsettled: dict[int, Reply] = {}

    def cancel(self, tasks: Sequence[Task]) -> None:
        super().cancel(tasks)
        for task in tasks:
            self._stop(task.client, self._clock_s)

    def _cut_off(self, events: list[Event]) -> list[Event]:
        for event in (left := super()._cut_off(events)):
            if isinstance(event, Failure):
                self._stop(event.task.client, event.left_s)
        return left

    def _stop(self, client: int, at_s: float) -> None:
        """A client that had not finished training by then has no draft."""
        if (reply := self._unsettled.get(client)) and reply.at_s - reply.upload_s > at_s:
            del self._unsettled[client]
            self._store.take_draft(client)

    def settle(self, round: int, tasks: Sequence[Task], used: Collection[int], refused: Mapping[int, str]) -> None:
        for client in (task.client for task in tasks if self._unsettled.pop(task.client, None)):
            self._store.keep(client, round, self._uploader.settled(self._store.take_draft(client), client in used))

    def checkpointing(self) -> AbstractContextManager[dict[str, Any]]:
        return self._store.checkpointing()

    def _outcomes(self, tasks: Sequence[Task], devices: Sequence[Conditions], weights: Weights) -> list[Event]:
        if tasks[0].second:
            return list(map(self._answer_again, tasks, devices))
        events = super()._outcomes(tasks, devices, weights)
        pairs = zip(events, devices, strict=True)
        replying = {event.task.client: (event, device) for event, device in pairs if isinstance(event, Reply)}
        work, uploader = [reply.work for reply, _ in replying.values()], self._uploader
        for chunk in self._engine.train(work, weights, lambda c: uploader.correction(weights, self._store.kept(c))):
            clients = [one.client for one in chunk.work]
            own_tasks, kept = [replying[client][0].task for client in clients], list(map(self._store.kept, clients))
            for client, (upload, draft) in zip(clients, uploader.firsts(own_tasks, chunk, kept, weights), strict=True):
                reply, device = replying[client]
                self._attach(reply, upload, device)
                if draft:
                    self._store.put_draft(client, draft)
                    self._unsettled[client] = reply
        return events

    def _answer_again(self, task: Task, device: Conditions) -> Reply:
        upload, draft = self._uploader.second(task.stream, task.client, task.brief, self._store.take_draft(task.client))
        self._store.put_draft(task.client, draft)
        download_s = device.download_s(task.down_bytes) + self._fleet.overhead_ms / 2e3
        reply = replace(self._unsettled[task.client], task=task, download_s=download_s, probe_s=0.0, compute_s=0.0)
        self._attach(reply, upload, device)
        return reply

    def _attach(self, reply: Reply, upload: Upload, device: Conditions) -> None:
        reply.upload, reply.up_bytes = upload, len(upload.payload)
        reply.upload_s = device.upload_s(reply.up_bytes) + self._fleet.overhead_ms / 2e3
        reply.at_s = reply.task.sent_s + (reply.download_s + reply.probe_s + reply.compute_s + reply.upload_s)
