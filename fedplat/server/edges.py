"""Edges. An edge runs the round loop over its own clients, and to the root it is one client with one update."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedplat.compression import dense
from fedplat.core.context import Context
from fedplat.core.messages import Account, EdgeReply, EdgeTask, Event, Failure, Plan, Reply, Task
from fedplat.core.transport import Population
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.pipeline.base import Pipeline
from fedplat.server.round import run_round
from fedplat.server.state import Server, ServerState, state_name
from fedplat.server.waiting import Wait, Waiting, run_to_end, side_by_side
from fedplat.strategies.aggregators import Mean
from fedplat.strategies.clustering.base import ClusterContext, Group, NoClustering
from fedplat.strategies.clustering.tiers import Tiers
from fedplat.strategies.optimizers import Optimizer
from fedplat.strategies.planners import Planner
from fedplat.strategies.selectors import Selector

#: A message's time between the root and an edge, given its bytes and how many edges share the root's link.
RelayTime = Callable[[int, int], float]
#: Given an edge and a round: if the edge is down, how long the root takes to notice.
LostAfter = Callable[[int, int], float | None]


class _Assigned(Selector, Planner):
    """On an edge, the root has already selected and planned."""

    plans: dict[int, Any]
    sets_shares: ClassVar[bool] = True

    def select(self, context: Context, available: NDArray[np.int64], count: int) -> Sequence[int]:
        return list(self.plans)

    def plan(self, context: Context, cohort: Sequence[int]) -> Sequence[Plan]:
        return list(self.plans.values())


class _OneGroup(NoClustering):
    wanted: int

    def groups(self, context: ClusterContext, cohort: Sequence[int]) -> list[Group]:
        return [Group(cohort, self.wanted)]


class _AddUp(Optimizer):
    """On an edge, the deltas are simply added up. The root's optimiser takes the step."""

    def step(self, context: Context, vector: Tensor, delta: Tensor) -> Tensor:
        state = context.state
        state["sum"] = state["sum"] + delta if "sum" in state else delta
        stepped: Tensor = state.setdefault("start", vector) + state["sum"]
        return stepped


def run_edge(
    server: Server, task: EdgeTask, model: Weights, parts: dict[str, dict[str, Any]]
) -> Waiting[tuple[Account, Weights | None]]:
    """An edge's inner rounds. Gives their account, and their delta with its buffers if any update was used.

    `parts` has the states that last from round to round. The records' times count from when `task` was sent.
    """
    tiers, account = server.strategy.clustering, Account()
    assert isinstance(tiers, Tiers)
    lasting = ("aggregator", *(stage.name for stage in server.pipeline.stages))
    state = ServerState(
        model, parts=defaultdict(dict, {name: parts[state_name(name, task.client)] for name in lasting})
    )
    teams = [[client] for client in task.plans] if tiers.in_sequence else [list(task.plans)]
    for inner in range(tiers.rounds):
        for team in teams:
            # One probe is enough.
            plans = {c: replace(task.plans[c], probe_batch=0) if inner else task.plans[c] for c in team}
            assigned, group = _Assigned(plans=plans), _OneGroup(wanted=1 if tiers.in_sequence else task.wanted)
            own = {"selector": assigned, "planner": assigned, "clustering": group, "optimizer": _AddUp()}
            edge = replace(server, strategy=server.strategy.model_copy(update=own), assigned=team, inner=inner)
            state.round = task.round - 1
            result = yield from run_round(edge, state)
            for record in result.account.records:
                record.cluster, record.start_s = task.client, result.start_s - task.sent_s + record.start_s
            account.extend(result.account)
    delta = state.parts["optimizer"].get("sum")
    return account, None if delta is None else Weights(delta, state.weights.buffers)


def as_root(server: Server) -> Server:
    """A server whose transport leads to edges. They decode and aggregate, and it takes the mean of what they send."""
    return replace(server, strategy=server.strategy.model_copy(update={"aggregator": Mean()}), pipeline=Pipeline())


class EdgeTransport:
    """Edges in the server's own process, over the transport that leads to their clients.

    The root waits for every edge, so `submit` runs them to their ends.
    """

    def __init__(
        self, edge: Server, state: ServerState, relay_s: RelayTime | None, lost_after_s: LostAfter | None = None
    ) -> None:
        """With no `relay_s`, there is no link between the root and its edges."""
        self._edge, self._state, self._relay_s, self._inner = edge, state, relay_s, edge.transport
        self._lost_after_s = lost_after_s
        self._events: deque[Event] = deque()
        self._deltas: dict[int, Weights] = {}
        inner = self._inner
        self.now, self.begin, self.enrolled, self.available = inner.now, inner.begin, inner.enrolled, inner.available
        self.edge_of, self.label_counts, self.evaluate = inner.edge_of, inner.label_counts, inner.evaluate
        self.switch, self.checkpointing = inner.switch, inner.checkpointing

    @property
    def population(self) -> Population:
        return self._inner.population

    def submit(self, tasks: Sequence[Task], weights: Weights) -> None:
        edges = [self._run(task, weights, len(tasks)) for task in tasks if isinstance(task, EdgeTask)]
        self._events.extend(run_to_end(self._inner, side_by_side(edges)))

    def _run(self, task: EdgeTask, model: Weights, edges: int) -> Waiting[Event]:
        size = dense.length(model)
        if self._lost_after_s and (unnoticed_s := self._lost_after_s(task.client, task.round)) is not None:
            yield Wait(self.now() + unnoticed_s, {})
            return Failure(task, self.now(), task.sent_s, "it has failed")
        if self._relay_s:
            yield Wait(self.now() + self._relay_s(size, edges), {})
        account, delta = yield from run_edge(self._edge, task, model, self._state.parts)
        if self._relay_s:
            account.root_bytes.append((0 if delta is None else size, size))
        if delta is not None:
            self._deltas[task.client] = delta
            if self._relay_s:
                yield Wait(self.now() + self._relay_s(size, edges), {})
        return EdgeReply.of(task, self.now(), account)

    def next_event(self, until_s: float) -> Event | None:
        return self._events.popleft() if self._events else None

    def cancel(self, tasks: Sequence[Task]) -> None:
        """No edge is ever given up on."""

    def updates(self, replies: Sequence[Reply], weights: Weights) -> Iterator[Updates]:
        for reply in replies:
            if reply.task.client in self._deltas:
                yield Updates.of_one(reply.work, 0.0, self._deltas.pop(reply.task.client))

    def commit(self, round: int, tasks: Sequence[Task], used: Collection[int], refused: Mapping[int, str]) -> None:
        """The edges have told their clients."""
