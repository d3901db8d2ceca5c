"""One real client: the client runtime, run against the wall clock, with a state that outlasts the process.

It follows the rule that the simulator charges for in `Conditions.play`. Its state is saved before an upload leaves, so
a restart loses nothing. It learns from its next task whether the server used its last update.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from fedplat.clients.devices import UNLIMITED_BATCH, Conditions
from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.sequential import SequentialEngine
from fedplat.clients.personal.state import OwnStage
from fedplat.clients.reporting import Reporter
from fedplat.clients.runtime import ClientRuntime
from fedplat.clients.state.site_file import Moment, SiteStore, StateFile
from fedplat.clients.timer import Pace, wait_until
from fedplat.compression import dense
from fedplat.compression.base import Codec
from fedplat.core.errors import MessageError, RunError, is_out_of_memory
from fedplat.core.messages import Score, Task, Upload
from fedplat.core.spool import Bytes
from fedplat.core.weights import Weights
from fedplat.core.work import StepCost, Training, Work, base_work
from fedplat.pipeline import downlink
from fedplat.pipeline.base import Outgoing, Pipeline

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
    #: Of the widest model that fits in its memory.
    width: float = 1.0


@dataclass(frozen=True)
class Done:
    work: Work
    upload: Upload
    download_s: float
    probe_s: float
    compute_s: float
    #: For the site's own log. A stage may keep it out of the upload.
    loss: float


class DroppedOut(Exception):
    """The emulated device left its task."""


@dataclass
class RealClient:
    number: int
    local: LocalTraining
    pipeline: Pipeline
    reporter: Reporter
    file: StateFile
    #: What the model comes through.
    down_codec: Codec
    #: About how long an upload is.
    up_bytes: int
    emulation: Emulation | None = None
    #: Stores the client's own model for the site's operator, given the global one and the tensors that differ.
    keep_model: Callable[[Weights, Mapping[str, Tensor]], None] = lambda model, own: None
    #: The same client with each narrow model, by its width, from the widest down.
    narrower: Mapping[float, RealClient] = field(default_factory=dict)

    def __post_init__(self) -> None:
        local = self.local
        self.samples = int(local.data.sizes[self.number])
        self.store, self._engine = SiteStore(self.file), SequentialEngine(local)
        self._runtime = ClientRuntime(local, self._engine, self.pipeline, self.store, self.reporter)
        #: It gives the shapes of every message. Until the warm-up, it has the values that the module was built with.
        self.first = local.layout.first(self._engine.module, local.device)

    @property
    def max_batch(self) -> int:
        learnt: int = self.file.values.get("max_batch", UNLIMITED_BATCH)
        return min(learnt, self.emulation.max_batch) if self.emulation else learnt

    @property
    def width(self) -> float:
        """Of the widest model that it can train."""
        learnt: float = self.file.values.get("width", 1.0) if self.narrower else 1.0
        return min(learnt, self.emulation.width) if self.emulation else learnt

    def at_width(self, width: float) -> RealClient:
        if width > self.width or not (width == 1 or width in self.narrower):
            raise MessageError(f"it was sent a model of width {width:g}, which it does not train")
        return self.narrower.get(width, self)

    def label_counts(self, round: int) -> list[float] | None:
        return self.reporter.label_counts([self.number], round)[0] if self.reporter.reports_labels else None

    def warm_up(self) -> None:
        """Take a step, since a process's first is far slower than the rest and would spoil the speed estimate.

        It takes one with each model that it can train, and so finds the widest that fits in its memory.
        """
        clients, work = {1.0: self, **self.narrower}, Work(0, self.number, self.samples, min(2, self.samples), 1, 0.0)
        self.file.values.pop("width", None)
        for width, own in clients.items() if self.samples else ():
            try:
                if width <= self.width:
                    own._engine.train_one(work, own.first)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or width == min(clients):
                    raise
                self.file.values["width"] = max(other for other in clients if other < width)
                events.warning("The model of width %g does not fit in memory, so it trains a narrower one.", width)
        for own in clients.values():
            own.first = replace(own.first, vector=own.first.vector.new_zeros(()).expand(len(own.first.vector)))

    def receive(self, payload: Bytes, version: int) -> Weights:
        copy = self.store.model_copy()
        model = downlink.receive(
            self.down_codec, payload, version, copy, self.first, self.local.layout.shapes, self.local.seed
        )
        if self.down_codec.sends_steps:
            self.store.keep_model_copy(model)
        return model

    def train(
        self, task: Task, model: Weights, used: Moment, max_loss: float, began_s: float, withdrawn: threading.Event
    ) -> Done:
        """`used` is when the server last used this client's update. The download began at `began_s`."""
        was_used = used == self.store.last
        self.store.begin((task.round, task.inner))
        self._runtime.commit(self.number, task.round, was_used)
        if self.emulation:
            self._maybe_drop_out(self.emulation, task, began_s, withdrawn)
        download_s = self._download(task, began_s, withdrawn)
        chunk, probe_s, compute_s = self._train_in_memory(task, model, download_s, withdrawn)
        upload = chunk.uploads[0] if chunk.uploads else _dense_upload(chunk, self.file.folder)
        if not upload.loss <= max_loss:
            # The server will refuse this update, which must not come back through the residual.
            self._runtime.discard(self.number)
        self._upload(task, upload, withdrawn, self.store.has_state)
        return Done(chunk.updates.work[0], upload, download_s, probe_s, compute_s, float(chunk.updates.losses[0]))

    def discard(self) -> None:
        """Leave its state as it was before the last task, whose update is not sent."""
        self._runtime.discard(self.number)
        if self.store.has_state:
            self.file.save()

    def evaluate(self, model: Weights, round: int, used: Moment, train: Training, is_final: bool) -> dict[int, Score]:
        """Score its own model, which `train` may have to fit first. The final one is stored, and not scored."""
        if not self.local.is_personal:
            return self.reporter.scores([self.number], model, round)
        # Only the next task commits the state, since a server that resumes may yet run this round again.
        pending = self.store.pending() if used == self.store.last else None
        state = OwnStage().commit(pending, used=True) if pending else self.store.kept(self.number)
        self._engine.pace, work = iter, base_work(train, round, self.number, self.samples, self.max_batch)
        models = list(self._runtime.personal.models([work], model, lambda client: state))
        if is_final:
            self.keep_model(model, models[0][1])
            return {}
        return self.reporter.own_scores(models, model, round)

    def answer(self, task: Task, began_s: float, withdrawn: threading.Event) -> tuple[Upload, float]:
        """A further message about the last update, and how long the request took to come."""
        download_s = self._download(task, began_s, withdrawn)
        if self.store.last != (task.round, task.inner):
            raise MessageError("it was asked about an update that it no longer has")
        if self.emulation and self.emulation.conditions(task.stream).leaves_in == task.exchange:
            wait_until(began_s + self.emulation.detect_s, withdrawn)
            raise DroppedOut
        before, upload = self.store.pending(), self._runtime.answer(task)
        self._upload(task, upload, withdrawn, self.store.pending() is not before)
        return upload, download_s

    def _train_in_memory(
        self, task: Task, model: Weights, download_s: float, withdrawn: threading.Event
    ) -> tuple[Outgoing, float, float]:
        """Halve the batch until it fits. Also gives the times of the probe and of training."""
        plan, device, lost_s = task.plan, self.local.device, 0.0
        cost: StepCost | None = self._emulated(self.emulation, task).cost if self.emulation else None
        phases = [(phase.work, cost) for phase, cost in zip(self.local.phases, self.local.phase_costs, strict=False)]
        paced = partial(Pace, device, withdrawn, cost, phases=phases)
        while True:
            batch, steps = plan.fitted(self.samples, self.max_batch)
            trying, tried_s = min(plan.probe_batch, self.samples, self.max_batch), time.monotonic()
            try:
                probe = self._engine.pace = paced()
                if trying:
                    self._probe(replace(task.work(self.samples, trying, 1), lr=0.0), model)
                trying, left_s = batch, plan.training_s(download_s, probe.elapsed_s) - lost_s
                pace = self._engine.pace = paced(left_s)
                (chunk,) = self._runtime.run([task], [task.work(self.samples, batch, steps)], model)
                break
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._halve(trying)
            lost_s += time.monotonic() - tried_s
        if self.emulation and pace.elapsed_s > 1.25 * pace.due_s + 0.1:
            log.warning("This machine trains more slowly than %s, so its times are its own.", self.emulation.name)
        return chunk, probe.elapsed_s, pace.elapsed_s

    def _probe(self, work: Work, model: Weights) -> None:
        if self.local.keeps_own:
            list(self._runtime.personal.train([work], model, self.store.kept))
        else:
            self._engine.train_one(work, model)

    def _halve(self, batch: int) -> None:
        if batch == 1:
            raise RunError("even one sample does not fit in its memory")
        events.warning("A batch of %d does not fit in memory. Batches are now at most %d.", batch, batch // 2)
        self.file.values["max_batch"] = batch // 2
        self.file.save()

    def _emulated(self, emulation: Emulation, task: Task) -> Conditions:
        work = task.work(self.samples, *task.plan.fitted(self.samples, self.max_batch))
        return emulation.conditions(task.stream).with_flops(*self.local.flop_shares([work]))

    def _maybe_drop_out(self, emulation: Emulation, task: Task, began_s: float, withdrawn: threading.Event) -> None:
        device = self._emulated(emulation, task)
        if device.drops_at is not None:
            busy_s = device.play(task, self.samples, self.max_batch, self.up_bytes).busy_s
            wait_until(began_s + device.drops_at * busy_s + emulation.detect_s, withdrawn)
            raise DroppedOut

    def _download(self, task: Task, began_s: float, withdrawn: threading.Event) -> float:
        if self.emulation:
            wait_until(time.monotonic() + self.emulation.conditions(task.stream).receive_s(task), withdrawn)
        return time.monotonic() - began_s

    def _upload(self, task: Task, upload: Upload, withdrawn: threading.Event, has_new_state: bool) -> None:
        if has_new_state:
            self.file.save()
        if self.emulation:
            upload_s = self.emulation.conditions(task.stream).send_s(task, len(upload.payload), upload.effort)
            wait_until(time.monotonic() + upload_s, withdrawn)


def _dense_upload(chunk: Outgoing, spool: Path) -> Upload:
    updates = chunk.updates
    delta = Weights(updates.deltas()[0], {name: rows[0] for name, rows in updates.buffers.items()})
    return Upload(dense.encode(delta, spool), float(updates.losses[0]))
