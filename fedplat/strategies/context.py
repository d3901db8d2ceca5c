"""What a part is told when it is called."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedplat.core import seeding
from fedplat.core.transport import Population
from fedplat.core.work import Training


@dataclass(frozen=True)
class Context:
    """One part's view of one round.

    `state` is the part's own memory. It lasts across rounds and is kept in checkpoints, so it may hold only
    tensors, arrays, numbers, strings, None, and plain lists, tuples and dicts of those.
    """

    round: int
    seed: int
    train: Training
    population: Population
    state: dict[str, Any]
    #: The longest that the schedule lets a round last.
    deadline_s: float = math.inf

    @property
    def lr(self) -> float:
        """This round's base learning rate, after any decay."""
        return self.train.lr_at(self.round)

    def rng(self, purpose: str) -> np.random.Generator:
        """A generator that depends only on the seed, this round and `purpose`."""
        return seeding.generator(self.seed, purpose, self.round)
