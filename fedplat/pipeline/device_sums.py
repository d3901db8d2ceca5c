"""A whole chunk's sums on the GPU that trained it. Only the values that a message holds cross to the host.

The residuals stay on the device. The host writes the wire format, and draws whatever follows from a shared seed.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedplat.compression import wire
from fedplat.compression.base import Codec, CodecContext, Encoded
from fedplat.compression.bits import Ints
from fedplat.compression.device_quantisers import LARGEST_BUCKET, quantise_rows
from fedplat.compression.norms import squared_norm
from fedplat.compression.quantised import Bf16, Dithered, Fp16, Qsgd, Sign
from fedplat.compression.quantisers import Coded, Floats, Place
from fedplat.compression.selection import random_k
from fedplat.compression.sparsifiers import RandK, Sparsifier, TopK
from fedplat.compression.wire import Packet
from fedplat.compression.wire_codec import WireCodec
from fedplat.core.updates import Updates
from fedplat.pipeline.sums import Sent, Sum


def takes(codec: Codec) -> bool:
    """A subclass may encode in any way, so it is left to the host."""
    if isinstance(codec, WireCodec) and type(codec) in (Fp16, Bf16, Sign, Qsgd, Dithered):
        return codec.packing.bucket <= LARGEST_BUCKET
    return type(codec) in (TopK, RandK)


def on_device(
    updates: Updates, residuals: Sequence[Any], factor: float, codec: Codec, places: Sequence[Place]
) -> Iterator[Sum]:
    """For a codec that it `takes`. A residual is a tensor, or an array if it has been on disk."""
    assert isinstance(codec, WireCodec)
    rows = updates.deltas().clone()
    for row, residual in zip(rows, residuals, strict=True):
        if residual is not None:
            row += torch.as_tensor(residual, device=rows.device) * float(np.float32(factor))
    return _sparse(rows, codec, places) if isinstance(codec, Sparsifier) else _quantised(rows, codec, places)


@dataclass(frozen=True)
class _DeviceSum:
    row: Tensor
    squares: float

    @property
    def values(self) -> Tensor:
        # A view would keep the whole chunk in memory.
        return self.row.clone()


@dataclass(frozen=True)
class _SparseSum(_DeviceSum):
    indices: Ints
    chosen: Floats
    #: Of the entries that are not chosen.
    other_squares: float
    select_s: float
    #: A vector on the host that the chunk's sums take turns with. The codec reads only the chosen entries of it.
    sparse: Floats

    def compress(self, codec: Codec, context: CodecContext) -> Encoded | None:
        assert isinstance(codec, Sparsifier)
        if not math.isfinite(self.squares):
            return None
        self.sparse[self.indices] = self.chosen
        indices = self.indices if codec.is_seeded else self.indices[self.chosen != 0]
        return replace(codec.fit(self.sparse, indices, context), select_s=self.select_s)

    def sent(self, packet: Packet | None) -> Sent:
        assert packet is not None
        assert packet.indices is not None
        left = self.chosen.copy()
        left[self.indices.searchsorted(packet.indices)] -= packet.values
        return Sent(packet.indices, packet.values, math.sqrt(self.other_squares + squared_norm(left)))


@dataclass(frozen=True)
class _QuantisedSum(_DeviceSum):
    coded: Coded
    restored: Tensor
    left_squares: float

    def compress(self, codec: Codec, context: CodecContext) -> Encoded | None:
        assert isinstance(codec, WireCodec)
        if not math.isfinite(self.squares):
            return None
        return Encoded(wire.write(len(self.row), None, self.coded, entropy=codec.packing.entropy), None)

    def sent(self, packet: Packet | None) -> Sent:
        return Sent(None, self.restored.clone(), math.sqrt(self.left_squares))


def largest_in_rows(rows: Tensor, k: int) -> Tensor:
    """Each row's k largest, in ascending order of index. Of equal ones, the lowest indices win."""
    keys = (rows.abs().view(torch.int32).long() << 32) - torch.arange(rows.shape[1], device=rows.device)
    return keys.topk(k, sorted=False).indices.sort().values


def _squares(rows: Tensor) -> list[float]:
    return rows.square().sum(1).tolist()


def _sparse(rows: Tensor, codec: Sparsifier, places: Sequence[Place]) -> Iterator[Sum]:
    began, k = time.perf_counter(), codec.k(size := rows.shape[1])
    if codec.is_seeded:
        indices = np.stack([random_k(size, k, place) for place in places])
        at = torch.from_numpy(indices).to(rows.device)
    else:
        indices = (at := largest_in_rows(rows, k)).cpu().numpy()
    chosen = rows.gather(1, at).cpu().numpy()
    select_s, sparse = (time.perf_counter() - began) / len(rows), np.zeros(size, np.float32)
    for own in zip(rows, _squares(rows), indices, chosen, _squares(rows.scatter(1, at, 0)), strict=True):
        yield _SparseSum(*own, select_s, sparse)


def _quantised(rows: Tensor, codec: WireCodec, places: Sequence[Place]) -> Iterator[Sum]:
    coded = quantise_rows(rows, codec.packing, places)
    left = _squares(rows - coded.restored)
    for own in zip(rows, _squares(rows), coded.on_host(), coded.restored, left, strict=True):
        yield _QuantisedSum(*own)
