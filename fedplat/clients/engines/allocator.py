"""Stops glibc from returning a step's memory to the system, only to fault it in again for the next step."""

from __future__ import annotations

import ctypes
import os
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
#: glibc takes no larger block than 32 MiB from its heap.
_LARGEST_BLOCK = 31 * 2**20
_MOST_KEPT = 300 * 10**6


def keep_freed_memory(chunk_mb: float) -> None:
    """Other allocators are not affected, nor is a glibc whose limits the user has set."""
    # It keeps up to twice the largest block that it has seen freed. So freeing one, never touched, is often enough.
    torch.empty(_LARGEST_BLOCK, dtype=torch.uint8)
    if chunk_mb * 1e6 > 2 * _LARGEST_BLOCK and platform.libc_ver()[0] == "glibc" and not _has_users_limits():
        library = ctypes.CDLL(None)
        # Setting either limit fixes both.
        if library.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK):
            # A chunk's size is an estimate, which may be low.
            library.mallopt(_M_TRIM_THRESHOLD, int(min(2e6 * chunk_mb, _MOST_KEPT)))


def _has_users_limits() -> bool:
    is_tuned = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")
    return is_tuned or any(f"MALLOC_{name}_THRESHOLD_" in os.environ for name in ("TRIM", "MMAP"))
