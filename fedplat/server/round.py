"""The round loop. It runs every strategy, over any transport, on the root and on an edge.

It is a generator that yields whenever it waits for clients, so that several groups or edges can share one clock.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fedplat.core.errors import NOT_FINITE
from fedplat.core.messages import Account, Plan, Task
from fedplat.server import part_checks
from fedplat.server.contributions import Contributions
from fedplat.server.copies import Uplinks
from fedplat.server.outlasting import exchanges_for
from fedplat.server.round_context import RoundContext
from fedplat.server.round_records import RoundResult
from fedplat.server.state import Server, ServerState
from fedplat.server.validation import Validated
from fedplat.server.waiting import Waiting, side_by_side
from fedplat.strategies.clustering.base import Group
from fedplat.strategies.selectors import select_among


def run_round(server: Server, state: ServerState) -> Waiting[RoundResult]:
    """Advance `state` by one round."""
    strategy, transport, round = server.strategy, server.transport, RoundContext(server, state)

    def select_and_plan(ended: Sequence[Task] = ()) -> dict[int, Plan]:
        free, count = round.vacancies(ended)
        context = round.context("selector", turn=len(ended))
        selected = select_among(strategy.selector, context, free, count) if count else []
        round.note_weights(selected := part_checks.cohort(selected, free))
        cohort = round.extended(selected, free)
        plans = strategy.planner.plan(round.context("planner", turn=len(ended)), cohort) if cohort else []
        return round.within_reach(part_checks.plans(plans, cohort))

    def train(group: Group) -> Waiting[Account]:
        model, context = round.model_of(group), partial(round.context, cluster=group.cluster)
        uplink = Uplinks(server, context, model)
        exchanges = exchanges_for(round, group, model, uplink)

        # Send the model, and wait. An asynchronous schedule may replace each client that answers.
        exchanges.send({client: plans[client] for client in group.clients})
        while (yield from exchanges.wait()):
            exchanges.send(select_and_plan(exchanges.tasks))
        # A stage of the pipeline may ask those who replied for more, as often as it needs to.
        while requests := uplink.requests(exchanges.latest_replies):
            yield from exchanges.follow_up(*requests)

        # Decode the updates, refuse what is not finite, and combine the rest.
        screen = partial(strategy.clustering.observe_updates, round.cluster_context(), group)
        updates = Validated(uplink.updates(exchanges.replies, exchanges.dense_updates), model, screen)
        contributions = Contributions()
        chunks = map(contributions.watch, exchanges.discounted(updates))
        combined = strategy.aggregator.combine(context("aggregator"), chunks) if exchanges.replies else None
        used = {} if combined is None else updates.passed

        # Step the model.
        delta = uplink.finish(None if combined is None else part_checks.vector(combined, model, "aggregator"))
        if delta is not None:
            delta = round.corrected(context("objective"), delta, model, used)
            stepped = strategy.optimizer.step(context("optimizer", staleness=exchanges.staleness), model.vector, delta)
            buffers = round.merge_extras(model, updates.mean_buffers(), used)
            round.publish(group, part_checks.vector(stepped, model, "optimizer"), buffers)

        # Each client keeps its pending state, or undoes it.
        refused = uplink.refused | dict.fromkeys(updates.refused, NOT_FINITE)
        transport.commit(round.number, exchanges.tasks, used, refused)
        return exchanges.close(updates.losses, used, refused, contributions)

    plans = select_and_plan()
    groups = strategy.clustering.groups(round.cluster_context(), list(plans))
    accounts = yield from side_by_side([train(group) for group in groups])
    return round.finish(accounts)
