"""A checkpoint is one safetensors file: the model, every part's state, and how long the records were."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedplat.core.serialization import load_values, peek_values, save_values

CHECKPOINT_FORMAT = 2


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
    clusters: dict[str, Any] = field(default_factory=dict)
    in_flight: dict[str, Any] = field(default_factory=dict)
    tuning: dict[str, Any] = field(default_factory=dict)

    def save(self, path: Path, secret: bool = False) -> None:
        save_values(path, vars(self), CHECKPOINT_FORMAT, secret=secret)

    @staticmethod
    def peek(path: Path) -> dict[str, Any]:
        """Its plain numbers and texts, with no tensor read."""
        return peek_values(path)

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Checkpoint:
        return cls(**load_values(path, CHECKPOINT_FORMAT, "checkpoint", device, [_from_format_1]))


def _from_format_1(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept the clusters in the clustering's state, and the key of the noise in the aggregator's."""
    parts, in_flight = values["parts"], values.pop("flights", {})
    own = parts.get("clustering", {})
    latest = {client: entry["cluster"] for entry in own.pop("clusters", ()) for client in entry["members"]}
    clusters = {"owners": own.pop("owners", latest), "models": dict(enumerate(own.pop("models", ())))}
    if isinstance(values["identity"].get("privacy.noise"), int | float):
        parts["privacy"] = parts.pop("aggregator", {})
    for task in in_flight.get("tasks", ()):
        del task["second"]
    return values | {"clusters": clusters, "in_flight": in_flight}
