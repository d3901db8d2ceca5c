"""Forms one client's delta of a linear layer from its factors, straight into the array that is to hold it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedplat.clients.engines.batched.native import Kernels
from fedplat.clients.engines.batched.products import PRODUCT
from fedplat.core.updates import Writer


def product_writer(kernels: Kernels, errors: Tensor, inputs: Tensor, rows: Sequence[int]) -> Writer:
    """Both have each client's `rows`, client after client. A delta is its errors' x its inputs."""
    starts = list(itertools.accumulate(rows, initial=0))
    errors, inputs, outputs, width = errors.contiguous(), inputs.contiguous(), errors.shape[1], inputs.shape[1]

    def write(row: int, out: NDArray[np.float32]) -> None:
        assert (out.size, out.dtype.char, out.flags.c_contiguous) == (outputs * width, "f", True)
        a = errors.data_ptr() + 4 * starts[row] * outputs, 1, outputs
        b = inputs.data_ptr() + 4 * starts[row] * width, width, 1
        sizes = outputs, rows[row], width
        kernels.library.multiply(PRODUCT.pack(*sizes, False, *a, *b, out.ctypes.data, width, 0))

    return write
