"""Each client's speed as its tasks show it, and the division of clients into slow, middle and fast."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
#: The names of the groups, for each number of them, from the slowest.
NAMES = {1: ("all alike",), 2: ("slow", "fast"), 3: ("slow", "middle", "fast")}
#: Neighbouring groups differ by the first factor, or by the second if they are so many standard deviations apart.
_FAR, _NEAR, _DEVIATIONS = 2.0, 1.5, 4.0
_BINS = 200


def is_timed(task: Mapping[str, Any]) -> bool:
    return bool(task["compute_s"] is not None and task["steps"] and task["samples"] and task["epochs"])


def _scaled(seconds: float | None, size: float, typical: float) -> float:
    """The time at the `typical` size. Half of that is taken not to depend on the size, as latency does not."""
    return (seconds or 0.0) * (2 * typical / (typical + size) if typical else 1.0)


def _mean_batch(task: Mapping[str, Any]) -> float:
    return float(task["epochs"] * task["samples"] / task["steps"])


@dataclass(frozen=True)
class TypicalTask:
    """One task to compare all clients on, so that a client is not slow for holding more or being given more."""

    steps: float
    batch: float
    down_bytes: float
    up_bytes: float

    @classmethod
    def of(cls, timed: Sequence[Mapping[str, Any]]) -> TypicalTask:
        sizes = ((task["steps"], _mean_batch(task), task["down_bytes"], task["up_bytes"]) for task in timed)
        return cls(*map(statistics.median, zip(*sizes, strict=True)))

    def seconds(self, task: Mapping[str, Any]) -> float:
        """How long it would take at the pace of `task`. A narrow model's arithmetic goes with its width squared."""
        step_s = _scaled(task["compute_s"] / task["steps"], _mean_batch(task), self.batch) / (task["width"] or 1) ** 2
        download_s = _scaled(task["download_s"], task["down_bytes"], self.down_bytes)
        upload_s = _scaled(task["upload_s"], task["up_bytes"], self.up_bytes)
        return float(max(download_s + self.steps * step_s + upload_s, 1e-9))


def speed_names(seconds: Floats) -> list[str]:
    """The group of each client, given its time for the typical task. There are as many groups as stand apart."""
    logs = np.log(seconds)
    for count in (3, 2):
        if (cuts := _cuts(logs, count)) is not None:
            places = np.searchsorted(cuts, logs, side="right")
            groups = [logs[places == place] for place in range(count)]
            if all(itertools.starmap(_stand_apart, itertools.pairwise(groups))):
                return [NAMES[count][count - 1 - place] for place in places.tolist()]
    return [NAMES[1][0]] * len(logs)


def _cuts(values: Floats, count: int) -> Floats | None:
    """Where k-means divides them into 2 or 3 groups. Every choice among the edges of a histogram is tried."""
    if len(values) < count or np.ptp(values) < math.log(_NEAR):
        return None
    members, edges = np.histogram(values, _BINS)
    sizes, sums = (np.append(0, own.cumsum()) for own in (members, np.histogram(values, edges, weights=values)[0]))
    # The least squares within groups are where the sum of each group's sum^2 / size is greatest.
    size, total = sizes - sizes[:, None], sums - sums[:, None]
    gain = np.where(size > 0, total**2 / size.clip(min=1), -np.inf)
    gains = gain[0] + gain[:, -1] if count == 2 else gain[0][:, None] + gain + gain[:, -1]
    return edges[list(np.unravel_index(gains.argmax(), gains.shape))] if gains.max() > -np.inf else None


def _stand_apart(faster: Floats, slower: Floats) -> bool:
    gap = float(np.median(slower) - np.median(faster))
    return gap >= math.log(_FAR) or gap >= max(math.log(_NEAR), _DEVIATIONS * float(faster.std() + slower.std()) / 2)
