"""What the server sends to a client, and what comes back."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedplat.core.run_format import Outcome, TaskRecord
from fedplat.core.spool import Bytes
from fedplat.core.weights import Weights
from fedplat.core.work import Work, fitting_batch, samples_seen, steps_for, stream_of


@dataclass(slots=True, kw_only=True)
class Plan:
    """How one client should train.

    With `budget_s`, the client stops early so that download, training and upload together fit in it, though
    it always takes one step. It expects the upload to last `upload_s`, plus `upload_factor` times as long as the
    download did. With `probe_batch`, it first times one step on that many samples and throws the step away. With
    `budget_bytes`, a codec that can do so sends a message of at most that length, or else of a single entry. A
    schedule with a `grace` waits at least `wait_s` for the reply. `round_s` is how long the planner means a round
    to be, which under the schedule `overlap` may be less than the budget.

    Where the model can be narrowed, the client trains the widest one that is within `width` and fits in its memory.
    Where the downlink rounds the model, each value is sent in `down_bits`, or with None in the downlink's own `bits`.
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
    round_s: float | None = None
    width: float = 1.0
    down_bits: int | None = None

    def fitted(self, samples: int, max_batch: int) -> tuple[int, int]:
        """The batch size and steps for a client. A batch that it had to halve still covers the planned samples."""
        if self.batch_size <= samples and self.batch_size <= max_batch:
            return self.batch_size, self.steps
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
    #: What a stage of the update pipeline tells this client, or asks of it.
    brief: bytes = field(default=b"", repr=False)
    #: What is sent in place of the dense model: the steps since a version that the client has, or a rounded model.
    catch_up: bytes | None = field(default=None, repr=False)
    #: When it was sent, on the run's clock.
    sent_s: float = 0.0
    #: Which of a cluster's inner rounds it belongs to, from 0.
    inner: int = 0
    #: Which model it trains, where clusters have their own. A client's residual is of one model only.
    model: int = 0
    #: Whether the update is to be sent whole, whatever the codec.
    is_lossless: bool = False
    #: 0 asks for training. A later exchange asks the pipeline's `stage` for another message about the same update.
    exchange: int = 0
    stage: str = ""
    #: What the selector has its update count for in place of its samples. It stays on the server.
    weight: float | None = None
    #: How long it is expected to take at most, if it has no budget.
    expected_s: float = math.inf
    #: An answer by this time is sure to come within the task's own round, so a resume would not send it again.
    in_round_until_s: float = math.inf

    @property
    def stream(self) -> int:
        return stream_of(self.round, self.inner)

    def work(self, samples: int, batch_size: int, steps: int) -> Work:
        return Work(
            self.round, self.client, samples, batch_size, steps, self.plan.lr, self.inner, self.plan.width, self.weight
        )

    def follow_up(self, exchange: int, stage: str, request: bytes, now_s: float) -> Task:
        return replace(
            self, down_bytes=len(request), brief=request, catch_up=None, exchange=exchange, stage=stage, sent_s=now_s
        )


@dataclass(slots=True, kw_only=True)
class EdgeTask(Task):
    """A task whose `client` is the number of an edge. The edge has its own clients train by `plans`."""

    plans: dict[int, Plan]
    #: How many of their replies it waits for.
    wanted: int

    @classmethod
    def of(cls, round: int, edge: int, model: Weights, plans: dict[int, Plan], wanted: int, sent_s: float) -> EdgeTask:
        """Its own `plan` is only a stand-in, and its `down_bytes` are for the sender to fill in."""
        return cls(
            round,
            edge,
            model.version,
            Plan(batch_size=1, steps=1, lr=0.0),
            0,
            sent_s=sent_s,
            plans=plans,
            wanted=wanted,
        )


@dataclass(frozen=True, slots=True)
class Upload:
    """A compressed update as it was sent, and not yet checked."""

    payload: Bytes = field(repr=False)
    loss: float
    select_s: float | None = None
    residual_norm: float | None = None
    #: The work of making a later exchange's message, as so many values to encode. Only a clock reads it.
    effort: float = 0.0


@dataclass(slots=True, kw_only=True)
class Reply:
    """A client's account of a finished task. Without an `upload`, its update comes from `Transport.updates`."""

    #: Its `client`, `round`, `plan`, and the time `sent_s` at which it left.
    task: Task
    #: When the reply came, in seconds on the run's clock.
    at_s: float
    #: The training that was done, which may be less than was planned.
    work: Work
    download_s: float
    #: The time of the trial step that the plan's `probe_batch` asked for.
    probe_s: float
    #: The time of the training itself.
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


@dataclass
class Account:
    """What became of some tasks: their records, and what the selector and the planner may learn from."""

    records: list[TaskRecord] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    #: Tasks that were still unanswered when their exchange closed, and how long that took.
    late: list[tuple[list[Task], float]] = field(default_factory=list)
    #: What the update pipeline measured, for each time that updates were combined.
    measures: list[dict[str, Any]] = field(default_factory=list)
    #: The bytes to and from the root, for each edge that has a link to it.
    root_bytes: list[tuple[int, int]] = field(default_factory=list)

    def extend(self, other: Account) -> None:
        for name, entries in vars(other).items():
            getattr(self, name).extend(entries)


@dataclass(slots=True, kw_only=True)
class EdgeReply(Reply):
    """An edge's answer to an `EdgeTask`. Its update counts as one client's, with all the samples that went into it."""

    account: Account

    @classmethod
    def of(cls, task: EdgeTask, at_s: float, account: Account) -> EdgeReply:
        used = {record.client: record.samples for record in account.records if record.outcome is Outcome.AGGREGATED}
        work = Work(task.round, task.client, sum(used.values()), batch_size=1, steps=1, lr=0.0)
        untimed = dict.fromkeys(("download_s", "probe_s", "compute_s", "upload_s"), 0.0)
        return cls(task=task, at_s=at_s, work=work, up_bytes=0, upload=None, account=account, **untimed)


class Score(NamedTuple):
    """How a model did on a client's held-out samples."""

    samples: int
    #: A row of tokens counts for the share of them that is right.
    correct: float
    loss_sum: float
    #: What the metrics need, which adds up over clients.
    tallies: NDArray[np.float64] | None = None
