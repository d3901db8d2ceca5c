"""What a report needs from a run's task records, gathered in one pass and in bounded memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedplat.core import units
from fedplat.core.run_format import Outcome
from fedplat.reports.run import Run
from fedplat.reports.tables import TextTable, shown

_KEPT_PER_DEVICE = 2000
Task = dict[str, Any]


@dataclass
class DeviceStats:
    outcomes: Counter[str] = field(default_factory=Counter)
    replies: int = 0
    #: An even random sample of the tasks that were answered.
    sample: list[Task] = field(default_factory=list)

    def column(self, key: str) -> list[float]:
        return [task[key] for task in self.sample]


@dataclass
class TaskStats:
    timeline: list[Task]
    devices: dict[str, DeviceStats]
    #: How many used updates had each staleness.
    staleness: Counter[int]

    @classmethod
    def of(cls, run: Run, timeline_round: int) -> TaskStats:
        rng = np.random.default_rng(0)
        timeline, staleness = list[Task](), Counter[int]()
        devices: dict[str, DeviceStats] = defaultdict(DeviceStats)
        for task in run.tasks():
            if task["round"] == timeline_round:
                timeline.append(task)
            if task["staleness"] is not None and task["outcome"] == Outcome.AGGREGATED:
                staleness[task["staleness"]] += 1
            device = devices[task["device"]]
            device.outcomes[task["outcome"]] += 1
            if task["compute_s"] is None:
                continue
            device.replies += 1
            if len(device.sample) < _KEPT_PER_DEVICE:
                device.sample.append(task)
            elif (place := rng.integers(device.replies)) < _KEPT_PER_DEVICE:
                device.sample[place] = task
        order = [device["name"] for device in run.experiment["fleet"]["devices"]]
        in_order = {name: devices[name] for name in [*order, *devices] if name in devices}
        return cls(timeline, in_order, staleness)

    def table(self) -> TextTable | None:
        def median(device: DeviceStats, key: str) -> float | None:
            return float(np.median(device.column(key))) if device.sample else None

        rows = [
            {
                "device": name,
                "tasks": f"{device.outcomes.total():,}",
                **{outcome.value: shown(device.outcomes[outcome] or None, ",") for outcome in Outcome},
                "batch size": f"{median(device, 'batch_size'):g}" if device.sample else units.MISSING,
                "epochs": f"{median(device, 'epochs'):.2f}" if device.sample else units.MISSING,
                "busy": units.duration(median(device, "busy_s")),
            }
            for name, device in self.devices.items()
        ]
        return TextTable.of(rows, "Batch size, epochs and busy time are medians over answered tasks.") if rows else None
