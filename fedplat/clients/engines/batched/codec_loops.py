"""The codecs' inner loops by codec_loops.c, which holds no lock on Python meanwhile."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedplat.clients.engines.batched import native
from fedplat.compression import bits
from fedplat.compression.bits import Ints, Reader
from fedplat.compression.loops import PORTABLE, Loops
from fedplat.compression.quantisers import Floats

#: The kernels hold places as 32-bit integers.
_MOST_VALUES = 2**31 - 1
#: A sum of squares that is at most this is finite as float32, however it is rounded.
_SAFE_SQUARES = 1e36
#: The letters of a signature: an array's address, an integer and a float.
_TYPES = {"a": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_float}


def quickest() -> Loops:
    try:
        return NativeLoops(native.kernels())
    except native.Unavailable:
        return PORTABLE


def _suits(array: NDArray[Any], dtype: type[np.generic] = np.float32) -> bool:
    flags = array.flags
    return array.dtype == dtype and array.ndim == 1 and flags.c_contiguous and 0 < len(array) <= _MOST_VALUES


class NativeLoops(Loops):
    """What a kernel cannot take goes to NumPy. So does a faulty message, whose fault NumPy's loop names."""

    def __init__(self, kernels: native.Kernels) -> None:
        def function(name: str, signature: str, result: Any = ctypes.c_int64) -> Callable[..., int]:
            return ctypes.CFUNCTYPE(result, *(_TYPES[letter] for letter in signature))((name, kernels.library))

        self._add, self._peak = function("codec_add", "aaif", None), function("codec_peak", "ai")
        self._largest = function("codec_largest", "aiiaaa")
        self._write_gaps, self._read_gaps = function("codec_write_gaps", "aia"), function("codec_read_gaps", "aiiiia")

    def add(self, update: Floats, residual: Floats, factor: float) -> None:
        if _suits(update) and _suits(residual) and len(update) == len(residual):
            self._add(update.ctypes.data, residual.ctypes.data, len(update), factor)
        else:
            super().add(update, residual, factor)

    def is_tame(self, values: Floats) -> bool:
        if _suits(values):
            limit = np.float32(math.sqrt(_SAFE_SQUARES / len(values))).view(np.int32)
            if self._peak(values.ctypes.data, len(values)) <= limit:
                return True
        return super().is_tame(values)

    def largest(self, values: Floats, k: int) -> Ints:
        if not (_suits(values) and 0 < k <= len(values)):
            return super().largest(values, k)
        size, room, chosen = len(values), np.empty(2 * len(values), np.int32), np.empty(k, np.int64)
        places = room.ctypes.data
        return chosen[: self._largest(values.ctypes.data, size, k, places, places + 4 * size, chosen.ctypes.data)]

    def write_gaps(self, indices: Ints) -> bytes:
        if not (_suits(indices, np.int64) and indices[-1] <= _MOST_VALUES):
            return super().write_gaps(indices)
        out = np.empty(9 * len(indices) + 16, np.uint8)
        length = self._write_gaps(indices.ctypes.data, len(indices), out.ctypes.data)
        written = out[:length].tobytes()
        return written[:1] + bits.sized(written[1:])

    def read_gaps(self, reader: Reader, count: int, size: int) -> Ints:
        before, code, data = copy.copy(reader), reader.byte(), reader.sized()
        indices, is_short = np.empty(count, np.int64), len(data) <= bits.most_gap_bytes(count, size)
        if is_short and self._read_gaps(b"".join([data, bytes(8)]), len(data), code, count, size, indices.ctypes.data):
            return indices
        return super().read_gaps(before, count, size)
