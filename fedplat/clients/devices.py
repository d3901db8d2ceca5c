"""A class of device: how fast it trains, what fits in its memory, and its link."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from pydantic import Field

from fedplat.core.messages import Task
from fedplat.core.settings import FILE_FORMAT, Format, FreeOnResume, Settings
from fedplat.core.work import StepCost

if TYPE_CHECKING:
    from fedplat.models.cost import ModelCost

UNLIMITED_BATCH = 10**9


class Device(Settings):
    """A step on B samples takes step_ms + B sample_ms, plus its FLOPs at the rate `gflops`."""

    format: Format = FILE_FORMAT
    description: FreeOnResume[str] = Field("", description="what the device is")
    source: FreeOnResume[str] = Field("", description="where the figures come from, or that they are estimates")
    step_ms: float = Field(30.0, ge=1e-6, le=1e9, description="fixed cost of a step")
    sample_ms: float = Field(0.0, ge=0, le=1e9, description="cost of each sample, whatever the model")
    gflops: float | None = Field(None, ge=1e-6, description="sustained training rate; none: the model costs nothing")
    codec_ns: float = Field(0.0, ge=0, le=1e9, description="time to encode or decode, for each value of the model")
    memory_mb: float | None = Field(None, gt=0, le=1e12, description="memory for training; none: no limit")
    threads: FreeOnResume[int | None] = Field(
        None, ge=1, le=1024, description="CPU threads of a client that emulates it"
    )
    down_mbps: float = Field(32.0, ge=1e-6, description="download rate, Mbit/s")
    up_mbps: float = Field(32.0, ge=1e-6, description="upload rate, Mbit/s")
    latency_ms: float = Field(0.0, ge=0, le=1e9, description="delay of each message, one way")
    jitter: float = Field(0.0, ge=0, le=5, description="deviation of ln(time), drawn for each task")
    dropout: float = Field(0.0, ge=0, le=1, description="chance that a task is never answered")
    later_dropout: float = Field(0.0, ge=0, le=1, description="the same for each later exchange of a round")
    hot_after_s: float | None = Field(None, ge=0, description="training time in a task after which it throttles")
    hot_factor: float = Field(2.0, ge=1, le=1e6, description="how many times as long its steps then take")
    speed_spread: float = Field(0.0, ge=0, le=5, description="deviation of ln(step time), drawn once for each client")
    link_spread: float = Field(0.0, ge=0, le=5, description="deviation of ln(link rate), drawn once for each client")

    def step_cost(self, model: ModelCost) -> StepCost:
        flop_s = 0.0 if self.gflops is None else 1e-9 / self.gflops
        # The update is a multiply and an add for each parameter, once a step.
        return StepCost(
            fixed_s=self.step_ms / 1e3 + 2 * model.trainable * flop_s,
            sample_s=self.sample_ms / 1e3 + model.sample_flops * flop_s,
        )

    def max_batch(self, model: ModelCost, moments: int) -> int:
        """The largest batch that fits in memory; 0 if the model does not."""
        if self.memory_mb is None:
            return UNLIMITED_BATCH
        free = self.memory_mb * 1e6 - model.resident_bytes(moments)
        return min(UNLIMITED_BATCH, max(0, int(free / model.sample_bytes)))


class Timing(NamedTuple):
    """What a client does with a task, and how long each phase takes."""

    batch_size: int
    steps: int
    download_s: float
    probe_s: float
    compute_s: float
    upload_s: float

    @property
    def busy_s(self) -> float:
        return self.download_s + self.probe_s + self.compute_s + self.upload_s


class Conditions(NamedTuple):
    """How one client's device truly behaves in one round. No part of a strategy sees this."""

    cost: StepCost
    down_byte_s: float
    up_byte_s: float
    latency_s: float
    #: How far into its task the client drops out, from 0 to 1; None if it does not.
    drops_at: float | None
    #: The part of a sample's time that is its FLOPs.
    flops_s: float = 0.0
    #: The time to encode an update, and to decode a model, for each of its values; and how many it has.
    encode_value_s: float = 0.0
    decode_value_s: float = 0.0
    values: int = 0
    #: The first of the later exchanges that it does not answer; None if it answers all.
    leaves_in: int | None = None

    def with_flops(self, share: float) -> Conditions:
        """For a task whose samples have this share of the FLOPs."""
        return self._replace(cost=replace(self.cost, sample_s=self.cost.sample_s - (1 - share) * self.flops_s))

    def download_s(self, size: int) -> float:
        return self.latency_s + size * self.down_byte_s

    def upload_s(self, size: int) -> float:
        return self.latency_s + size * self.up_byte_s

    def receive_s(self, task: Task) -> float:
        """A task's download, with its decoding. Many steps of the model cost by their length."""
        coded = 0 if task.catch_up is None else max(self.values, task.down_bytes)
        return self.download_s(task.down_bytes) + coded * self.decode_value_s

    def send_s(self, task: Task, size: int, effort: float = 0.0) -> float:
        """An upload, with its encoding. That of a later exchange is as `Upload.effort` says."""
        encode_s = 0.0 if task.exchange or task.is_lossless else self.encode_value_s * self.values
        return self.upload_s(size) + encode_s + effort * self.decode_value_s

    def play(self, task: Task, samples: int, max_batch: int, up_bytes: int, overhead_s: float = 0.0) -> Timing:
        """The task's course on this device. Each transfer bears half of the protocol's overhead."""
        plan, cost = task.plan, self.cost
        batch, steps = plan.fitted(samples, max_batch)
        download_s = self.receive_s(task) + overhead_s / 2
        probe_s = cost.step_s(plan.probe_batch) if plan.probe_batch else 0.0
        if (left_s := plan.training_s(download_s, probe_s)) < math.inf:
            steps = cost.steps_within(cost.without_heat(left_s), samples, batch, steps)
        compute_s = cost.with_heat(cost.train_s(samples, batch, steps))
        return Timing(batch, steps, download_s, probe_s, compute_s, self.send_s(task, up_bytes) + overhead_s / 2)
