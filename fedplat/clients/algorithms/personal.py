"""The algorithms that give each client a model of its own, by phases that are not sent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from fedplat.clients.algorithms.base import Objective, Phase


class FedRep(Objective):
    """FedRep (Collins et al., 2021): a task trains the local layers alone, and then the shared layers alone."""

    kind: str = "fedrep"
    work: float = Field(1.0, gt=0, le=10_000, description="steps on the local layers for each on the shared ones")

    needs_local_layers: ClassVar[bool] = True

    def phases(self) -> Sequence[Phase]:
        return [Phase("local", self.work), Phase("shared")]


class Ditto(Objective):
    """Ditto (Li et al., 2021): each client also trains a personal model v, with mu (v - w_global) in its gradient."""

    kind: str = "ditto"
    mu: float = Field(0.1, ge=0, description="strength of the pull toward the global model; 0: it trains alone")
    work: float = Field(1.0, gt=0, le=10_000, description="steps on the personal model for each on the global one")

    def phases(self) -> Sequence[Phase]:
        return [Phase("personal", self.work, pull=self.mu), Phase()]


class Finetune(Objective):
    """A client's own model is the global one, trained further on that client's samples. The rounds do not change."""

    kind: str = "finetune"
    work: float = Field(1.0, gt=0, le=10_000, description="its length, as a multiple of train.epochs")
    lr_factor: float = Field(1.0, gt=0, description="its rate, as a multiple of train.lr")

    def adaptation(self) -> Sequence[Phase]:
        return [Phase("personal", self.work, self.lr_factor)]
