"""A matrix product for each client, and the gathering of a step's samples: by products.c where that is quicker."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

import torch
from torch import Tensor

from fedplat.clients.engines.batched.native import Kernels
from fedplat.clients.engines.batched.structures import packed
from fedplat.data.federated import Samples

#: The `Product` of products.h, whose last five pointers only C sets; and the `Products` of products.c.
PRODUCT = struct.Struct("13q40x")
_PRODUCTS = struct.Struct(PRODUCT.format + "5q")
#: Once a product's thinnest side is longer, a BLAS library gains by its threads and by bfloat16.
_THIN = 48
#: From so many inputs on, a frozen layer's product costs far more than a look at its errors.
_WIDE_LAYER = 128


def is_exact() -> bool:
    """Whether PyTorch's own products are in float32, as the native ones always are."""
    products: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return bool(products.fp32_precision != "bf16")


def product(
    kernels: Kernels | None, a: Tensor, b: Tensor, into: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """a @ b over their first dimension, plus each client's `bias`, added to `into`. Autograd does not follow it."""
    (clients, rows, depth), columns, (b_client, b_down, b_across) = a.shape, b.shape[2], b.stride()
    if (
        kernels is not None
        and a.dtype == b.dtype == torch.float32
        and 1 in (b_down, b_across)
        and (into is None or into.stride(2) == 1)
        and (bias is None or bias.stride(1) == 1)
        and (min(rows, depth, columns) <= _THIN or (torch.get_num_threads() == 1 and is_exact()))
    ):
        out = a.new_empty(clients, rows, columns) if into is None else into
        (a_client, *a_strides), (out_client, out_row, _) = a.stride(), out.stride()
        biases, bias_client = (0, 0) if bias is None else (bias.data_ptr(), bias.stride(0))
        operands = a.data_ptr(), *a_strides, b.data_ptr(), b_down, b_across, out.data_ptr(), out_row, biases
        strides = clients, a_client, b_client, out_client, bias_client
        kernels.library.multiply_each(_PRODUCTS.pack(rows, depth, columns, into is not None, *operands, *strides))
        return out
    # Under mixed precision a product may come in bfloat16.
    out = torch.bmm(a, b).float() if into is None else into.baddbmm_(a, b)
    return out if bias is None else out.add_(bias[:, None])


def add_rows(kernels: Kernels | None, rows: Tensor, totals: Tensor) -> None:
    """Add the sum of each client's rows to its total."""
    if kernels is not None and rows.dtype == torch.float32 and rows.is_contiguous():
        kernels.library.add_rows_of_each(packed(*rows.shape, rows, totals))
    else:
        totals += rows.sum(1)


def shared_product(kernels: Kernels | None, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """All clients' rows at once, times the one matrix `b`, plus the one `bias`."""
    rows = a.reshape(1, -1, a.shape[-1])
    return product(kernels, rows, b[None], bias=None if bias is None else bias[None]).view(*a.shape[:-1], -1)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, kernels: Kernels) -> Tensor:
        ctx.weight, ctx.kernels = weight, kernels
        return product(kernels, rows, weight.mT[None], bias=None if bias is None else bias[None])

    @staticmethod
    def backward(ctx: Any, errors: Tensor) -> tuple[Tensor, None, None, None]:
        weight, rows = ctx.weight[None], errors.shape[1]
        if weight.shape[2] >= _WIDE_LAYER:
            # Padding gets no error, nor does a last layer's token that the head does not read.
            used = errors[0].abs().sum(1).nonzero()[:, 0]
            if len(used) < 0.9 * rows:
                passed = product(ctx.kernels, errors.index_select(1, used), weight)
                return passed.new_zeros(1, rows, weight.shape[2]).index_copy_(1, used, passed), None, None, None
        return product(ctx.kernels, errors, weight), None, None, None


def frozen_linear(kernels: Kernels, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer that all clients share, and that does not train."""
    rows = inputs.reshape(1, -1, inputs.shape[-1])
    outputs: Tensor = _FrozenLinear.apply(rows, weight, bias, kernels)  # type: ignore[no-untyped-call]
    return outputs.view(*inputs.shape[:-1], -1)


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
        *(count(len(rows)), ctypes.c_float(pool.full_scale), address(inputs.data_ptr())),
    )
    return inputs, labels
