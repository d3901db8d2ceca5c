"""Aggregators decide how updates combine."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from fedplat.core.context import Context
from fedplat.core.traits import StrategyPart
from fedplat.core.updates import Updates
from fedplat.core.work import Work, effective_steps, fitting_batch, steps_for

if TYPE_CHECKING:
    from torch import Tensor


class Aggregator(StrategyPart):
    """Combines a round's updates into one delta."""

    #: An aggregator that takes narrow models averages each entry over the chunks that `held` it.
    needs_whole_model: ClassVar[bool] = True
    weighs_clients: ClassVar[bool] = True
    needs_single_updates: ClassVar[bool] = True

    @abstractmethod
    def combine(self, context: Context, chunks: Iterable[Updates]) -> Tensor | None:
        """One delta of the flat vector, or None to leave the model as it is. Every update is finite."""


class Mean(Aggregator):
    """The weighted mean of the deltas, as in FedAvg. With narrow models, each entry's is over those who held it."""

    kind: str = "mean"
    needs_whole_model: ClassVar[bool] = False
    weighting: Literal["samples", "processed", "equal"] = Field(
        "samples", description="weight by samples held, by samples processed, or equally"
    )

    @property
    def weighs_clients(self) -> bool:  # type: ignore[override]
        """A selector's weights stand in for samples, so they have no place in another weighting."""
        return self.weighting != "samples"

    @property
    def needs_single_updates(self) -> bool:  # type: ignore[override]
        """A secure sum can have any `weight` and `effort`, but does not know what else a `combine` would do."""
        return type(self).combine not in (Mean.combine, Fair.combine)

    @property
    def sets_shares(self) -> bool:  # type: ignore[override]
        return type(self) is not Mean or self.weighting != "samples"

    def weight(self, work: Work) -> float:
        if self.weighting == "processed":
            return work.seen
        return work.counts_for if self.weighting == "samples" else 1

    def effort(self, context: Context, work: Work) -> float:
        """Each delta is divided by its effort, and the mean is multiplied by the mean effort."""
        return 1.0

    def combine(self, context: Context, chunks: Iterable[Updates]) -> Tensor | None:
        total: Tensor | None = None
        narrow_weights: Tensor | None = None
        weight_sum = effort_sum = whole_weight = 0.0
        for chunk in chunks:
            pairs = [(self.weight(work), self.effort(context, work)) for work in chunk.work]
            folded = chunk.weighted_sum([weight / effort if effort else 0.0 for weight, effort in pairs])
            own_weight = sum(weight for weight, _ in pairs)
            if chunk.held is None:
                whole_weight += own_weight
            else:
                is_held = folded.new_zeros(folded.shape).index_fill_(0, chunk.held, 1.0)
                folded = folded * is_held
                narrow_weights = is_held * own_weight + (0.0 if narrow_weights is None else narrow_weights)
            total = folded if total is None else total.add_(folded)
            # It is as large as the model, and must not be held beside the next.
            del folded
            weight_sum += own_weight
            effort_sum += sum(weight * effort for weight, effort in pairs)
        if total is None or weight_sum <= 0:
            return None
        if narrow_weights is not None:
            holders = narrow_weights + whole_weight
            total *= weight_sum / holders.masked_fill_(holders == 0, weight_sum)
        return total.mul_(effort_sum / weight_sum**2)


class Fair(Mean):
    """Keeps each client's say when a planner cuts or extends its work: a delta is divided by (work / base work)^power.

    Work is rate x steps, and the base work is what [train] asks for. A delta grows more slowly than the work, since
    the first steps on a client's own data do the most. So a power of 1 gives slow clients too much say.
    The last combined delta stands in for the share of the base work that was cut.
    """

    kind: str = "fair"
    power: float = Field(0.45, ge=0, le=1, description="0 weighs as the plain mean does")
    max_fill: float = Field(0.6, ge=0, lt=1, description="largest share of the last delta that stands in for cut work")
    against: Literal["base", "others"] = Field(
        "base", description="compare a client's work with its own base work, or with the other clients' work"
    )

    def _share_done(self, context: Context, work: Work) -> float:
        train, (most,) = context.train, context.population.max_batch([work.client])
        base_steps = steps_for(train.epochs, work.samples, fitting_batch(train.batch_size, work.samples, most))
        return work.steps / base_steps * (work.lr / context.lr if context.lr else 0.0)

    def effort(self, context: Context, work: Work) -> float:
        if self.against == "others":
            return math.pow(work.steps * (work.lr / context.lr if context.lr else 0.0), self.power)
        return math.pow(self._share_done(context, work), self.power)

    def combine(self, context: Context, chunks: Iterable[Updates]) -> Tensor | None:
        done: list[Work] = []

        def noted(chunk: Updates) -> Updates:
            done.extend(chunk.work)
            return chunk

        if (delta := super().combine(context, map(noted, chunks))) is None or not self.max_fill:
            return delta
        cut = sum(self.weight(work) * max(1 - self._share_done(context, work), 0.0) for work in done)
        if cut and context.lr and "last" in context.state:
            # Where every client trains in every round, longer steps only overfit.
            most = min(self.max_fill, 1 - 1 / context.rounds_per_pass)
            delta.add_(context.state["last"], alpha=min(cut / sum(map(self.weight, done)), most))
        context.state["last"] = delta.clone()
        return delta


class Normalised(Mean):
    """Stops clients that do more work from pulling harder: (sum p_j h_j) x sum p_i delta_i / h_i, h = lr x steps."""

    kind: str = "normalised"

    def effort(self, context: Context, work: Work) -> float:
        # In units of the base rate, which cancels, so that a decayed rate overflows nothing.
        return work.steps * (work.lr / context.lr if context.lr else 0.0)


class Nova(Normalised):
    """FedNova: as normalised, but with train.momentum a gradient counts as often as it is applied."""

    kind: str = "nova"

    def effort(self, context: Context, work: Work) -> float:
        return super().effort(context, work) * effective_steps(work.steps, context.train.momentum) / work.steps
