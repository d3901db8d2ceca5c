"""A checkpoint is one safetensors file: the model, every part's state, and how long the records were."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedplat.core.run_format import RUN_FORMAT
from fedplat.core.serialization import load_values, save_values


@dataclass(frozen=True)
class Checkpoint:
    round: int
    version: int
    threads: int
    engine: str
    fallback: str | None
    #: What must be the same for a run to go on from here, by dotted key.
    identity: dict[str, Any]
    tasks_bytes: int
    model: dict[str, Tensor]
    parts: dict[str, dict[str, Any]]
    #: What the transport keeps about the clients.
    clients: dict[str, Any] = field(default_factory=dict)
    flights: dict[str, Any] = field(default_factory=dict)
    tuning: dict[str, Any] = field(default_factory=dict)

    def save(self, path: Path, secret: bool = False) -> None:
        save_values(path, vars(self), RUN_FORMAT, secret=secret)

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Checkpoint:
        return cls(**load_values(path, RUN_FORMAT, "checkpoint", device))
