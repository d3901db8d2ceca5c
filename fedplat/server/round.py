"""The one round loop. It runs every strategy, over any transport."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedplat.core.messages import Plan, Task
from fedplat.core.run_format import Outcome
from fedplat.server import exchange, guards
from fedplat.server.kinship import SimilarOrganiser
from fedplat.server.lanes import Lane, Lanes, Server
from fedplat.server.organisers import Organiser, TierOrganiser
from fedplat.server.round_records import RoundAccount
from fedplat.server.state import ServerState
from fedplat.strategies.asynchronous import Asynchronous
from fedplat.strategies.clustering.base import Similar, Tiers


def run_round(server: Server, state: ServerState) -> RoundAccount:
    """Advance `state` by one round."""
    strategy, transport, flights, wanted = server.strategy, server.transport, state.flights, server.clients_per_round
    transport.begin(state.round + 1, may_wait=not flights.tasks)
    round = Lanes(server, state.round + 1, state.weights, state.parts)
    organiser, out_before = _organiser(round, state), flights.down_bytes

    def plan(available: NDArray[np.int64], count: int, turn: int = 0) -> dict[int, Plan]:
        selected = strategy.selector.select(round.context("selector", turn=turn), available, count)
        cohort = organiser.cohort(guards.cohort(selected, available), available)
        plans = strategy.planner.plan(round.context("planner", turn=turn), cohort) if cohort else []
        return dict(zip(cohort, guards.plans(plans, cohort), strict=True))

    def assign(available: NDArray[np.int64], count: int, turn: int) -> list[Task]:
        return [round.task(client, own, state.weights) for client, own in plan(available, count, turn).items()]

    idle_s: float | None = None
    if isinstance(strategy.schedule, Asynchronous):
        gathered = exchange.one_at_a_time(transport, strategy.schedule, assign, state.weights, wanted, flights)
        lanes = organiser.divide({})
        exchange.side_by_side(transport, strategy.schedule, [round.play_gathered(lanes[0], gathered, flights)])
        flights.forget_unused()
        refused = [record.client for record in lanes[0].records if record.outcome is Outcome.REFUSED]
        flights.benched, idle_s = refused + (flights.benched if lanes[0].delta is None else []), gathered.idle_s
    else:
        available = transport.available()
        lanes = organiser.divide(plan(available, min(strategy.schedule.cohort_size(wanted), len(available))))
        organiser.play(lanes)
    end_s = transport.now()
    _observe(round, lanes)
    clustering = organiser.commit(lanes)
    state.round = round.round

    relayed = [lane.root_bytes for lane in lanes if lane.root_bytes]
    return RoundAccount(
        round=round.round,
        lr=server.train.lr_at(round.round),
        start_s=round.start_s,
        end_s=end_s,
        idle_s=idle_s,
        tasks=[record for lane in lanes for record in lane.records],
        compression=[measures for lane in lanes for measures in lane.compression],
        clustering=clustering,
        root_bytes=(sum(up for up, _ in relayed), sum(down for _, down in relayed)) if relayed else None,
        more_in_flight_bytes=flights.down_bytes - out_before,
    )


def _organiser(round: Lanes, state: ServerState) -> Organiser:
    clustering = round.server.strategy.clustering
    if isinstance(clustering, Tiers):
        return TierOrganiser(round, state, clustering)
    return SimilarOrganiser(round, state, clustering) if isinstance(clustering, Similar) else Organiser(round, state)


def _observe(round: Lanes, lanes: Sequence[Lane]) -> None:
    """In the order of the lanes and their tasks, so that nothing depends on the order of arrival."""
    strategy = round.server.strategy
    for name, part in (("selector", strategy.selector), ("planner", strategy.planner)):
        part.observe(round.context(name), [reply for lane in lanes for reply in lane.replies])
        for tasks, waited_s in (late for lane in lanes for late in lane.late):
            part.observe_late(round.context(name), tasks, waited_s)
    losses = {record.client: record.loss for lane in lanes for record in lane.records if record.loss is not None}
    strategy.selector.observe_losses(round.context("selector"), losses)
    lost = (Outcome.DROPPED, Outcome.REFUSED)
    failed = {record.client for lane in lanes for record in lane.records if record.outcome in lost}
    strategy.selector.observe_failed(round.context("selector"), sorted(failed - losses.keys()))
