"""What a running server says of itself in status.json."""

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
