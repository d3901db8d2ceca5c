"""Error feedback, around any codec.

A client compresses a = delta + residual. It learns only later whether the server used the message, so until then its
state is pending. `commit` turns that into its next state: a - decoded if the message was used, and all of a if not.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedplat.compression import wire
from fedplat.compression.base import Codec, CodecContext, Encoded
from fedplat.compression.bits import Ints
from fedplat.compression.loops import PORTABLE, Loops
from fedplat.compression.quantisers import Floats, Place
from fedplat.compression.wire import Indexing, Packet
from fedplat.core.errors import MessageError
from fedplat.pipeline.base import State, entries_under, with_entries_under
from fedplat.pipeline.sums import HostSum, Sum

#: A kept state has the first. A pending one has the whole update instead, and what was sent of it.
RESIDUAL, UPDATE, INDICES, VALUES = "residual", "update", "indices", "values"
#: What the names in a codec's own memory begin with.
MEMORY = "codec."


@dataclass(frozen=True)
class Draft:
    message: bytes
    #: None if the update is not finite, so that the client's state stays as it was.
    pending: State | None
    select_s: float | None = None
    residual_norm: float | None = None


VOID = Draft(wire.start(Indexing.VOID), None)


@dataclass(frozen=True)
class ErrorFeedback:
    codec: Codec
    sizes: Sequence[int]
    loops: Loops = PORTABLE

    @property
    def factor(self) -> float:
        """What a residual counts for in the next update."""
        return 1 - self.codec.decay

    def compress(
        self, delta: Floats, kept: State, place: Place, brief: bytes = b"", budget_bytes: int | None = None
    ) -> Draft:
        update = delta.copy()
        if RESIDUAL in kept:
            self.loops.add(update, kept[RESIDUAL], self.factor)
        return self.compress_sum(HostSum(update), kept, place, brief, budget_bytes)

    def compress_sum(
        self, update: Sum, kept: State, place: Place, brief: bytes = b"", budget_bytes: int | None = None
    ) -> Draft:
        """As `compress`, where the residual in `kept` has been added already."""
        # Copies, since what was kept must stay as it is until this task is committed.
        state = {name: array for name, array in kept.items() if name != RESIDUAL}
        memory = {name: array.copy() for name, array in entries_under(MEMORY, kept).items()}
        encoded = update.compress(self.codec, CodecContext(place, self.sizes, brief, budget_bytes, memory, self.loops))
        return VOID if encoded is None else self._draft(encoded, update, with_entries_under(MEMORY, state, memory))

    def compress_again(self, pending: State, place: Place, request: bytes) -> Draft:
        if UPDATE not in pending:
            raise MessageError("it asks about an update that this client does not have")
        encoded = self.codec.compress_again(pending[UPDATE], CodecContext(place, self.sizes, request, loops=self.loops))
        return self._draft(encoded, HostSum(pending[UPDATE]), dict(pending))

    def commit(self, pending: State, used: bool) -> State:
        """The state that follows `pending`, which is consumed."""
        state = {name: array for name, array in pending.items() if name not in (UPDATE, INDICES, VALUES)}
        if self.codec.feedback and UPDATE in pending:
            residual = state[RESIDUAL] = pending[UPDATE]
            if used and VALUES in pending:
                _subtract(residual, pending.get(INDICES), pending[VALUES])
        return state

    def _draft(self, encoded: Encoded, update: Sum, pending: State) -> Draft:
        norm = None
        if self.codec.feedback or self.codec.asks_again:
            pending[UPDATE] = update.values
        if self.codec.feedback and (sent := update.sent(encoded.packet)) is not None:
            pending |= {VALUES: sent.values} | ({} if sent.indices is None else {INDICES: sent.indices})
            norm = sent.left_norm
        return Draft(encoded.message, pending, encoded.select_s, norm)


def _subtract(residual: Floats | Tensor, indices: Ints | None, values: Any) -> None:
    if isinstance(residual, Tensor):
        at = slice(None) if indices is None else torch.as_tensor(indices, device=residual.device)
        residual[at] -= torch.as_tensor(values, device=residual.device)
    else:
        Packet(indices, values).add_to(residual, -1.0)
