"""The native BatchNorm and GroupNorm of normalisation.c, and the LayerNorm of layer_norm.c."""

from __future__ import annotations

import math
from collections.abc import Sequence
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
    """A normalisation of one (clients, batch, channels, ...), whose channels are last in memory."""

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
    #: The most that the ReLU gives, as 6 for a ReLU6.
    ceiling: float = math.inf

    def fields(self, x: Tensor, weight_client: int = 0, bias_client: int = 0) -> tuple[Field, ...]:
        units, channels = self.mean.shape
        sizes = (
            units,
            units // x.shape[0],
            x.numel() // self.mean.numel(),
            channels,
            self.group,
            self.is_fixed,
            self.relu,
        )
        return *sizes, weight_client, bias_client, float(self.eps), float(self.ceiling), self.counts, x


def of_groups(kernels: Kernels, x: Tensor, eps: float, groups: int) -> Norm:
    """With the statistics of each sample's groups of channels."""
    shape = x.shape[0] * x.shape[1], x.shape[2]
    return _measured(kernels, x, Norm(x.new_empty(shape), x.new_empty(shape), eps, shape[1] // groups), None, None, 0.0)


def of_batches(
    kernels: Kernels, x: Tensor, eps: float, real: Tensor | None, running: Sequence[Tensor | None], momentum: float
) -> Norm:
    """With the statistics of each client's `real` samples. Its running mean and variance move toward them."""
    shape = x.shape[0], x.shape[2]
    counts = None if real is None else real.sum(1).long() * math.prod(x.shape[3:])
    return _measured(
        kernels, x, Norm(x.new_empty(shape), x.new_empty(shape), eps, counts=counts), *running, float(momentum)
    )


def _measured(kernels: Kernels, x: Tensor, norm: Norm, *running: Field) -> Norm:
    fields = *norm.fields(x), None, None, norm.mean, norm.variance, *[None] * 7
    kernels.library.norm_statistics(packed(*fields), packed(*running))
    return norm


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor | None, b: Tensor | None, added: Tensor | None, norm: Norm, kernels: Kernels
    ) -> Tensor:
        (weights, weight_client), (biases, bias_client), y = per_client(w), per_client(b), empty_channels_last(*x.shape)
        ctx.norm, ctx.strides, ctx.kernels = norm, (weight_client, bias_client), kernels
        fields = *norm.fields(x, *ctx.strides), weights, biases, norm.mean, norm.variance
        added = None if added is None else channels_last(added)
        kernels.library.norm_forward(packed(*fields, added, y, *[None] * 5))
        ctx.save_for_backward(x, weights, biases, y if norm.relu and added is not None else None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, biases, y), norm, wanted = ctx.saved_tensors, ctx.norm, ctx.needs_input_grad
        dx = empty_channels_last(*x.shape) if wanted[0] else None
        dw, db = x.new_zeros(x.shape[0], x.shape[2]), x.new_zeros(x.shape[0], x.shape[2])
        fields = *norm.fields(x, *ctx.strides), weights, biases, norm.mean, norm.variance
        dy = channels_last(dy)
        passed = dy if y is None else empty_channels_last(*x.shape)
        call(ctx.kernels.library.norm_backward, *fields, None, y, dy, passed, dx, dw, db)
        return (
            dx,
            *(own if wants else None for own, wants in zip((dw, db, passed), wanted[1:4], strict=True)),
            None,
            None,
        )


def normalise(
    kernels: Kernels,
    norm: Norm,
    inputs: Tensor,
    weights: Tensor | None,
    biases: Tensor | None,
    added: Tensor | None = None,
) -> Tensor:
    """`added` is a residual link's, which comes before any ReLU."""
    outputs: Tensor = _Normalise.apply(inputs, weights, biases, added, norm, kernels)  # type: ignore[no-untyped-call]
    return outputs


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, b: Tensor, eps: float, kernels: Kernels) -> Tensor:
        (weights, weight_client), (biases, bias_client), x = per_client(w), per_client(b), x.contiguous()
        width, y = w.shape[1:].numel(), torch.empty_like(x)
        ctx.sizes = x.shape[0], x.numel() // x.shape[0] // width, width, weight_client, bias_client, float(eps)
        ctx.kernels, ctx.shape, tensors = kernels, w.shape, (x, weights, biases, x.new_empty(x.numel() // width, 2))
        kernels.library.layer_norm_forward(packed(*ctx.sizes, *tensors, y, *[None] * 4))
        ctx.save_for_backward(*tensors)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dy = dy.contiguous()
        gradients = torch.empty_like(dy), dy.new_zeros(ctx.shape), dy.new_zeros(ctx.shape)
        ctx.kernels.library.layer_norm_backward(packed(*ctx.sizes, *ctx.saved_tensors, None, dy, *gradients))
        return *gradients, None, None


def layer_norm(kernels: Kernels, inputs: Tensor, weights: Tensor, biases: Tensor, eps: float) -> Tensor:
    """Over as many of the last dimensions as one client's weight has."""
    outputs: Tensor = _LayerNorm.apply(inputs, weights, biases, eps, kernels)  # type: ignore[no-untyped-call]
    return outputs
