"""Whole models and dense updates as bytes, straight from torch. Buffers follow any message as they are stored."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedplat.compression import wire
from fedplat.compression.bits import Reader
from fedplat.core.errors import MessageError
from fedplat.core.weights import Weights


def _raw(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _read(reader: Reader, like: Tensor) -> Tensor:
    raw = torch.from_numpy(reader.array(np.uint8, like.nbytes).copy())
    values = raw != 0 if like.dtype == torch.bool else raw.view(like.dtype) if len(raw) else like
    return values.view(like.shape).to(like.device)


def write_buffers(buffers: Mapping[str, Tensor]) -> bytes:
    return b"".join(map(_raw, buffers.values()))


def split(payload: bytes, like: Weights) -> tuple[memoryview, memoryview]:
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


def encode(weights: Weights) -> bytes:
    return b"".join([wire.dense_header(len(weights.vector)), _raw(weights.vector), write_buffers(weights.buffers)])


def decode(payload: bytes, like: Weights) -> Weights:
    """Tensors of the shapes and types that `like` has, on its device."""
    header, reader = wire.dense_header(len(like.vector)), Reader(payload)
    wire.read_start(Reader(payload))
    if len(payload) != (expected := length(like)):
        raise MessageError(f"it holds {len(payload):,} bytes, where the model has {expected:,}")
    if reader.take(len(header)) != header:
        raise MessageError("it is not a dense message about this model")
    return Weights(_read(reader, like.vector), {name: _read(reader, buffer) for name, buffer in like.buffers.items()})
