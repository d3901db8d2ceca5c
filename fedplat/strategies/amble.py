"""AMBLE-style planning, after Park, Yoon, Yeo and Oh (JPDC, 2022).

The paper adjusts mini-batch size and local epochs for each device. The rule here is our own:

1. Client i's step on B samples takes a_i + c_i B, and its transfers take m_i. All three are estimated.
2. C_i is its time for the base work. The round's target T is a quantile of m_i + C_i over the cohort, and is
   long enough for the slowest client to do `min_work` of its base work.
3. With slack r_i = (T - m_i) / C_i, its batch is B0 r_i^batch_power, within limits.
4. It takes as many steps as end by T, within limits.
5. Its rate follows its batch. It is lowered where rate x steps would pass `max_work` times the base work's.
6. The task carries T as a budget, so a client that is unknown, or slower than thought, stops in time.
7. With a codec that can shorten its message, a client whose base work and upload do not both fit by T gets a byte
   budget. Its upload may take what the base work leaves, or `upload_share` of its time if that is more.
8. A client that never answers may be slow or gone. Ever more seldom, a round waits ever longer to find out which.

The default limits are tight upward because larger batches mean fewer steps, and a rate above a well-tuned base
rate diverges.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from functools import cache, partial
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from fedplat.core.context import Context
from fedplat.core.messages import Plan, Reply, Task
from fedplat.core.work import fitting_batch, samples_seen, steps_for
from fedplat.strategies.patience import Patience
from fedplat.strategies.planners import Planner
from fedplat.strategies.speed_estimates import Estimate, Speed, Speeds

#: The share of a deadline that plans may fill. The rest is for uploads that take longer than expected.
_DEADLINE_SHARE = 0.9
#: How much slower than thought a client may be, and still be waited for. An unknown one may be like any recent one.
_WAIT_MARGIN = 1.5
_RATE_POWERS = {"linear": 1.0, "sqrt": 0.5, "none": 0.0}


class _Base(NamedTuple):
    """A client's base work: what FedAvg would have it do."""

    samples: int
    max_batch: int
    batch: int
    steps: int
    estimate: Estimate | None
    #: With an upload of full length.
    speed: Speed | None
    down_bytes: int
    missed: bool

    @property
    def probe_batch(self) -> int:
        """A batch size well apart from the training's, and cheap."""
        return self.batch // 4 or min(self.batch + 4, self.max_batch)


def _soonest_reply_s(speeds: Sequence[Speed], probe_batch: int, batch: int) -> float:
    """What the slowest of these would need for its transfers, a probe and one step."""
    return max(s.transfer_s + s.cost.step_s(probe_batch) + s.cost.step_s(batch) for s in speeds)


