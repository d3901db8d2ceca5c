"""Nested dithered quantisation (Abdi and Fekri, 2019), with checksums and resends of our own.

A nested client sends its dithered integers modulo a ratio R. The server takes the integer with that remainder which is
nearest to the mean of the updates that it has decoded so far. That is silently wrong once a client is more than
(R - 1) / 2 steps from the mean, so each bucket has a checksum, and one that fails is sent again in full.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from fedplat.compression import wire
from fedplat.compression.base import CodecContext, Cohort, Decoder, Encoded, Message
from fedplat.compression.bits import Ints
from fedplat.compression.quantised import Dithered
from fedplat.compression.quantisers import Coded, Floats, Form, Place, by_bucket, quantise, restore, spread
from fedplat.compression.wire import Packet
from fedplat.core.errors import MessageError
from fedplat.core.settings import bad_key


def checksums(integers: NDArray[Any], bucket: int, place: Place) -> NDArray[np.uint32]:
    """Each bucket's integers times random odd numbers, summed modulo 2^32."""
    weights = place.draws("checksum", np.uint32, len(integers)) | np.uint32(1)
    return by_bucket(np.add, integers.astype(np.int32).view(np.uint32) * weights, bucket)


def _within(buckets: Ints, bucket: int, size: int) -> NDArray[np.bool_]:
    chosen = np.zeros(-(-size // bucket), bool)
    chosen[buckets] = True
    return spread(chosen, bucket, size)


class NestedDithered(Dithered):
    """As dithered, but some clients send only remainders, which the server resolves with the others' mean."""

    kind: str = "nested-dithered"
    ratio: int = Field(3, ge=3, le=255, description="a nested client sends its integers modulo this odd number")
    plain_share: float = Field(0.5, gt=0, le=1, description="share of a cohort that is not nested")
    asks_again: ClassVar[bool] = True

    @field_validator("ratio")
    @classmethod
    def _odd(cls, ratio: int) -> int:
        if ratio % 2 == 0:
            raise bad_key("", f"found {ratio}, but it should be odd.")
        return ratio

    def _plain(self, update: Floats, place: Place) -> Coded:
        return quantise(update, Form.DITHERED, self.levels, self.bucket, place)

    def compress(self, update: Floats, context: CodecContext) -> Encoded:
        if not wire.read_brief(context.brief, 1)[0][0]:
            return super().compress(update, context)
        plain = self._plain(update, context.place)
        integers, checks = plain.integers(), checksums(plain.integers(), self.bucket, context.place)
        remainders = ((integers + self.ratio // 2) % self.ratio).astype(np.uint8)
        nested = replace(plain, form=Form.NESTED, data=remainders, alphabet=self.ratio, checks=checks)
        return Encoded(
            wire.write(len(update), None, nested, entropy=self.entropy), Packet(None, restore(plain, context.place))
        )

    def compress_again(self, update: Floats, context: CodecContext) -> Encoded:
        plain, buckets = self._plain(update, context.place), -(-len(update) // self.bucket)
        failed = wire.read_indices(context.brief, buckets, context.place)
        assert plain.scales is not None
        part = replace(plain, data=plain.data[_within(failed, self.bucket, len(update))], scales=plain.scales[failed])
        return Encoded(wire.write(len(part.data), None, part, entropy=self.entropy), None)

    def decoder(self, cohort: Cohort) -> Decoder:
        return _NestedDecoder(self, cohort)


class _NestedDecoder(Decoder):
    def __init__(self, codec: NestedDithered, cohort: Cohort) -> None:
        super().__init__(codec, cohort)
        self._codec, self._nested = codec, set(self.cohort[math.ceil(codec.plain_share * len(self.cohort)) :])
        #: Each nested client's integers as far as they are known, and the buckets where they are not.
        self._resolved: dict[int, tuple[Coded, Ints]] = {}

    def briefs(self) -> list[bytes]:
        return [wire.write_brief([client in self._nested]) for client in self.cohort]

    def requests(self, exchange: int, messages: Mapping[int, Message]) -> dict[int, bytes]:
        if exchange:
            return {}
        bucket, requests = self._codec.bucket, {}
        total, counts = np.zeros(self.size, np.float32), np.zeros(self.size, np.float32)
        for client, message in messages.items():
            place = self.place(client)
            try:
                if client not in self._nested:
                    wire.read(message, self.size, place).add_to(total)
                    counts += 1
                    continue
                coded, failed = self._resolved[client] = self._resolve(message, total / counts.clip(1), place)
                known = ~_within(failed, bucket, self.size)
                total += wire.checked_values(coded, place) * known
                counts += known
            except MessageError as error:
                self.refused[client] = str(error)
                continue
            if len(failed):
                requests[client] = wire.write(-(-self.size // bucket), failed, None, entropy=True)
        return requests

    def _resolve(self, message: Message, mean: Floats, place: Place) -> tuple[Coded, Ints]:
        codec = self._codec
        indices, nested = wire.parse(message, self.size, place)
        if indices is not None or (nested.form, nested.alphabet, nested.bucket) != (
            Form.NESTED,
            codec.ratio,
            codec.bucket,
        ):
            raise MessageError("it is not nested as it was asked to be")
        remainders, steps = nested.integers(), nested.spread()
        with np.errstate(all="ignore"):
            expected = np.where(steps > 0, mean / steps, 0).clip(-codec.levels, codec.levels) + place.dither(self.size)
        integers = remainders + codec.ratio * np.rint((expected - remainders) / codec.ratio)
        # The sender's integers lie within the levels. One that does not is wrong, and fails the checksum either way.
        integers = integers.clip(-codec.levels, codec.levels)
        plain = Coded(
            Form.DITHERED, (integers + codec.levels).astype(np.uint8), 2 * codec.levels + 1, codec.bucket, nested.scales
        )
        return plain, np.flatnonzero(checksums(integers, codec.bucket, place) != nested.checks)

    def packet(self, client: int, messages: Sequence[Message]) -> Packet:
        if client not in self._nested:
            return super().packet(client, messages)
        (coded, failed), place = self._resolved.pop(client), self.place(client)
        if len(messages) > 1:
            missing = _within(failed, coded.bucket, self.size)
            indices, resent = wire.parse(messages[1], int(missing.sum()), place)
            if indices is not None or (resent.form, resent.alphabet) != (Form.DITHERED, coded.alphabet):
                raise MessageError("its resend is not of the buckets that were asked for")
            coded.data[missing] = resent.data
        return Packet(None, wire.checked_values(coded, place))
