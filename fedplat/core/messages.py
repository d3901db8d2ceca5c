"""What the server sends to a client, and what comes back."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedplat.core.work import Work, fitting_batch, samples_seen, steps_for, stream_of

#: The `model` of a task whose update will be compared with others. It is sent whole, since a codec would blur it.
ANCHOR = 1


@dataclass(slots=True, kw_only=True)
class Plan:
    """How one client should train.

    With `budget_s`, the client stops early so that download, training and upload together fit in it, though
    it always takes one step. It expects the upload to last `upload_s`, plus `upload_factor` times as long as the
    download did. With `probe_batch`, it first times one step on that many samples and throws the step away. With
    `budget_bytes`, a codec that can do so sends a message of at most that length, or else of a single entry. A
    schedule with a `grace` waits at least `wait_s` for the reply.
    """

    batch_size: int
    steps: int
    lr: float
    budget_s: float | None = None
    upload_factor: float = 1.0
    probe_batch: int = 0
    upload_s: float = 0.0
    budget_bytes: int | None = None
    wait_s: float = 0.0

    def fitted(self, samples: int, max_batch: int) -> tuple[int, int]:
        """The batch size and steps for a client. A batch that it had to halve still covers the planned samples."""
        batch = fitting_batch(self.batch_size, samples, max_batch)
        if batch == min(self.batch_size, samples):
            return batch, self.steps
        return batch, steps_for(samples_seen(samples, self.batch_size, self.steps) / samples, samples, batch)

    def training_s(self, download_s: float, probe_s: float) -> float:
        """What the budget leaves for training."""
        if self.budget_s is None:
            return math.inf
        return self.budget_s - download_s * (1 + self.upload_factor) - self.upload_s - probe_s


@dataclass(slots=True)
class Task:
    """A plan, addressed to a client and tagged with the version of the model to start from."""

    round: int
    client: int
    version: int
    plan: Plan
    down_bytes: int
    #: What the codec's server side tells this client.
    brief: bytes = field(default=b"", repr=False)
    #: What is sent in place of the whole model, to a client that has an earlier version.
    catch_up: bytes | None = field(default=None, repr=False)
    #: Whether it asks for no training, but for a second message about this round's update.
    second: bool = False
    #: When it was sent, on the run's clock.
    sent_s: float = 0.0
    #: Which of a cluster's inner rounds it belongs to, from 0.
    inner: int = 0
    #: Which model it trains, where clusters have their own. A client's residual is of one model only.
    model: int = 0

    @property
    def stream(self) -> int:
        return stream_of(self.round, self.inner)

    def work(self, samples: int, batch_size: int, steps: int) -> Work:
        return Work(self.round, self.client, samples, batch_size, steps, self.plan.lr, self.inner)

    def follow_up(self, request: bytes, now_s: float) -> Task:
        return replace(self, down_bytes=len(request), brief=request, catch_up=None, second=True, sent_s=now_s)


@dataclass(frozen=True, slots=True)
class Upload:
    """A compressed update as it was sent, and not yet checked."""

    payload: bytes = field(repr=False)
    loss: float
    select_s: float | None = None
    residual_norm: float | None = None


@dataclass(slots=True, kw_only=True)
class Reply:
    """A client's account of a finished task. Without an `upload`, its update comes from `Transport.updates`."""

    task: Task
    at_s: float
    work: Work
    download_s: float
    probe_s: float
    compute_s: float
    upload_s: float
    up_bytes: int
    upload: Upload | None = None


@dataclass(slots=True)
class Failure:
    """The news that a task will have no usable answer. It comes at `at_s`; the client was last at work at `left_s`."""

    task: Task
    at_s: float
    left_s: float
    cause: str = ""
    #: Whether an answer came, and failed the server's checks.
    refused: bool = False


Event = Reply | Failure


class Score(NamedTuple):
    """How a model did on a client's held-out samples."""

    samples: int
    #: A row of tokens counts for the share of them that is right.
    correct: float
    loss_sum: float
    #: What the metrics need, which adds up over clients.
    tallies: NDArray[np.float64] | None = None
