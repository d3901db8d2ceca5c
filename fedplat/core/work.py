"""The arithmetic of local training, which planners, clients and the clock must agree on.

A client passes over its samples in batches. The last batch of a pass holds what is left.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from pydantic import Field, field_validator, model_validator

from fedplat.core.settings import FreeOnResume, InputPath, SentToClients, Settings, bad_key

if TYPE_CHECKING:
    from torch import Tensor

# Times that are equal on paper differ in their last bits; without this they would lose a step.
_SLACK = 1e-9
#: Among the local layers, these stand for the normalisation layers, and for the last layer that a batch passes.
NORM, LAST = "@norm", "@last"


class Training(Settings):
    """Local training. The first three are the base values that a planner starts from."""

    batch_size: int = Field(20, ge=1, le=10**9, description="samples in a step")
    epochs: float = Field(1.0, gt=0, le=10_000, description="passes over a client's samples; may be fractional")
    lr: float = Field(0.1, gt=0, description="learning rate")
    momentum: SentToClients[float] = Field(
        0.0, ge=0, lt=1, description="SGD momentum, which starts at zero in every task"
    )
    weight_decay: SentToClients[float] = Field(0.0, ge=0, description="as in torch.optim's optimiser of that name")
    clip_norm: SentToClients[float | None] = Field(
        None, gt=0, description="the largest norm of a step's gradient, as in clip_grad_norm_; none: no limit"
    )
    lr_decay: float = Field(1.0, gt=0, le=1, description="factor on the rate, every lr_decay_every rounds")
    lr_decay_every: int = Field(1, ge=1, description="rounds between two decays")
    cosine_rounds: int | Literal["all"] | None = Field(
        None, description="the rate falls along half a cosine in this many rounds; all: `rounds`; none: it does not"
    )
    cosine_floor: float = Field(0.0, ge=0, le=1, description="the share of the rate that the cosine ends at")
    optimizer: SentToClients[Literal["sgd", "adam", "adamw"]] = Field(
        "sgd", description="Adam's moments start at zero in every task"
    )
    beta_1: SentToClients[float] = Field(0.9, ge=0, lt=1, description="Adam's, as in torch.optim.Adam")
    beta_2: SentToClients[float] = Field(0.999, ge=0, lt=1, description="Adam's")
    eps: SentToClients[float] = Field(1e-8, ge=1e-30, description="Adam's")
    start_from: InputPath[FreeOnResume[str | None]] = Field(
        None, description="a .safetensors or .pt file, or a run folder, with the first weights"
    )
    fresh: list[str] = Field([], description="layers or patterns that do not take those weights")
    only: SentToClients[list[str] | None] = Field(
        None, min_length=1, description="layers or patterns to train and send; none: all"
    )
    local: SentToClients[list[str] | None] = Field(
        None, description=f"layers or patterns that stay on each client, or {NORM} or {LAST}; none: the recipe's"
    )

    @model_validator(mode="after")
    def _fit_together(self) -> Training:
        if self.is_adam and self.momentum:
            raise bad_key("momentum", f"it is SGD's, and the optimizer is {self.optimizer}. Set beta_1 instead.")
        if isinstance(self.cosine_rounds, int) and self.cosine_rounds < 1:
            raise bad_key("cosine_rounds", f"found {self.cosine_rounds}, but it should be at least 1.")
        if self.cosine_floor and self.cosine_rounds is None:
            raise bad_key("cosine_floor", "it goes with train.cosine_rounds.")
        if self.fresh and self.start_from is None:
            raise bad_key("fresh", "it goes with train.start_from.")
        return self

    @field_validator("cosine_rounds", mode="before")
    @classmethod
    def _count_or_all(cls, rounds: object) -> object:
        if rounds not in (None, "all") and type(rounds) is not int:
            raise bad_key("", f'found {rounds!r}, but it should be a whole number of rounds, or "all".')
        return rounds

    def for_run(self, rounds: int) -> Training:
        """With the run's length filled in, so that extending the run does not change its rates."""
        return self.model_copy(update={"cosine_rounds": rounds}) if self.cosine_rounds == "all" else self

    @property
    def is_adam(self) -> bool:
        return self.optimizer != "sgd"

    @property
    def decoupled_decay(self) -> float:
        """AdamW's weight decay, which shrinks the weights themselves."""
        return self.weight_decay if self.optimizer == "adamw" else 0.0

    @property
    def coupled_decay(self) -> float:
        """SGD's and Adam's weight decay, which is added to the gradient."""
        return self.weight_decay - self.decoupled_decay

    @property
    def moments(self) -> int:
        """How many values the optimiser keeps for each parameter."""
        return 2 if self.is_adam else int(self.momentum > 0)

    @property
    def step_copies(self) -> int:
        """The values that the batched engine holds beside each weight. Clipping needs the gradient in full."""
        return self.moments if self.clip_norm is None else max(self.moments + 1, 2)

    def adam_step(self, first: Tensor, second: Tensor, gradient: Tensor, step: int) -> Tensor:
        """Move the moments on, and give the step number `step`, from 1, at a rate of 1 along the gradient."""
        first.lerp_(gradient, 1 - self.beta_1)
        second.mul_(self.beta_2).addcmul_(gradient, gradient, value=1 - self.beta_2)
        root = second.sqrt().div_(math.sqrt(1 - self.beta_2**step)).add_(self.eps)
        return first.div(root.mul_(1 - self.beta_1**step))

    def lr_at(self, round: int) -> float:
        lr = self.lr * self.lr_decay ** ((round - 1) // self.lr_decay_every)
        if not isinstance(self.cosine_rounds, int):
            return lr
        wave = (1 + math.cos(math.pi * min((round - 1) / self.cosine_rounds, 1))) / 2
        return lr * (self.cosine_floor + (1 - self.cosine_floor) * wave)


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
    #: How many training samples the client holds.
    samples: int
    batch_size: int
    steps: int
    lr: float
    #: Which of an edge's inner rounds it is, from 0.
    inner: int = 0
    #: The share of each hidden layer's channels that it trained.
    width: float = 1.0
    #: What the selector has it count for in place of its samples.
    weight: float | None = None
    #: Under privacy for each record: all that its client has spent, once this work is charged.
    epsilon: float | None = None
    #: What its batches and its noise are then drawn from. Only the engine sees it.
    secret: bytes = field(default=b"", repr=False)

    @property
    def counts_for(self) -> float:
        """Its weight in a mean by samples."""
        return self.samples if self.weight is None else self.weight

    @property
    def stream(self) -> int:
        return stream_of(self.round, self.inner)

    @property
    def seen(self) -> int:
        """Samples processed, counting repeats."""
        return samples_seen(self.samples, self.batch_size, self.steps)


def steps_per_epoch(samples: int, batch_size: int) -> int:
    return -(-samples // batch_size)


def batch_sizes(work: Work) -> tuple[int, int]:
    """A client's full batch, and the short one that ends its epoch. They are equal if it takes no short one."""
    full = min(work.batch_size, work.samples)
    ends_an_epoch = work.steps >= steps_per_epoch(work.samples, full)
    return full, (work.samples % full if ends_an_epoch else 0) or full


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


def base_work(train: Training, round: int, client: int, samples: int, max_batch: int) -> Work:
    """A task as [train] describes it, with no planner and no decay. It has no steps if the client cannot train."""
    batch = fitting_batch(train.batch_size, samples, max_batch)
    return Work(round, client, samples, batch, steps_for(train.epochs, samples, batch) if batch else 0, train.lr)


@dataclass(slots=True)
class StepCost:
    """A step on B samples takes `fixed_s + sample_s * B`."""

    fixed_s: float
    sample_s: float
    #: A device that gets hot: after this long at work in a task, it takes `hot_factor` times as long.
    hot_after_s: float = math.inf
    hot_factor: float = 1.0

    def with_heat(self, cool_s: float) -> float:
        """How long work really takes that a cool device would do in `cool_s`."""
        return cool_s + max(cool_s - self.hot_after_s, 0.0) * (self.hot_factor - 1)

    def without_heat(self, time_s: float) -> float:
        return min(time_s, self.hot_after_s) + max(time_s - self.hot_after_s, 0.0) / self.hot_factor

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


def clip_factor(norm: Tensor, most: float) -> Tensor:
    """What torch.nn.utils.clip_grad_norm_ multiplies a gradient of this norm by."""
    factor: Tensor = (most / (norm + 1e-6)).clamp(max=1)
    return factor


def effective_steps(steps: int, momentum: float) -> float:
    """How many times a constant gradient is applied in all, when momentum starts at zero."""
    return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)
