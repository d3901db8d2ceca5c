"""Divides clients among workers, so that all finish together."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

W = TypeVar("W", bound=Hashable)
#: How much of the way a speed moves to its latest measurement.
_GAIN = 0.3
#: A worker keeps the clients whose states it holds, up to this much beyond its share.
_SLACK = 1.02


class Shares(Generic[W]):
    """Speeds are relative, and are measured among workers that trained side by side. So they hold for any model."""

    def __init__(self) -> None:
        self._log_speeds: dict[W, float] = {}
        #: How often in a row each worker was too slow to be given anything.
        self._passed_over = Counter[W]()

    def divide(self, loads: Sequence[float], workers: Sequence[W], holders: Sequence[W | None]) -> dict[W, list[int]]:
        """The places in `loads` that each worker takes, if any. `holders` has the worker that each would best go to.

        The rest go, the largest first, to whoever would finish them soonest.
        """
        speeds = np.exp([self._log_speeds.get(worker, 0.0) for worker in workers])
        number_of: dict[W | None, int] = {worker: number for number, worker in enumerate(workers)}
        room, taken = _SLACK * sum(loads) * speeds / speeds.sum(), np.zeros(len(workers))
        shares, rest = [list[int]() for _ in workers], []
        for place in sorted(range(len(loads)), key=lambda place: -loads[place]):
            number = number_of.get(holders[place])
            if number is not None and taken[number] + loads[place] <= room[number]:
                taken[number] += loads[place]
                shares[number].append(place)
            else:
                rest.append(place)
        for place in rest:
            ends = (taken + loads[place]) / speeds
            number = number_of.get(holders[place])
            if number is None or ends[number] > _SLACK * ends.min():
                number = int(ends.argmin())
            taken[number] += loads[place]
            shares[number].append(place)
        for worker, share in zip(workers, shares, strict=True) if len(loads) >= len(workers) else ():
            self._passed_over[worker] = times = 0 if share else self._passed_over[worker] + 1
            # It may have been slow only for a while, so it is tried again, less and less often.
            if times > 1 and times.bit_count() == 1:
                share.append(max(shares, key=len).pop())
        return {worker: sorted(share) for worker, share in zip(workers, shares, strict=True) if share}

    def observe(self, rates: Mapping[W, float]) -> None:
        """`rates` has the load that each worker got through in a second."""
        measured = {worker: math.log(rate) for worker, rate in rates.items() if rate > 0}
        if len(measured) < 2:
            return
        before = {worker: self._log_speeds.get(worker, 0.0) for worker in measured}
        unit = statistics.fmean(measured.values()) - statistics.fmean(before.values())
        for worker, log_rate in measured.items():
            self._log_speeds[worker] = before[worker] + _GAIN * (log_rate - unit - before[worker])
