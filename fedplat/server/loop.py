"""The one round loop. It runs every strategy, over any transport."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedplat.compression.base import Compressor
from fedplat.compression.downlink import Downlink
from fedplat.core.errors import NOT_FINITE, DivergedError
from fedplat.core.messages import Reply, Task
from fedplat.core.transport import Transport
from fedplat.core.weights import CONTROL, Layout, Weights
from fedplat.core.work import Training
from fedplat.server import dispatch, guards
from fedplat.server.accounts import RoundAccount
from fedplat.server.flights import Flights
from fedplat.server.intake import Intake
from fedplat.server.strategy import Strategy
from fedplat.server.uplink import CompressedUplink, Uplink
from fedplat.strategies.asynchronous import Asynchronous
from fedplat.strategies.context import Context, Traffic
from fedplat.strategies.schedules import Exchange


@dataclass
class ServerState:
    """All that changes from round to round. Random streams have no state: they derive from the round."""

    weights: Weights
    round: int = 0
    parts: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    flights: Flights = field(default_factory=Flights)


@dataclass(frozen=True)
class Server:
    strategy: Strategy
    transport: Transport
    layout: Layout
    train: Training
    clients_per_round: int
    seed: int

    def run_round(self, state: ServerState) -> RoundAccount:
        """Advance `state` by one round."""
        return _Round(self, state).run()


class _Round:
    def __init__(self, server: Server, state: ServerState) -> None:
        self._server, self._strategy, self._transport = server, server.strategy, server.transport
        self._state, self._weights, self._number = state, state.weights, state.round + 1
        self._downlink = downlink = Downlink(
            self._strategy.downlink, self._weights, server.seed, state.parts["downlink"]
        )
        codec, fixed = self._strategy.uplink, server.layout.buffer_bytes
        up_bytes = codec.expected_bytes(server.layout.size) + fixed
        self._traffic = Traffic(downlink.full_bytes, downlink.size, up_bytes, codec.is_adjustable, fixed)

    def run(self) -> RoundAccount:
        strategy, transport, flights, weights = self._strategy, self._transport, self._state.flights, self._weights
        schedule, wanted, out_before = strategy.schedule, self._server.clients_per_round, flights.down_bytes
        if isinstance(schedule, Asynchronous):
            first = dispatch.one_at_a_time(transport, schedule, self._assign, weights, wanted, flights)
            uplink = self._uplink(first.tasks)
        else:
            available = transport.available()
            uplink = self._uplink(tasks := self._assign(available, min(schedule.cohort_size(wanted), len(available))))
            uplink.brief(tasks)
            first = dispatch.together(transport, schedule, tasks, weights, wanted)
        replies = self._observe(first)
        requests, now_s = uplink.requests(replies), transport.now()
        follow_ups = [task.follow_up(requests[task.client], now_s) for task in first.tasks if task.client in requests]
        second = dispatch.together(transport, schedule, follow_ups, weights, len(follow_ups))

        intake = Intake(uplink.updates(replies, second.replies), weights)
        chunks = (
            flights.discounted(intake, first.tasks, schedule, weights) if isinstance(schedule, Asynchronous) else intake
        )
        delta = strategy.aggregator.combine(self._context("aggregator"), chunks) if replies else None
        if delta is not None:
            uplink.observe(guards.vector(delta, weights, "aggregator"))
            self._step(delta, intake)
        strategy.selector.observe_losses(self._context("selector"), dict(sorted(intake.losses.items())))

        used = intake.losses.keys() if delta is not None else frozenset()
        refused = uplink.refused | dict.fromkeys(intake.refused, NOT_FINITE)
        transport.settle(self._number, first.tasks, used, refused)
        flights.forget_unused()
        self._state.round = self._number
        return RoundAccount(
            round=self._number,
            lr=self._server.train.lr_at(self._number),
            first=first,
            second=second,
            losses=intake.losses,
            used=used,
            refused=refused,
            compression=uplink.measures(),
            version=weights.version if isinstance(schedule, Asynchronous) else None,
            more_in_flight_bytes=flights.down_bytes - out_before,
        )

    def _context(self, part: str, turn: int = 0) -> Context:
        server, population, deadline_s = self._server, self._transport.population, self._strategy.schedule.longest_s
        state = self._state.parts[part]
        return Context(self._number, server.seed, server.train, population, state, deadline_s, self._traffic, turn)

    def _assign(self, available: NDArray[np.int64], count: int, turn: int = 0) -> list[Task]:
        strategy, downlink, now_s = self._strategy, self._downlink, self._transport.now()
        cohort = guards.cohort(strategy.selector.select(self._context("selector", turn), available, count), available)
        plans = guards.plans(strategy.planner.plan(self._context("planner", turn), cohort) if cohort else [], cohort)
        return [
            Task(
                self._number, c, self._weights.version, plan, downlink.size(c), b"", downlink.catch_up(c), False, now_s
            )
            for c, plan in zip(cohort, plans, strict=True)
        ]

    def _uplink(self, tasks: Sequence[Task]) -> Uplink:
        server, state = self._server, self._state
        if not (isinstance(codec := self._strategy.uplink, Compressor) and tasks):
            return Uplink(self._transport, self._weights, state.flights.versions)
        cohort = [task.client for task in tasks]
        reception = codec.reception(server.seed, self._number, server.layout.sizes, cohort, state.parts["codec"])
        return CompressedUplink(self._transport, self._weights, codec, reception)

    def _observe(self, exchange: Exchange) -> list[Reply]:
        replies, late = exchange.in_order(), list(exchange.unanswered.values())
        self._downlink.note_received({reply.task.client: reply.task.version for reply in replies})
        for name, part in (("selector", self._strategy.selector), ("planner", self._strategy.planner)):
            part.observe(self._context(name), replies)
            part.observe_late(self._context(name), late, exchange.end_s - exchange.start_s)
        return replies

    def _step(self, delta: Tensor, intake: Intake) -> None:
        weights, buffers = self._weights, intake.mean_buffers()
        stepped = self._strategy.optimizer.step(self._context("optimizer"), weights.vector, delta)
        vector = self._downlink.publish(guards.vector(stepped, weights, "optimizer"))
        if not vector.isfinite().all():
            raise DivergedError(f"the global model is not finite after round {self._number}")
        if CONTROL in buffers:
            # Clients send the changes in their own variates, and the server's is the mean of all, by samples.
            samples, heard = self._transport.population.samples, list(intake.losses)
            everyone = np.union1d(self._transport.available(), heard).tolist()
            buffers[CONTROL] = (
                weights.buffers[CONTROL] + sum(samples(heard)) / sum(samples(everyone)) * buffers[CONTROL]
            )
        self._state.weights = Weights(vector, buffers, weights.version + 1)
