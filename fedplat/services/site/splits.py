"""Which of its rows a site has held out in earlier jobs.

A hub chooses the seed and the share. If two jobs' held-out rows differed in only a few, the difference of their
statistics or scores would be of those few alone.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from fedplat.core.errors import InputError, RuleBroken
from fedplat.core.files import write_atomically
from fedplat.data.views import training_rows

_SPLITS = "splits.json"


class Split(NamedTuple):
    """Of a data set with so many rows."""

    rows: int
    holdout: float
    seed: int
    client: int

    def distance(self, other: Split) -> int:
        """The fewest rows that a difference or a sum of their parts would be of, if any."""
        apart = len(np.setxor1d(training_rows(*self), training_rows(*other), assume_unique=True))
        return min(filter(None, (apart, self.rows - apart)), default=0) if apart else 0


_STORED = TypeAdapter(list[Split])


def check_split(split: Split, least: int, folder: Path, keeps: bool) -> None:
    """With `keeps`, a split that passes is remembered."""
    path = folder / _SPLITS
    try:
        earlier = _STORED.validate_json(path.read_bytes()) if path.exists() else []
    except ValidationError:
        raise InputError(f"{path} is damaged. Restore it.") from None
    split = split if split.holdout else Split(split.rows, 0.0, 0, 0)
    if split in earlier:
        return
    if any(0 < split.distance(other) < least for other in earlier if other.rows == split.rows):
        raise RuleBroken(
            "policy.min_group",
            "the rows that it would hold out differ in too few from an earlier job's. Give both the same seed and "
            "evaluate.holdout, or hold out more",
        )
    if keeps:
        write_atomically(path, _STORED.dump_json([*earlier, split]), secret=True)
