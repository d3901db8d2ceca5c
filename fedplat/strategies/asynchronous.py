"""Schedules with no barrier: clients_per_round clients are at work, and each that finishes is replaced at once.

A round is one step of the server. An update's staleness is the number of steps since its task was sent.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedplat.strategies.schedules import Exchange, Schedule

if TYPE_CHECKING:
    from torch import Tensor


class Asynchronous(Schedule):
    exponent: float = Field(0.5, ge=0, le=100, description="an update counts (1 + staleness) ^ -this")

    is_asynchronous: ClassVar[bool] = True

    def discount(self, staleness: int) -> float:
        return math.pow(1 + staleness, -self.exponent)


class Buffered(Asynchronous):
    """FedBuff: steps after every `size` replies. Each delta is scaled down by its staleness."""

    kind: str = "buffered"
    size: int = Field(10, ge=1, description="replies in a step")

    def closes_at(self, exchange: Exchange) -> float | None:
        return None if len(exchange.replies) >= self.size else math.inf

    def discounted(self, delta: Tensor, staleness: int, start: Tensor, now: Tensor) -> Tensor:
        return self.discount(staleness) * delta


class Mixing(Asynchronous):
    """FedAsync: after each reply, the model moves toward that client's model, by less if it is stale."""

    kind: str = "mixing"
    mixing: float = Field(0.6, gt=0, le=1, description="how far toward a fresh client's model it moves")

    def closes_at(self, exchange: Exchange) -> float | None:
        return None if exchange.replies else math.inf

    def discounted(self, delta: Tensor, staleness: int, start: Tensor, now: Tensor) -> Tensor:
        return self.mixing * self.discount(staleness) * (start - now + delta)
