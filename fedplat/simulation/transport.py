"""The transport of the simulator: a heap of future events, and a clock that jumps from one to the next.

A task's timing follows from its plan and its device, so it is known on submission. If no stage encodes the updates,
training waits until the server asks for them, and a client that drops out or replies too late is never trained.
Otherwise an upload's time follows from its real length, so clients train on submission. Only dropouts are spared then.
"""

from __future__ import annotations

import heapq
import itertools
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedplat.clients.devices import Conditions
from fedplat.clients.runtime import ClientRuntime
from fedplat.clients.state.spilling import SpillingStore
from fedplat.core.messages import Event, Failure, Reply, Score, Task, Upload
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import base_work
from fedplat.pipeline.base import Outgoing
from fedplat.simulation.availability import SLACK_S
from fedplat.simulation.edges import SimulatedEdges
from fedplat.simulation.fleet import Fleet
from fedplat.simulation.population import SimulatedPopulation

log = logging.getLogger("fedplat")


class SimulatedClients(NamedTuple):
    """The clients of one variant of the model."""

    population: SimulatedPopulation
    runtime: ClientRuntime
    #: An upload's length. Where updates are encoded it is an estimate, and decides only when a dropout happens.
    upload_bytes: Callable[[Task], int]
    #: Gives the runtime of a narrow model, by its width.
    narrower: Callable[[float], ClientRuntime] | None = None


