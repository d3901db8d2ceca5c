"""Memory for simulated clients' updates and residuals.

Each is a fresh vector that outlives its round. From the general allocator, the system would map most of them anew, a
small page at a time, which takes longer than to encode them.
"""

from __future__ import annotations

import mmap
import sys
import time
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from fedplat.compression.quantisers import Floats

_BLOCK_BYTES, _HUGE_PAGE_BYTES, _LINE_BYTES = 2**23, 2**21, 64
#: The general allocator keeps shorter vectors at hand by itself.
_LEAST_BYTES = 2**17


class _Lease:
    """The owner of one vector's memory. It lasts as long as any array or tensor that shares that memory."""

    def __init__(self, memory: Floats, free: list[Floats]) -> None:
        self._memory, self._free = memory, free
        self.__array_interface__ = memory.__array_interface__

    def __del__(self) -> None:
        self._free.append(self._memory)


class VectorPool:
    """Gives vectors of one size, and uses each again once nothing refers to it. Threads may share it."""

    def __init__(self, size: int) -> None:
        self._size, self._free = size, list[Floats]()
        #: How long the last block took to map, by whether it had huge pages.
        self._block_s = {True: 0.0, False: 0.0}

    def empty(self) -> Floats:
        if 4 * self._size < _LEAST_BYTES or sys.platform != "linux":
            return np.empty(self._size, np.float32)
        while True:
            try:
                return np.asarray(_Lease(self._free.pop(), self._free))
            except IndexError:
                self._grow()

    def _grow(self) -> None:
        # Huge pages are usually many times the quicker. They are many times the slower in a virtual machine that
        # hands its free ones back to the host.
        is_huge, began = self._block_s[True] <= self._block_s[False], time.thread_time()
        stride = -(-4 * self._size // _LINE_BYTES) * _LINE_BYTES
        count = max(_BLOCK_BYTES // stride, 1)
        block = _mapped(count * stride, is_huge)
        self._block_s[is_huge] = time.thread_time() - began
        self._free.extend(list(block.view(np.float32).reshape(count, -1)[:, : self._size]))


def _mapped(length: int, is_huge: bool) -> NDArray[np.uint8]:
    """Memory whose pages are all in place."""
    assert sys.platform == "linux"
    try:
        if not is_huge:
            return np.frombuffer(mmap.mmap(-1, length, mmap.MAP_PRIVATE | mmap.MAP_POPULATE), np.uint8)
        # Linux aligns a mapping to huge pages only if it is a whole number of them.
        memory = mmap.mmap(-1, length + -length % _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot map {length:,} bytes for clients' updates") from error
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(memory, np.uint8, length)
    block[:: mmap.PAGESIZE] = 0
    return block
