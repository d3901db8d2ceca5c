"""What a population of any size can tell about all of its clients' samples, with no pass over those clients."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray


@runtime_checkable
class Census(Protocol):
    """The simulator's population is one. Any other is asked for each client's samples instead."""

    def draw_holders(self, rng: np.random.Generator, count: int) -> NDArray[np.int64]:
        """The clients that hold `count` samples, each drawn at random from all clients' samples."""

    def total_samples(self, clients: NDArray[np.int64]) -> int:
        """It takes no time if it is asked about the same array as the last time."""
