"""The arithmetic of local training, which planners, clients and the clock must agree on.

A client passes over its samples in batches. The last batch of a pass holds what is left.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from pydantic import Field

from fedplat.core.settings import Settings

# Times that are equal on paper differ in their last bits; without this they would lose a step.
_SLACK = 1e-9


class Training(Settings):
    """Local SGD. These are the base values that a planner starts from."""

    batch_size: int = Field(20, ge=1, le=10**9, description="samples in a step")
    epochs: float = Field(1.0, gt=0, le=10_000, description="passes over a client's samples; may be fractional")
    lr: float = Field(0.1, gt=0, description="learning rate")
    momentum: float = Field(0.0, ge=0, lt=1, description="SGD momentum, which starts at zero in every task")
    weight_decay: float = Field(0.0, ge=0, description="L2 penalty, as in torch.optim.SGD")
    lr_decay: float = Field(1.0, gt=0, le=1, description="factor on the rate, every lr_decay_every rounds")
    lr_decay_every: int = Field(1, ge=1, description="rounds between two decays")

    def lr_at(self, round: int) -> float:
        return self.lr * self.lr_decay ** ((round - 1) // self.lr_decay_every)


def stream_of(round: int, inner: int) -> int:
    """What stands for the round in random numbers, so that each inner round has its own."""
    return round + (inner << 32)


def round_of(stream: int) -> int:
    return stream % 2**32


@dataclass(slots=True)
class Work:
    """The training that one client does in one task."""

    round: int
    client: int
    samples: int
    batch_size: int
    steps: int
    lr: float
    inner: int = 0

    @property
    def stream(self) -> int:
        return stream_of(self.round, self.inner)

    @property
    def seen(self) -> int:
        """Samples processed, counting repeats."""
        return samples_seen(self.samples, self.batch_size, self.steps)


def steps_per_epoch(samples: int, batch_size: int) -> int:
    return -(-samples // batch_size)


def steps_for(epochs: float, samples: int, batch_size: int) -> int:
    return max(1, math.ceil(epochs * steps_per_epoch(samples, batch_size) - _SLACK))


def samples_seen(samples: int, batch_size: int, steps: int) -> int:
    epochs, rest = divmod(steps, steps_per_epoch(samples, batch_size))
    return epochs * samples + rest * batch_size


def fitting_batch(batch_size: int, samples: int, max_batch: int) -> int:
    """The batch that a client really takes: no more than it holds, and halved until it fits in memory."""
    batch_size = min(batch_size, samples)
    while batch_size > max_batch:
        batch_size //= 2
    return batch_size


@dataclass(slots=True)
class StepCost:
    """A step on B samples takes `fixed_s + sample_s * B`."""

    fixed_s: float
    sample_s: float

    def step_s(self, batch_size: int) -> float:
        return self.fixed_s + self.sample_s * batch_size

    def train_s(self, samples: int, batch_size: int, steps: int) -> float:
        return self.fixed_s * steps + self.sample_s * samples_seen(samples, batch_size, steps)

    def steps_within(self, time_s: float, samples: int, batch_size: int, most: int) -> int:
        """The most steps, from 1 to `most`, that end within `time_s`."""
        time_s *= 1 + _SLACK
        if self.train_s(samples, batch_size, most) <= time_s:
            return most
        if time_s <= 0:
            return 1
        per_epoch = steps_per_epoch(samples, batch_size)
        epochs, left_s = divmod(time_s, self.train_s(samples, batch_size, per_epoch))
        return max(1, int(epochs) * per_epoch + min(per_epoch - 1, int(left_s / self.step_s(batch_size))))


def effective_steps(steps: int, momentum: float) -> float:
    """How many times a constant gradient is applied in all, when momentum starts at zero."""
    return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)
