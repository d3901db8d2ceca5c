"""FedDyn (Acar et al., 2021). The paper counts clients equally, and here they count by their samples."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedplat.clients.algorithms.base import Algorithm, Finish, Start
from fedplat.core.context import Context
from fedplat.core.work import Work

if TYPE_CHECKING:
    from torch import Tensor


class FedDyn(Algorithm):
    """FedDyn: adds alpha (w - w_global + d_i) to the gradient, where d_i is the sum of the client's deltas so far.

    The server adds the mean of all clients' d_i to each step.
    """

    kind: str = "feddyn"
    alpha: float = Field(0.01, gt=0, description="strength of the pull and of the correction")

    # The server's mean follows from the deltas, which an asynchronous schedule would discount.
    needs_cohort: ClassVar[bool] = True

    @property
    def pull(self) -> float:
        return self.alpha

    def offset(self, start: Start) -> Tensor | None:
        return self.alpha * start.kept["drift"] if start.kept else None

    def finish(self, start: Start, delta: Tensor, work: Work) -> Finish:
        return Finish(delta, keep={"drift": delta + start.kept.get("drift", 0.0)})

    def correct(self, context: Context, delta: Tensor, share: float) -> Tensor:
        drift: Tensor = share * delta + context.state.get("drift", 0.0)
        context.state["drift"] = drift
        return delta + drift
