"""Error feedback, around any codec.

A client compresses a = delta + residual. It learns only later whether the server used the message, so until then its
state is pending. `commit` turns that into its next state: a - decoded if the message was used, and all of a if not.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedplat.compression import wire
from fedplat.compression.base import Codec, CodecContext, Encoded
from fedplat.compression.quantisers import Floats, Place
from fedplat.compression.wire import Indexing, Packet
from fedplat.core.errors import MessageError
from fedplat.pipeline.base import State, entries_under, with_entries_under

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

    def compress(
        self, delta: Floats, kept: State, place: Place, brief: bytes = b"", budget_bytes: int | None = None
    ) -> Draft:
        # Copies, since what was kept must stay as it is until this task is committed.
        state, memory = dict(kept), {name: array.copy() for name, array in entries_under(MEMORY, kept).items()}
        with np.errstate(all="ignore"):
            update = delta + self._decayed(state.pop(RESIDUAL)) if RESIDUAL in state else delta.copy()
            if not wire.is_tame(update):
                return VOID
        encoded = self.codec.compress(update, CodecContext(place, self.sizes, brief, budget_bytes, memory))
        return self._draft(encoded, with_entries_under(MEMORY, state, memory) | {UPDATE: update})

    def compress_again(self, pending: State, place: Place, request: bytes) -> Draft:
        if UPDATE not in pending:
            raise MessageError("it asks about an update that this client does not have")
        encoded = self.codec.compress_again(pending[UPDATE], CodecContext(place, self.sizes, request))
        return self._draft(encoded, dict(pending))

    def commit(self, pending: State, used: bool) -> State:
        """The state that follows `pending`, which is consumed."""
        state = {name: array for name, array in pending.items() if name not in (UPDATE, INDICES, VALUES)}
        if self.codec.feedback and UPDATE in pending:
            state[RESIDUAL] = pending[UPDATE]
            if used and VALUES in pending:
                Packet(pending.get(INDICES), pending[VALUES]).add_to(state[RESIDUAL], -1.0)
        return state

    def _decayed(self, residual: Floats) -> Floats:
        return residual * np.float32(1 - self.codec.decay) if self.codec.decay else residual

    def _draft(self, encoded: Encoded, pending: State) -> Draft:
        packet, norm = encoded.packet, None
        if packet is not None and self.codec.feedback:
            pending |= {VALUES: packet.values} | ({} if packet.indices is None else {INDICES: packet.indices})
            norm = _distance(pending[UPDATE], packet)
        if not (self.codec.feedback or self.codec.asks_again):
            del pending[UPDATE]
        return Draft(encoded.message, pending, encoded.select_s, norm)


def _distance(update: Floats, packet: Packet) -> float:
    if packet.indices is None:
        return math.sqrt(wire.squared_norm(update - packet.values))
    chosen = update[packet.indices]
    update[packet.indices] = chosen - packet.values
    squared = wire.squared_norm(update)
    update[packet.indices] = chosen
    return math.sqrt(squared)
