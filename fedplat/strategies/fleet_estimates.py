"""A planner's estimates of a whole fleet: for each width of the model, and for clients that it has never heard."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedplat.core.context import Context, Traffic
from fedplat.core.messages import Reply, Task
from fedplat.core.work import fitting_batch, steps_for
from fedplat.strategies.speed_estimates import Estimate, Link, first_estimate, followed

#: How many of the latest clients stand for the fleet.
_RECENT = 64
#: A client stops doing so after this many of its expected turns have passed without it.
_PASSES = 5
#: After so many probes of one class of device, its other clients' steps are taken to divide as theirs do.
_PROBES = 5


class Client(NamedTuple):
    """What a client has said of itself, and its base work: what FedAvg would have it do."""

    number: int
    device: str
    samples: int
    max_batch: int
    widest: float
    batch: int
    steps: int


class FleetEstimates:
    """A view of a planner's state."""

    def __init__(self, context: Context) -> None:
        self._context, state = context, context.state
        #: By client, and then by width.
        self._known: dict[int, dict[float, Sequence[float]]] = state.setdefault("estimates", {})
        #: When each was last heard, and what it said of itself then, since it may be gone now.
        self._recent: dict[int, Sequence[Any]] = state.setdefault("recent_clients", {})
        self._missed: dict[int, None] = state.setdefault("missed", {})
        #: By class of device, how many samples cost as much as a step's fixed part.
        self._probed: dict[str, list[float]] = state.setdefault("probed", {})
        self._up_bytes: dict[float, int] = state.setdefault("lengths", {})
        self._typical: dict[tuple[str | None, float], Estimate] = {}

    @property
    def recent(self) -> list[Client]:
        return [Client(*row) for _, *row in self._recent.values()]

    def described(self, clients: Sequence[int]) -> list[Client]:
        population, train, found = self._context.population, self._context.train, []
        widths = population.widths(clients) if self._context.traffic.narrower else [1.0] * len(clients)
        said = population.device_names(clients), population.samples(clients), population.max_batch(clients), widths
        for client, device, samples, most, width in zip(clients, *said, strict=True):
            batch = fitting_batch(train.batch_size, samples, most)
            found.append(Client(client, device, samples, most, width, batch, steps_for(train.epochs, samples, batch)))
        return found

    def traffic(self, width: float) -> Traffic:
        return self._context.traffic.narrower.get(width, self._context.traffic)

    def up_bytes(self, width: float) -> int:
        """An upload with no budget. How long an entropy-coded message is shows only once some have come."""
        return max(self._up_bytes.get(width, self.traffic(width).up_bytes), 1)

    def knows(self, client: Client) -> bool:
        return client.number in self._known

    def wants_probe(self, client: Client) -> bool:
        is_new = not self.knows(client) and client.number not in self._missed
        return is_new and len(self._probed.get(client.device, ())) < _PROBES

    def of(self, client: Client, width: float) -> Estimate:
        """What was measured, perhaps at another width. An unknown client is a typical one of its class of device."""
        if (known := self._known.get(client.number)) is None:
            if (key := (client.device, width)) not in self._typical:
                self._typical[key] = self._median(
                    [c for c in self.recent if c.device == client.device] or self.recent, width
                )
            return self._typical[key]
        if width in known:
            return Estimate.of(known[width])
        measured = min(known, key=lambda own: abs(own - width))
        estimate, share = (
            Estimate.of(known[measured]),
            self.traffic(width).flops_share / self.traffic(measured).flops_share,
        )
        return estimate._replace(sample_s=estimate.sample_s * share)

    def _median(self, clients: Sequence[Client], width: float) -> Estimate:
        found, median = [self.of(client, width) for client in clients], statistics.median

        def link(size: int, links: Sequence[Link]) -> Link:
            return Link(size, median(own.time_s(size) for own in links), median(own.latency_s for own in links))

        return Estimate(
            median(own.fixed_s for own in found),
            median(own.sample_s for own in found),
            link(self.traffic(width).model_bytes, [own.down for own in found]),
            link(self.up_bytes(width), [own.up for own in found]),
        )

    def note_missed(self, tasks: Sequence[Task]) -> None:
        self._missed.update(dict.fromkeys(task.client for task in tasks))

    def learn(self, replies: Sequence[Reply], smoothing: float) -> None:
        lengths: dict[float, list[int]] = {}
        for client, reply in zip(self.described([reply.work.client for reply in replies]), replies, strict=True):
            number, plan = client.number, reply.task.plan
            if self.knows(client):
                # After a miss, the old estimate is worth nothing.
                estimate = followed(self.of(client, plan.width), reply, 1.0 if number in self._missed else smoothing)
            else:
                estimate = self._first(client, reply)
            self._known.setdefault(number, {})[plan.width] = estimate.numbers()
            self._missed.pop(number, None)
            self._recent.pop(number, None)
            self._recent[number] = (self._context.round, *client)
            if plan.budget_bytes is None:
                lengths.setdefault(plan.width, []).append(reply.up_bytes)
        self._up_bytes.update({width: statistics.median_high(own) for width, own in lengths.items()})
        # A slow client that has left must not set the pace for ever.
        since = self._context.round - _PASSES * self._context.rounds_per_pass if replies else -math.inf
        for place, (number, (round, *_)) in enumerate(reversed(list(self._recent.items()))):
            if place >= _RECENT or round < since:
                del self._recent[number]

    def _first(self, client: Client, reply: Reply) -> Estimate:
        work, estimate, probes = reply.work, first_estimate(reply), self._probed.get(client.device, [])
        if reply.task.plan.probe_batch:
            worth = min(estimate.fixed_s / estimate.sample_s, 1e9) if estimate.sample_s else 1e9
            self._probed[client.device] = [*probes, worth][-_RECENT:]
        elif probes:
            worth = statistics.median(probes)
            sample_s = reply.compute_s / (worth * work.steps + work.seen)
            return estimate._replace(fixed_s=worth * sample_s, sample_s=sample_s)
        return estimate
