"""What a codec compresses: each client's delta plus its residual, added up on the device that trained it.

On the CPU, a chunk's sums are formed one after another, so that each is still in the cache when it is encoded and the
chunk is never a matrix. For a GPU, see `device_sums.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from fedplat.compression.base import Codec, CodecContext, Encoded
from fedplat.compression.bits import Ints
from fedplat.compression.loops import Loops
from fedplat.compression.norms import squared_norm
from fedplat.compression.quantisers import Floats
from fedplat.compression.wire import Packet
from fedplat.core.updates import Updates


class Sent(NamedTuple):
    """What the server gets of a sum, as in a `Packet`, and the norm of what is left."""

    indices: Ints | None
    values: Floats | Tensor
    left_norm: float


class Sum(Protocol):
    @property
    def values(self) -> Floats | Tensor:
        """The whole vector, for the client's state to keep."""

    def compress(self, codec: Codec, context: CodecContext) -> Encoded | None:
        """None if it is not finite, or is too large to add up."""

    def sent(self, packet: Packet | None) -> Sent | None:
        """Given the packet of its message. None if that message changes nothing at the server."""


@dataclass(frozen=True)
class HostSum:
    values: Floats

    def compress(self, codec: Codec, context: CodecContext) -> Encoded | None:
        return codec.compress(self.values, context) if context.loops.is_tame(self.values) else None

    def sent(self, packet: Packet | None) -> Sent | None:
        return None if packet is None else Sent(packet.indices, packet.values, self._distance(packet))

    def _distance(self, packet: Packet) -> float:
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