class Amble(Planner):
    """AMBLE-style: fits each client's batch size and steps to its measured speed, so that all finish together."""

    kind: str = "amble"
    aggregator: ClassVar[str] = "fair"
    needs_cohort: ClassVar[bool] = True
    adapt: Literal["both", "steps", "batch"] = Field("both", description="what differs between clients")
    quantile: float = Field(
        0.25, ge=0, le=1, description="the round's target, as a quantile of the cohort's base times"
    )
    min_work: float = Field(0.25, ge=0, le=1, description="share of its base work that the slowest client has time for")
    max_work: float | None = Field(1.5, ge=1, description="most rate x steps, over the base work's")
    batch_power: float = Field(0.5, ge=0, le=1, description="batch = base batch x slack ^ this, when both adapt")
    min_batch_factor: float = Field(0.25, gt=0, le=1, description="smallest batch, over the base batch")
    max_batch_factor: float = Field(1.5, ge=1, le=1e6, description="largest batch, over the base batch")
    max_epochs_factor: float = Field(5.0, ge=1, le=1000, description="most epochs, over the base epochs")
    lr_scaling: Literal["linear", "sqrt", "none"] = Field("linear", description="how the rate follows the batch")
    max_lr_factor: float = Field(1.0, ge=1, description="highest rate, over the base rate")
    smoothing: float = Field(0.5, gt=0, le=1, description="weight of the newest reply in a speed estimate")
    budget: bool = Field(True, description="clients stop at the round's target, whatever their plan says")
    upload_share: float = Field(0.3, gt=0, le=1, description="share of its time that a client may always upload for")
    min_bytes_factor: float = Field(0.1, gt=0, le=1, description="smallest byte budget, over a full upload; 1: none")

    def observe(self, context: Context, replies: Sequence[Reply]) -> None:
        Speeds(context.state).learn(replies, self.smoothing)
        if replies:
            context.state.update(heard=context.round, stretch=1)
        Patience(context.state).note_replies(context.round, len(replies))
        # How long an entropy-coded message is shows only once some have come.
        if lengths := [reply.up_bytes for reply in replies if reply.task.plan.budget_bytes is None]:
            context.state["up_bytes"] = statistics.median_high(lengths)

    def observe_late(self, context: Context, tasks: Sequence[Task], waited_s: float) -> None:
        due = [task.client for task in tasks if task.plan.budget_s is not None and waited_s > task.plan.budget_s]
        Speeds(context.state).note_missed(due)
        if due:
            Patience(context.state).note_late(context.round, waited_s)
        if due and context.round not in (context.state.get("heard"), context.state.get("stretched")):
            context.state["stretched"] = context.round
            # Nobody made it, so nothing can be learnt until rounds are longer.
            context.state["stretch"] = min(2 * context.state.get("stretch", 1), 1024)

    def plan(self, context: Context, cohort: Sequence[int]) -> Sequence[Plan]:
        speeds, train, population = Speeds(context.state), context.train, context.population
        bases, up_bytes = [], self._full_bytes(context)
        for client, samples, most in zip(cohort, population.samples(cohort), population.max_batch(cohort), strict=True):
            batch = fitting_batch(train.batch_size, samples, most)
            estimate, down_bytes = speeds.of(client), context.traffic.down_bytes(client)
            speed, steps = (
                estimate.speed(down_bytes, up_bytes) if estimate else None,
                steps_for(train.epochs, samples, batch),
            )
            bases.append(_Base(samples, most, batch, steps, estimate, speed, down_bytes, speeds.missed(client)))
        if not (recent := speeds.recent(context.traffic.model_bytes, up_bytes)):
            return [self._plan_blind(context, base) for base in bases]
        typical = Speed(*map(statistics.median, zip(*recent, strict=True)))
        target_s = self._target_s(context, bases, recent) * context.state.get("stretch", 1)
        target_s = min(target_s, _DEADLINE_SHARE * context.deadline_s)
        plans = [
            self._plan_unknown(context, base, typical, target_s)
            if base.speed is None
            else self._plan_known(context, base, base.speed, target_s)
            for base in bases
        ]
        if self.min_work:
            longer_s = Patience(context.state).wait_s(len(cohort))
            unknown_s = cache(partial(_soonest_reply_s, recent))
            for base, plan in zip(bases, plans, strict=True):
                own = base.estimate and base.estimate.speed(base.down_bytes, plan.budget_bytes or up_bytes)
                batches = plan.probe_batch, plan.batch_size
                soonest_s = _soonest_reply_s([own], *batches) if own else unknown_s(*batches)
                plan.wait_s = max(longer_s, _WAIT_MARGIN * soonest_s)
        return plans

    def _full_bytes(self, context: Context) -> int:
        return max(int(context.state.get("up_bytes", context.traffic.up_bytes)), 1)

    def _plan_blind(self, context: Context, base: _Base) -> Plan:
        """Nobody has replied yet, so only a deadline can give a budget. Each round that all missed halves it."""
        missed = context.round - context.state.setdefault("first_round", context.round)
        budget_s = _DEADLINE_SHARE * context.deadline_s * 0.5 ** min(missed, 20)
        return Plan(
            batch_size=base.batch,
            steps=base.steps,
            lr=context.lr,
            budget_s=budget_s if self.budget and budget_s < math.inf else None,
            upload_factor=self._full_bytes(context) / base.down_bytes,
            probe_batch=base.probe_batch,
        )

    def _target_s(self, context: Context, bases: Sequence[_Base], recent: Sequence[Speed]) -> float:
        """An unknown client counts as a mixture of those who replied lately."""
        speeds = np.tile(np.array(recent), (len(bases), 1, 1))
        for row, base in zip(speeds, bases, strict=True):
            if base.speed is not None:
                row[:] = base.speed
        amounts = np.array([(b.steps, samples_seen(b.samples, b.batch, b.steps), 1, 1) for b in bases])
        times = speeds * amounts[:, None]
        target_s = float(np.quantile(times.sum(2), self.quantile))
        if not self.min_work:
            return target_s
        least_upload = self.min_bytes_factor if context.traffic.is_adjustable else 1.0
        least = times @ np.array([self.min_work, self.min_work, 1.0, least_upload])
        # If every client is known, this is the slowest one's time.
        return max(target_s, float(np.quantile(least, 1 - 0.5 / len(bases))))

    def _plan_unknown(self, context: Context, base: _Base, typical: Speed, target_s: float) -> Plan:
        """Base batch and as many steps as the budget holds. The budget leaves room for a typical probe."""
        budget_s = min(target_s + typical.cost.step_s(base.probe_batch), _DEADLINE_SHARE * context.deadline_s)
        open_ended = self.budget and self.adapt != "batch"
        batch = self._smallest_batch(base) if base.missed else base.batch
        return Plan(
            batch_size=batch,
            steps=self._most_steps(context, base, batch) if open_ended else base.steps,
            lr=self._lr(context, base, batch),
            budget_s=budget_s if self.budget else None,
            upload_factor=typical.upload_factor,
            probe_batch=0 if base.missed else base.probe_batch,
            budget_bytes=self._budget_bytes(context, base, typical, target_s),
        )

    def _plan_known(self, context: Context, base: _Base, speed: Speed, target_s: float) -> Plan:
        up_bytes, budget_bytes = self._full_bytes(context), self._budget_bytes(context, base, speed, target_s)
        if base.estimate and budget_bytes:
            speed, up_bytes = base.estimate.speed(base.down_bytes, budget_bytes), budget_bytes
        # A short download says little about how the link is doing, so a longer upload is not scaled from it.
        is_scaled = base.down_bytes >= up_bytes
        time_s = target_s - speed.transfer_s
        batch = self._batch(base, speed, time_s)
        steps = base.steps
        if self.adapt != "batch":
            steps = speed.cost.steps_within(time_s, base.samples, batch, self._most_steps(context, base, batch))
        return Plan(
            batch_size=batch,
            steps=steps,
            lr=min(self._lr(context, base, batch), self._most_lr(context, base, steps)),
            budget_s=target_s if self.budget else None,
            upload_factor=speed.upload_factor if is_scaled else 0.0,
            upload_s=0.0 if is_scaled else speed.upload_s,
            budget_bytes=budget_bytes,
        )

    def _budget_bytes(self, context: Context, base: _Base, speed: Speed, target_s: float) -> int | None:
        full, fixed = self._full_bytes(context), context.traffic.buffer_bytes
        least = fixed + max(int(self.min_bytes_factor * (full - fixed)), 1)
        if not context.traffic.is_adjustable or least >= full:
            return None
        # A link that is too slow for the round would never be measured otherwise.
        if base.missed:
            return least
        if base.estimate is None or (link := base.estimate.up).latency_s >= link.seconds:
            return None
        time_s = max(target_s - speed.download_s, 0.0)
        allowed_s = max(time_s - speed.cost.train_s(base.samples, base.batch, base.steps), self.upload_share * time_s)
        # Latency is not saved by a shorter message, so sending may always take as long as that.
        size = link.size_within(max(allowed_s, 2 * link.latency_s))
        return max(int(size), least) if size < full else None

    def _batch(self, base: _Base, speed: Speed, time_s: float) -> int:
        base_s = speed.cost.train_s(base.samples, base.batch, base.steps)
        if self.adapt == "steps" or base_s <= 0:
            return base.batch
        smallest = self._smallest_batch(base)
        if base.missed:
            return smallest
        largest = min(int(base.batch * self.max_batch_factor), base.max_batch, base.samples)
        if self.adapt == "both":
            wanted = base.batch * (max(time_s, 0.0) / base_s) ** self.batch_power
        else:
            # The steps are fixed, so the batch alone takes up the slack.
            sample_s = max(speed.sample_s, 1e-6 * speed.fixed_s)
            wanted = base.batch + (time_s - base_s) / (base.steps * sample_s)
        return round(min(max(wanted, smallest), largest))

    def _smallest_batch(self, base: _Base) -> int:
        if self.adapt == "steps":
            return base.batch
        return min(base.batch, max(2, math.ceil(base.batch * self.min_batch_factor)))

    def _lr(self, context: Context, base: _Base, batch: int) -> float:
        factor: float = (batch / base.batch) ** _RATE_POWERS[self.lr_scaling]
        return context.lr * min(factor, self.max_lr_factor)

    def _most_lr(self, context: Context, base: _Base, steps: int) -> float:
        """Extra work stands in for the clients that a round leaves out. With none left out, it only overfits."""
        if self.max_work is None:
            return math.inf
        return context.lr * (min(self.max_work, context.rounds_per_pass) * base.steps / steps)

    def _most_steps(self, context: Context, base: _Base, batch: int) -> int:
        return steps_for(context.train.epochs * self.max_epochs_factor, base.samples, batch)
