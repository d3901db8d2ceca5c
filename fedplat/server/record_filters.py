"""What a kind of run leaves out of its folder."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedplat.core.run_format import RoundRecord, Status, TaskRecord

Records = tuple[RoundRecord, list[TaskRecord]]


class RecordFilter:
    """This one leaves nothing out."""

    #: Whether the parts' state holds a secret. It is then saved at once, and for the owner's eyes alone.
    has_secret = False
    #: Whether the folder may say how many samples a client or a class has.
    shows_counts = True

    def setup(self, setup: dict[str, Any]) -> dict[str, Any]:
        """What setup.json may have."""
        return setup

    def round(self, record: RoundRecord, tasks: list[TaskRecord]) -> Records:
        """What is written while the run goes on."""
        return record, tasks

    def final(self, record: RoundRecord) -> RoundRecord:
        """What is left of a round's record once the run has ended."""
        return record

    def conclude(self, checkpoint: Path, status: Status) -> None:
        """Make the checkpoint of a run that has ended fit to share."""


class PooledLosses(RecordFilter):
    """Under secure aggregation a task's loss is that of its whole sum, which is not to pass for its own."""

    def round(self, record: RoundRecord, tasks: list[TaskRecord]) -> Records:
        return record, [replace(task, loss=None) for task in tasks]


class Untrained(RecordFilter):
    """A dry run has no losses and no updates."""

    def round(self, record: RoundRecord, tasks: list[TaskRecord]) -> Records:
        return replace(record, train_loss=None), [replace(task, loss=None, weight=None, norm=None) for task in tasks]
