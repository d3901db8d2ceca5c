"""Objectives decide the local gradient: the task's loss, plus whatever holds a client near the global model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedplat.core.settings import Part, Slot

if TYPE_CHECKING:
    from torch import Tensor


class Objective(Part):
    """Adds to a client's loss."""

    #: Whether clients and the server keep SCAFFOLD's control variates.
    is_controlled: ClassVar[bool] = False

    @property
    def pull(self) -> float:
        """The mu of a term mu (w - w_global) in the gradient. The engines apply it without autograd."""
        return 0.0

    def penalty(self, weights: Mapping[str, Tensor], start: Mapping[str, Tensor]) -> Tensor | None:
        """A scalar to add to one client's loss. `start` is the global model that its task began from."""
        return None


class Plain(Objective):
    """The task's loss alone."""

    kind: str = "plain"


class Proximal(Objective):
    """FedProx: adds mu (w - w_global) to the gradient."""

    kind: str = "proximal"
    mu: float = Field(0.01, ge=0, description="strength of the pull toward the global model")

    @property
    def pull(self) -> float:
        return self.mu


class Scaffold(Objective):
    """SCAFFOLD: adds c - c_i to the gradient, where c_i is the client's last mean gradient and c everyone's mean."""

    kind: str = "scaffold"
    is_controlled: ClassVar[bool] = True


OBJECTIVES: Slot[Objective] = Slot("strategy.objective", Plain, Proximal, Scaffold, base=Objective)
