"""Codecs that send some entries, which each client chooses on its own."""

from __future__ import annotations

import math
import time
from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from fedplat.compression import selection
from fedplat.compression.base import CodecContext, Encoded
from fedplat.compression.bits import Ints
from fedplat.compression.quantised import Bucket, Entropy, Feedback, Levels
from fedplat.compression.quantisers import Floats, Form
from fedplat.compression.wire_codec import Packing, WireCodec

_HEADER_BYTES = 10


class Sparse(WireCodec):
    """The settings of every sparsifier."""

    density: float = Field(0.01, gt=0, le=1, description="share of the entries to send; at least one is")
    values: Literal["float32", "fp16", "bf16", "sign", "qsgd", "dithered"] = Field(
        "float32", description="the form of the chosen values"
    )
    levels: Levels = 3
    bucket: Bucket = 512
    entropy: Entropy = True

    @property
    def packing(self) -> Packing:
        return Packing(Form[self.values.upper()], self.levels, self.bucket, self.entropy)

    def k(self, size: int) -> int:
        return selection.count_for(self.density, size)


class Sparsifier(Sparse):
    is_adjustable: ClassVar[bool] = True
    is_seeded: ClassVar[bool] = False

    @abstractmethod
    def select(self, update: Floats, k: int, context: CodecContext) -> Ints: ...

    def thin(self, update: Floats, indices: Ints, count: int, context: CodecContext) -> Ints:
        """`count` of the chosen entries, for a byte budget."""
        return indices[context.loops.largest(update[indices], count)]

    def pack(self, update: Floats, indices: Ints, context: CodecContext) -> Encoded:
        return self.packing.pack(update, indices, context.place, context.loops, seeded=self.is_seeded)

    def expected_bytes(self, size: int) -> int:
        k = self.k(size)
        index_bits = 0 if self.is_seeded else math.log2(size / k) + 1.5 if self.entropy else math.log2(size)
        return _HEADER_BYTES + round(k * (index_bits + self.packing.value_bits) / 8)

    def compress(self, update: Floats, context: CodecContext) -> Encoded:
        began = time.perf_counter()
        indices = self.select(update, self.k(len(update)), context)
        select_s = time.perf_counter() - began
        return replace(self.fit(update, indices, context), select_s=select_s)

    def fit(self, update: Floats, indices: Ints, context: CodecContext) -> Encoded:
        """The chosen entries, or as many of them as the byte budget takes."""
        encoded = self.pack(update, indices, context)
        # The length is known only once it is coded. Fewer entries cost more each, so this may take a second pass.
        while context.budget_bytes is not None and len(encoded.message) > context.budget_bytes and len(indices) > 1:
            share = (context.budget_bytes - _HEADER_BYTES) / max(len(encoded.message) - _HEADER_BYTES, 1)
            indices = self.thin(update, indices, max(int(0.98 * min(share, 1) * len(indices)), 1), context)
            encoded = self.pack(update, indices, context)
        return encoded


class TopK(Sparsifier):
    """The entries of the largest magnitude."""

    kind: str = "topk"
    min_entries: int = Field(
        1, ge=1, description="entries that are sent whatever the density, if the model has as many"
    )

    def k(self, size: int) -> int:
        return max(super().k(size), min(self.min_entries, size))

    def select(self, update: Floats, k: int, context: CodecContext) -> Ints:
        return context.loops.largest(update, k)


class RandK(Sparsifier):
    """Entries drawn from a shared seed, so no index is sent. Without feedback they are scaled to have no bias."""

    kind: str = "randk"
    density: float = Field(0.1, gt=0, le=1, description="share of the entries to send; at least one is")
    feedback: Feedback = False
    is_seeded: ClassVar[bool] = True

    def select(self, update: Floats, k: int, context: CodecContext) -> Ints:
        return selection.random_k(len(update), k, context.place)

    def thin(self, update: Floats, indices: Ints, count: int, context: CodecContext) -> Ints:
        return self.select(update, count, context)

    def pack(self, update: Floats, indices: Ints, context: CodecContext) -> Encoded:
        scaled = update if self.feedback else update * np.float32(len(update) / max(len(indices), 1))
        return super().pack(scaled, indices, context)


class Sage(Sparsifier):
    """After SAGE: the entries above a threshold that each client carries from task to task, with no sorting."""

    kind: str = "sage"
    rule: Literal["ours", "published"] = Field(
        "ours", description="adjust the threshold until within 10% of the density, or once a task as published"
    )

    has_memory: ClassVar[bool] = True

    def select(self, update: Floats, k: int, context: CodecContext) -> Ints:
        magnitudes = np.abs(update)
        mean = float(magnitudes[:: len(update) // 400 | 1].mean()) if len(update) else 0.0
        threshold, last_mean = context.memory["sage"].tolist() if "sage" in context.memory else (0.0, 0.0)
        threshold *= mean / last_mean if mean and last_mean else 1.0
        chosen = None
        if k == len(update):
            return np.flatnonzero(update)
        if threshold > 0 and self.rule == "published":
            share = np.count_nonzero(magnitudes >= threshold) / len(update)
            gamma = 0.95 if share < 0.1 * self.density else 1.05 if share > 10 * self.density else 1.0
            threshold *= 2 / (1 + math.exp(self.density - share)) * gamma
            chosen = selection.at_least(magnitudes, threshold, len(update))
        elif threshold > 0:
            chosen = _near(magnitudes, threshold, k)
        if chosen is None:
            chosen = context.loops.largest(update, k)
        if self.rule == "ours" or not threshold:
            threshold = float(magnitudes[chosen].min()) if len(chosen) else 0.0
        context.memory["sage"] = np.array([threshold, mean])
        return chosen


def _near(magnitudes: Floats, threshold: float, k: int) -> Ints | None:
    """About k of the largest, by counting and adjusting. None if no threshold gives that, as with many ties."""
    candidates, low, high = None, 0.0, math.inf
    for _ in range(20):
        passing = selection.at_least(magnitudes, threshold, len(magnitudes))
        chosen = passing if candidates is None else candidates[passing]
        if abs(len(chosen) - k) <= 0.1 * k:
            return chosen
        if len(chosen) > k:
            # The threshold can only rise from here, so the rest need not be counted again.
            candidates, magnitudes, low = chosen, magnitudes[passing], threshold
        else:
            high = threshold
        threshold *= selection.correction(len(chosen), k)
        if not low < threshold < high:
            threshold = math.sqrt(low * high)
    return None


class Changes(WireCodec):
    """Every entry that changed, exactly. It pays after a codec whose clients all send the same few entries."""

    kind: str = "changes"
    feedback: Feedback = False

    @property
    def packing(self) -> Packing:
        return Packing(Form.FLOAT32)

    def compress(self, update: Floats, context: CodecContext) -> Encoded:
        return self.packing.pack(update, np.flatnonzero(update), context.place, context.loops)
