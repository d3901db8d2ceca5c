"""The native convolution of wide_convolution.c, as a torch operation over (clients, batch, channels, ...)."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedplat.clients.engines.batched.convolution import Layer, grid
from fedplat.clients.engines.batched.native import Kernels
from fedplat.clients.engines.batched.structures import Field, call, channels_last, empty_channels_last, per_client
from fedplat.clients.engines.batched.winograd import convolve_by_tiles, suits_winograd

#: Samples are done together until they have so many outputs for each filter, so that large kernels are read seldom.
_GROUP_POSITIONS = 256
#: A pooling window's winner is kept in a byte.
LARGEST_WINDOW = 127


@functools.lru_cache(256)
def _shape(layer: Layer) -> tuple[Field, ...]:
    """The fields of the structure that follow from the layer alone."""
    channels, ones, kernel = layer.image[0], (1,) * len(layer.stride), layer.weight[2:]
    is_depthwise, padded = layer.weight[1] != channels, channels * math.prod(layer.padded)
    positions = math.prod(layer.convolved)
    group = max(_GROUP_POSITIONS // positions, 1)
    window, hop = layer.pool or (ones, ones)
    members = grid(layer.convolved, layer.outputs[1:], hop)[:, None] + grid(layer.convolved, window, ones)
    lines = grid(layer.padded, (*layer.image[1:-1], 1), ones) + np.ravel_multi_index(layer.padding, layer.padded)
    taps = channels * grid(layer.padded, kernel, layer.dilation)[:, None] + np.arange(layer.weight[1])
    places = np.arange(group)[:, None] * padded + channels * grid(layer.padded, layer.convolved, layer.stride)
    tables = [torch.from_numpy(table.astype(np.int32)) for table in (channels * lines, taps, places, members)]
    run = channels * (kernel[-1] if layer.dilation[-1] == 1 else 1)
    image = math.prod(layer.image[1:]), layer.image[-1], channels, padded
    sizes = layer.weight[0], positions, taps.size, run, *members.shape, group, layer.relu, is_depthwise
    return *image, *sizes, *tables[:3], tables[3] if layer.pool else None


class _WideConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, b: Tensor | None, layer: Layer, kernels: Kernels) -> Tensor:
        x, (weights, w_client), (biases, b_client) = channels_last(x), per_client(w.movedim(2, -1)), per_client(b)
        y, filters = empty_channels_last(*x.shape[:2], *layer.outputs), layer.weight[0]
        pooled = y.numel() // filters * bool(layer.pool)
        winners = torch.empty(pooled, filters + -filters % kernels.lanes, dtype=torch.int8)
        ctx.sizes, ctx.layer, ctx.kernels = (*_shape(layer), *x.shape[:2], w_client, b_client), layer, kernels
        call(kernels.library.wide_forward, *ctx.sizes, x, weights, biases, y, winners, *[None] * 4)
        ctx.save_for_backward(x, weights, y if layer.relu and not layer.pool else None, winners)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, y, winners), wanted, weight = ctx.saved_tensors, ctx.needs_input_grad, ctx.layer.weight
        dx = empty_channels_last(*x.shape) if wanted[0] else None
        dw = empty_channels_last(x.shape[0], *weight) if wanted[1] else None
        db = x.new_empty(x.shape[0], weight[0]) if wanted[2] else None
        call(ctx.kernels.library.wide_backward, *ctx.sizes, x, weights, None, y, winners, channels_last(dy), dx, dw, db)
        return dx, dw, db, None, None


def convolve_wide(kernels: Kernels, layer: Layer, inputs: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
    """As `convolve`. A kernel may also have one channel, if there is a filter for each of the image's."""
    if suits_winograd(layer, inputs.shape[1]):
        return convolve_by_tiles(kernels, layer, inputs, weights, biases)
    outputs: Tensor = _WideConvolution.apply(inputs, weights, biases, layer, kernels)  # type: ignore[no-untyped-call]
    return outputs
