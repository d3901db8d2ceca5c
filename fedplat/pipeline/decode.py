"""The server's side of a codec: from uploads, through any further exchanges, to chunks of deltas."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedplat.compression import dense
from fedplat.compression.base import Codec, Cohort, Decoder, Message
from fedplat.compression.loops import Loops
from fedplat.compression.wire import Packet
from fedplat.compression.wire_codec import Dense
from fedplat.core import spool
from fedplat.core.context import Context
from fedplat.core.errors import MessageError
from fedplat.core.messages import Reply, Task, Upload
from fedplat.core.run_format import mean_of
from fedplat.core.updates import Measurable, Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.pipeline.base import Receiver

_CHUNK_BYTES = 16e6


@dataclass
class _Received:
    """All that one client has sent about its update."""

    work: Work
    upload: Upload
    messages: list[Message]
    buffers: memoryview


class Decode(Receiver):
    def __init__(self, codec: Codec, sizes: Sequence[int], context: Context, model: Weights, loops: Loops) -> None:
        super().__init__()
        self._codec, self._sizes, self._context, self._model = codec, sizes, context, model
        self._size, self._loops = len(model.vector), loops
        self._decoder: Decoder | None = None
        self._exchanges = 0
        self._received: dict[int, _Received] = {}
        #: The clients that have not answered the last request.
        self._unanswered: set[int] = set()
        self._union = np.zeros(self._size if codec.k(self._size) else 0, bool)
        self._entries: list[int] = []
        self._uploads: list[Upload] = []

    def _decoder_for(self, tasks: Sequence[Task]) -> Decoder:
        if tasks[0].is_lossless:
            self._codec = Dense()
        context, clients = self._context, [task.client for task in tasks]
        cohort = Cohort(context.seed, context.round + tasks[0].inner, self._sizes, clients, context.state, self._loops)
        decoder = self._codec.decoder(cohort)
        decoder.refused = self.refused
        return decoder

    def prepare(self, tasks: Sequence[Task]) -> None:
        if tasks:
            self._decoder = self._decoder_for(tasks)
            for task, brief in zip(tasks, self._decoder.briefs(), strict=True):
                task.brief = brief
                task.down_bytes += len(brief)

    def requests(self, replies: Sequence[Reply]) -> Mapping[int, bytes]:
        if not replies:
            return {}
        # Under an asynchronous schedule, all of the tasks may have been sent in earlier rounds.
        decoder = self._decoder = self._decoder or self._decoder_for([reply.task for reply in replies])
        messages = {}
        for reply in replies:
            client = reply.task.client
            decoder.sent_in[client] = reply.task.stream
            self._unanswered.discard(client)
            try:
                messages[client] = self._take(reply)
            except MessageError as error:
                self.refused[client] = str(error)
        requests = decoder.requests(self._exchanges, messages)
        self._exchanges += 1
        self._unanswered.update(requests)
        return requests

    def _take(self, reply: Reply) -> Message:
        upload = reply.upload
        assert upload is not None
        if not reply.task.exchange:
            message, buffers = dense.split(upload.payload, self._model)
            self._received[reply.task.client] = _Received(reply.work, upload, [message], buffers)
            return message
        received = self._received[reply.task.client]
        received.messages.append(upload.payload)
        if upload.residual_norm is not None:
            received.upload = replace(received.upload, residual_norm=upload.residual_norm)
        return upload.payload

    def updates(self, chunks: Iterable[Updates]) -> Iterator[Updates]:
        chunk: list[tuple[_Received, Packet]] = []
        for client, received in self._received.items():
            if self._decoder is None or client in self.refused or client in self._unanswered:
                continue
            try:
                packet = self._decoder.packet(client, received.messages)
            except MessageError as error:
                self.refused[client] = str(error)
                continue
            self._note(packet, received.upload)
            chunk.append((received, packet))
            # An aggregator may ask for the chunk as a dense matrix.
            if 4 * self._size * len(chunk) >= _CHUNK_BYTES:
                yield from self._passed_on(chunk)
                chunk = []
        if chunk:
            yield from self._passed_on(chunk)

    def _passed_on(self, chunk: Sequence[tuple[_Received, Packet]]) -> Iterator[Updates]:
        yield self._chunk(chunk)
        for received, _ in chunk:
            for message in received.messages:
                spool.evict(message)

    def _note(self, packet: Packet, upload: Upload) -> None:
        self._entries.append(len(packet.values))
        self._uploads.append(upload)
        if len(self._union):
            self._union[slice(None) if packet.indices is None else packet.indices] = True

    def _chunk(self, chunk: Sequence[tuple[_Received, Packet]]) -> Updates:
        model = self._model
        buffers = [dense.read_buffers(received.buffers, model) for received, _ in chunk]
        return Updates(
            [received.work for received, _ in chunk],
            model.vector.new_tensor([received.upload.loss for received, _ in chunk]),
            {name: torch.stack([own[name] for own in buffers]) for name in model.buffers},
            _Packets([packet for _, packet in chunk], self._size, model.vector.device),
        )

    def observe(self, delta: Tensor) -> None:
        if self._decoder is not None:
            self._decoder.observe(delta.cpu().numpy())

    def measures(self) -> dict[str, Any]:
        k = self._codec.k(self._size)
        return {
            "density": mean_of(entries / self._size for entries in self._entries),
            "union": int(np.count_nonzero(self._union)) / k if k and self._entries else None,
            "residual_norm": mean_of(upload.residual_norm for upload in self._uploads),
            "select_wall_s": mean_of(upload.select_s for upload in self._uploads),
        }


@dataclass
class _Packets(Measurable):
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

    def norms(self, rows: Sequence[int], factors: Tensor | None) -> Tensor:
        scales = None if factors is None else factors.cpu().numpy()

        def norm(packet: Packet) -> float:
            held = slice(None) if packet.indices is None else packet.indices
            return float(np.linalg.norm(packet.values if scales is None else packet.values * scales[held]))

        with np.errstate(over="ignore"):
            return torch.tensor([norm(self.packets[row]) for row in rows], device=self.device)
