"""The planner of the recipe `fedplat`. It chooses each device's width, download, upload, steps and batch.

1. A round's time T is what a typical device needs for its transfers and a share of its base work. Short rounds pay
   when messages are short, since each brings fresh clients. They are longer where transfers would take most of them.
2. A device gets the most precise download, and the longest upload, that fit in their shares of T.
3. Its task spans as many rounds as its transfers and its least work need. If that is too many, its model is narrower.
4. It takes the steps that fill its time, and its batch takes up what a whole number of steps leaves.
5. Its rate is never above the base rate, and is lower for a small batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from fedplat.core.context import Context, Traffic
from fedplat.core.messages import Plan, Reply, Task
from fedplat.core.work import StepCost, steps_for
from fedplat.strategies.fleet_estimates import Client, FleetEstimates
from fedplat.strategies.patience import Patience
from fedplat.strategies.planners import Planner
from fedplat.strategies.speed_estimates import Estimate

#: The share of a deadline that plans may fill.
_DEADLINE_SHARE = 0.9
#: How much slower than thought a client may be, and still be waited for.
_WAIT_MARGIN, _FEW_MARGIN = 1.5, 3.0
#: A narrower model is worth its loss of capacity only if its task is this much shorter.
_NARROW_GAIN = 1.3
_FOR_EVER_S = 1e9
#: Where tasks span rounds, the slowest few do less than their least work before they lengthen everyone's rounds.
_PACE_QUANTILE = 0.9


class _Messages(NamedTuple):
    """A choice of a task's two messages, and what they and the least work then take."""

    width: float
    down_bits: int | None
    budget_bytes: int | None
    download_s: float
    upload_s: float
    cost: StepCost
    least_s: float
    #: With one step on the smallest batch.
    shortest_s: float


