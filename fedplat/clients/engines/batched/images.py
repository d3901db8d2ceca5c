"""Rules for layers that work on channels. For PyTorch's kernels, clients become groups of channels in one wide image.

The wide image is usually kept channels-last, where small grouped convolutions are several times faster on a CPU.
Between layers it is only viewed as (clients, batch, channels, ...), so it is copied once on the way in.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedplat.clients.engines.batched import fusion
from fedplat.clients.engines.batched.client_tensor import ChunkStep, Function, NotBatchable, PerClient
from fedplat.clients.engines.batched.normalisation import Norm, normalise, of_batches, of_groups
from fedplat.clients.engines.batched.structures import are_float32, channels_last


def _widen(step: ChunkStep, stack: Tensor) -> Tensor:
    """(clients, batch, channels, ...) to (batch, clients x channels, ...)."""
    if not step.channels_last:
        return stack.transpose(0, 1).contiguous().flatten(1, 2)
    return stack.movedim((0, 2), (-2, -1)).contiguous().flatten(-2).movedim(-1, 1)


def _narrow(wide: Tensor, clients: int) -> PerClient:
    return PerClient(wide.unflatten(1, (clients, -1)).transpose(0, 1))


def _as_one_batch(func: Function, stack: Tensor, *args: Any, **kwargs: Any) -> PerClient:
    """For a function that treats each sample on its own, and all clients alike."""
    return PerClient(func(stack.flatten(0, 1), *args, **kwargs).unflatten(0, stack.shape[:2]))


def _joined(step: ChunkStep, value: Tensor | None) -> Tensor | None:
    """Every client's weights for its channels, end to end."""
    return None if value is None else step.stacked(value).flatten(0, 1)


