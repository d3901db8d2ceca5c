"""The server's side of a round's updates: from replies, perhaps through a second exchange, to chunks of deltas."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedplat.compression import dense
from fedplat.compression.base import Compressor, Receiver
from fedplat.compression.wire import Packet
from fedplat.core.errors import MessageError
from fedplat.core.messages import Reply, Task, Upload
from fedplat.core.transport import Transport
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.server.round_records import mean_of

_CHUNK_BYTES = 16e6


class Uplink:
    """Dense updates, which the transport has checked, or has yet to train."""

    def __init__(self, transport: Transport, weights: Weights, earlier: Mapping[int, Weights]) -> None:
        """`earlier` has the versions that stale tasks started from."""
        self._transport, self._weights, self._earlier = transport, weights, earlier
        #: Why a client's message could not be used.
        self.refused: dict[int, str] = {}

    def brief(self, tasks: Sequence[Task]) -> None:
        """Add to the cohort's tasks whatever the codec tells each client."""

    def requests(self, replies: Sequence[Reply]) -> Mapping[int, bytes]:
        """What to ask of whom in a second exchange."""
        return {}

    def updates(self, replies: Sequence[Reply], seconds: Sequence[Reply]) -> Iterator[Updates]:
        for _, group in itertools.groupby(sorted(replies, key=_round_sent), _round_sent):
            together = list(group)
            yield from self._transport.updates(together, self._earlier.get(together[0].task.version, self._weights))

    def observe(self, delta: Tensor) -> None:
        """Learn from the round's combined update."""

    def measures(self) -> dict[str, Any]:
        """What the round's record says of compression."""
        return {}


class CompressedUplink(Uplink):
    def __init__(self, transport: Transport, weights: Weights, codec: Compressor, receiver: Receiver) -> None:
        super().__init__(transport, weights, {})
        self._receiver, self._size, self._k = receiver, receiver.size, codec.k(receiver.size)
        self.refused = receiver.refused
        self._parts: dict[int, tuple[memoryview, memoryview]] = {}
        self._asked: Mapping[int, bytes] = {}
        self._union = np.zeros(self._size if self._k else 0, bool)
        self._entries: list[int] = []
        self._uploads: list[Upload] = []

    def brief(self, tasks: Sequence[Task]) -> None:
        for task, brief in zip(tasks, self._receiver.briefs(), strict=True):
            task.brief = brief
            task.down_bytes += len(brief)

    def requests(self, replies: Sequence[Reply]) -> Mapping[int, bytes]:
        self._receiver.sent_in = {reply.task.client: reply.task.stream for reply in replies}
        for reply in replies:
            try:
                self._parts[reply.task.client] = dense.split(_upload(reply).payload, self._weights)
            except MessageError as error:
                self.refused[reply.task.client] = str(error)
        self._asked = self._receiver.requests({client: message for client, (message, _) in self._parts.items()})
        return self._asked

    def updates(self, replies: Sequence[Reply], seconds: Sequence[Reply]) -> Iterator[Updates]:
        answers = {reply.task.client: _upload(reply) for reply in seconds}
        chunk: list[tuple[Reply, Packet]] = []
        for reply in replies:
            client, upload = reply.task.client, _upload(reply)
            if client in self.refused or (client in self._asked and client not in answers):
                continue
            answer = answers.get(client)
            try:
                packet = self._receiver.packet(client, self._parts[client][0], answer.payload if answer else None)
            except MessageError as error:
                self.refused[client] = str(error)
                continue
            if answer and answer.residual_norm is not None:
                upload = replace(upload, residual_norm=answer.residual_norm)
            self._note(packet, upload)
            chunk.append((reply, packet))
            # An aggregator may ask for the chunk as a dense matrix.
            if 4 * self._size * len(chunk) >= _CHUNK_BYTES:
                yield self._chunk(chunk)
                chunk = []
        if chunk:
            yield self._chunk(chunk)

    def _note(self, packet: Packet, upload: Upload) -> None:
        self._entries.append(len(packet.values))
        self._uploads.append(upload)
        if self._k:
            self._union[slice(None) if packet.indices is None else packet.indices] = True

    def _chunk(self, chunk: Sequence[tuple[Reply, Packet]]) -> Updates:
        weights = self._weights
        buffers = [dense.read_buffers(self._parts[reply.task.client][1], weights) for reply, _ in chunk]
        return Updates(
            [reply.work for reply, _ in chunk],
            weights.vector.new_tensor([_upload(reply).loss for reply, _ in chunk]),
            {name: torch.stack([own[name] for own in buffers]) for name in weights.buffers},
            _Packets([packet for _, packet in chunk], self._size, weights.vector.device),
        )

    def observe(self, delta: Tensor) -> None:
        self._receiver.observe(delta.cpu().numpy())

    def measures(self) -> dict[str, Any]:
        return {
            "density": mean_of(entries / self._size for entries in self._entries),
            "union": int(np.count_nonzero(self._union)) / self._k if self._k and self._entries else None,
            "residual_norm": mean_of(upload.residual_norm for upload in self._uploads),
            "select_wall_s": mean_of(upload.select_s for upload in self._uploads),
        }


def _round_sent(reply: Reply) -> int:
    return reply.task.round


def _upload(reply: Reply) -> Upload:
    assert reply.upload is not None
    return reply.upload


@dataclass
class _Packets:
    """Decoded deltas, which stay sparse. Decoding refuses what is not finite."""

    packets: Sequence[Packet]
    size: int
    device: torch.device

    def finite(self) -> Tensor:
        return torch.ones(len(self.packets), dtype=torch.bool, device=self.device)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        total = np.zeros(self.size, np.float32)
        for packet, weight in zip(self.packets, weights.tolist(), strict=True):
            packet.add_to(total, weight)
        return torch.from_numpy(total).to(self.device)

    def dense(self) -> Tensor:
        rows = np.zeros((len(self.packets), self.size), np.float32)
        for packet, row in zip(self.packets, rows, strict=True):
            packet.add_to(row)
        return torch.from_numpy(rows).to(self.device)
