"""A lane is some clients' share of a round: one model goes out to them, and one delta comes back.

Without clustering a round has one lane. A cluster's lane may take several inner rounds, here or on an edge.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from fedplat.compression import dense
from fedplat.compression.base import Compressor, Whole
from fedplat.core.context import Context, Traffic
from fedplat.core.errors import NOT_FINITE
from fedplat.core.messages import ANCHOR, Plan, Reply, Task
from fedplat.core.run_format import TaskRecord
from fedplat.core.transport import Transport
from fedplat.core.updates import Updates
from fedplat.core.weights import CONTROL, Layout, Weights
from fedplat.core.work import Training
from fedplat.pipeline.downlink import Downlink
from fedplat.server import guards
from fedplat.server.exchange import Script
from fedplat.server.in_flight import InFlight
from fedplat.server.round_records import StepAccount
from fedplat.server.strategy import Strategy
from fedplat.server.uplink import CompressedUplink, Uplink
from fedplat.server.validation import Validated
from fedplat.strategies.asynchronous import Asynchronous
from fedplat.strategies.clustering.base import Edges
from fedplat.strategies.schedules import Exchange


@dataclass
class Lane:
    weights: Weights
    plans: dict[int, Plan]
    wanted: int
    cluster: int | None = None
    rounds: int = 1
    in_sequence: bool = False
    model: int = 0
    #: Sees each chunk of sound updates, and says which of them are to be used.
    screen: Callable[[Updates], Sequence[bool]] | None = None

    #: What came of it. The delta is None if no update was used.
    delta: Tensor | None = None
    buffers: dict[str, Tensor] = field(default_factory=dict)
    #: The samples of each client whose update was used.
    used: dict[int, int] = field(default_factory=dict)
    records: list[TaskRecord] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    #: Tasks that were still unanswered when their exchange closed, and how long that took.
    late: list[tuple[list[Task], float]] = field(default_factory=list)
    compression: list[dict[str, Any]] = field(default_factory=list)
    #: The bytes to and from the root, if there is a link between them.
    root_bytes: tuple[int, int] | None = None


class RealEdges(Protocol):
    """Processes that run their own clients' lanes."""

    def edge_of(self, client: int) -> int: ...

    def play(self, round: int, lanes: Sequence[Lane]) -> None: ...


@dataclass(frozen=True)
class Server:
    strategy: Strategy
    transport: Transport
    layout: Layout
    train: Training
    clients_per_round: int
    seed: int
    clients: int
    edges: RealEdges | None = None

    def fixed_cluster(self, client: int) -> int | None:
        """The client's edge, if there is a fixed tree."""
        if not isinstance(clustering := self.strategy.clustering, Edges):
            return None
        return self.edges.edge_of(client) if self.edges else clustering.edge_of(client, self.clients)


