"""FedProx (Li et al., 2020)."""

from __future__ import annotations

from pydantic import Field

from fedplat.clients.algorithms.base import Objective


class Proximal(Objective):
    """FedProx: adds mu (w - w_global) to the gradient."""

    kind: str = "proximal"
    mu: float = Field(0.01, ge=0, description="strength of the pull toward the global model")

    @property
    def pull(self) -> float:
        return self.mu
