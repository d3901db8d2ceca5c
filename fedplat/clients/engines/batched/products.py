"""A matrix product for each client, and the gathering of a step's samples: by products.c where that is quicker."""

from __future__ import annotations

import ctypes
import struct

import torch
from torch import Tensor

from fedplat.clients.engines.batched.native import Kernels
from fedplat.data.federated import Samples

_PRODUCT = struct.Struct("12q3P")
#: Once a product's thinnest side is longer, a BLAS library's packing pays for itself.
_THIN = 48


def product(kernels: Kernels | None, a: Tensor, b: Tensor, into: Tensor | None = None) -> Tensor:
    """a @ b over their first dimension, added to `into` if that is given. Autograd does not follow it."""
    (clients, rows, depth), columns = a.shape, b.shape[2]
    if kernels is not None and min(rows, depth, columns) <= _THIN and a.dtype == b.dtype == torch.float32:
        (a_client, a_row, a_step), (b_client, b_down, b_across) = a.stride(), b.stride()
        can_mix = b_across == 1 and columns >= kernels.lanes
        can_dot = a_step == b_down == 1 and depth >= kernels.lanes
        if (can_mix or can_dot) and (into is None or into.stride(2) == 1):
            out = a.new_empty(clients, rows, columns) if into is None else into
            strides = a_client, a_row, a_step, b_client, b_down if can_mix else b_across, *out.stride()[:2]
            sizes = clients, rows, depth, columns, into is not None
            addresses = a.data_ptr(), b.data_ptr(), out.data_ptr()
            (kernels.library.mix if can_mix else kernels.library.dots)(_PRODUCT.pack(*sizes, *strides, *addresses))
            return out
    return torch.bmm(a, b) if into is None else into.baddbmm_(a, b)


def take(kernels: Kernels | None, pool: Samples, rows: Tensor) -> tuple[Tensor, Tensor]:
    """What `pool.take` gives, in one pass over the bytes."""
    stored = pool.inputs
    if kernels is None or pool.full_scale is None or stored.dtype != torch.uint8 or not stored.is_contiguous():
        return pool.take(rows)
    # This also refuses a row that is out of range, before the kernel reads it.
    labels, rows = pool.labels.index_select(0, rows), rows.contiguous()
    inputs = torch.empty(len(rows), *stored.shape[1:], dtype=torch.float32)
    address, count = ctypes.c_void_p, ctypes.c_int64
    kernels.library.take_bytes(
        *(address(stored.data_ptr()), count(stored.shape[1:].numel()), address(rows.data_ptr()), count(len(rows))),
        *(ctypes.c_float(pool.full_scale), address(inputs.data_ptr())),
    )
    return inputs, labels
