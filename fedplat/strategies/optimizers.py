"""Server optimisers decide the step on the global model."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedplat.core.context import Context
from fedplat.core.traits import StrategyPart

if TYPE_CHECKING:
    from torch import Tensor

#: A paced optimiser whose first step is less than this many times as long as m gives way to the plain delta.
_LEAST_GAIN = 2.0


class Optimizer(StrategyPart):
    """Applies the combined delta to the global model."""

    # It sees only the combined delta, which has its noise by then.
    dp_safe: ClassVar[bool] = True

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
        return vector + (delta if self.lr == 1 else self.lr * delta)


class Adam(Optimizer):
    """FedAdam: m and v are moving averages of the delta and its square, and w = w + lr x m / (sqrt(v) + tau)."""

    kind: str = "adam"
    lr: float = Field(0.01, gt=0, description="the server's learning rate")
    beta_1: float = Field(0.9, ge=0, lt=1, description="how much of m is kept in a step")
    beta_2: float = Field(0.99, ge=0, lt=1, description="how much of v is kept in a step")
    tau: float = Field(1e-3, ge=1e-12, description="added to sqrt(v); the larger, the less adaptive")
    bias_correction: bool = Field(
        False, description="in step t, scale lr by sqrt(1 - beta_2^n) / (1 - beta_1^n), n = t + 1"
    )
    paced: bool = Field(
        False,
        description="keep a step within a factor of clients / clients_per_round of m, or use the plain delta",
    )
    damping: float = Field(1.0, ge=0, le=100, description="lr is divided by (1 + the updates' staleness) ^ this")

    def second_moment(self, before: Tensor, square: Tensor) -> Tensor:
        return self.beta_2 * before + (1 - self.beta_2) * square

    def step(self, context: Context, vector: Tensor, delta: Tensor) -> Tensor:
        # Dividing by sqrt(v) cancels any discount on stale deltas, so the rate itself must have it.
        state, lr = context.state, self.lr / (1 + context.staleness) ** self.damping
        if not state:
            state.update(m=delta.new_zeros(delta.shape), v=delta.new_zeros(delta.shape), steps=0)
        state["m"] = self.beta_1 * state["m"] + (1 - self.beta_1) * delta
        state["v"] = self.second_moment(state["v"], delta.square())
        state["steps"] += 1
        if self.bias_correction:
            lr *= math.sqrt(1 - self.beta_2 ** (state["steps"] + 1)) / (1 - self.beta_1 ** (state["steps"] + 1))
        scale = state["v"].sqrt() + self.tau
        step: Tensor = lr * state["m"] / scale
        if not self.paced:
            return vector + step
        if "gain" not in state and (length := float(state["m"].norm())):
            state["gain"] = float(step.norm()) / length
        # Longer steps stand in for the clients that a round leaves out. With none left out, they only overfit.
        step = lr * state["m"] / scale.clamp_(lr / context.rounds_per_pass, lr * context.rounds_per_pass)
        # If the clients' own steps are as long as the server's from the start, adapting would only slow the run.
        plain: float = min(max(_LEAST_GAIN - state.get("gain", _LEAST_GAIN), 0.0), 1.0)
        paced: Tensor = step.lerp(delta, plain)
        return vector + paced


class Yogi(Adam):
    """FedYogi: as adam, but v moves toward the delta's square by (1 - beta_2) x that square, however far it is."""

    kind: str = "yogi"

    def second_moment(self, before: Tensor, square: Tensor) -> Tensor:
        return before - (1 - self.beta_2) * square * (before - square).sign()
