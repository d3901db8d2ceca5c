"""The number of threads that PyTorch computes with."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_LOCK = threading.Lock()
#: For each block now open, its thread and the number that it found.
_open: list[tuple[int, int]] = []


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """A new thread starts with the number that any thread last set. So while others' runs last, theirs is not taken."""
    with _LOCK:
        thread, before = threading.get_ident(), torch.get_num_threads()
        if _open and thread not in dict(_open):
            before = _open[0][1]
        _open.append((thread, before))
        torch.set_num_threads(count or before)
    try:
        yield
    finally:
        with _LOCK:
            _open.remove((thread, before))
            torch.set_num_threads(before)
