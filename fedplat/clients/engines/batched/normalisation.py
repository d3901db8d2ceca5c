"""The native BatchNorm and GroupNorm of normalisation.c, over (clients, batch, channels, ...)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedplat.clients.engines.batched.native import Kernels
from fedplat.clients.engines.batched.structures import (
    Field,
    call,
    channels_last,
    empty_channels_last,
    packed,
    per_client,
)


@dataclass(frozen=True)
class Norm:
    """A normalisation of one tensor whose channels are last in memory."""

    #: For each client, or else for each sample; and for each channel.
    mean: Tensor
    variance: Tensor
    eps: float
    #: How many channels share their statistics.
    group: int = 1
    #: Whether the statistics are running ones, which owe nothing to this batch.
    is_fixed: bool = False
    #: How many of the values that each statistic is of are no padding.
    counts: Tensor | None = None
    relu: bool = False

    def fields(self, x: Tensor, weight_client: int = 0, bias_client: int = 0) -> tuple[Field, ...]:
        units, channels = self.mean.shape
        sizes = units, units // len(x), x.numel() // self.mean.numel(), channels, self.group, self.is_fixed, self.relu
        return *sizes, weight_client, bias_client, float(self.eps), self.counts, x


def measured(kernels: Kernels, x: Tensor, eps: float, groups: int | None, real_samples: Tensor | None = None) -> Norm:
    """With the statistics of each sample's `groups` of channels; with none, those of each client's real samples."""
    clients, batch, channels, *pixels = x.shape
    mean, variance = x.new_empty(2, clients * (batch if groups else 1), channels)
    counts = None if real_samples is None else real_samples * math.prod(pixels)
    norm = Norm(mean, variance, eps, channels // (groups or channels), counts=counts)
    kernels.library.norm_statistics(packed(*norm.fields(x), None, None, mean, variance, *[None] * 5))
    return norm


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor | None, b: Tensor | None, norm: Norm, kernels: Kernels) -> Tensor:
        (weights, weight_client), (biases, bias_client), y = per_client(w), per_client(b), empty_channels_last(*x.shape)
        ctx.norm, ctx.strides, ctx.kernels = norm, (weight_client, bias_client), kernels
        fields = *norm.fields(x, *ctx.strides), weights, biases, norm.mean, norm.variance
        kernels.library.norm_forward(packed(*fields, y, *[None] * 4))
        ctx.save_for_backward(x, weights, biases)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, biases), norm, wanted = ctx.saved_tensors, ctx.norm, ctx.needs_input_grad
        dx = empty_channels_last(*x.shape) if wanted[0] else None
        dw, db = x.new_zeros(len(x), x.shape[2]), x.new_zeros(len(x), x.shape[2])
        fields = *norm.fields(x, *ctx.strides), weights, biases, norm.mean, norm.variance
        call(ctx.kernels.library.norm_backward, *fields, None, channels_last(dy), dx, dw, db)
        return dx, dw if wanted[1] else None, db if wanted[2] else None, None, None


def normalise(kernels: Kernels, norm: Norm, inputs: Tensor, weights: Tensor | None, biases: Tensor | None) -> Tensor:
    outputs: Tensor = _Normalise.apply(inputs, weights, biases, norm, kernels)  # type: ignore[no-untyped-call]
    return outputs
