"""The one round loop. It runs every strategy, over any transport."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fedplat.core.errors import DivergedError
from fedplat.core.messages import Task
from fedplat.core.transport import Transport
from fedplat.core.weights import Layout, Weights
from fedplat.core.work import Training
from fedplat.server import guards
from fedplat.server.accounts import RoundAccount
from fedplat.server.intake import Intake
from fedplat.server.strategy import Strategy
from fedplat.strategies.context import Context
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

        deadline_s = strategy.schedule.longest_s

        def context(part: str) -> Context:
            return Context(number, self.seed, self.train, transport.population, state.parts[part], deadline_s)

        available = transport.available()
        count = min(strategy.schedule.cohort_size(self.clients_per_round), len(available))
        cohort = guards.cohort(strategy.selector.select(context("selector"), available, count), available)
        plans = guards.plans(strategy.planner.plan(context("planner"), cohort) if cohort else [], cohort)
        down_bytes = strategy.codec.message_bytes(self.layout)
        tasks = [
            Task(number, client, weights.version, plan, down_bytes) for client, plan in zip(cohort, plans, strict=True)
        ]

        exchange, end_s = self._exchange(tasks, weights), transport.now()
        # In the cohort's order, so that nothing below depends on the order of arrival.
        arrived = {reply.task.client: reply for reply in exchange.replies}
        replies = [arrived[client] for client in cohort if client in arrived]
        strategy.selector.observe(context("selector"), replies)
        strategy.planner.observe(context("planner"), replies)
        strategy.planner.observe_late(context("planner"), list(exchange.unanswered.values()), end_s - exchange.start_s)

        intake = Intake(transport.updates(replies, weights), weights)
        delta = strategy.aggregator.combine(context("aggregator"), intake) if replies else None
        if delta is not None:
            vector = strategy.optimizer.step(
                context("optimizer"), weights.vector, guards.vector(delta, weights, "aggregator")
            )
            if not guards.vector(vector, weights, "optimizer").isfinite().all():
                raise DivergedError(f"the global model is not finite after round {number}")
            state.weights = Weights(vector, intake.mean_buffers(), weights.version + 1)
        state.round = number
        return RoundAccount(number, self.train.lr_at(number), exchange, end_s, intake, delta is not None)

    def _exchange(self, tasks: Sequence[Task], weights: Weights) -> Exchange:
        """Send tasks, and gather answers until the schedule closes the round."""
        transport, schedule = self.transport, self.strategy.schedule
        exchange = Exchange(transport.now(), self.clients_per_round, tasks)
        transport.submit(tasks, weights)
        while exchange.unanswered and (until_s := schedule.closes_at(exchange)) is not None:
            event = transport.next_event(min(until_s, exchange.start_s + schedule.longest_s))
            if event is None:
                break
            exchange.add(event)
        transport.cancel(list(exchange.unanswered.values()))
        return exchange
