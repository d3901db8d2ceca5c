"""How much each update counted in an aggregation: the weight that the aggregator gave it, and the norm of its delta."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from fedplat.core.updates import Updates
from fedplat.core.work import Work

#: Where norms are costly, they are taken of this share of the updates, or of about so many of a chunk if that is more.
_SAMPLED_SHARE, _SAMPLED_COUNT = 0.05, 3


def _draw(work: Work) -> float:
    """Multiples of irrational numbers, which spread evenly over [0, 1) along both the rounds and the clients."""
    return (work.round * 3**0.5 + work.client * 2**0.5 + work.inner * 7**0.5) % 1


class Contributions:
    """It watches the chunks on their way to the aggregator, so an aggregator need not know of it."""

    def __init__(self) -> None:
        #: For each chunk, its clients and the weights of each sum that was taken of it.
        self._sums: list[tuple[list[int], list[Tensor]]] = []
        self._measured: list[Work] = []
        self._norms: list[float] = []
        self._share = 1.0

    def watch(self, chunk: Updates) -> Updates:
        if not chunk.are_norms_cheap:
            self._share = min(self._share, max(_SAMPLED_SHARE, _SAMPLED_COUNT / len(chunk.work)))
        if (rows := self._sampled(chunk.work)) and (norms := chunk.norms(rows)) is not None:
            self._measured += [chunk.work[row] for row in rows]
            self._norms += norms.tolist()
        sums: list[Tensor] = []
        self._sums.append(([work.client for work in chunk.work], sums))
        return chunk.watched(sums.append)

    def _sampled(self, work: Sequence[Work]) -> Sequence[int]:
        return (
            range(len(work)) if self._share == 1 else [row for row, one in enumerate(work) if _draw(one) < self._share]
        )

    def weights(self) -> dict[int, float]:
        """By client, as shares that add up to 1. It is empty if the aggregator took no weighted sum."""
        weights: dict[int, float] = {}
        for clients, sums in self._sums:
            own = functools.reduce(Tensor.add, sums).tolist() if sums else [0.0] * len(clients)
            weights.update(zip(clients, map(abs, own), strict=True))
        total = sum(weights.values())
        return {client: weight / total for client, weight in weights.items()} if 0 < total < math.inf else {}

    def norms(self) -> dict[int, float]:
        """By client. Every update had the same chance to be among them, or large clients would be favoured."""
        measured, norms = self._measured, self._norms
        return {measured[row].client: norms[row] for row in self._sampled(measured) if norms[row] < math.inf}
