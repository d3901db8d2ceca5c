"""Transforms change the model itself in the course of a run, whatever the codec."""

from __future__ import annotations

from pydantic import Field

from fedplat.core.settings import Part, Slot


class NoTransform(Part):
    """The model keeps its shape."""

    kind: str = "none"


class Pufferfish(Part):
    """After Pufferfish: following a warm-up, linear and convolutional layers become two thin factors each."""

    kind: str = "pufferfish"
    warmup: int | None = Field(None, ge=0, description="rounds at full rank; none: a quarter of `rounds`")
    rank_ratio: float = Field(
        0.25, gt=0, le=1, description="a layer's rank, over the smaller side of its weight matrix"
    )
    keep_first: int = Field(0, ge=0, description="early layers that stay at full rank, as the classifier always does")


TRANSFORMS: Slot[Part] = Slot("strategy.transform", NoTransform, Pufferfish)
