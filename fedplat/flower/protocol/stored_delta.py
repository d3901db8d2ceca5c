"""A dense update that stays in its file until it is added up, so that a server's memory does not follow its cohort."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedplat.core import spool
from fedplat.core.updates import Measurable

_SLICE_VALUES = 2**20


class StoredDelta(Measurable):
    """The deltas of a chunk with one client. It reads a slice at a time."""

    def __init__(self, data: memoryview, like: Tensor) -> None:
        self._data, self._size, self._dtype, self._device = data, len(like), like.dtype, like.device
        self.square, self.is_finite = 0.0, True
        for _, values in self._slices():
            self.square += (square := float(values.dot(values)))
            self.is_finite = self.is_finite and (math.isfinite(square) or bool(values.isfinite().all()))

    def _slices(self) -> Iterator[tuple[slice, Tensor]]:
        width = self._dtype.itemsize
        for first in range(0, self._size, _SLICE_VALUES):
            raw = bytearray(self._data[first * width : (first + _SLICE_VALUES) * width])
            spool.evict(self._data)
            yield slice(first, first + _SLICE_VALUES), torch.frombuffer(raw, dtype=self._dtype).to(self._device)

    def _empty(self) -> Tensor:
        return torch.empty(self._size, dtype=self._dtype, device=self._device)

    def finite(self) -> Tensor:
        return torch.tensor([self.is_finite], device=self._device)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        total = self._empty()
        for place, values in self._slices():
            torch.mul(values, weights, out=total[place])
        return total

    def dense(self) -> Tensor:
        return self.weighted_sum(torch.ones(1, dtype=self._dtype, device=self._device))[None]

    def norms(self, rows: Sequence[int], factors: Tensor | None) -> Tensor:
        square = self.square
        if factors is not None:
            square = sum(float((values * factors[place]).square().sum()) for place, values in self._slices())
        return torch.tensor([math.sqrt(square)], device=self._device)
