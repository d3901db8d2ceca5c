"""The bytes of a dense message: the flat vector as little-endian float32, then each buffer as it is stored."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from fedplat.core.errors import MessageError
from fedplat.core.weights import Weights


def _raw(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def encode(weights: Weights) -> bytes:
    return b"".join(map(_raw, (weights.vector, *weights.buffers.values())))


def decode(payload: bytes, like: Weights) -> Weights:
    """Tensors of the shapes and types that `like` has, on its device."""
    tensors = (like.vector, *like.buffers.values())
    if len(payload) != (expected := sum(tensor.nbytes for tensor in tensors)):
        raise MessageError(f"it holds {len(payload):,} bytes, where the model has {expected:,}")
    read, start = [], 0
    for tensor in tensors:
        raw = torch.from_numpy(np.frombuffer(payload, np.uint8, tensor.nbytes, start).copy())
        values = raw != 0 if tensor.dtype == torch.bool else raw.view(tensor.dtype) if len(raw) else tensor
        read.append(values.view(tensor.shape).to(tensor.device))
        start += tensor.nbytes
    return Weights(read[0], dict(zip(like.buffers, read[1:], strict=True)))
