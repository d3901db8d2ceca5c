"""What a running server, hub or site says of itself in status.json."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

from fedplat.core.run_format import RUN_FORMAT


class ClientStatus(BaseModel):
    """The speed and transfer time are from its latest reply, and the plan is its latest task's."""

    client: int
    device: str
    state: Literal["idle", "training", "gone"]
    samples: int
    samples_per_s: float | None
    transfer_s: float | None
    round: int | None
    batch_size: int | None
    steps: int | None
    lr: float | None
    budget_s: float | None
    trouble: str


class ServerStatus(BaseModel):
    format: int = RUN_FORMAT
    pid: int
    written_at: float
    address: str | None
    health: str | None
    state: Literal["waiting", "training"]
    #: The rounds that are done.
    round: int
    rounds: int
    accuracy: float | None
    expected_clients: int
    clients: list[ClientStatus]


class JobStatus(BaseModel):
    job: int
    name: str
    kind: str
    #: On a hub: queued, running, finished, failed or cancelled. On a site: its decision, running or ended.
    state: str
    #: What it waits for, or why it failed or was refused.
    note: str = ""
    round: int | None = None
    rounds: int | None = None
    accuracy: float | None = None
    #: On a hub, each site's decision, in the order of their numbers as clients.
    sites: dict[str, str] = {}


class HubJobStatus(JobStatus):
    #: While it trains.
    server: ServerStatus | None


class SiteLine(BaseModel):
    site: str
    state: Literal["invited", "away", "idle", "working"]
    job: int | None = None


class HubStatus(BaseModel):
    format: int = RUN_FORMAT
    pid: int
    written_at: float
    address: str
    health: str
    metrics: str | None
    sites: list[SiteLine]
    #: Those that have yet to end.
    jobs: list[JobStatus]


class SiteStatus(BaseModel):
    format: int = RUN_FORMAT
    pid: int
    written_at: float
    site: str
    address: str
    is_connected: bool
    metrics: str | None
    #: What its jobs have cost together, and the most that they may; None unless its policy asks for privacy.
    epsilon: float | None
    budget: float | None
    jobs: list[JobStatus]
