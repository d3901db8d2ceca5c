"""A downlink that sends the whole model with its weights rounded, so that a client needs no earlier copy.

The server keeps the exact model, and adds each client's delta to that. So the rounding is noise on where a client
starts, and never piles up.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from fedplat.compression import bits as bitwise
from fedplat.compression import wire
from fedplat.compression.quantisers import Floats, Form, Place
from fedplat.compression.wire import Indexing
from fedplat.compression.wire_codec import Packing, WireCodec
from fedplat.core.errors import MessageError
from fedplat.core.settings import bad_key

#: The bits of a value that is not rounded, and the most of one that is.
EXACT, MOST_BITS = 32, 8
_BUCKET, _LEAST_ROUNDED = 256, 1024
#: What a dry run takes the tolerance to allow.
_USUAL_BITS = 4
#: The error of rounding normal values to one level each side of zero, over their deviation.
_ERROR_AT_ONE_LEVEL = 0.85
Shapes = Mapping[str, tuple[int, ...]]


def _levels(bits: int) -> int:
    return (1 << (bits - 1)) - 1


def _packing(bits: int) -> Packing:
    return Packing(Form.DITHERED, _levels(bits), _BUCKET, entropy=False)


def _is_rounded(shape: tuple[int, ...]) -> bool:
    """Biases, normalisation layers and small matrices cost few bytes, and matter much."""
    return len(shape) > 1 and math.prod(shape) >= _LEAST_ROUNDED


def _rounded_places(shapes: Shapes) -> NDArray[np.bool_]:
    return np.repeat(np.array(list(map(_is_rounded, shapes.values())), bool), list(map(math.prod, shapes.values())))


class Rounded(WireCodec):
    """The whole model, with each weight rounded to a few bits. A planner may choose the bits for each client."""

    kind: str = "rounded"
    bits: int = Field(MOST_BITS, ge=2, le=MOST_BITS, description="bits for each weight, unless a planner takes fewer")
    min_bits: int = Field(2, ge=2, le=MOST_BITS, description="the fewest that a planner may take")
    tolerance: float | None = Field(
        3.0, gt=0, description="more bits are used if the error would pass this many of the model's steps; none: never"
    )
    # Nothing is kept from one message to the next, so these are no settings here.
    feedback: ClassVar[bool] = False  # type: ignore[misc]
    decay: ClassVar[float] = 0.0  # type: ignore[misc]
    sends_steps: ClassVar[bool] = False

    @model_validator(mode="after")
    def _in_order(self) -> Rounded:
        if self.min_bits > self.bits:
            raise bad_key("min_bits", f"found {self.min_bits}, but it should be at most bits, which is {self.bits}.")
        return self

    @property
    def packing(self) -> Packing:
        return _packing(self.bits)

    def for_dry_run(self) -> Rounded:
        return self.model_copy(update={"tolerance": None, "min_bits": min(max(self.min_bits, _USUAL_BITS), self.bits)})

    def precisions(self, step: float | None) -> list[int]:
        """The bits that may be used, in ascending order, when the model's steps are this share of its length."""
        if self.tolerance is None:
            return list(range(self.min_bits, self.bits + 1))
        if step is None:
            return [MOST_BITS]
        options = range(self.min_bits, MOST_BITS + 1)
        least = next((own for own in options if _ERROR_AT_ONE_LEVEL / _levels(own) <= self.tolerance * step), EXACT)
        return list(range(least, max(least, self.bits) + 1))


def expected_bytes(shapes: Shapes, bits: int) -> int:
    sizes = ((math.prod(shape), _is_rounded(shape) and bits < EXACT) for shape in shapes.values())
    return 16 + round(sum(size * (bits / 8 + 4 / _BUCKET if is_rounded else 4) for size, is_rounded in sizes))


def write_model(vector: Floats, shapes: Shapes, bits: int, seed: int, stream: int) -> tuple[bytes, Floats]:
    """The message, and the vector that it decodes to."""
    places, decoded = _rounded_places(shapes), vector.copy()
    encoded = _packing(bits).pack(vector[places], None, Place(seed, stream, 0, "down"))
    assert encoded.packet is not None
    decoded[places] = encoded.packet.values
    parts = wire.start(Indexing.ROUNDED), bitwise.varint(stream), bitwise.sized(encoded.message)
    return b"".join([*parts, vector[~places].astype("<f4").tobytes()]), decoded


def read_model(reader: bitwise.Reader, shapes: Shapes, seed: int) -> Floats:
    """What follows a message's start."""
    places = _rounded_places(shapes)
    vector, count, stream = np.empty(len(places), np.float32), int(places.sum()), reader.varint()
    packet = wire.read(reader.sized(), count, Place(seed, stream, 0, "down"))
    if packet.indices is not None:
        raise MessageError("it is not a whole model")
    vector[places], vector[~places] = packet.values, reader.array("<f4", len(places) - count)
    reader.end()
    return vector
