"""The settings that make some simulated clients hostile."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from fedplat.core.settings import Settings


class Attack(Settings):
    """Simulated clients that harm the model. No part of a strategy is told who they are."""

    kind: Literal["none", "label-flip", "sign-flip", "scaled", "noise", "backdoor"] = Field(
        "none", description="what they do"
    )
    share: float = Field(0.2, ge=0, le=1, description="share of the clients that attack")
    clients: list[int] | None = Field(None, description="these clients, in place of a share")
    scale: float | None = Field(
        None,
        gt=0,
        le=1e12,
        description="factor on the update, or the noise's norm over its; none: 10 for scaled and noise, else 1",
    )
    round: int = Field(1, ge=1, description="the first round in which they attack")
    target: int = Field(0, ge=0, description="the class that a backdoor's trigger leads to, by its number")
    poison: float = Field(0.5, gt=0, le=1, description="share of an attacker's samples that get the trigger")

    @property
    def is_on(self) -> bool:
        return self.kind != "none"

    @property
    def factor(self) -> float:
        return self.scale or (10.0 if self.kind in ("scaled", "noise") else 1.0)

    @property
    def changes_updates(self) -> bool:
        return self.kind in ("sign-flip", "noise") or self.factor != 1
