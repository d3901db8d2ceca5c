"""The base of the built-in codecs. Each chooses entries, quantises their values, and writes the wire format."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedplat.compression import wire
from fedplat.compression.base import Codec, CodecContext, Encoded, Message
from fedplat.compression.bits import Ints
from fedplat.compression.loops import PORTABLE, Loops
from fedplat.compression.quantisers import Floats, Form, Place, quantise, restore
from fedplat.compression.wire import Packet

_VALUE_BITS = {Form.FLOAT32: 32, Form.FP16: 16, Form.BF16: 16, Form.SIGN: 1}


@dataclass(frozen=True)
class Packing:
    """What follows the choice of entries."""

    form: Form
    levels: int = 1
    bucket: int = 1
    entropy: bool = True

    @property
    def value_bits(self) -> float:
        scale = 32 / self.bucket if self.form >= Form.SIGN else 0
        return scale + _VALUE_BITS.get(self.form, math.log2(2 * self.levels + 1))

    def pack(
        self, update: Floats, indices: Ints | None, place: Place, loops: Loops = PORTABLE, *, seeded: bool = False
    ) -> Encoded:
        coded = quantise(
            update if indices is None else update.take(indices), self.form, self.levels, self.bucket, place
        )
        message = wire.write(len(update), indices, coded, entropy=self.entropy, seeded=seeded, loops=loops)
        return Encoded(message, Packet(indices, restore(coded, place)))


class WireCodec(Codec):
    """It knows what a message will decode to without decoding it, and a sparse update stays sparse."""

    has_memory: ClassVar[bool] = False
    is_thread_safe: ClassVar[bool] = True

    @property
    @abstractmethod
    def packing(self) -> Packing: ...

    def compress(self, update: Floats, context: CodecContext) -> Encoded:
        return self.packing.pack(update, None, context.place, context.loops)

    def read(self, message: Message, context: CodecContext) -> Packet:
        return wire.read(message, context.size, context.place, context.loops)

    def encode(self, update: Floats, context: CodecContext) -> bytes:
        return self.compress(update, context).message

    def decode(self, message: bytes, context: CodecContext) -> Floats:
        self.read(message, context).add_to(values := np.zeros(context.size, np.float32))
        return values

    def expected_bytes(self, size: int) -> int:
        return 8 + round(size * self.packing.value_bits / 8)


class Dense(WireCodec):
    """Every value as float32."""

    kind: str = "dense"
    # Nothing is left out, so these are no settings here.
    feedback: ClassVar[bool] = False  # type: ignore[misc]
    decay: ClassVar[float] = 0.0  # type: ignore[misc]
    is_plain: ClassVar[bool] = True
    sends_steps: ClassVar[bool] = False

    @property
    def packing(self) -> Packing:
        return Packing(Form.FLOAT32)

    def expected_bytes(self, size: int) -> int:
        return len(wire.dense_header(size)) + 4 * size

    def most_bytes(self, size: int) -> int:
        return self.expected_bytes(size)
