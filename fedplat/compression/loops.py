"""The loops in which codecs spend their time."""

from __future__ import annotations

import numpy as np

from fedplat.compression import bits, norms, selection
from fedplat.compression.bits import Ints, Reader
from fedplat.compression.quantisers import Floats


class Loops:
    """These take NumPy's kernels. The simulator may have a subclass with quicker ones, which give the same bits."""

    def add(self, update: Floats, residual: Floats, factor: float) -> None:
        """Add `factor` x `residual` to `update`. The product is rounded to float32 before it is added."""
        with np.errstate(all="ignore"):
            update += residual if factor == 1 else residual * np.float32(factor)

    def is_tame(self, values: Floats) -> bool:
        return norms.is_tame(values)

    def largest(self, values: Floats, k: int) -> Ints:
        """As `selection.top_k`, by the magnitudes of finite values."""
        return selection.top_k(np.abs(values), k)

    def write_gaps(self, indices: Ints) -> bytes:
        return bits.write_gaps(indices)

    def read_gaps(self, reader: Reader, count: int, size: int) -> Ints:
        return bits.read_gaps(reader, count, size)


PORTABLE = Loops()
