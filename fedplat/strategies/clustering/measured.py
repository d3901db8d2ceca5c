"""Assigns clients to edges by measured bandwidth, latency and load. The rule is our own:

1. The records of past tasks give a forecast of any client's time at any edge under any load (`link_estimates`).
2. A client that has trained stays at its edge. Any other, and one whose edge has failed, is placed where the round is
   forecast to end soonest.
3. A few clients move off the edges that end last, if that shortens the round by more than a margin (`placement`).
4. An edge that has had no clients for some rounds gets one, since only a task can show that it has recovered.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydantic import Field, model_validator

from fedplat.core.network import RoundTrips
from fedplat.core.run_format import TaskRecord
from fedplat.core.settings import bad_key
from fedplat.strategies.clustering.base import ClusterContext
from fedplat.strategies.clustering.link_estimates import Forecast, LinkEstimates
from fedplat.strategies.clustering.placement import Placement
from fedplat.strategies.clustering.placing import Placing

#: A swap takes two moves, so a small cohort is allowed that many.
_LEAST_MOVES = 2


class Measured(Placing):
    """Places each client on the edge where the round is predicted to end soonest, and rebalances between rounds."""

    kind: str = "measured"
    margin: float = Field(0.02, ge=0, lt=1, description="share of a round's time that moves must be predicted to save")
    moves: float = Field(0.15, ge=0, le=1, description="share of a cohort that may be moved before a round")
    smoothing: float = Field(0.5, gt=0, le=1, description="weight of the newest task in a client's estimates")
    retry: int = Field(
        4, ge=1, description="an edge with no clients gets one after this many rounds, then twice as many"
    )

    @model_validator(mode="after")
    def _side_by_side(self) -> Measured:
        if self.in_sequence:
            raise bad_key("in_sequence", "measured predicts the times of clients that train at once. Use even.")
        return self

    def choose(
        self, context: ClusterContext, cohort: Sequence[int], options: Sequence[RoundTrips], homes: Sequence[int | None]
    ) -> Sequence[int]:
        estimates, samples = LinkEstimates(context.state, self.smoothing), context.population.samples(cohort)
        forecast = estimates.forecast(cohort, samples, options, self.clusters, context.train.epochs)
        settled = [
            -1 if home is None or not estimates.knows(c) else home for c, home in zip(cohort, homes, strict=True)
        ]
        placement, is_new = Placement(forecast, settled, self.network(context).most_clients), np.array(settled) < 0
        # Those with the fewest edges to choose from go first, and among them the slowest.
        alone_s = forecast.times_s(np.arange(len(cohort))[:, None], np.arange(self.clusters), 1).min(1)
        for row in sorted(np.flatnonzero(is_new).tolist(), key=lambda row: (len(options[row]), -alone_s[row])):
            placement.place(row, homes[row], self.margin)
        placement.improve(is_new, len(cohort), self.margin)
        most_moves = max(math.ceil(self.moves * len(cohort)), _LEAST_MOVES) if self.moves else 0
        placement.improve(np.ones(len(cohort), np.bool_), most_moves, self.margin)
        if self.moves:
            self._retry_idle_edges(context, forecast, placement)
        edges: list[int] = placement.edges.tolist()
        return edges

    def _retry_idle_edges(self, context: ClusterContext, forecast: Forecast, placement: Placement) -> None:
        # By edge: the rounds for which it has been passed over, and after how many it is tried next.
        idle: dict[int, tuple[int, int]] = context.state.setdefault("idle", {})
        for edge in range(self.clusters):
            loads = np.bincount(placement.edges, minlength=self.clusters)
            times_s = forecast.times_s(np.arange(len(placement.edges)), edge, 1)
            times_s[loads[placement.edges] < 2] = math.inf
            if loads[edge]:
                idle.pop(edge, None)
            elif times_s.min() < math.inf:
                rounds, due = idle.get(edge, (0, self.retry))
                idle[edge] = (rounds + 1, due) if rounds < due else (0, 2 * due)
                if rounds >= due:
                    placement.move(int(times_s.argmin()), edge)

    def finish(self, context: ClusterContext, tasks: Sequence[TaskRecord]) -> dict[str, int]:
        estimates, together = LinkEstimates(context.state, self.smoothing), defaultdict(list)
        for task in tasks:
            together[task.inner, context.clusters.owners[task.client]].append(task)
        options = dict(
            zip(clients := list(context.clusters.owners), self.network(context).round_trips(clients), strict=True)
        )
        for (_, edge), own in sorted(together.items()):
            estimates.learn(edge, own, [options[task.client] for task in own])
        return super().finish(context, tasks)
