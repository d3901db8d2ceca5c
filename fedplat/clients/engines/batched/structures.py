"""Passes arguments to the C kernels. Each takes one structure, whose fields are all 8 bytes long."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable

import torch
from torch import Tensor

#: A double, an int64_t, or a pointer to a tensor's first value or to nothing.
Field = float | int | Tensor | None


@functools.cache
def _layout(kinds: tuple[type, ...]) -> tuple[struct.Struct, frozenset[int]]:
    """With the places of the tensors."""
    addresses = frozenset(place for place, kind in enumerate(kinds) if issubclass(kind, Tensor))
    return struct.Struct("".join("d" if issubclass(kind, float) else "q" for kind in kinds)), addresses


def packed(*fields: Field) -> bytes:
    """The caller keeps the tensors alive. A double must be given as a float, even if it is whole."""
    layout, addresses = _layout(tuple(map(type, fields)))
    values = [field or 0 if place not in addresses else field.data_ptr() for place, field in enumerate(fields)]  # type: ignore[union-attr]
    return layout.pack(*values)


def call(kernel: Callable[[bytes], int], *fields: Field) -> None:
    """For a kernel that returns 0 if it found no memory."""
    if not kernel(packed(*fields)):
        raise MemoryError


def per_client(stack: Tensor | None) -> tuple[Tensor | None, int]:
    """Each client's values with no gaps, and the stride between clients. It is 0 if they share them."""
    if stack is None:
        return None, 0
    if stack.stride(0) == 0:
        return stack[0].contiguous(), 0
    return stack.contiguous(), stack.numel() // stack.shape[0]


def are_float32(*tensors: Tensor | None) -> bool:
    """Whether the kernels can take them."""
    return all(tensor is None or (tensor.dtype == torch.float32 and tensor.numel()) for tensor in tensors)


@functools.lru_cache(1024)
def _strides_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    pixels = (shape[2] * math.prod(shape[dim + 1 :]) for dim in range(3, len(shape)))
    return math.prod(shape[1:]), math.prod(shape[2:]), 1, *pixels


def channels_last(stack: Tensor) -> Tensor:
    """The same (clients, batch, channels, ...), with each pixel's channels together in memory."""
    if stack.stride() == _strides_last(stack.shape):
        return stack
    return stack.movedim(2, -1).contiguous().movedim(-1, 2)


def empty_channels_last(*shape: int) -> Tensor:
    return torch.empty_strided(shape, _strides_last(shape), dtype=torch.float32)