def convolution(
    step: ChunkStep,
    func: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not isinstance(input, PerClient) or input.ndim != weight.ndim:
        return NotImplemented
    if step.kernels and func.__name__ == f"conv{weight.ndim - 2}d":
        lazy = fusion.convolution(step, input.stack, weight, bias, stride, padding, dilation, groups)
        if lazy is not None:
            return lazy
    if step.is_frozen(weight, bias):
        return _as_one_batch(func, input.stack, weight, bias, stride, padding, dilation, groups)
    kernels, biases = _joined(step, weight), _joined(step, bias)
    wide = func(_widen(step, input.stack), kernels, biases, stride, padding, dilation, groups * step.active)
    return _narrow(wide, step.active)


def pool(step: ChunkStep, func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, PerClient) or input.ndim != 4:
        return NotImplemented
    if input.stack.movedim(2, -1).is_contiguous():
        return _as_one_batch(func, input.stack, *args, **kwargs)
    return _narrow(func(_widen(step, input.stack), *args, **kwargs), step.active)


def max_pool(step: ChunkStep, func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    fused = fusion.max_pool(input, *args, **kwargs) if func.__name__ == f"max_pool{input.ndim - 2}d" else NotImplemented
    return pool(step, func, input, *args, **kwargs) if fused is NotImplemented else fused


def _suits_kernel(step: ChunkStep, input: Tensor, *per_channel: Tensor | None) -> bool:
    """Whether it has pixels, and channels enough to fill most of a vector."""
    return (
        step.kernels is not None
        and input.shape[2:].numel() > 1
        and 2 * input.shape[1] > step.kernels.lanes
        and are_float32(input, *per_channel)
        and all(own is None or own.shape == input.shape[1:2] for own in per_channel)
    )


def _normalised(step: ChunkStep, norm: Norm, values: Tensor, weight: Tensor | None, bias: Tensor | None) -> PerClient:
    assert step.kernels is not None
    weights, biases = (None if own is None else step.stacked(own) for own in (weight, bias))
    return fusion.Deferred(partial(normalise, step.kernels), norm, (values, weights, biases))


def group_norm(
    step: ChunkStep,
    func: Function,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    if step.kernels and _suits_kernel(step, input, weight, bias) and input.shape[1] % num_groups == 0:
        values = channels_last(step.stacked(input))
        return _normalised(step, of_groups(step.kernels, values, eps, num_groups), values, weight, bias)
    wide = _widen(step, step.stacked(input))
    return _narrow(func(wide, num_groups * step.active, _joined(step, weight), _joined(step, bias), eps), step.active)


def batch_norm(
    step: ChunkStep,
    func: Function,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    values = step.stacked(input)
    running = [step.stack_of(statistic) for statistic in (running_mean, running_var)]
    if training and running_mean is not None and running[0] is None:
        raise NotBatchable("its running statistics are not registered as buffers")
    mean, variance = running
    if (
        training
        and mean is not None
        and variance is not None
        and not (mean.is_contiguous() and variance.is_contiguous())
    ):
        # A layer that runs at part of its width passes slices of them, which have gaps between the clients.
        copies = [PerClient(own.contiguous()) for own in (mean, variance)]
        outputs = batch_norm(step, func, input, copies[0], copies[1], weight, bias, training, momentum, eps)
        for own, moved in zip((mean, variance), copies, strict=True):
            own.data.copy_(moved.stack)
        return outputs
    is_by_sample = step.real is None or step.real.shape[1] == len(input)
    if (
        step.kernels
        and is_by_sample
        and (running_mean is None) == (running_var is None)
        and _suits_kernel(step, input, weight, bias, running_mean, running_var)
    ):
        values = channels_last(values)
        if training:
            norm = of_batches(step.kernels, values, eps, step.real, running, momentum)
            return _normalised(step, norm, values, weight, bias)
        if running_mean is not None and running_var is not None:
            mean, variance = (
                step.stacked(own).clone(memory_format=torch.contiguous_format) for own in (running_mean, running_var)
            )
            return _normalised(step, Norm(mean, variance, eps, is_fixed=True), values, weight, bias)
    if not training or (step.real is None and input.numel() > input.shape[1]):
        shared = (_joined(step, value) for value in (running_mean, running_var, weight, bias))
        return _narrow(func(_widen(step, values), *shared, training, momentum, eps), step.active)

    normal = _normalise_real_rows(values, step.real, running[0], running[1], momentum, eps)
    per_channel = (step.active, 1, -1, *[1] * (input.ndim - 2))
    if weight is not None:
        normal = normal * step.stacked(weight).reshape(per_channel)
    return PerClient(normal if bias is None else normal + step.stacked(bias).reshape(per_channel))


def _normalise_real_rows(
    values: Tensor, real: Tensor | None, kept_mean: Tensor | None, kept_var: Tensor | None, momentum: float, eps: float
) -> Tensor:
    """Batch statistics that leave out the padding. A lone value is treated as in the sequential engine."""
    clients, rows = values.shape[:2]
    if real is None:
        real = values.new_ones(clients, 1)
    if rows % real.shape[1]:
        raise NotBatchable("the first dimension of its input is not the batch")
    # A layer applied to (batch x steps, ...) has several rows for each sample.
    real = real.repeat_interleave(rows // real.shape[1], 1).view(clients, rows, *[1] * (values.ndim - 2))
    over = (1, *range(3, values.ndim))
    count = real.sum(1, keepdim=True) * values[0, 0, 0].numel()
    mean = (values * real).sum(over, keepdim=True) / count
    variance = ((values - mean).square() * real).sum(over, keepdim=True) / count
    if kept_mean is not None and kept_var is not None:
        kept_mean, kept_var, lone = kept_mean.view_as(mean), kept_var.view_as(mean), count == 1
        mean, variance = torch.where(lone, kept_mean, mean), torch.where(lone, kept_var, variance)
        with torch.no_grad():
            kept_mean.lerp_(mean, momentum)
            kept_var.lerp_(torch.where(lone, variance, variance * count / (count - 1)), momentum)
    return (values - mean) * (variance + eps).rsqrt()
