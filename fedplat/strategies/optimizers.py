"""Server optimisers decide the step on the global model."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from pydantic import Field

from fedplat.core.settings import Part, Slot
from fedplat.strategies.context import Context

if TYPE_CHECKING:
    from torch import Tensor


class Optimizer(Part):
    """Applies the combined delta to the global model."""

    @abstractmethod
    def step(self, context: Context, vector: Tensor, delta: Tensor) -> Tensor:
        """The new flat vector. Leave `vector` itself unchanged."""


class Sgd(Optimizer):
    """v = momentum x v + delta, then w = w + lr x v. The defaults simply add the delta."""

    kind: str = "sgd"
    lr: float = Field(1.0, gt=0, description="the server's learning rate")
    momentum: float = Field(0.0, ge=0, lt=1, description="the server's momentum")

    def step(self, context: Context, vector: Tensor, delta: Tensor) -> Tensor:
        if self.momentum:
            if "velocity" in context.state:
                delta = delta + self.momentum * context.state["velocity"]
            context.state["velocity"] = delta
        return vector + self.lr * delta


OPTIMIZERS: Slot[Optimizer] = Slot("strategy.optimizer", Sgd, base=Optimizer)
