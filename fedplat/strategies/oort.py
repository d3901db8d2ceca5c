"""Oort's selection (Lai, Zhu, Madhyastha and Chowdhury, OSDI 2021).

A client's worth is its samples times its loss. That is scaled to [0, 1] over the clients tried so far, gets a bonus
that grows while the client is left out, and is cut by (T / t)^penalty if its last task took t > T. Ours: the loss is
the mean over a task and not a root mean square, untried clients are drawn by their samples, and none is blacklisted.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedplat.core.context import Context
from fedplat.core.free_clients import FreeClients
from fedplat.core.messages import Reply, Task
from fedplat.strategies.client_table import ClientTable
from fedplat.strategies.selectors import Sampler, draw, draw_by_samples

_CLIP, _CUTOFF = 0.95, 0.95
#: The fields that are kept for each client that has been tried.
_WORTH, _TOOK_S, _LAST_ROUND = range(3)


def _tried(context: Context) -> ClientTable:
    return ClientTable(context.state, "tried", 3)


def _quantile(values: NDArray[np.float64], share: float) -> float:
    """What `np.quantile` gives. NumPy partitions at one place many times sooner than at the several which that asks."""
    below, fraction = divmod((len(values) - 1) * share, 1)
    upper = np.partition(values, int(below))[int(below) :]
    return float(np.quantile([upper[0], upper[1:].min()], fraction) if fraction else upper[0])


class Oort(Sampler):
    """Oort: prefers clients with much data and a high loss that also answer soon, and keeps trying new ones."""

    kind: str = "oort"
    exploration: float = Field(0.9, ge=0, le=1, description="share of the first cohort that is untried clients")
    exploration_decay: float = Field(0.98, gt=0, le=1, description="factor on that share in each round")
    min_exploration: float = Field(0.2, ge=0, le=1, description="the least that it falls to")
    penalty: float = Field(2.0, ge=0, le=100, description="how hard a task longer than T counts against a client")
    quantile: float = Field(0.3, ge=0, le=1, description="T at first, as a quantile of the clients' last task times")
    pacer_rounds: int = Field(20, ge=1, description="T rises if the worth gathered in this many rounds has fallen")
    pacer_step: float = Field(0.05, ge=0, le=1, description="how far its quantile then rises")

    def sample(self, context: Context, free: FreeClients, count: int) -> Sequence[int]:
        rng, table = context.rng("select"), _tried(context)
        is_free = free.holds(table.clients)
        untried = free.without(tried := table.clients[is_free])
        share = max(self.exploration * self.exploration_decay ** (context.round - 1), self.min_exploration)
        # Rounded at random, so that a schedule that asks for one client at a time explores too.
        exploring = min(max(math.floor(share * count + rng.random()), count - len(tried)), len(untried))
        cohort = draw_by_samples(rng, context.population, untried, exploring)
        if exploiting := count - exploring:
            scores = self.scores(context, table.values if is_free.all() else table.values.compress(is_free, axis=1))
            good = np.flatnonzero(scores >= _CUTOFF * np.partition(scores, -exploiting)[-exploiting])
            cohort += draw(rng, tried[good], scores[good], exploiting)
        return cohort

    def scores(self, context: Context, known: NDArray[np.float64]) -> NDArray[np.float64]:
        """`known` has a column for each client: its worth, its last task's time, and that task's round."""
        worth, took_s, last_round = known
        worth = worth.clip(max=_quantile(worth, _CLIP))
        scores = (worth - worth.min()) / (np.ptp(worth) or 1) + np.sqrt(0.1 * math.log(context.round) / last_round)
        target_s = _quantile(took_s, context.state.get("quantile", self.quantile))
        paced: NDArray[np.float64] = (
            scores * np.where(took_s > target_s, target_s / took_s.clip(1e-9), 1) ** self.penalty
        )
        return paced

    def observe(self, context: Context, replies: Sequence[Reply]) -> None:
        took_s = [reply.at_s - reply.task.sent_s for reply in replies]
        _tried(context).put([reply.task.client for reply in replies], {_TOOK_S: took_s, _LAST_ROUND: context.round})

    def observe_late(self, context: Context, tasks: Sequence[Task], waited_s: float) -> None:
        _tried(context).put([task.client for task in tasks], {_TOOK_S: waited_s, _LAST_ROUND: context.round})

    def observe_failed(self, context: Context, clients: Sequence[int]) -> None:
        _tried(context).put(clients, {_WORTH: 0.0, _LAST_ROUND: context.round})

    def observe_losses(self, context: Context, losses: Mapping[int, float]) -> None:
        state, span = context.state, self.pacer_rounds
        worths = [
            samples * loss
            for samples, loss in zip(context.population.samples(list(losses)), losses.values(), strict=True)
        ]
        _tried(context).put(list(losses), {_WORTH: worths})
        gathered = state["gathered"] = [*state.get("gathered", ()), sum(worths)][-2 * span :]
        if context.round % span == 0 and len(gathered) == 2 * span and sum(gathered[span:]) < sum(gathered[:span]):
            state["quantile"] = min(state.get("quantile", self.quantile) + self.pacer_step, 1.0)
