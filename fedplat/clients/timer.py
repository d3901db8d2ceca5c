"""Runs a real client's steps against the clock."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch

from fedplat.core import seeding
from fedplat.core.errors import Withdrawn
from fedplat.core.work import StepCost


def wait_until(moment_s: float, withdrawn: threading.Event) -> None:
    """Sleep until a time on `time.monotonic`."""
    with seeding.paused() if (left_s := moment_s - time.monotonic()) > 0 else nullcontext():
        if withdrawn.wait(max(left_s, 0.0)):
            raise Withdrawn


class Pace:
    """Times steps, and ends them before one would pass `limit_s`. With `cost`, steps last as long as it says.

    It is called once for each of a task's `phases`, which are given as their work and the relative cost of a step.
    They share the limit and the cost of a planned step.
    """

    def __init__(
        self,
        device: torch.device,
        withdrawn: threading.Event,
        cost: StepCost | None,
        limit_s: float = math.inf,
        phases: Sequence[tuple[float, float]] = ((1.0, 1.0),),
    ) -> None:
        self._device, self._withdrawn, self._cost, self._limit_s = device, withdrawn, cost, limit_s
        self.elapsed_s = self.due_s = self._cool_s = 0.0
        self._phases, self._begun = phases, 0

    def __call__(self, counts: list[int]) -> Iterator[int]:
        efforts, phase = [work * cost for work, cost in self._phases], min(self._begun, len(self._phases) - 1)
        limit_s, share = self._limit_s * sum(efforts[: phase + 1]) / sum(efforts), self._phases[phase][1] / sum(efforts)
        self._begun, began_s, worked_s = phase + 1, time.monotonic() - self.elapsed_s, 0.0
        for taken, count in enumerate(counts):
            cool_s = self._cool_s + share * self._cost.step_s(count) if self._cost else 0.0
            paced_s = self._cost.with_heat(cool_s) - self.due_s if self._cost else 0.0
            # Sleeps overshoot, and the next step makes up for it.
            if taken and max(self.due_s + paced_s, self.elapsed_s + worked_s / taken) > limit_s:
                return
            yield count
            if self._device.type != "cpu":
                torch.accelerator.synchronize(self._device)
            worked_s += time.monotonic() - began_s - self.elapsed_s
            self.due_s, self._cool_s = self.due_s + paced_s, cool_s
            wait_until(began_s + self.due_s, self._withdrawn)
            self.elapsed_s = time.monotonic() - began_s
