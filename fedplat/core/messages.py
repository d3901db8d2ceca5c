"""What the server sends to a client, and what comes back."""

from __future__ import annotations

from dataclasses import dataclass

from fedplat.core.work import Work


@dataclass(slots=True, kw_only=True)
class Plan:
    """How one client should train.

    With `budget_s`, the client stops early so that download, training and upload together fit in it, though
    it always takes one step. It expects the upload to last `upload_factor` times as long as the download did.
    With `probe_batch`, it first times one step on that many samples and throws the step away.
    """

    batch_size: int
    steps: int
    lr: float
    budget_s: float | None = None
    upload_factor: float = 1.0
    probe_batch: int = 0


@dataclass(slots=True)
class Task:
    """A plan, addressed to a client and tagged with the version of the model to start from."""

    round: int
    client: int
    version: int
    plan: Plan
    down_bytes: int


@dataclass(slots=True, kw_only=True)
class Reply:
    """A client's account of a finished task. The update itself comes from `Transport.updates`."""

    task: Task
    at_s: float
    work: Work
    download_s: float
    probe_s: float
    compute_s: float
    upload_s: float
    up_bytes: int


@dataclass(slots=True)
class Failure:
    """The news that a task will never be answered. It comes at `at_s`; the client was last at work at `left_s`."""

    task: Task
    at_s: float
    left_s: float


Event = Reply | Failure
