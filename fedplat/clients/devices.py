"""A class of device: how fast it trains, what fits in its memory, and its link."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from fedplat.core.settings import FILE_FORMAT, Format, Settings
from fedplat.core.work import StepCost

if TYPE_CHECKING:
    from fedplat.models.cost import ModelCost

UNLIMITED_BATCH = 10**9


class Device(Settings):
    """A step on B samples takes step_ms + B sample_ms, plus its FLOPs at the rate `gflops`."""

    format: Format = FILE_FORMAT
    description: str = Field("", description="what the device is")
    source: str = Field("", description="where the figures come from, or that they are estimates")
    step_ms: float = Field(30.0, ge=1e-6, le=1e9, description="fixed cost of a step")
    sample_ms: float = Field(0.0, ge=0, le=1e9, description="cost of each sample, whatever the model")
    gflops: float | None = Field(None, ge=1e-6, description="sustained training rate; none: the model costs nothing")
    memory_mb: float | None = Field(None, gt=0, le=1e12, description="memory for training; none: no limit")
    down_mbps: float = Field(32.0, ge=1e-6, description="download rate, Mbit/s")
    up_mbps: float = Field(32.0, ge=1e-6, description="upload rate, Mbit/s")
    latency_ms: float = Field(0.0, ge=0, le=1e9, description="delay of each message, one way")
    jitter: float = Field(0.0, ge=0, le=5, description="deviation of ln(time), drawn for each task")
    dropout: float = Field(0.0, ge=0, le=1, description="chance that a task is never answered")
    speed_spread: float = Field(0.0, ge=0, le=5, description="deviation of ln(step time), drawn once for each client")
    link_spread: float = Field(0.0, ge=0, le=5, description="deviation of ln(link rate), drawn once for each client")

    def step_cost(self, model: ModelCost) -> StepCost:
        flop_s = 0.0 if self.gflops is None else 1e-9 / self.gflops
        # The update is a multiply and an add for each parameter, once a step.
        return StepCost(
            fixed_s=self.step_ms / 1e3 + 2 * model.trainable * flop_s,
            sample_s=self.sample_ms / 1e3 + model.sample_flops * flop_s,
        )

    def max_batch(self, model: ModelCost, momentum: bool) -> int:
        """The largest batch that fits in memory; 0 if the model does not."""
        if self.memory_mb is None:
            return UNLIMITED_BATCH
        free = self.memory_mb * 1e6 - model.resident_bytes(momentum)
        return min(UNLIMITED_BATCH, max(0, int(free / model.sample_bytes)))
