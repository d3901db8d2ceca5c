"""Sparsifiers in which each client nominates indices in a partition of its own, and then all send values on the union.

The nominating is from DEFT, MiCRO and ExDyna (Yoon and Oh, 2023 and 2024). Ours, for rounds in place of steps:
partitions go by slot in the cohort, and a nomination carries rough magnitudes, from which the server takes its first
threshold and trims the union to its largest entries.
"""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from fedplat.compression import selection, wire
from fedplat.compression.base import Encoded, Job, Receiver, Stages
from fedplat.compression.bits import Ints
from fedplat.compression.quantisers import Floats, Form
from fedplat.compression.sparsifiers import Sparse
from fedplat.compression.wire import Packet
from fedplat.core.errors import MessageError

#: Stretches of the flat vector, each as (start, stop).
Spans = list[tuple[int, int]]


class Partitioned(Sparse):
    max_union: float | None = Field(1.0, ge=1, description="keep at most this many times k of the nominations")
    asks_again: ClassVar[bool] = True

    @abstractmethod
    def nominate(self, update: Floats, k: int, job: Job) -> Ints:
        """Ascending indices within the partition that the job's brief gives."""

    def expected_bytes(self, size: int) -> int:
        return 16 + self.k(size) // 4

    def encode(self, update: Floats, job: Job) -> Encoded:
        began = time.perf_counter()
        indices = self.nominate(update, self.k(len(update)), job)
        select_s = time.perf_counter() - began
        return Encoded(Stages(Form.BF16, entropy=self.entropy).pack(update, indices, job.place).message, None, select_s)

    def encode_again(self, update: Floats, job: Job) -> Encoded:
        union = wire.read_indices(job.brief, len(update), job.place)
        encoded = self.stages.pack(update[union], None, job.place)
        assert encoded.packet is not None
        return replace(encoded, packet=Packet(union, encoded.packet.values))


class PartitionedReceiver(Receiver):
    def __init__(self, codec: Partitioned, *arguments: Any) -> None:
        super().__init__(*arguments)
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

    def requests(self, messages: Mapping[int, memoryview]) -> dict[int, bytes]:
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

    def _read(self, client: int, slot: int, message: memoryview) -> Packet:
        packet = wire.read(message, self.size, self.place(client))
        indices = np.arange(self.size) if packet.indices is None else packet.indices
        inside = np.diff(np.searchsorted(indices, np.reshape(self.spans(self.partition_of(slot)), (-1, 2)))).sum()
        if inside != len(indices):
            raise MessageError("it nominates indices outside its partition")
        if len(indices) > (most := self.most_nominations()):
            raise MessageError(f"it nominates {len(indices):,} indices, where {most:,} are allowed")
        return Packet(indices, packet.values)

    def packet(self, client: int, first: memoryview, second: bytes | None) -> Packet:
        packet = wire.read(second or b"", len(self._union), self.place(client))
        if packet.indices is not None:
            raise MessageError("it does not give a value for each index of the union")
        return Packet(self._union, packet.values)
