"""Dropout from a stream for each client, so that a client's masks depend neither on its company nor on any thread.

Each call in each step gives each client a key. An element is kept if a hash of that key and of its own number is
large enough. Elements are numbered with the batch first, so the padding at the end of a batch changes no other's.
Where samples differ in size, any dimension may be padded, so a number follows from the element's indices alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedplat.clients.engines.batched.native import Kernels
from fedplat.clients.engines.batched.structures import are_float32, packed
from fedplat.core import seeding

_LEAST, _SPREAD = -(2**31), 0x9E3779B1
#: Numbers wrap around at 2^32. With this size for each dimension, two are equal only for indices that are far apart.
_PITCH = 2891336453


class Mask(NamedTuple):
    """The fields of `Dropout` in dropout.h."""

    keys: Tensor | None
    threshold: int
    scale: float
    pitch: int = 0


NO_MASK = Mask(None, _LEAST, 1.0)


class Streams:
    """One step's."""

    def __init__(
        self, keys: NDArray[np.uint64], step: int, sample_dims: Sequence[int], keeps_all: bool, is_ragged: bool = False
    ) -> None:
        """`sample_dims` says where the batch is in the input of each of the module's own calls of dropout."""
        self._keys, self._draws, self._sample_dims, self._keeps_all = keys, step << 32, iter(sample_dims), keeps_all
        self._pitch = _PITCH * is_ragged

    def mask(self, share: float) -> Mask:
        """The next one, which drops this share of the elements."""
        if not (share := float(share)):
            return NO_MASK
        self._draws += 1
        keys = torch.from_numpy(seeding.split(self._keys, [self._draws]).view(np.int32))
        threshold = _LEAST if self._keeps_all else min(_LEAST + round(share * 2**32), -_LEAST - 1)
        return Mask(keys, threshold, 1 / (1 - share) if share < 1 else 0.0, self._pitch)

    def next_sample_dim(self) -> int:
        return next(self._sample_dims, 0)


def _factors(mask: Mask, like: Tensor) -> Tensor:
    """The hash of dropout.h, on any device. Products wrap around, and a shift must not bring in the sign."""
    assert mask.keys is not None
    first, second = mask.keys.to(like.device).view(-1, 2, 1).unbind(1)
    hashes = torch.arange(like[0].numel(), dtype=torch.int32, device=like.device) * (_SPREAD - 2**32) + first
    hashes.bitwise_xor_((hashes >> 16).bitwise_and_(0xFFFF)).mul_(0x7FEB352D).add_(second)
    hashes.bitwise_xor_((hashes >> 15).bitwise_and_(0x1FFFF)).mul_(0x846CA68B - 2**32)
    return hashes.ge_(mask.threshold).view(like.shape).to(like.dtype).mul_(mask.scale)


def _dropped(kernels: Kernels, mask: Mask, x: Tensor) -> Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    kernels.library.drop(packed(*mask, x.shape[0], x.numel() // x.shape[0], x, y))
    return y


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: Kernels, mask: Mask) -> Tensor:
        ctx.kernels, ctx.mask = kernels, mask
        return _dropped(kernels, mask, x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return _dropped(ctx.kernels, ctx.mask, dy), None, None


def _by_lines(mask: Mask, shape: Sequence[int]) -> Mask:
    """The same mask, with a key for each line along the last dimension that makes up for the line's first number."""
    assert mask.keys is not None
    firsts: NDArray[Any] = np.zeros(1, np.uint32)
    for size in shape[1:-1]:
        firsts = (firsts[:, None] + np.arange(size, dtype=np.uint32)).ravel() * np.uint32(mask.pitch)
    keys = mask.keys.numpy().view(np.uint32).reshape(-1, 1, 2).repeat(len(firsts), 1)
    keys[:, :, 0] += firsts * np.uint32(_SPREAD)
    return mask._replace(keys=torch.from_numpy(keys.view(np.int32)), pitch=0)


def drop(kernels: Kernels | None, mask: Mask, stack: Tensor) -> Tensor:
    """`stack` is (clients, batch, ...)."""
    if mask.keys is None:
        return stack
    if mask.pitch:
        return drop(kernels, _by_lines(mask, stack.shape), stack.flatten(0, -2)).view(stack.shape)
    if kernels is None or not are_float32(stack):
        return stack * _factors(mask, stack)
    dropped: Tensor = _Dropout.apply(stack, kernels, mask)  # type: ignore[no-untyped-call]
    return dropped
