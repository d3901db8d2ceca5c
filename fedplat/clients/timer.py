"""Carries out tasks on a real client, by the rule that the simulator charges for in `Conditions.play`."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from fedplat.clients.devices import UNLIMITED_BATCH, Conditions
from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.sequential import SequentialEngine
from fedplat.clients.pacing import Pace, wait_until
from fedplat.clients.state.site_file import ClientMemory
from fedplat.core.errors import RunError, is_out_of_memory
from fedplat.core.messages import Task
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work

log = logging.getLogger("fedplat")
events = logging.getLogger("fedplat.events")


@dataclass(frozen=True)
class Emulation:
    """The device that a client pretends to be. Its transfer times are added to the real ones."""

    name: str
    conditions: Callable[[int], Conditions]
    max_batch: int
    #: How long a dropout stays unnoticed.
    detect_s: float


@dataclass(frozen=True)
class Done:
    updates: Updates
    download_s: float
    probe_s: float
    compute_s: float


class DroppedOut(Exception):
    """The emulated device left its task."""


class Worker:
    def __init__(self, local: LocalTraining, client: int, memory: ClientMemory, emulation: Emulation | None) -> None:
        self.local, self.client, self.emulation = local, client, emulation
        self.samples = int(local.data.sizes[client])
        self._memory, self._engine = memory, SequentialEngine(local)
        #: The module as it was built, which gives the shapes of every message.
        self.first = local.layout.first(self._engine.module, local.device)

    @property
    def max_batch(self) -> int:
        learnt: int = self._memory.values.get("max_batch", UNLIMITED_BATCH)
        return min(learnt, self.emulation.max_batch) if self.emulation else learnt

    def warm_up(self) -> None:
        """Take a step, since a process's first is far slower than the rest and would spoil the speed estimate."""
        if self.samples:
            self._engine.train_one(Work(0, self.client, self.samples, min(2, self.samples), 1, 0.0), self.first)

    def perform(
        self,
        task: Task,
        weights: Weights,
        up_bytes: int,
        began_s: float,
        withdrawn: threading.Event,
        correction: Tensor | None = None,
    ) -> Done:
        """Train as planned. The download began at `began_s`, on `time.monotonic`. `up_bytes` is a guess."""
        device = self.emulation.conditions(task.stream) if self.emulation else None
        if self.emulation and device:
            if device.drops_at is not None:
                busy_s = device.play(task, self.samples, self.max_batch, up_bytes).busy_s
                wait_until(began_s + device.drops_at * busy_s + self.emulation.detect_s, withdrawn)
                raise DroppedOut
            self.pace_download(task.stream, task.down_bytes, withdrawn)
        download_s, plan = time.monotonic() - began_s, task.plan
        cost, lost_s = device.cost if device else None, 0.0
        while True:
            batch, steps = plan.fitted(self.samples, self.max_batch)
            trying, tried_s = min(plan.probe_batch, self.samples, self.max_batch), time.monotonic()
            try:
                probe = Pace(self.local.device, withdrawn, cost)
                if trying:
                    self._engine.train_one(replace(task.work(self.samples, trying, 1), lr=0.0), weights, probe)
                trying = batch
                pace = Pace(self.local.device, withdrawn, cost, plan.training_s(download_s, probe.elapsed_s) - lost_s)
                work = task.work(self.samples, batch, steps)
                updates = self._engine.train_one(work, weights, pace, correction)
                break
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._halve(trying)
            lost_s += time.monotonic() - tried_s
        if self.emulation and pace.elapsed_s > 1.25 * pace.due_s + 0.1:
            log.warning("This machine trains more slowly than %s, so its times are its own.", self.emulation.name)
        return Done(updates, download_s, probe.elapsed_s, pace.elapsed_s)

    def pace_download(self, round: int, size: int, withdrawn: threading.Event) -> None:
        if self.emulation:
            wait_until(time.monotonic() + self.emulation.conditions(round).download_s(size), withdrawn)

    def pace_upload(self, round: int, size: int, withdrawn: threading.Event) -> None:
        if self.emulation:
            wait_until(time.monotonic() + self.emulation.conditions(round).upload_s(size), withdrawn)

    def _halve(self, batch: int) -> None:
        if batch == 1:
            raise RunError("even one sample does not fit in its memory")
        events.warning("A batch of %d does not fit in memory. Batches are now at most %d.", batch, batch // 2)
        self._memory.values["max_batch"] = batch // 2
        self._memory.save()