class SimulatedTransport:
    def __init__(
        self,
        fleet: Fleet,
        clients_of: Callable[[str], SimulatedClients],
        variant: str,
        store: SpillingStore,
        clock_s: float,
        edges: SimulatedEdges | None = None,
    ) -> None:
        self.edges = edges
        self._fleet, self._clients_of, self._clock_s = fleet, clients_of, clock_s
        self.store, self.checkpointing = store, store.checkpointing
        # Simultaneous events come in the order of their submission.
        self._events: list[tuple[float, int, Event]] = []
        self._order, self._round = itertools.count(), 1
        #: The first reply of each client that has encoded an update, until its task is committed.
        self._encoded: dict[int, Reply] = {}
        self._declined: set[int] = set()
        self.switch(variant)

    def switch(self, variant: str) -> None:
        self.population, self._runtime, self._upload_bytes, self._narrower = self._clients_of(variant)

    def _runtime_of(self, task: Task) -> ClientRuntime:
        return self._narrower(task.plan.width) if self._narrower and task.plan.width < 1 else self._runtime

    def now(self) -> float:
        return self._clock_s

    def begin(self, round: int, may_wait: bool) -> None:
        self._round, clients = round, self.population.enrolled(round)
        window = self.population.window(clients, self._clock_s) if may_wait and not len(self.available()) else None
        first_s = math.inf if not len(clients) else self._clock_s if window is None else float(window[0].min())
        if first_s < math.inf:
            self._clock_s = max(self._clock_s, first_s)
        else:
            log.warning("No client is in the fleet and ever online, so some rounds are empty.")

    def enrolled(self) -> NDArray[np.int64]:
        return self.population.enrolled(self._round)

    def available(self) -> NDArray[np.int64]:
        return self.population.online(self._round, self._clock_s)

    def submit(self, tasks: Sequence[Task], weights: Weights) -> None:
        if not tasks:
            return
        clients = [task.client for task in tasks]
        devices, runtime = self._conditions(tasks), self._runtime_of(tasks[0])
        if tasks[0].exchange:
            events = list(map(self._answer, tasks, devices))
        else:
            samples, max_batch = self.population.samples(clients), self.population.max_batch(clients)
            if runtime.local.length_cost:
                work = [
                    t.work(n, *t.plan.fitted(n, most)) for t, n, most in zip(tasks, samples, max_batch, strict=True)
                ]
                devices = list(map(Conditions.with_flops, devices, runtime.local.flop_shares(work)))
            events = list(map(self._play, tasks, samples, max_batch, devices))
            if runtime.pipeline.encodes:
                self._encode(events, devices, weights)
        for event in self._cut_off(events):
            heapq.heappush(self._events, (event.at_s, next(self._order), event))
            if isinstance(event, Failure):
                self._stop(event.task.client, event.left_s)

    def _conditions(self, tasks: Sequence[Task]) -> list[Conditions]:
        clients = [task.client for task in tasks]
        devices = self.population.conditions(clients, tasks[0].stream, tasks[0].plan.width)
        return self.edges.through(clients, devices, tasks[0].round) if self.edges else devices

    def next_event(self, until_s: float) -> Event | None:
        # A reply that is due exactly at the deadline is in time, whatever rounding did to either.
        if self._events and (self._events[0][0] <= until_s or math.isclose(self._events[0][0], until_s, rel_tol=1e-12)):
            self._clock_s, _, event = heapq.heappop(self._events)
            return event
        if until_s < math.inf:
            self._clock_s = max(self._clock_s, until_s)
        return None

    def cancel(self, tasks: Sequence[Task]) -> None:
        cancelled = set(map(id, tasks))
        self._events = [entry for entry in self._events if id(entry[2].task) not in cancelled]
        heapq.heapify(self._events)
        for task in tasks:
            self._stop(task.client, self._clock_s)

    def updates(self, replies: Sequence[Reply], weights: Weights) -> Iterator[Updates]:
        return (chunk.updates for chunk in self._run(replies, weights))

    def edge_of(self, client: int) -> int | None:
        return None

    def label_counts(self, clients: Sequence[int], round: int) -> list[list[float]]:
        return self._runtime.reporter.label_counts(clients, round)

    def evaluate(self, groups: Sequence[tuple[Weights, Sequence[int]]], round: int) -> dict[int, Score]:
        scores: dict[int, Score] = {}
        for weights, clients in groups:
            if self._runtime.local.is_personal:
                scores |= self._runtime.reporter.own_scores(self.own_models(weights, clients, round), weights, round)
            else:
                scores |= self._runtime.reporter.scores(clients, weights, round)
        return scores

    def own_models(
        self, weights: Weights, clients: Sequence[int], round: int
    ) -> Iterator[tuple[int, Mapping[str, Tensor]]]:
        """Each client, with the tensors in which its own model differs from `weights`."""
        sizes = zip(clients, self.population.samples(clients), self.population.max_batch(clients), strict=True)
        work = [base_work(self._runtime.local.settings, round, *size) for size in sizes]
        return self._runtime.personal.models(work, weights, self.store.kept)

    def commit(self, round: int, tasks: Sequence[Task], used: Collection[int], refused: Mapping[int, str]) -> None:
        # With no encoding, a client has a pending state only if the server asked for its update.
        may_keep = self._runtime.local.keeps_own and not self._runtime.pipeline.encodes
        for task in tasks if self._encoded or may_keep else ():
            if self._encoded.pop(task.client, None) or may_keep:
                self._runtime.commit(task.client, round, task.client in used)

    def _run(self, replies: Sequence[Reply], weights: Weights) -> Iterator[Outgoing]:
        tasks = [reply.task for reply in replies]
        return self._runtime_of(tasks[0]).run(tasks, [reply.work for reply in replies], weights) if tasks else iter(())

    def _play(self, task: Task, samples: int, max_batch: int, device: Conditions) -> Event:
        """What a client does with its task, and when the server hears of it."""
        up_bytes = self._upload_bytes(task)
        timing = device.play(task, samples, max_batch, up_bytes, self._fleet.overhead_ms / 1e3)
        if device.drops_at is not None:
            left_at_s = task.sent_s + device.drops_at * timing.busy_s
            return Failure(task, left_at_s + self._fleet.detect_s, left_at_s)
        if objection := self._runtime.objection(work := task.work(samples, timing.batch_size, timing.steps)):
            if task.client not in self._declined:
                self._declined.add(task.client)
                log.warning("Round %d: client %d declines, since %s.", task.round, task.client, objection)
            return Failure(task, at_s := task.sent_s + timing.download_s, at_s, objection)
        return Reply(
            task=task,
            at_s=task.sent_s + timing.busy_s,
            work=work,
            download_s=timing.download_s,
            probe_s=timing.probe_s,
            compute_s=timing.compute_s,
            upload_s=timing.upload_s,
            up_bytes=up_bytes,
        )

    def _encode(self, events: Sequence[Event], devices: Sequence[Conditions], weights: Weights) -> None:
        device_of = {event.task.client: device for event, device in zip(events, devices, strict=True)}
        replies = {event.task.client: event for event in events if isinstance(event, Reply)}

        def train(together: Sequence[Reply]) -> None:
            for chunk in self._run(together, weights):
                for task, upload in zip(chunk.tasks, chunk.uploads, strict=True):
                    self._attach(replies[task.client], upload, device_of[task.client])

        def ends_in_round(reply: Reply) -> bool:
            return reply.at_s <= reply.task.in_round_until_s

        # A resume sends a task that outlasted its round again on its own, and company can change the last bits.
        train(together := list(filter(ends_in_round, replies.values())))
        for reply in replies.values():
            if reply.upload is None or (len(together) > 1 and not ends_in_round(reply)):
                self._runtime.discard(reply.task.client)
                train([reply])
        self._encoded |= replies

    def _answer(self, task: Task, device: Conditions) -> Event:
        if device.leaves_in == task.exchange:
            return Failure(task, task.sent_s + self._fleet.detect_s, task.sent_s)
        download_s = device.download_s(task.down_bytes) + self._fleet.overhead_ms / 2e3
        reply = replace(self._encoded[task.client], task=task, download_s=download_s, probe_s=0.0, compute_s=0.0)
        self._attach(reply, self._runtime_of(task).answer(task), device)
        return reply

    def _attach(self, reply: Reply, upload: Upload, device: Conditions) -> None:
        reply.upload, reply.up_bytes = upload, len(upload.payload)
        reply.upload_s = device.send_s(reply.task, reply.up_bytes, upload.effort) + self._fleet.overhead_ms / 2e3
        reply.at_s = reply.task.sent_s + (reply.download_s + reply.probe_s + reply.compute_s + reply.upload_s)

    def _cut_off(self, events: list[Event]) -> list[Event]:
        """A client that goes offline before its task ends is lost, as one that drops out is."""
        sent_s = events[0].task.sent_s
        if (window := self.population.window(np.array([event.task.client for event in events]), sent_s)) is None:
            return events
        ends = np.where(window[0] <= sent_s + SLACK_S, window[1], sent_s).tolist()
        return [
            event
            if (event.at_s if isinstance(event, Reply) else event.left_s) <= end_s
            else Failure(event.task, end_s + self._fleet.detect_s, end_s, "it went offline")
            for event, end_s in zip(events, ends, strict=True)
        ]

    def _stop(self, client: int, at_s: float) -> None:
        """A client that had finished training by then keeps its whole update as its residual, as a real one does."""
        if (reply := self._encoded.get(client)) and reply.at_s - reply.upload_s > at_s:
            del self._encoded[client]
            self._runtime.discard(client)