class Lanes:
    """Runs the lanes of one round. `parts` has each part's state, and makes an empty one for a new name."""

    def __init__(self, server: Server, round: int, weights: Weights, parts: dict[str, dict[str, Any]]) -> None:
        self.server, self.round, self._parts, self._transport = server, round, parts, server.transport
        self.downlink = Downlink(server.strategy.downlink, weights, server.seed, parts["downlink"])
        self.start_s, codec, fixed = server.transport.now(), server.strategy.uplink, server.layout.buffer_bytes
        up_bytes = codec.upload_bytes(server.layout)
        self._traffic = Traffic(self.downlink.full_bytes, self.downlink.size, up_bytes, codec.is_adjustable, fixed)
        self._rounds_per_pass = max(len(server.transport.enrolled()) / server.clients_per_round, 1.0)

    def context(self, part: str, cluster: int | None = None, turn: int = 0) -> Context:
        server, state = self.server, self._parts[part if cluster is None else f"{part}-{cluster}"]
        population, deadline_s = self._transport.population, server.strategy.schedule.longest_s
        return Context(
            self.round,
            server.seed,
            server.train,
            population,
            state,
            deadline_s=deadline_s,
            traffic=self._traffic,
            turn=turn,
            rounds_per_pass=self._rounds_per_pass,
        )

    def task(self, client: int, plan: Plan, weights: Weights, inner: int = 0, model: int = 0) -> Task:
        task = Task(self.round, client, weights.version, plan, self.downlink.size(client), inner=inner, model=model)
        task.catch_up, task.sent_s = self.downlink.catch_up(client), self._transport.now()
        return task

    def behind_edge(self, lane: Lane, edges: int) -> Script:
        """The lane, with the model's way from the root and the delta's way back."""
        size = dense.length(lane.weights)
        if (relay_s := self._transport.relay_s(size, edges)) is None:
            yield from self.play(lane)
            return
        yield self._transport.now() + relay_s
        yield from self.play(lane)
        lane.root_bytes = 0 if lane.delta is None else size, size
        if lane.delta is not None:
            yield self._transport.now() + relay_s

    def play(self, lane: Lane) -> Script:
        teams = [[client] for client in lane.plans] if lane.in_sequence else [list(lane.plans)]
        for inner in range(lane.rounds):
            # One probe is enough.
            plans = (
                {client: replace(plan, probe_batch=0) for client, plan in lane.plans.items()} if inner else lane.plans
            )
            for team in teams:
                weights = lane.weights
                if lane.delta is not None:
                    weights = Weights(weights.vector + lane.delta, lane.buffers, weights.version)
                tasks = [self.task(client, plans[client], weights, inner, lane.model) for client in team]
                (uplink := self._uplink(lane, tasks, weights, InFlight())).brief(tasks)
                yield (first := self._send(tasks, weights, 1 if lane.in_sequence else lane.wanted))
                yield from self._digest(lane, first, weights, uplink, None)

    def play_gathered(self, lane: Lane, first: Exchange, flights: InFlight) -> Script:
        """The rest of a lane whose replies an asynchronous schedule has gathered."""
        return self._digest(lane, first, lane.weights, self._uplink(lane, first.tasks, lane.weights, flights), flights)

    def _send(self, tasks: Sequence[Task], weights: Weights, wanted: int) -> Exchange:
        # A whole update may never fit a deadline that was set for compressed ones.
        exchange = Exchange(
            self._transport.now(), wanted, tasks, is_patient=any(task.model == ANCHOR for task in tasks)
        )
        self._transport.submit(tasks, weights)
        return exchange

    def _uplink(self, lane: Lane, tasks: Sequence[Task], weights: Weights, flights: InFlight) -> Uplink:
        server, cohort = self.server, [task.client for task in tasks]
        if not (isinstance(codec := server.strategy.uplink, Compressor) and tasks):
            return Uplink(self._transport, weights, flights.versions)
        codec = Whole() if lane.model == ANCHOR else codec
        state = self.context("codec", lane.cluster).state
        receiver = codec.receiver(server.seed, self.round + tasks[0].inner, server.layout.sizes, cohort, state)
        return CompressedUplink(self._transport, weights, codec, receiver)

    def _digest(
        self, lane: Lane, first: Exchange, weights: Weights, uplink: Uplink, flights: InFlight | None
    ) -> Script:
        """From a closed exchange, through a second one if the codec asks for it, to the lane's delta and records."""
        strategy, transport, replies = self.server.strategy, self._transport, first.in_order()
        self.downlink.note_received({reply.task.client: reply.task.version for reply in replies})
        requests, now_s = uplink.requests(replies), transport.now()
        follow_ups = [task.follow_up(requests[task.client], now_s) for task in first.tasks if task.client in requests]
        yield (second := self._send(follow_ups, weights, len(follow_ups)))

        intake = Validated(uplink.updates(replies, second.replies), weights, lane.screen)
        chunks: Iterable[Updates] = intake
        if flights is not None and isinstance(strategy.schedule, Asynchronous):
            chunks = flights.discounted(intake, first.tasks, strategy.schedule, weights)
        is_asked = replies or strategy.aggregator.always_steps
        delta = strategy.aggregator.combine(self.context("aggregator", lane.cluster), chunks) if is_asked else None
        used = {} if delta is None else intake.passed
        if delta is not None:
            uplink.observe(delta := guards.vector(delta, weights, "aggregator"))
            lane.delta, lane.buffers = (
                delta if lane.delta is None else lane.delta + delta,
                self._buffers(intake, weights),
            )
            lane.used |= used
        refused = uplink.refused | dict.fromkeys(intake.refused, NOT_FINITE)
        transport.settle(self.round, first.tasks, used, refused)

        version = None if flights is None else weights.version
        account = StepAccount(
            self.round, lane.cluster, self.start_s, first, second, intake.losses, used, refused, version
        )
        lane.records += account.task_records(transport.population)
        lane.replies += [replace(reply, upload=None) if reply.upload else reply for reply in replies]
        lane.late.append((list(first.unanswered.values()), first.end_s - first.start_s))
        lane.compression.append(uplink.measures())

    def _buffers(self, intake: Validated, weights: Weights) -> dict[str, Tensor]:
        buffers = intake.mean_buffers()
        if CONTROL in buffers:
            # Clients send the changes in their own variates, and the server's is the mean of all, by samples.
            everyone = np.union1d(self._transport.enrolled(), list(intake.passed)).astype(int).tolist()
            share = sum(intake.passed.values()) / sum(self._transport.population.samples(everyone))
            buffers[CONTROL] = weights.buffers[CONTROL] + share * buffers[CONTROL]
        return buffers
