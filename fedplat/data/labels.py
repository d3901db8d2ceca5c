"""The settings that give clients conflicting labels, and change their labels in the course of a run."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from fedplat.core.settings import Settings


class Drift(Settings):
    """From some round on, some clients' data changes."""

    round: int = Field(1, ge=1, description="the first round affected")
    change: Literal["group", "mix"] = Field(
        "group", description="move to the next group's labelling, or draw a new mix"
    )
    share: float = Field(1.0, ge=0, le=1, description="chance that a client is affected")
    clients: list[int] | None = Field(None, description="only these clients")


class Labels(Settings):
    """Made-up conflicts and drift in clients' labels. No part of a strategy is told of them."""

    groups: int = Field(
        1, ge=1, le=10**6, description="client i is in group i mod this; each names the classes its own way"
    )
    drift: list[Drift] = Field([], description="changes during the run")
