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
from fedplat.core.messages import Reply, Task
from fedplat.strategies.selectors import Selector, draw

_CLIP, _CUTOFF = 0.95, 0.95


class Oort(Selector):
    """Oort: prefers clients with much data and a high loss that also answer soon, and keeps trying new ones."""

    kind: str = "oort"
    exploration: float = Field(0.9, ge=0, le=1, description="share of the first cohort that is untried clients")
    exploration_decay: float = Field(0.98, gt=0, le=1, description="factor on that share in each round")
    min_exploration: float = Field(0.2, ge=0, le=1, description="the least that it falls to")
    penalty: float = Field(2.0, ge=0, le=100, description="how hard a task longer than T counts against a client")
    quantile: float = Field(0.3, ge=0, le=1, description="T at first, as a quantile of the clients' last task times")
    pacer_rounds: int = Field(20, ge=1, description="T rises if the worth gathered in this many rounds has fallen")
    pacer_step: float = Field(0.05, ge=0, le=1, description="how far its quantile then rises")

    def select(self, context: Context, available: NDArray[np.int64], count: int) -> Sequence[int]:
        rng, is_tried = context.rng("select"), np.isin(available, list(context.state.get("tried", ())))
        tried, untried = available[is_tried], available[~is_tried]
        share = max(self.exploration * self.exploration_decay ** (context.round - 1), self.min_exploration)
        # Rounded at random, so that a schedule that asks for one client at a time explores too.
        exploring = min(max(math.floor(share * count + rng.random()), count - len(tried)), len(untried))
        cohort = draw(rng, untried, np.array(context.population.samples(untried.tolist()), float), exploring)
        if exploiting := count - exploring:
            scores = self.scores(context, tried.tolist())
            good = scores >= _CUTOFF * np.sort(scores)[-exploiting]
            cohort += draw(rng, tried[good], scores[good], exploiting)
        return cohort

    def scores(self, context: Context, clients: Sequence[int]) -> NDArray[np.float64]:
        worth, took_s, last_round = np.array([context.state["tried"][client] for client in clients], float).T
        worth = worth.clip(max=np.quantile(worth, _CLIP))
        scores = (worth - worth.min()) / (np.ptp(worth) or 1) + np.sqrt(0.1 * math.log(context.round) / last_round)
        target_s = np.quantile(took_s, context.state.get("quantile", self.quantile))
        paced: NDArray[np.float64] = (
            scores * np.where(took_s > target_s, target_s / took_s.clip(1e-9), 1) ** self.penalty
        )
        return paced

    def observe(self, context: Context, replies: Sequence[Reply]) -> None:
        for reply in replies:
            self._note(context, reply.task.client, reply.at_s - reply.task.sent_s)

    def observe_late(self, context: Context, tasks: Sequence[Task], waited_s: float) -> None:
        for task in tasks:
            self._note(context, task.client, waited_s)

    def observe_failed(self, context: Context, clients: Sequence[int]) -> None:
        tried = context.state.setdefault("tried", {})
        tried.update({client: [0.0, tried[client][1] if client in tried else 0.0, context.round] for client in clients})

    def _note(self, context: Context, client: int, took_s: float) -> None:
        tried = context.state.setdefault("tried", {})
        tried[client] = [tried[client][0] if client in tried else 0.0, took_s, context.round]

    def observe_losses(self, context: Context, losses: Mapping[int, float]) -> None:
        state, span = context.state, self.pacer_rounds
        worths = [
            samples * loss
            for samples, loss in zip(context.population.samples(list(losses)), losses.values(), strict=True)
        ]
        for client, worth in zip(losses, worths, strict=True):
            state["tried"][client][0] = worth
        gathered = state["gathered"] = [*state.get("gathered", ()), sum(worths)][-2 * span :]
        if context.round % span == 0 and len(gathered) == 2 * span and sum(gathered[span:]) < sum(gathered[:span]):
            state["quantile"] = min(state.get("quantile", self.quantile) + self.pacer_step, 1.0)
