"""The one round loop. It runs every strategy, over any transport."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fedplat.compression.base import Compressor
from fedplat.compression.downlink import Downlink
from fedplat.core.errors import NOT_FINITE, DivergedError
from fedplat.core.messages import Task
from fedplat.core.transport import Transport
from fedplat.core.weights import Layout, Weights
from fedplat.core.work import Training
from fedplat.server import guards
from fedplat.server.accounts import RoundAccount
from fedplat.server.intake import Intake
from fedplat.server.strategy import Strategy
from fedplat.server.uplink import CompressedUplink, Uplink
from fedplat.strategies.context import Context, Traffic
from fedplat.strategies.schedules import Exchange


@dataclass
class ServerState:
    """All that changes from round to round. Random streams have no state: they derive from the round."""

    weights: Weights
    round: int = 0
    parts: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))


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
        strategy, transport, weights, number = self.strategy, self.transport, state.weights, state.round + 1
        downlink = Downlink(strategy.downlink, weights, self.seed, state.parts["downlink"])
        traffic, deadline_s = self._traffic(downlink), strategy.schedule.longest_s

        def context(part: str) -> Context:
            return Context(number, self.seed, self.train, transport.population, state.parts[part], deadline_s, traffic)

        available = transport.available()
        count = min(strategy.schedule.cohort_size(self.clients_per_round), len(available))
        cohort = guards.cohort(strategy.selector.select(context("selector"), available, count), available)
        plans = guards.plans(strategy.planner.plan(context("planner"), cohort) if cohort else [], cohort)
        uplink = self._uplink(state, cohort)
        briefs, tasks = uplink.briefs(), []
        for client, plan in zip(cohort, plans, strict=True):
            brief, catch_up = briefs.get(client, b""), downlink.catch_up(client)
            tasks.append(
                Task(number, client, weights.version, plan, downlink.size(client) + len(brief), brief, catch_up)
            )

        first = self._exchange(tasks, weights, self.clients_per_round)
        replies = first.in_order()
        downlink.note_received([reply.task.client for reply in replies])
        strategy.selector.observe(context("selector"), replies)
        strategy.planner.observe(context("planner"), replies)
        strategy.planner.observe_late(context("planner"), list(first.unanswered.values()), first.end_s - first.start_s)
        requests = uplink.requests(replies)
        follow_ups = [task.follow_up(requests[task.client]) for task in tasks if task.client in requests]
        second = self._exchange(follow_ups, weights, len(follow_ups))

        intake = Intake(uplink.updates(replies, second.replies), weights)
        delta = strategy.aggregator.combine(context("aggregator"), intake) if replies else None
        if delta is not None:
            uplink.observe(guards.vector(delta, weights, "aggregator"))
            stepped = strategy.optimizer.step(context("optimizer"), weights.vector, delta)
            vector = downlink.publish(guards.vector(stepped, weights, "optimizer"))
            if not vector.isfinite().all():
                raise DivergedError(f"the global model is not finite after round {number}")
            state.weights = Weights(vector, intake.mean_buffers(), weights.version + 1)
        state.round = number
        used = intake.losses.keys() if delta is not None else frozenset()
        refused = uplink.refused | dict.fromkeys(intake.refused, NOT_FINITE)
        transport.settle(number, used, refused)
        lr = self.train.lr_at(number)
        return RoundAccount(number, lr, first, second, intake.losses, used, refused, uplink.measures())

    def _traffic(self, downlink: Downlink) -> Traffic:
        codec, layout = self.strategy.codec, self.layout
        up_bytes = codec.expected_bytes(layout.size) + layout.buffer_bytes
        return Traffic(downlink.full_bytes, downlink.size, up_bytes, codec.is_adjustable, layout.buffer_bytes)

    def _uplink(self, state: ServerState, cohort: Sequence[int]) -> Uplink:
        if not (isinstance(codec := self.strategy.codec, Compressor) and cohort):
            return Uplink(self.transport, state.weights)
        reception = codec.reception(self.seed, state.round + 1, self.layout.sizes, cohort, state.parts["codec"])
        return CompressedUplink(self.transport, state.weights, codec, reception)

    def _exchange(self, tasks: Sequence[Task], weights: Weights, wanted: int) -> Exchange:
        """Send tasks, and gather answers until the schedule closes the exchange."""
        transport, schedule = self.transport, self.strategy.schedule
        exchange = Exchange(transport.now(), wanted, tasks)
        transport.submit(tasks, weights)
        while exchange.unanswered and (until_s := schedule.closes_at(exchange)) is not None:
            event = transport.next_event(min(until_s, exchange.start_s + schedule.longest_s))
            if event is None:
                break
            exchange.add(event)
        transport.cancel(list(exchange.unanswered.values()))
        exchange.end_s = transport.now()
        return exchange
