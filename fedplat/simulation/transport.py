"""The transport of the simulator: a heap of future events, and a clock that jumps from one to the next.

A task's timing follows from its plan and its device, so it is known on submission. With a dense codec,
training waits until the server asks for the updates.
A client that drops out, or replies too late, is never trained.
"""

from __future__ import annotations

import heapq
import itertools
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedplat.clients.devices import Conditions
from fedplat.clients.engines.base import Engine
from fedplat.clients.reporting import Reporter
from fedplat.core.messages import Event, Failure, Reply, Score, Task
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.simulation.availability import SLACK_S
from fedplat.simulation.fleet import Fleet
from fedplat.simulation.population import SimulatedPopulation

log = logging.getLogger("fedplat")


class SimulatedTransport:
    def __init__(
        self,
        population: SimulatedPopulation,
        engine: Engine,
        up_bytes: int,
        fleet: Fleet,
        clock_s: float,
        reporter: Reporter,
    ) -> None:
        self.population, self._reporter = population, reporter
        self._engine, self._up_bytes, self._fleet, self._clock_s = engine, up_bytes, fleet, clock_s
        # Simultaneous events come in the order of their submission.
        self._events: list[tuple[float, int, Event]] = []
        self._order, self._round = itertools.count(), 1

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
        if tasks:
            devices = self.population.conditions([task.client for task in tasks], tasks[0].stream)
            for event in self._cut_off(self._outcomes(tasks, devices, weights)):
                heapq.heappush(self._events, (event.at_s, next(self._order), event))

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

    def updates(self, replies: Sequence[Reply], weights: Weights) -> Iterator[Updates]:
        return self._engine.train([reply.work for reply in replies], weights)

    def relay_s(self, size: int, sharing: int) -> float | None:
        fleet = self._fleet
        return fleet.edge_latency_ms / 1e3 + size * 8e-6 / min(fleet.edge_mbps, (fleet.root_mbps or math.inf) / sharing)

    def label_counts(self, clients: Sequence[int], round: int) -> list[list[float]]:
        return self._reporter.label_counts(clients, round)

    def evaluate(self, groups: Sequence[tuple[Weights, Sequence[int]]], round: int) -> dict[int, Score]:
        return {
            c: score
            for weights, clients in groups
            for c, score in self._reporter.scores(clients, weights, round).items()
        }

    def settle(self, round: int, tasks: Sequence[Task], used: Collection[int], refused: Mapping[int, str]) -> None:
        """These clients keep no state."""

    def checkpointing(self) -> AbstractContextManager[dict[str, Any]]:
        return nullcontext({})

    def _outcomes(self, tasks: Sequence[Task], devices: Sequence[Conditions], weights: Weights) -> list[Event]:
        population, clients = self.population, [task.client for task in tasks]
        return list(map(self._play, tasks, population.samples(clients), population.max_batch(clients), devices))

    def _play(self, task: Task, samples: int, max_batch: int, device: Conditions) -> Event:
        """What a client does with its task, and when the server hears of it."""
        up_bytes = self._upload_bytes(task)
        timing = device.play(task, samples, max_batch, up_bytes, self._fleet.overhead_ms / 1e3)
        if device.drops_at is not None:
            left_at_s = task.sent_s + device.drops_at * timing.busy_s
            return Failure(task, left_at_s + self._fleet.detect_s, left_at_s)
        return Reply(
            task=task,
            at_s=task.sent_s + timing.busy_s,
            work=task.work(samples, timing.batch_size, timing.steps),
            download_s=timing.download_s,
            probe_s=timing.probe_s,
            compute_s=timing.compute_s,
            upload_s=timing.upload_s,
            up_bytes=up_bytes,
        )

    def _upload_bytes(self, task: Task) -> int:
        return self._up_bytes
