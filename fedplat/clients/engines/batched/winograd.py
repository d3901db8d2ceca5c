"""The native 3x3 convolution of winograd.c, as a torch operation over (clients, batch, channels, height, width)."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fedplat.clients.engines.batched.convolution import Layer
from fedplat.clients.engines.batched.native import Kernels
from fedplat.clients.engines.batched.structures import call, channels_last, empty_channels_last, per_client

#: With fewer channels, or fewer tiles to share a kernel, the transforms cost more than they save.
_LEAST_CHANNELS, _LEAST_TILES = 16, 100
#: The least share of the tiles' outputs that must lie within the image.
_LEAST_FILLED = 0.75


def suits_winograd(layer: Layer, batch: int) -> bool:
    """Behind a max-pooling, the direct kernel gains more by skipping the errors that are zero."""
    tiles = math.prod(-(-side // 2) for side in layer.convolved)
    return (
        (layer.weight[1:], layer.stride, layer.dilation) == ((layer.image[0], 3, 3), (1, 1), (1, 1))
        and layer.pool is None
        and min(layer.weight[:2]) >= _LEAST_CHANNELS
        and batch * tiles >= _LEAST_TILES
        and math.prod(layer.convolved) >= _LEAST_FILLED * 4 * tiles
    )


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, b: Tensor | None, layer: Layer, kernels: Kernels) -> Tensor:
        x, (weights, w_client), (biases, b_client) = channels_last(x), per_client(w.movedim(2, -1)), per_client(b)
        y, shape = empty_channels_last(*x.shape[:2], *layer.outputs), (*layer.image[1:], *layer.weight[1::-1])
        ctx.sizes = *shape, *layer.padding, layer.relu, *x.shape[:2], w_client, b_client
        ctx.weight, ctx.kernels = layer.weight, kernels
        call(kernels.library.winograd_forward, *ctx.sizes, x, weights, biases, y, *[None] * 4)
        ctx.save_for_backward(x, weights, y if layer.relu else None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, y), wanted = ctx.saved_tensors, ctx.needs_input_grad
        dx = empty_channels_last(*x.shape) if wanted[0] else None
        dw = empty_channels_last(x.shape[0], *ctx.weight) if wanted[1] else None
        db = x.new_empty(x.shape[0], ctx.weight[0]) if wanted[2] else None
        call(ctx.kernels.library.winograd_backward, *ctx.sizes, x, weights, None, y, channels_last(dy), dx, dw, db)
        return dx, dw, db, None, None


def convolve_by_tiles(kernels: Kernels, layer: Layer, inputs: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
    """As `convolve`, for a 3x3 kernel with no stride, dilation or pooling."""
    outputs: Tensor = _Winograd.apply(inputs, weights, biases, layer, kernels)  # type: ignore[no-untyped-call]
    return outputs
