"""Codecs that send every entry, in fewer bits."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from fedplat.compression.quantisers import Form
from fedplat.compression.wire_codec import Packing, WireCodec

Levels = Annotated[int, Field(ge=1, le=127, description="integers run from -levels to levels")]
Bucket = Annotated[int, Field(ge=1, le=10**9, description="consecutive values that share a scale")]
Entropy = Annotated[bool, Field(description="entropy-code indices and integers, where that is shorter")]
Feedback = Annotated[bool, Field(description="keep what was not sent, and add it to the next update")]


class Fp16(WireCodec):
    """Every value as a half-precision float. One beyond 65,504 is sent as that."""

    kind: str = "fp16"
    feedback: Feedback = False

    @property
    def packing(self) -> Packing:
        return Packing(Form.FP16)


class Bf16(WireCodec):
    """Every value as bfloat16, which has float32's range and 8 bits of precision."""

    kind: str = "bf16"
    feedback: Feedback = False

    @property
    def packing(self) -> Packing:
        return Packing(Form.BF16)


class Sign(WireCodec):
    """One bit for each value, and each bucket's mean magnitude."""

    kind: str = "sign"
    bucket: Bucket = 512
    entropy: Entropy = True

    @property
    def packing(self) -> Packing:
        return Packing(Form.SIGN, 1, self.bucket, self.entropy)


class Qsgd(WireCodec):
    """QSGD: each value is rounded at random to a multiple of its bucket's norm / levels, without bias."""

    kind: str = "qsgd"
    feedback: Feedback = False
    levels: Levels = 4
    bucket: Bucket = 512
    entropy: Entropy = True

    @property
    def packing(self) -> Packing:
        return Packing(Form.QSGD, self.levels, self.bucket, self.entropy)


class Dithered(WireCodec):
    """Sends q = round(x / D + u), with D = max|x| / levels and a shared random u. D (q - u) has an unbiased error."""

    kind: str = "dithered"
    feedback: Feedback = False
    levels: Levels = 3
    bucket: Bucket = 512
    entropy: Entropy = True

    @property
    def packing(self) -> Packing:
        return Packing(Form.DITHERED, self.levels, self.bucket, self.entropy)
