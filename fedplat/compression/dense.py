"""Whole models and dense updates as bytes, straight from torch. Buffers follow any message as they are stored."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedplat.compression import wire
from fedplat.compression.bits import Reader
from fedplat.core import spool
from fedplat.core.errors import MessageError
from fedplat.core.spool import Bytes
from fedplat.core.weights import Weights


def _raw(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _read(reader: Reader, like: Tensor) -> Tensor:
    raw = torch.from_numpy(reader.array(np.uint8, like.nbytes).copy())
    values = raw != 0 if like.dtype == torch.bool else raw.view(like.dtype) if len(raw) else like
    return values.view(like.shape).to(like.device)


def write_buffers(buffers: Mapping[str, Tensor]) -> bytes:
    return b"".join(map(_raw, buffers.values()))


def split(payload: Bytes, like: Weights) -> tuple[memoryview, memoryview]:
    """A payload's message, and the bytes of its buffers."""
    reader = Reader(payload)
    size = sum(buffer.nbytes for buffer in like.buffers.values())
    return reader.take(max(len(payload) - size, 0)), reader.take(size)


def read_buffers(data: memoryview, like: Weights) -> dict[str, Tensor]:
    reader = Reader(data)
    return {name: _read(reader, buffer) for name, buffer in like.buffers.items()}


def length(weights: Weights) -> int:
    return len(wire.dense_header(len(weights.vector))) + sum(
        t.nbytes for t in (weights.vector, *weights.buffers.values())
    )


def encode(weights: Weights, folder: Path | None = None) -> Bytes:
    """With a `folder`, a large message is a file there."""
    parts: list[Bytes] = [wire.dense_header(len(weights.vector)), _raw(weights.vector), write_buffers(weights.buffers)]
    return spool.joined(parts, folder)


def decode(payload: Bytes, like: Weights) -> Weights:
    """Tensors of the shapes and types that `like` has, on its device."""
    vector, buffers = parse(payload, like)
    weights = Weights(_read(Reader(vector), like.vector), buffers)
    spool.evict(payload)
    return weights


def parse(payload: Bytes, like: Weights) -> tuple[memoryview, dict[str, Tensor]]:
    """The bytes of its vector, which are not read, and its buffers."""
    header, reader = wire.dense_header(len(like.vector)), Reader(payload)
    wire.read_start(Reader(payload))
    if len(payload) != (expected := length(like)):
        raise MessageError(f"it holds {len(payload):,} bytes, where the model has {expected:,}")
    if reader.take(len(header)) != header:
        raise MessageError("it is not a dense message about this model")
    return reader.take(like.vector.nbytes), {name: _read(reader, buffer) for name, buffer in like.buffers.items()}
