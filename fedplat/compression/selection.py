"""Ways to choose entries. Each gives ascending indices, and never chooses a zero."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedplat.compression.bits import Ints
from fedplat.compression.quantisers import Floats, Place

_SAMPLE = 4096


def count_for(density: float, size: int) -> int:
    """k = floor(density x size), but at least one entry if there is any."""
    return min(max(math.floor(density * size + 1e-9), 1), size)


def top_k(magnitudes: NDArray[Any], k: int) -> Ints:
    """The k largest. Of equal ones, the lowest indices win."""
    if k <= 0:
        return np.zeros(0, np.int64)
    candidates = _likely(magnitudes, k)
    values = magnitudes if candidates is None else magnitudes[candidates]
    threshold = np.partition(values, -k)[-k] if k < len(values) else 0
    chosen = np.flatnonzero(values >= threshold if threshold else values)
    if len(chosen) > k:
        ties = np.flatnonzero(values[chosen] == threshold)
        chosen = np.delete(chosen, ties[k - len(chosen) :])
    return chosen if candidates is None else candidates[chosen]


def _likely(magnitudes: NDArray[Any], k: int) -> Ints | None:
    """A few more than the k largest, found with a threshold from a sample. None if that would not pay, or missed."""
    stride = len(magnitudes) // _SAMPLE | 1
    if stride < 8 or 8 * k > len(magnitudes):
        return None
    rank = math.ceil(k / stride + 4 * math.sqrt(k / stride) + 4)
    guess = np.partition(magnitudes[::stride], -rank)[-rank]
    candidates = np.flatnonzero(magnitudes >= guess if guess else magnitudes > 0)
    return candidates if len(candidates) >= k or not guess else None


def random_k(size: int, k: int, place: Place) -> Ints:
    """Any k entries, which the other side can draw too."""
    return top_k(place.draws("indices", np.uint32, size) | np.uint32(1), k)


def at_least(magnitudes: Floats, threshold: float, most: int) -> Ints:
    """Those that reach `threshold`, but only the `most` largest."""
    chosen = np.flatnonzero(magnitudes >= max(np.float32(threshold), np.finfo(np.float32).smallest_subnormal))
    return chosen if len(chosen) <= most else chosen[top_k(magnitudes[chosen], most)]


def correction(sent: int, k: int) -> float:
    """Our factor on a threshold that let `sent` entries through where k were wanted."""
    return min(max(math.pow(sent / k, 0.2), 0.5), 2.0)
