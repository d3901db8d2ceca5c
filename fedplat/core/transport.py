"""The seam between the round loop and the clients. It shows only what a real server could observe."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from fedplat.core.messages import Event, Reply, Score, Task
    from fedplat.core.updates import Updates
    from fedplat.core.weights import Weights


class Population(Protocol):
    """What clients say about themselves when they join."""

    def samples(self, clients: Sequence[int]) -> list[int]:
        """How many training samples each client holds."""

    def max_batch(self, clients: Sequence[int]) -> list[int]:
        """The largest batch that fits in each client's memory, with the widest model that does."""

    def widths(self, clients: Sequence[int]) -> list[float]:
        """The width of the widest model that each client can train. It is 1 unless the model is narrowed."""

    def device_names(self, clients: Sequence[int]) -> list[str]:
        """Each client's class of device, as a label for the records."""


class Transport(Protocol):
    @property
    def population(self) -> Population: ...

    def now(self) -> float:
        """Seconds since the run began."""

    def begin(self, round: int, may_wait: bool) -> None:
        """A round begins. If no client is online and it `may_wait`, the clock moves on until one is."""

    def enrolled(self) -> NDArray[np.int64]:
        """The clients that could take a task now or at another time of day, in ascending order."""

    def available(self) -> NDArray[np.int64]:
        """The clients that could take a task now, in ascending order."""

    def submit(self, tasks: Sequence[Task], weights: Weights) -> None:
        """Send tasks that start from `weights`. All of them have the width of that model."""

    def next_event(self, until_s: float) -> Event | None:
        """Wait for the next reply or failure. Return None if `until_s` comes first."""

    def cancel(self, tasks: Sequence[Task]) -> None:
        """Give up on unanswered tasks. Their clients abandon them and are free again."""

    def updates(self, replies: Sequence[Reply], weights: Weights) -> Iterator[Updates]:
        """The dense updates behind replies to tasks that started from `weights`, a chunk of clients at a time."""

    def edge_of(self, client: int) -> int | None:
        """The edge process that a real client is connected to; None if there are no such processes."""

    def label_counts(self, clients: Sequence[int], round: int) -> list[list[float]]:
        """What clients reported with their replies in `round`, which has just been; for 0, when they joined."""

    def evaluate(self, groups: Sequence[tuple[Weights, Sequence[int]]], round: int) -> dict[int, Score]:
        """Have each group of clients score a model. It is a measurement, so the clock and the bytes leave it out."""

    def commit(self, round: int, tasks: Sequence[Task], used: Collection[int], refused: Mapping[int, str]) -> None:
        """End these tasks. Each client learns whether its update was `used`, and keeps or undoes its pending state."""

    def switch(self, variant: str) -> None:
        """Have the clients go on with another variant of the model. They forget what they kept for the last."""

    def checkpointing(self) -> AbstractContextManager[dict[str, Any]]:
        """Gives what a checkpoint must keep about the clients. The checkpoint is written within the block."""
