"""What is measured of a run, and what a few seeds say of its mean."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fedplat.core import units


@dataclass(frozen=True)
class Measure:
    key: str
    name: str
    show: Callable[[float], str]
    #: A cost is compared as a ratio. Anything else is compared as a difference.
    is_cost: bool = False
    #: 1 where more is better, and -1 where less is.
    sign: int = -1

    @property
    def is_to_target(self) -> bool:
        return "_to_target" in self.key


MEASURES = {
    measure.key: measure
    for measure in (
        Measure("time_to_target_s", "time to target", units.duration, True),
        Measure("rounds_to_target", "rounds to target", "{:.3g}".format, True),
        Measure("up_bytes_to_target", "upload to target", units.size, True),
        Measure("accuracy", "accuracy", units.percent, sign=1),
        Measure("best_accuracy", "best accuracy", units.percent, sign=1),
        Measure("loss", "loss", "{:.3g}".format),
        Measure("client_accuracy", "mean client", units.percent, sign=1),
        Measure("worst_tenth", "worst tenth", units.percent, sign=1),
        Measure("clock_s", "clock", units.duration, True),
        Measure("up_bytes", "upload", units.size, True),
        Measure("idle_share", "idle", units.percent),
        Measure("wasted_share", "wasted", units.percent),
    )
}


class Estimate(NamedTuple):
    mean: float
    #: Half of Student's 95% interval; None with one seed.
    margin: float | None

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.margin is not None and abs(self.mean) > self.margin

    def bounds(self) -> tuple[float, float, float]:
        return self.mean, self.mean - (self.margin or 0), self.mean + (self.margin or 0)


def estimate(values: Sequence[float | None]) -> Estimate | None:
    """None unless every seed has a value, so that a miss is never averaged away."""
    from scipy.special import stdtrit

    known = [value for value in values if value is not None]
    if not known or len(known) < len(values):
        return None
    count = len(known)
    margin = float(stdtrit(count - 1, 0.975)) * statistics.stdev(known) / math.sqrt(count) if count > 1 else None
    return Estimate(statistics.fmean(known), margin)


def paired(ones: Sequence[float | None], others: Sequence[float | None], *, ratio: bool = False) -> Estimate | None:
    """Of one less the other, seed by seed. With `ratio`, of the logarithm of one over the other."""

    def gap(one: float | None, other: float | None) -> float | None:
        if one is None or other is None:
            return None
        return (math.log(one / other) if one > 0 and other > 0 else None) if ratio else one - other

    return estimate([gap(*pair) for pair in zip(ones, others, strict=True)])
