"""Aggregators decide how updates combine."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from fedplat.core.settings import Part
from fedplat.core.updates import Updates
from fedplat.core.work import Work, effective_steps
from fedplat.strategies.context import Context

if TYPE_CHECKING:
    from torch import Tensor


class Aggregator(Part):
    """Combines a round's updates into one delta."""

    #: Whether it is asked in a round with no replies too.
    always_steps: ClassVar[bool] = False

    @abstractmethod
    def combine(self, context: Context, chunks: Iterable[Updates]) -> Tensor | None:
        """One delta of the flat vector, or None to leave the model as it is. Every update is finite."""


class Mean(Aggregator):
    """The weighted mean of the deltas, as in FedAvg."""

    kind: str = "mean"
    weighting: Literal["samples", "processed", "equal"] = Field(
        "samples", description="weight by samples held, by samples processed, or equally"
    )

    def weight(self, work: Work) -> float:
        if self.weighting == "processed":
            return work.seen
        return work.samples if self.weighting == "samples" else 1

    def effort(self, context: Context, work: Work) -> float:
        """Each delta is divided by its effort, and the mean is multiplied by the mean effort."""
        return 1.0

    def combine(self, context: Context, chunks: Iterable[Updates]) -> Tensor | None:
        total: Tensor | None = None
        weight_sum = effort_sum = 0.0
        for chunk in chunks:
            pairs = [(self.weight(work), self.effort(context, work)) for work in chunk.work]
            folded = chunk.weighted_sum([weight / effort if effort else 0.0 for weight, effort in pairs])
            total = folded if total is None else total.add_(folded)
            weight_sum += sum(weight for weight, _ in pairs)
            effort_sum += sum(weight * effort for weight, effort in pairs)
        return None if total is None or weight_sum <= 0 else total.mul_(effort_sum / weight_sum**2)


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
