"""Random numbers that nobody can repeat without a secret."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor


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

    def seed(self) -> int:
        return int.from_bytes(self._stream.update(bytes(16)), "little")
