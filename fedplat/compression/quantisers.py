"""The forms that values take on the wire. The integer forms have one scale for each bucket of consecutive values."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedplat.core import seeding

Floats = NDArray[np.float32]
FP16_MOST = 65504.0
BF16_MOST = 3.3895313892515355e38


class Place(NamedTuple):
    """Which message this is. Both sides derive its random numbers from it, so none is sent."""

    seed: int
    round: int
    client: int
    direction: str = "up"

    def draws(self, purpose: str, dtype: type[np.unsignedinteger], count: int) -> NDArray[Any]:
        """Raw bits, which NumPy keeps the same from release to release, as it need not keep its distributions."""
        source = seeding.generator(self.seed, f"{purpose}-{self.direction}", self.round, self.client).bit_generator
        return np.asarray(source.random_raw(count * np.dtype(dtype).itemsize // 8 + 1)).view(dtype)[:count]

    def dither(self, count: int) -> Floats:
        """Uniform on (-1/2, 1/2)."""
        draws: Floats = self.draws("dither", np.uint16, count).astype(np.float32)
        draws -= np.float32(32767.5)
        draws *= np.float32(2**-16)
        return draws


class Form(IntEnum):
    FLOAT32 = 0
    FP16 = 1
    BF16 = 2
    SIGN = 3
    QSGD = 4
    DITHERED = 5
    #: A dithered integer modulo a ratio, with a checksum for each bucket.
    NESTED = 6
    #: Indices alone.
    NONE = 7


FLOAT_TYPES = {Form.FLOAT32: "<f4", Form.FP16: "<f2", Form.BF16: "<u2"}


@dataclass(frozen=True)
class Coded:
    """Values in some form. In an integer form, `data` has symbols from 0 to `alphabet` - 1."""

    form: Form
    data: NDArray[Any]
    alphabet: int = 0
    bucket: int = 0
    scales: Floats | None = None
    checks: NDArray[np.uint32] | None = None
    #: On the sender's side, the dither that went into `data`. The receiver draws it again.
    dither: Floats | None = None

    def spread(self) -> Floats:
        """Each value's scale."""
        assert self.scales is not None
        return spread(self.scales, self.bucket, len(self.data))

    def integers(self) -> NDArray[np.int16]:
        return self.data.astype(np.int16) - np.int16(self.alphabet // 2)


def spread(per_bucket: NDArray[Any], bucket: int, count: int) -> NDArray[Any]:
    return np.repeat(per_bucket, min(bucket, count))[:count]


def by_bucket(operation: np.ufunc, values: NDArray[Any], bucket: int) -> NDArray[Any]:
    return operation.reduceat(values, np.arange(0, len(values), bucket), dtype=values.dtype) if len(values) else values


def _each_bucket(operation: np.ufunc, values: Floats, scales: Floats, bucket: int, out: Floats) -> None:
    """`operation` of each value and its bucket's scale, with no array that repeats the scales."""
    whole = len(values) // bucket
    if end := whole * bucket:
        operation(values[:end].reshape(whole, bucket), scales[:whole, None], out=out[:end].reshape(whole, bucket))
    operation(values[end:], scales[whole:], out=out[end:])


def quantise(values: Floats, form: Form, levels: int, bucket: int, place: Place) -> Coded:
    """`levels` is the largest integer. A value beyond the range of fp16 or bf16 becomes the largest that it has."""
    if form is Form.FLOAT32:
        return Coded(form, values)
    if form is Form.FP16:
        return Coded(form, _convert(values.clip(-FP16_MOST, FP16_MOST), "float16"))
    if form is Form.BF16:
        bits = values.clip(-BF16_MOST, BF16_MOST).view(np.uint32)
        # To the nearest, and at a tie to the even one.
        return Coded(form, ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16))
    count, magnitudes = len(values), np.abs(values)
    if form is Form.SIGN:
        sizes = np.minimum(bucket, count - np.arange(0, count, bucket))
        means = (by_bucket(np.add, magnitudes, bucket) / sizes).astype(np.float32)
        return Coded(form, (values > 0).view(np.uint8), 2, bucket, means)
    top = by_bucket(np.maximum, magnitudes, bucket)
    if form is Form.QSGD:
        top = np.maximum(top, np.sqrt(by_bucket(np.add, values * values, bucket)))
    steps = top / np.float32(levels)
    # Rounding after a uniform dither is QSGD's random rounding too. There the receiver does not subtract it again.
    ratios, dither = magnitudes, place.dither(count)
    _each_bucket(np.divide, values, np.where(steps > 0, steps, np.float32(1)), bucket, ratios)
    ratios += dither
    integers = np.rint(ratios, out=ratios).clip(-levels, levels, out=ratios).astype(np.int8)
    return Coded(form, integers.view(np.uint8) + np.uint8(levels), 2 * levels + 1, bucket, steps, dither=dither)


def restore(coded: Coded, place: Place) -> Floats:
    if coded.form is Form.FLOAT32:
        return coded.data.astype(np.float32)
    if coded.form is Form.FP16:
        return _convert(coded.data, "float32")
    if coded.form is Form.BF16:
        return (coded.data.astype(np.uint32) << 16).view(np.float32)
    assert coded.scales is not None
    # Bytes wrap around, so that as signed ones they are the integers.
    signed = coded.data * np.uint8(2) - np.uint8(1) if coded.form is Form.SIGN else coded.data - coded.alphabet // 2
    values: Floats = signed.view(np.int8).astype(np.float32)
    if coded.form is Form.DITHERED:
        values -= place.dither(len(values)) if coded.dither is None else coded.dither
    _each_bucket(np.multiply, values, coded.scales, coded.bucket, values)
    return values


def _convert(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Updates are mostly below fp16's normal range, where NumPy's conversion is many times slower than torch's."""
    import torch

    return torch.from_numpy(values.copy()).to(getattr(torch, dtype)).numpy()
