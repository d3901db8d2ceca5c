"""Sparsifiers in which each client nominates indices in a partition of its own, and then all send values on the union.

The nominating is from DEFT, MiCRO and ExDyna (Yoon and Oh, 2023 and 2024). Ours, for rounds in place of steps:
partitions go by slot in the cohort, and a nomination carries rough magnitudes, from which the server takes its first
threshold and trims the union to its largest entries.
"""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedplat.compression import selection, wire
from fedplat.compression.base import CodecContext, Cohort, Decoder, Encoded, Message
from fedplat.compression.bits import Ints
from fedplat.compression.quantisers import Floats, Form
from fedplat.compression.sparsifiers import Sparse
from fedplat.compression.wire import Packet
from fedplat.compression.wire_codec import Packing
from fedplat.core.errors import MessageError

#: Stretches of the flat vector, each as (start, stop).
Spans = list[tuple[int, int]]


class Partitioned(Sparse):
    max_union: float | None = Field(1.0, ge=1, description="keep at most this many times k of the nominations")
    asks_again: ClassVar[bool] = True

    @abstractmethod
    def nominate(self, update: Floats, k: int, context: CodecContext) -> Ints:
        """Ascending indices within the partition that the context's brief gives."""

    def expected_bytes(self, size: int) -> int:
        return 16 + self.k(size) // 4

    def compress(self, update: Floats, context: CodecContext) -> Encoded:
        began = time.perf_counter()
        indices = self.nominate(update, self.k(len(update)), context)
        select_s = time.perf_counter() - began
        rough = Packing(Form.BF16, entropy=self.entropy).pack(update, indices, context.place, context.loops)
        return Encoded(rough.message, None, select_s)

    def compress_again(self, update: Floats, context: CodecContext) -> Encoded:
        union = wire.read_indices(context.brief, len(update), context.place, context.loops)
        encoded = self.packing.pack(update[union], None, context.place, context.loops)
        assert encoded.packet is not None
        return replace(encoded, packet=Packet(union, encoded.packet.values))


class PartitionedDecoder(Decoder):
    def __init__(self, codec: Partitioned, cohort: Cohort) -> None:
        super().__init__(codec, cohort)
        self._codec, self.k = codec, codec.k(self.size)
        self._union = np.zeros(0, np.int64)

    def partition_of(self, slot: int) -> int:
        return (self.round + slot) % len(self.cohort)

    @abstractmethod
    def spans(self, partition: int) -> Spans: ...

    def certain(self) -> Ints:
        """Indices that are in the union with no nomination."""
        return np.zeros(0, np.int64)

    def most_nominations(self) -> int:
        return self.size

    def learn(self, nominations: Mapping[int, Packet]) -> None:
        """Learn from each partition's nomination."""

    def requests(self, exchange: int, messages: Mapping[int, Message]) -> dict[int, bytes]:
        if exchange:
            return {}
        nominations = {}
        for slot, client in enumerate(self.cohort):
            if client in messages:
                try:
                    nominations[self.partition_of(slot)] = self._read(client, slot, messages[client])
                except MessageError as error:
                    self.refused[client] = str(error)
        if not nominations:
            return {}
        self.learn(nominations)
        indices = np.concatenate([np.asarray(packet.indices) for packet in nominations.values()])
        certain, most = self.certain(), self._codec.max_union
        if most is not None and len(indices) > (room := int(most * self.k) - len(certain)):
            indices = indices[selection.top_k(np.abs(np.concatenate([p.values for p in nominations.values()])), room)]
        self._union = np.sort(np.concatenate([indices, certain])) if self.k < self.size else np.arange(self.size)
        request = wire.write(self.size, self._union, None, entropy=self._codec.entropy)
        return {client: request for client in messages if client not in self.refused}

    def _read(self, client: int, slot: int, message: Message) -> Packet:
        packet = wire.read(message, self.size, self.place(client), self.loops)
        indices = np.arange(self.size) if packet.indices is None else packet.indices
        inside = np.diff(np.searchsorted(indices, np.reshape(self.spans(self.partition_of(slot)), (-1, 2)))).sum()
        if inside != len(indices):
            raise MessageError("it nominates indices outside its partition")
        if len(indices) > (most := self.most_nominations()):
            raise MessageError(f"it nominates {len(indices):,} indices, where {most:,} are allowed")
        return Packet(indices, packet.values)

    def packet(self, client: int, messages: Sequence[Message]) -> Packet:
        packet = wire.read(messages[-1], len(self._union), self.place(client), self.loops)
        if packet.indices is not None:
            raise MessageError("it does not give a value for each index of the union")
        return Packet(self._union, packet.values)
