"""What a kind of run leaves out of its records."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from fedplat.core.run_format import RoundRecord, TaskRecord

Records = tuple[RoundRecord, list[TaskRecord]]
Redact = Callable[[RoundRecord, list[TaskRecord]], Records]


def untrained(record: RoundRecord, tasks: list[TaskRecord]) -> Records:
    """A dry run has no losses."""
    return replace(record, train_loss=None), [replace(task, loss=None) for task in tasks]


def unsent(record: RoundRecord, tasks: list[TaskRecord]) -> Records:
    """A baseline sends nothing."""
    return replace(record, up_bytes=0, down_bytes=0), [replace(task, up_bytes=0, down_bytes=0) for task in tasks]


@dataclass(frozen=True)
class Anonymous:
    """A private run names no client, and records nothing that training gave without noise."""

    epsilon_after: Callable[[int], float]

    def __call__(self, record: RoundRecord, tasks: list[TaskRecord]) -> Records:
        unnoised = dict.fromkeys(("train_loss", "density", "union", "residual_norm"))
        return replace(record, epsilon=self.epsilon_after(record.round), **unnoised), []  # type: ignore[arg-type]
