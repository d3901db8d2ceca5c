"""Aggregators that limit what hostile clients can do. Each client counts once, since its size is only its own claim."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pydantic import Field

from fedplat.core.context import Context
from fedplat.core.updates import Updates
from fedplat.strategies.aggregators import Aggregator

if TYPE_CHECKING:
    from torch import Tensor

_VALUES_AT_ONCE = 2**22


def clipping_factors(deltas: Tensor, norm: float) -> Tensor:
    """What brings each row within `norm`. In double precision, since a hostile norm may overflow."""
    import torch

    norms = torch.stack([torch.linalg.vector_norm(row, dtype=torch.float64) for row in deltas])
    return (norm / norms.clamp(min=1e-300)).clamp(max=1).to(deltas.dtype)


class _Together(Aggregator):
    """Holds all of a round's updates at once, in the order of their clients, so that no tie depends on the engine."""

    @abstractmethod
    def of_all(self, deltas: Tensor) -> Tensor: ...

    def combine(self, context: Context, chunks: Iterable[Updates]) -> Tensor | None:
        import torch

        rows = {work.client: row for chunk in chunks for work, row in zip(chunk.work, chunk.deltas(), strict=True)}
        return self.of_all(torch.stack([rows.pop(client) for client in sorted(rows)])) if rows else None


class Clipped(_Together):
    """The mean, once each delta is scaled down to a norm."""

    kind: str = "clipped"
    norm: float | None = Field(None, gt=0, description="the largest norm; none: the round's median")

    def of_all(self, deltas: Tensor) -> Tensor:
        norm = self.norm or min(float(deltas.norm(dim=1).median()), 1e30)
        return clipping_factors(deltas, norm) @ deltas / len(deltas)


def _middle(deltas: Tensor, cut: int) -> Tensor:
    import torch

    columns = deltas.split(max(1, _VALUES_AT_ONCE // len(deltas)), dim=1)
    return torch.cat([part.sort(0).values[cut : len(deltas) - cut].mean(0) for part in columns])


class Median(_Together):
    """The median of each entry (Yin et al., 2018)."""

    kind: str = "median"

    def of_all(self, deltas: Tensor) -> Tensor:
        return _middle(deltas, (len(deltas) - 1) // 2)


class TrimmedMean(_Together):
    """The mean of each entry, without its highest and lowest values (Yin et al., 2018)."""

    kind: str = "trimmed-mean"
    trim: float = Field(0.3, ge=0, lt=0.5, description="share of the updates that is cut at each end, rounded down")

    def of_all(self, deltas: Tensor) -> Tensor:
        return _middle(deltas, math.floor(self.trim * len(deltas) + 1e-9))


class MultiKrum(_Together):
    """The mean of the n - f deltas that lie closest to their n - f - 2 nearest others (Blanchard et al., 2017)."""

    kind: str = "multi-krum"
    hostile: float = Field(0.3, ge=0, lt=0.5, description="f, as a share of the round's n updates, rounded up")
    keep: int | None = Field(None, ge=1, description="deltas to average; 1 is plain Krum; none: n - f")

    def of_all(self, deltas: Tensor) -> Tensor:
        count = len(deltas)
        hostile = min(math.ceil(self.hostile * count - 1e-9), (count - 1) // 2)
        parts = (part.double() for part in deltas.split(max(1, _VALUES_AT_ONCE // count), dim=1))
        products = sum((part @ part.T for part in parts), deltas.new_zeros(count, count).double())
        distances = (products.diagonal()[:, None] + products.diagonal() - 2 * products).clamp(min=0)
        # The first in each sorted row is the distance to itself.
        scores = distances.sort(1).values[:, : 1 + max(count - hostile - 2, 1)].sum(1)
        return deltas[scores.argsort(stable=True)[: self.keep or count - hostile]].mean(0)
