"""Selectors decide who trains."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedplat.core.messages import Reply
from fedplat.core.settings import Part, Slot
from fedplat.strategies.context import Context


class Selector(Part):
    """Chooses a round's cohort."""

    @abstractmethod
    def select(self, context: Context, available: NDArray[np.int64], count: int) -> Sequence[int]:
        """At most `count` different clients out of `available`."""

    def observe(self, context: Context, replies: Sequence[Reply]) -> None:
        """Learn from the round's replies."""


class Uniform(Selector):
    """Every available client is equally likely."""

    kind: str = "uniform"

    def select(self, context: Context, available: NDArray[np.int64], count: int) -> Sequence[int]:
        # The order is random too, so that ties between simultaneous replies favour nobody.
        cohort: list[int] = context.rng("select").choice(available, count, replace=False).tolist()
        return cohort


SELECTORS: Slot[Selector] = Slot("strategy.selector", Uniform, base=Selector)
