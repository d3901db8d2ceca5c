"""The model's way to the clients. A downlink either rounds the whole model, or compresses its steps.

With steps, a client that has an earlier version needs only those that it missed. The global model takes each step
as clients decode it, so every copy is the same, bit for bit. With feedback, the server keeps what a step left out and
adds it to the next.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedplat.compression import bits, dense, rounded, wire
from fedplat.compression.base import Codec, CodecContext
from fedplat.compression.quantisers import Place
from fedplat.compression.rounded import Rounded, Shapes
from fedplat.compression.wire import Indexing
from fedplat.compression.wire_codec import Dense
from fedplat.core.errors import MessageError
from fedplat.core.spool import Bytes
from fedplat.core.weights import Weights
from fedplat.pipeline.error_feedback import ErrorFeedback


def _place(seed: int, version: int) -> Place:
    return Place(seed, version, 0, "down")


def _checksum(vector: Tensor) -> bytes:
    return zlib.crc32(vector.cpu().numpy().data).to_bytes(4, "little")


def _stepped(codec: Codec, vector: Tensor, messages: Iterable[tuple[int, bytes | memoryview]], seed: int) -> Tensor:
    """`vector` after the steps that lead to some versions."""
    values = vector.cpu().numpy().copy()
    for version, message in messages:
        codec.read(message, CodecContext(_place(seed, version), [len(values)])).add_to(values)
    return torch.from_numpy(values).to(vector.device)


def without_clients(state: dict[str, Any]) -> dict[str, Any]:
    """A downlink's state without who holds which version. Each client is then sent the whole model once more."""
    return {key: value for key, value in state.items() if key != "held"}


class Downlink:
    """The server's side, for one round. `state` has the latest steps, and the version that each client holds."""

    def __init__(self, codec: Codec, weights: Weights, seed: int, state: dict[str, Any]) -> None:
        self._codec, self._weights, self._seed, self._state = codec, weights, seed, state
        self._message_bytes = Dense().expected_bytes(len(weights.vector))
        self.full_bytes = dense.length(weights)
        self._catch_ups: dict[int, bytes | None] = {}
        self._ending: bytes | None = None

    def catch_up(self, client: int) -> bytes | None:
        """What takes a client from its version to the present one. None if the whole model is to be sent."""
        if (held := self._state.get("held", {}).get(client)) is None:
            return None
        if held not in self._catch_ups:
            steps, missed = self._state.get("steps", []), self._weights.version - held
            self._ending = self._ending or _checksum(self._weights.vector) + dense.write_buffers(self._weights.buffers)
            parts = [
                wire.start(Indexing.CATCH_UP),
                bits.varint(held, missed),
                *steps[len(steps) - missed :],
                self._ending,
            ]
            message = b"".join(parts)
            self._catch_ups[held] = message if len(message) < self.full_bytes else None
        return self._catch_ups[held]

    def size(self, client: int) -> int:
        catch_up = self.catch_up(client)
        return self.full_bytes if catch_up is None else len(catch_up)

    def note_received(self, versions: Mapping[int, int]) -> None:
        """A reply shows that a client has its task's version. One that did not reply is sent its steps again."""
        if self._codec.sends_steps:
            held, oldest = self._state.setdefault("held", {}), self._weights.version - len(self._state.get("steps", ()))
            held.update({client: version for client, version in versions.items() if version >= oldest})

    def precisions(self) -> list[int]:
        """The `down_bits` that a plan may have, in ascending order. There are none unless the model is rounded."""
        return self._codec.precisions(self._state.get("step")) if isinstance(self._codec, Rounded) else []

    def publish(self, vector: Tensor, before: Tensor) -> Tensor:
        """The version of the model that follows `before`, as near to `vector` as the codec takes it."""
        state, version = self._state, self._weights.version + 1
        if isinstance(self._codec, Rounded) and (length := float(before.norm())):
            step = float((vector - before).norm()) / length
            state["step"] = (state.get("step", step) + step) / 2
        if not self._codec.sends_steps:
            return vector
        feedback = ErrorFeedback(self._codec, [len(vector)])
        draft = feedback.compress((vector - before).cpu().numpy(), state.get("kept", {}), _place(self._seed, version))
        if draft.pending is None:
            return torch.full_like(vector, np.nan)
        state["kept"], steps = feedback.commit(draft.pending, used=True), state.setdefault("steps", [])
        steps.append(bits.sized(draft.message))
        # Steps that add up to more than the model would never be sent.
        if (total := sum(map(len, steps))) > self._message_bytes:
            while total > self._message_bytes:
                total -= len(steps.pop(0))
            state["held"] = {c: held for c, held in state.get("held", {}).items() if held >= version - len(steps)}
        return _stepped(self._codec, before, [(version, draft.message)], self._seed)


class Stale(MessageError):
    """The client's copy of the model is not one that the steps start from, so it needs the whole model."""


def receive(
    codec: Codec, payload: Bytes, version: int, copy: Weights | None, like: Weights, shapes: Shapes, seed: int
) -> Weights:
    """A client's side: the model of `version`, from a whole one or from its `copy` and the steps since."""
    message, buffers = dense.split(payload, like)
    reader = bits.Reader(message)
    if (kind := wire.read_start(reader)[0]) is Indexing.ROUNDED:
        vector = torch.from_numpy(rounded.read_model(reader, shapes, seed)).to(like.vector.device)
        return Weights(vector, dense.read_buffers(buffers, like), version)
    if kind is not Indexing.CATCH_UP:
        whole = dense.decode(payload, like)
        return Weights(whole.vector, whole.buffers, version)
    since, count = reader.varint(), reader.varint()
    if copy is None or not since <= copy.version <= since + count == version:
        raise Stale("it has no copy of the model that the steps start from")
    steps = [(since + 1 + number, reader.sized()) for number in range(count)]
    vector = _stepped(codec, copy.vector, steps[copy.version - since :], seed)
    if reader.take(4) != _checksum(vector):
        raise Stale("its copy of the model is not the server's")
    reader.end()
    return Weights(vector, dense.read_buffers(buffers, like), version)
