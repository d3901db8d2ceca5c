"""A client's side of a codec, with error feedback. The simulator and real clients run this same code.

With feedback a client compresses a = delta + residual. It learns only later whether the server used the message, so
until then it keeps a draft. `settled` turns that into its next state: a - decoded if it was used, and all of a if not.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedplat.compression import wire
from fedplat.compression.base import Compressor, Encoded, Job, State
from fedplat.compression.quantisers import Floats, Place
from fedplat.compression.wire import Indexing, Packet
from fedplat.core.errors import MessageError

RESIDUAL, UPDATE, INDICES, VALUES = "residual", "update", "indices", "values"


@dataclass(frozen=True)
class Draft:
    message: bytes
    #: None if the update is not finite, so that the client's state stays as it was.
    state: State | None
    select_s: float | None = None
    residual_norm: float | None = None


VOID = Draft(wire.start(Indexing.VOID), None)


@dataclass(frozen=True)
class Sender:
    codec: Compressor
    sizes: Sequence[int]

    def first(
        self, delta: Floats, kept: State, place: Place, brief: bytes = b"", most_bytes: int | None = None
    ) -> Draft:
        memory = dict(kept)
        with np.errstate(all="ignore"):
            update = delta + self._decayed(memory.pop(RESIDUAL)) if RESIDUAL in memory else delta.copy()
            if not wire.is_tame(update):
                return VOID
        encoded = self.codec.encode(update, Job(place, self.sizes, brief, most_bytes, memory))
        return self._draft(encoded, memory | {UPDATE: update})

    def _decayed(self, residual: Floats) -> Floats:
        return residual * np.float32(1 - self.codec.decay) if self.codec.decay else residual

    def second(self, draft: State, place: Place, request: bytes) -> Draft:
        if UPDATE not in draft:
            raise MessageError("it asks about an update that this client does not have")
        return self._draft(self.codec.encode_again(draft[UPDATE], Job(place, self.sizes, request)), dict(draft))

    def _draft(self, encoded: Encoded, state: State) -> Draft:
        packet, norm = encoded.packet, None
        if packet is not None and self.codec.feedback:
            state |= {VALUES: packet.values} | ({} if packet.indices is None else {INDICES: packet.indices})
            norm = _distance(state[UPDATE], packet)
        if not (self.codec.feedback or self.codec.asks_again):
            del state[UPDATE]
        return Draft(encoded.message, state, encoded.select_s, norm)

    def settled(self, draft: State, used: bool) -> State:
        """The state that follows a draft, which is consumed."""
        state = {name: array for name, array in draft.items() if name not in (UPDATE, INDICES, VALUES)}
        if self.codec.feedback:
            state[RESIDUAL] = draft[UPDATE]
            if used and VALUES in draft:
                Packet(draft.get(INDICES), draft[VALUES]).add_to(state[RESIDUAL], -1.0)
        return state


def _distance(update: Floats, packet: Packet) -> float:
    if packet.indices is None:
        return math.sqrt(wire.squared_norm(update - packet.values))
    chosen = update[packet.indices]
    update[packet.indices] = chosen - packet.values
    squared = wire.squared_norm(update)
    update[packet.indices] = chosen
    return math.sqrt(squared)
