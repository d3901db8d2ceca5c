"""Random numbers that nobody can repeat without a secret."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

#: The least mean for which the method of the Poisson draws holds.
LEAST_MEAN = 10


class SecretDraws:
    """One ChaCha20 stream. A secret and a nonce serve one use."""

    def __init__(self, secret: bytes, nonce: int = 0) -> None:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

        self._stream = Cipher(algorithms.ChaCha20(secret, bytes(8) + nonce.to_bytes(8, "little")), None).encryptor()

    def uniform(self, count: int) -> NDArray[np.float64]:
        """In (0, 1)."""
        bits = np.frombuffer(self._stream.update(bytes(8 * count)), "<u8") >> np.uint64(12)
        return np.asarray((bits.view(np.int64) + 0.5) * 2.0**-52)

    def normal(self, shape: tuple[int, ...]) -> Tensor:
        import torch

        values: Tensor = torch.special.ndtri(torch.from_numpy(self.uniform(math.prod(shape))))
        return values.view(shape)

    def poisson(self, rows: NDArray[np.int64], chance: float) -> NDArray[np.int64]:
        """Each of the rows by its own coin, so there may be none."""
        return rows[self.uniform(len(rows)) < chance]

    def skellam(self, count: int, variance: float) -> NDArray[np.int64]:
        """Differences of two Poisson draws, each with a mean of half the variance, and of at least `LEAST_MEAN`."""
        return self._counts(count, variance / 2) - self._counts(count, variance / 2)

    def _counts(self, count: int, mean: float) -> NDArray[np.int64]:
        """Poisson draws, by Hörmann's transformed rejection (1993). NumPy's own cannot take this stream."""
        import torch

        b = 0.931 + 2.53 * math.sqrt(mean)
        a, hat, squeeze = -0.059 + 0.02483 * b, 1.1239 + 1.1328 / (b - 3.4), 0.9277 - 3.6224 / (b - 2)
        found, left = [np.zeros(0, np.int64)], count
        while left > 0:
            u, v = self.uniform(2 * min(left + left // 4 + 16, 2**15)).reshape(2, -1)
            edge = 0.5 - abs(u - 0.5)
            drawn = np.floor((2 * a / edge + b) * (u - 0.5) + mean + 0.43)
            taken = (edge >= 0.07) & (v <= squeeze)
            doubtful = np.flatnonzero(~taken & (drawn >= 0) & ((edge >= 0.013) | (v <= edge)))
            k, log_factorial = drawn[doubtful], torch.from_numpy(drawn[doubtful] + 1).lgamma().numpy()
            bar = np.log(v[doubtful] * hat / (a / edge[doubtful] ** 2 + b))
            taken[doubtful] = bar <= k * math.log(mean) - mean - log_factorial
            found.append(drawn[taken].astype(np.int64))
            left -= len(found[-1])
        return np.concatenate(found)[:count]

    def seed(self) -> int:
        return int.from_bytes(self._stream.update(bytes(16)), "little")
