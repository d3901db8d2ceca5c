"""Rows that are gathered a block at a time: in memory while they are few, and then in a file that is mapped."""

from __future__ import annotations

import tempfile
from typing import IO, Any

import numpy as np
import psutil
from numpy.typing import NDArray

from fedplat.core.errors import InputError
from fedplat.core.files import cache_folder

Array = NDArray[Any]
_SHARE_OF_MEMORY = 0.15


class Store:
    def __init__(self, memory_mb: float | None = None) -> None:
        self._most_bytes = _SHARE_OF_MEMORY * psutil.virtual_memory().total if memory_mb is None else memory_mb * 1e6
        self._blocks: list[Array] = []
        self._file: IO[bytes] | None = None
        self._bytes = self._rows = 0

    def add(self, block: Array) -> None:
        """Every block has the first one's type, and its shape but for the first dimension."""
        self._like = block[:0].copy()
        self._blocks.append(block)
        self._bytes, self._rows = self._bytes + block.nbytes, self._rows + len(block)
        if self._bytes > self._most_bytes:
            self._spill()

    def _spill(self) -> None:
        try:
            if self._file is None:
                # Not the system's temporary folder, which may itself be memory. The file has no name, so it
                # goes when the process does.
                cache_folder().mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
            for block in self._blocks:
                self._file.write(np.ascontiguousarray(block).data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"data: it is too large for memory, and cannot be kept in {cache_folder()}: {error.strerror}. "
                "Set FEDPLAT_CACHE to a folder with room."
            ) from error
        self._blocks = []

    def finish(self) -> Array:
        blocks, self._blocks = self._blocks, []
        if self._file is None:
            return np.concatenate(blocks)
        with self._file:
            return np.memmap(self._file, self._like.dtype, "r+", shape=(self._rows, *self._like.shape[1:]))
