"""Passes arguments to the C kernels. Each takes one structure, whose fields are all 8 bytes long."""

from __future__ import annotations

import struct
from collections.abc import Callable

import torch
from torch import Tensor

#: A double, an int64_t, or a pointer to a tensor's first value or to nothing.
Field = float | int | Tensor | None


def packed(*fields: Field) -> bytes:
    """The caller keeps the tensors alive. A double must be given as a float, even if it is whole."""
    kinds = "".join(["d" if isinstance(field, float) else "q" for field in fields])
    return struct.pack(kinds, *[field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields])


def call(kernel: Callable[[bytes], int], *fields: Field) -> None:
    """For a kernel that returns 0 if it found no memory."""
    if not kernel(packed(*fields)):
        raise MemoryError


def per_client(stack: Tensor | None) -> tuple[Tensor | None, int]:
    """Each client's values with no gaps, and the stride between clients. It is 0 if they share them."""
    if stack is None:
        return None, 0
    own = stack[:1].contiguous() if stack.stride(0) == 0 else stack.contiguous()
    return own, own.numel() // len(own) * (len(own) > 1)


def are_float32(*tensors: Tensor | None) -> bool:
    """Whether the kernels can take them."""
    return all(tensor is None or (tensor.dtype == torch.float32 and tensor.numel()) for tensor in tensors)


def channels_last(stack: Tensor) -> Tensor:
    """The same (clients, batch, channels, ...), with each pixel's channels together in memory."""
    return stack.movedim(2, -1).contiguous().movedim(-1, 2)


def empty_channels_last(*shape: int) -> Tensor:
    return torch.empty_permuted(shape, (0, 1, *range(3, len(shape)), 2), dtype=torch.float32)
