"""Pins this process to one core or two, and measures what they can do. It needs Linux."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

CORES = sorted(os.sched_getaffinity(0))[-2:]
_PRODUCTS = 21


def pin(cores: int, turn: int) -> None:
    """A lone core is another in each turn, since they need not be equally fast."""
    torch.set_num_threads(cores)
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), CORES if cores == 2 else [CORES[turn % len(CORES)]])


def _median_s(product: Callable[[], object]) -> float:
    times = []
    for _ in range(_PRODUCTS):
        began = time.perf_counter()
        product()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def matrix_rate(device: torch.device) -> float:
    """FLOPs a second in large products, by the quicker of BLAS and oneDNN. On some CPUs one has twice the other's."""
    side = 1024 if device.type == "cpu" else 8192
    matrix = torch.rand(side, side, device=device)
    seconds = _median_s(lambda: (matrix @ matrix)[0, 0].item())
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        opaque = matrix.to_mkldnn()
        seconds = min(seconds, _median_s(lambda: torch.nn.functional.linear(opaque, opaque)))
    return 2 * side**3 / seconds
