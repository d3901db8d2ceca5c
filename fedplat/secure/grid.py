"""Turns a vector into small integers that can be added up, and tells whether their sum has wrapped around.

A shared random rotation spreads any vector evenly over its entries (Bonawitz et al., 2019). So the size of each
entry of a sum follows from the sum's norm alone, and one step suits all of them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from fedplat.core import seeding

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


@functools.cache
def padded(size: int) -> int:
    """The least even length from `size` up that has only small prime factors, as a quick FFT needs."""
    pairs = max(-(-size // 2), 1)
    odd = (3**a * 5**b * 7**c for a in range(9) for b in range(6) for c in range(3))
    return 2 * int(min(factor << (-(-pairs // factor) - 1).bit_length() for factor in odd))


class Grid:
    """One sum's public random numbers, which all its clients and the server draw alike."""

    def __init__(self, seed: int, stream: int, size: int, clients: int) -> None:
        self.size, self.length, rng = size, padded(size), seeding.generator(seed, "secure", stream)
        self._signs = np.unpackbits(np.frombuffer(rng.bytes(-(-size // 8)), np.uint8), count=size) * np.float32(2) - 1
        self._factors = rng.bit_generator.random_raw(self.length).view(np.int64) | 1
        self._dither = rng.random(self.length + clients, np.float32)

    def rotated(self, vector: Floats, factor: float) -> Floats:
        """Random signs, and then a Fourier transform of pairs of entries as complex numbers. It keeps norms."""
        signed = np.zeros(self.length, np.float32)
        np.multiply(vector, self._signs, out=signed[: self.size])
        signed *= np.float32(factor)
        return _transformed(signed, torch.fft.fft)

    def restored(self, total: Integers, step: float) -> Floats:
        return _transformed(total.astype(np.float32), torch.fft.ifft)[: self.size] * self._signs * np.float32(step)

    def rounded(self, rotated: Floats, place: int) -> Integers:
        """Up or down, with the chances that leave no bias. The client's `place` in the cohort chooses its draws."""
        values = rotated + self._dither[place : place + self.length]
        return np.asarray(np.floor(values, out=values), np.int64)

    def checksum(self, values: Integers) -> Integers:
        """One word. Clients' checksums add up to that of their sum, unless an entry of the sum has wrapped."""
        return np.array([values @ self._factors])


def _transformed(values: Floats, transform: Callable[..., torch.Tensor]) -> Floats:
    pairs = transform(torch.from_numpy(values.view(np.complex64)), norm="ortho")
    result: Floats = pairs.numpy().view(np.float32)
    return result


def norm_of(vector: Floats) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        square = float(vector @ vector)
    return square**0.5 if 1e-20 < square < 1e30 else float(np.linalg.norm(vector.astype(np.float64)))


#: A simulation needs the same one for every client of a sum.
grid_of = functools.lru_cache(maxsize=1)(Grid)
