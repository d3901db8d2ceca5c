"""Keeps large messages in files with no name, which end with the last process that holds them.

Such a message is a `memoryview` like any other. The pages that are read stay in memory until `evict`.
"""

from __future__ import annotations

import mmap
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO

Bytes = bytes | memoryview
#: Up to this many bytes stay in memory.
SMALL_BYTES = 2**18


class _Mapped(mmap.mmap):
    file: IO[bytes]


def new_file(folder: Path) -> IO[bytes]:
    return tempfile.TemporaryFile(dir=folder)


def mapped(file: IO[bytes]) -> memoryview:
    """All of `file`, which is closed once nothing refers to the result."""
    file.flush()
    content = _Mapped(file.fileno(), 0, access=mmap.ACCESS_READ)
    content.file = file
    weakref.finalize(content, file.close)
    return memoryview(content)


def joined(parts: Sequence[Bytes], folder: Path | None) -> Bytes:
    """In a file in `folder`, unless they are small or there is no folder."""
    if folder is None or sum(map(len, parts)) <= SMALL_BYTES:
        return b"".join(parts)
    return stored(parts, folder)


def stored(parts: Sequence[Bytes], folder: Path) -> memoryview:
    file = new_file(folder)
    file.writelines(parts)
    return mapped(file)


def file_of(data: Bytes) -> IO[bytes] | None:
    """The file that `data` is the whole of."""
    is_whole = isinstance(data, memoryview) and isinstance(data.obj, _Mapped) and len(data) == len(data.obj)
    return data.obj.file if is_whole else None  # type: ignore[union-attr]


def evict(data: Bytes) -> None:
    """If `data` lies in a file, give back the memory that reading it took."""
    if isinstance(data, memoryview) and isinstance(data.obj, _Mapped) and hasattr(mmap, "MADV_DONTNEED"):
        data.obj.madvise(mmap.MADV_DONTNEED)
