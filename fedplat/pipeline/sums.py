"""What a codec compresses: each client's delta plus its residual, added up on the device that trained it.

On the CPU, a chunk's sums are formed one after another, so that each is still in the cache when it is encoded and the
chunk is never a matrix. On a GPU, top-k takes the whole chunk at once, and only the chosen entries cross to the host.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedplat.compression.base import Codec, CodecContext, Encoded
from fedplat.compression.bits import Ints
from fedplat.compression.loops import Loops
from fedplat.compression.norms import is_tame, squared_norm
from fedplat.compression.quantisers import Floats
from fedplat.compression.sparsifiers import Sparsifier
from fedplat.compression.wire import Packet
from fedplat.core.updates import Updates


class Sum(Protocol):
    @property
    def values(self) -> Floats | Tensor:
        """The whole vector, for the client's state to keep."""

    def compress(self, codec: Codec, context: CodecContext) -> Encoded | None:
        """None if it is not finite, or is too large to add up."""

    def distance(self, packet: Packet) -> float:
        """The norm of what is left once `packet` has been sent."""


@dataclass(frozen=True)
class HostSum:
    values: Floats

    def compress(self, codec: Codec, context: CodecContext) -> Encoded | None:
        return codec.compress(self.values, context) if context.loops.is_tame(self.values) else None

    def distance(self, packet: Packet) -> float:
        update = self.values
        if packet.indices is None:
            return math.sqrt(squared_norm(update - packet.values))
        chosen = update.take(packet.indices)
        update[packet.indices] = chosen - packet.values
        squared = squared_norm(update)
        update[packet.indices] = chosen
        return math.sqrt(squared)


def on_host(
    updates: Updates, residuals: Sequence[Floats | None], factor: float, loops: Loops, empty: Callable[[], Floats]
) -> Iterator[HostSum]:
    """Each sum is in a vector from `empty`, and counts its residual `factor` times."""
    write = updates.writer()
    for row, residual in enumerate(residuals):
        write(row, values := empty())
        if residual is not None:
            loops.add(values, residual, factor)
        yield HostSum(values)


@dataclass(frozen=True)
class _DeviceSum:
    row: Tensor
    indices: Ints
    largest: Floats
    #: Of the entries that are not among the largest.
    other_squares: float
    select_s: float
    #: A vector on the host that the chunk's sums take turns with. The codec reads only the chosen entries of it.
    sparse: Floats

    @property
    def values(self) -> Tensor:
        # A view would keep the whole chunk in memory.
        return self.row.clone()

    def compress(self, codec: Codec, context: CodecContext) -> Encoded | None:
        assert isinstance(codec, Sparsifier)
        if not (math.isfinite(self.other_squares) and is_tame(self.largest)):
            return None
        self.sparse[self.indices] = self.largest
        return replace(codec.fit(self.sparse, self.indices[self.largest != 0], context), select_s=self.select_s)

    def distance(self, packet: Packet) -> float:
        assert packet.indices is not None
        left = self.largest.copy()
        left[self.indices.searchsorted(packet.indices)] -= packet.values
        return math.sqrt(self.other_squares + squared_norm(left))


def largest_in_rows(rows: Tensor, k: int) -> Tensor:
    """Each row's k largest, in ascending order of index. Of equal ones, the lowest indices win."""
    keys = (rows.abs().view(torch.int32).long() << 32) - torch.arange(rows.shape[1], device=rows.device)
    return keys.topk(k, sorted=False).indices.sort().values


def on_device(updates: Updates, residuals: Sequence[Any], factor: float, k: int) -> Iterator[Sum]:
    """For a codec that sends the `k` largest entries. A residual is a tensor, or an array if it has been on disk."""
    rows = updates.deltas().clone()
    for row, residual in zip(rows, residuals, strict=True):
        if residual is not None:
            row += torch.as_tensor(residual, device=rows.device) * float(np.float32(factor))
    began = time.perf_counter()
    chosen = largest_in_rows(rows, k)
    indices, largest = chosen.cpu().numpy(), rows.gather(1, chosen).cpu().numpy()
    other_squares = rows.scatter(1, chosen, 0).square_().sum(1).tolist()
    select_s, sparse = (time.perf_counter() - began) / len(rows), np.zeros(rows.shape[1], np.float32)
    for own in zip(rows, indices, largest, other_squares, strict=True):
        yield _DeviceSum(*own, select_s, sparse)