class Adaptive(Planner):
    """Fits each device's steps, batch, width, upload and download to what was measured of it, in short rounds."""

    kind: str = "adaptive"
    aggregator: ClassVar[str] = "fair"
    work: float = Field(0.3, gt=0, le=1000, description="share of its base work that a typical device does in a round")
    quantile: float = Field(0.5, ge=0, le=1, description="the typical device, as a quantile of devices' times")
    transfer_share: float = Field(0.3, gt=0, le=1, description="share of a round that its transfers may take")
    min_work: float = Field(0.1, ge=0, le=1, description="share of its base work that every client has time for")
    max_work: float = Field(1.5, ge=1, le=1000, description="most steps, over the base work's")
    max_lead: float = Field(2.5, ge=1, le=1e6, description="most work, over a typical device's")
    max_span: int = Field(8, ge=1, le=1000, description="most rounds that a task is planned to last")
    min_batch_factor: float = Field(0.25, gt=0, le=1, description="smallest batch, over the base batch")
    max_batch_factor: float = Field(8.0, ge=1, le=1e6, description="largest batch, over the base batch")
    min_bytes_factor: float = Field(0.1, gt=0, le=1, description="smallest byte budget, over a full upload; 1: none")
    smoothing: float = Field(0.5, gt=0, le=1, description="weight of the newest reply in a speed estimate")

    def observe(self, context: Context, replies: Sequence[Reply]) -> None:
        FleetEstimates(context).learn(replies, self.smoothing)
        Patience(context.state).note_replies(context.round, len(replies))

    def observe_late(self, context: Context, tasks: Sequence[Task], waited_s: float) -> None:
        if due := [task for task in tasks if task.plan.budget_s is not None and waited_s > task.plan.budget_s]:
            FleetEstimates(context).note_missed(due)
            Patience(context.state).note_late(context.round, waited_s)

    def plan(self, context: Context, cohort: Sequence[int]) -> Sequence[Plan]:
        fleet = FleetEstimates(context)
        clients, recent = fleet.described(cohort), fleet.recent
        if not recent:
            return [self._plan_blind(context, client) for client in clients]
        transfer_s, base_s, step_s = np.array([_base_times(fleet, client) for client in recent]).T
        worth_s = np.minimum(transfer_s * (1 / self.transfer_share - 1), self._most_work(context) * base_s)
        train_s = np.max([self._work(context) * base_s, worth_s, step_s], 0)
        round_s = float(np.quantile(transfer_s + train_s, self.quantile))
        # With no spanning, only those who train now must fit. One that is unknown may be like any recent one.
        is_all_known = not context.may_span and all(fleet.knows(client) for client in clients)
        bound = clients if is_all_known else [*recent, *(client for client in clients if fleet.knows(client))]
        slowest_s = self._slowest_s(context, [self._messages(context, fleet, client, round_s) for client in bound])
        round_s = min(max(round_s, slowest_s / self._span(context)), _DEADLINE_SHARE * context.deadline_s)
        # The less their steps differ, the less the aggregator has to make up for. Spare time goes into the batch.
        typical_work = max(float(np.median((round_s - transfer_s) / base_s.clip(min=1e-12))), self._work(context))
        most_work = min(self._most_work(context), self.max_lead * typical_work)
        plans = [self._plan_one(context, fleet, client, round_s, most_work) for client in clients]
        if self._span(context) == 1:
            wait_s = max(Patience(context.state).wait_s(len(cohort)), _WAIT_MARGIN * slowest_s)
            # With few clients, a step without one of them costs more than a wait.
            wait_s = max(wait_s, _FEW_MARGIN * round_s if context.rounds_per_pass < 2 else 0.0)
            plans = [replace(plan, wait_s=wait_s) for plan in plans]
        return plans

    def _slowest_s(self, context: Context, tasks: Sequence[_Messages]) -> float:
        """The longest task that rounds must leave time for."""
        quantile = _PACE_QUANTILE if self._span(context) > 1 else 1.0
        paced_s = float(np.quantile([task.least_s for task in tasks], quantile, method="higher"))
        return max(paced_s, *(task.shortest_s for task in tasks))

    def _span(self, context: Context) -> int:
        """Where all clients train in every round, one that took several would lose its say."""
        return int(min(self.max_span, context.rounds_per_pass)) if context.may_span else 1

    def _work(self, context: Context) -> float:
        """Short rounds bring fresh clients only if a round leaves some out."""
        return max(self.work, 1 / context.rounds_per_pass)

    def _most_work(self, context: Context) -> float:
        """Extra work stands in for the clients that a round leaves out. With none left out, it only overfits."""
        return max(min(self.max_work, context.rounds_per_pass), self.work)

    def _messages(self, context: Context, fleet: FleetEstimates, client: Client, round_s: float) -> _Messages:
        """At the widest model whose task is short enough, or that no narrower one would shorten much."""
        chosen = self._at_width(fleet, client, client.widest, round_s)
        for width in (width for width in context.traffic.narrower if width < client.widest):
            if chosen.least_s <= self.max_span * round_s:
                break
            if (narrower := self._at_width(fleet, client, width, round_s)).least_s * _NARROW_GAIN <= chosen.least_s:
                chosen = narrower
        return chosen

    def _at_width(self, fleet: FleetEstimates, client: Client, width: float, round_s: float) -> _Messages:
        traffic, estimate, full = fleet.traffic(width), fleet.of(client, width), fleet.up_bytes(width)
        allowed_s = self.transfer_share * round_s
        bits = _down_bits(traffic, estimate, allowed_s / 3)
        budget = self._budget_bytes(traffic, estimate, full, allowed_s)
        down_bytes = traffic.down_bytes(client.number) if bits is None else traffic.rounded_bytes[bits]
        speed = estimate.speed(down_bytes, budget or full)
        step_s = speed.cost.step_s(self._smallest_batch(client))
        least_s = max(self.min_work * speed.cost.train_s(client.samples, client.batch, client.steps), step_s)
        times = speed.transfer_s + least_s, speed.transfer_s + step_s
        return _Messages(width, bits, budget, speed.download_s, speed.upload_s, speed.cost, *times)

    def _budget_bytes(self, traffic: Traffic, estimate: Estimate, full: int, allowed_s: float) -> int | None:
        least = traffic.buffer_bytes + max(int(self.min_bytes_factor * (full - traffic.buffer_bytes)), 1)
        if not traffic.is_adjustable or least >= full or (link := estimate.up).latency_s >= link.seconds:
            return None
        # Latency is not saved by a shorter message, so sending may always take as long as that.
        size = link.size_within(max(allowed_s, 2 * link.latency_s))
        return max(int(size), least) if size < full else None

    def _plan_blind(self, context: Context, client: Client) -> Plan:
        """Nobody has replied yet, so only a deadline can give a budget. Each round that all missed halves it."""
        missed = context.round - context.state.setdefault("first_round", context.round)
        budget_s = _DEADLINE_SHARE * context.deadline_s * 0.5 ** min(missed, 20)
        return Plan(
            batch_size=client.batch,
            steps=steps_for(self._work(context), client.steps, 1),
            lr=context.lr,
            budget_s=budget_s if budget_s < math.inf else None,
            upload_factor=context.traffic.up_bytes / context.traffic.model_bytes,
            probe_batch=_probe_batch(client),
            # Where nearly all train in every round, a slow one is soon heard only if this round waits for it.
            wait_s=_FOR_EVER_S if context.rounds_per_pass < 2 else 0.0,
        )

    def _plan_one(
        self, context: Context, fleet: FleetEstimates, client: Client, round_s: float, most_work: float
    ) -> Plan:
        chosen, is_known = self._messages(context, fleet, client, round_s), fleet.knows(client)
        needed_s = max(min(chosen.least_s, self.max_span * round_s), chosen.shortest_s)
        budget_s = round_s * (math.ceil(needed_s / round_s - 1e-9) if context.may_span else 1)
        most = steps_for(most_work, client.steps, 1)
        steps, batch = self._filling(client, chosen.cost, budget_s - chosen.download_s - chosen.upload_s, most)
        if not is_known:
            # It may be faster than a typical one, and stops at its budget anyway.
            steps = most
        return Plan(
            batch_size=batch,
            steps=steps,
            lr=context.lr * math.sqrt(min(batch / client.batch, 1.0)),
            budget_s=budget_s,
            round_s=round_s,
            upload_factor=0.0,
            upload_s=chosen.upload_s,
            probe_batch=_probe_batch(client) if fleet.wants_probe(client) else 0,
            budget_bytes=chosen.budget_bytes,
            width=chosen.width,
            down_bits=chosen.down_bits,
        )

    def _filling(self, client: Client, cost: StepCost, time_s: float, most: int) -> tuple[int, int]:
        """The steps and the batch that fill the time. A batch grows until its samples take a fifth of a step."""
        smallest, sample_s = self._smallest_batch(client), max(cost.sample_s, 1e-9 * cost.fixed_s, 1e-15)
        largest = min(int(client.batch * self.max_batch_factor), client.max_batch, client.samples)
        natural = min(max(client.batch, cost.fixed_s / sample_s / 4), largest)
        # One more step is worth a batch that is up to a quarter smaller.
        steps = min(max(int(time_s / (cost.fixed_s + sample_s * natural * 0.75)), 1), most)
        steps = min(steps, math.ceil(time_s / (cost.fixed_s + sample_s * natural)) if time_s > 0 else 1)
        batch = int(min(max((time_s / steps - cost.fixed_s) / sample_s + 1e-6, smallest), largest))
        return cost.steps_within(time_s, client.samples, batch, most), batch

    def _smallest_batch(self, client: Client) -> int:
        return min(client.batch, max(2, math.ceil(client.batch * self.min_batch_factor)))


def _base_times(fleet: FleetEstimates, client: Client) -> tuple[float, float, float]:
    """Its transfers, with the shortest download; its base work; and one step of that."""
    traffic = fleet.traffic(client.widest)
    down_bytes = min(traffic.rounded_bytes.values(), default=None) or traffic.down_bytes(client.number)
    speed = fleet.of(client, client.widest).speed(down_bytes, fleet.up_bytes(client.widest))
    return (
        speed.transfer_s,
        speed.cost.train_s(client.samples, client.batch, client.steps),
        speed.cost.step_s(client.batch),
    )


def _down_bits(traffic: Traffic, estimate: Estimate, allowed_s: float) -> int | None:
    """The most precise that comes in time, of three options at most, since each is a model for the server to make."""
    if not (options := list(traffic.rounded_bytes)):
        return None
    allowed_s += estimate.down.latency_s
    fitting = options[-1], options[len(options) // 2]
    return next(
        (bits for bits in fitting if estimate.down.time_s(traffic.rounded_bytes[bits]) <= allowed_s), options[0]
    )


def _probe_batch(client: Client) -> int:
    """A batch size well apart from the training's, and cheap."""
    return client.batch // 4 or min(client.batch + 4, client.max_batch)
