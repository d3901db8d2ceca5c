"""How each well-known torch function is done for many clients at once.

A rule takes the chunk's step, the function and its arguments. It returns NotImplemented to leave the call to vmap.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedplat.clients.engines.batched import attention, fusion, images, shapes
from fedplat.clients.engines.batched.client_tensor import (
    DROPOUTS,
    PYTHON_VALUES,
    RELUS,
    ChunkStep,
    Function,
    NotBatchable,
    PerClient,
)
from fedplat.clients.engines.batched.dropout import drop
from fedplat.clients.engines.batched.normalisation import layer_norm
from fedplat.clients.engines.batched.recurrent import recurrent
from fedplat.clients.engines.batched.structures import are_float32


def _linear(step: ChunkStep, func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    is_own = isinstance(input, PerClient) or id(weight) in step.parameters
    if not (is_own and weight.ndim == 2 and input.shape[-1:] == weight.shape[1:] and input.is_floating_point()):
        return NotImplemented
    if bias is not None and bias.shape != weight.shape[:1]:
        return NotImplemented
    return PerClient(step.linear(step.stacked(input), weight, bias))


def _embedding(
    step: ChunkStep, func: Function, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Any:
    if step.is_frozen(weight):
        return _elementwise(step, lambda tokens: func(tokens, weight, padding_idx, **options), input)
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        raise NotBatchable("it uses max_norm or scale_grad_by_freq")
    tokens, words = step.stacked(input), len(weight)
    # The tables lie end to end, where a token out of range would read a neighbour's.
    # Such a token is sent past all of them instead, where torch refuses it, and a GPU need not be waited for.
    tokens = torch.where((tokens < 0) | (tokens >= words), step.active * words, tokens)
    offsets = torch.arange(step.active, device=tokens.device).view(-1, *[1] * input.ndim) * words
    parameter = step.parameters.get(id(weight))
    if parameter and weight.is_cpu:
        vectors = parameter.look_up(tokens + offsets)
    else:
        vectors = functional.embedding(tokens + offsets, step.stacked(weight).flatten(0, 1))
    if padding_idx is not None:
        vectors = torch.where((tokens == padding_idx % words)[..., None], vectors.detach(), vectors)
    return PerClient(vectors)


def _elementwise(step: ChunkStep, func: Function, input: object, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, PerClient) or any(isinstance(other, Tensor) for other in (*args, *kwargs.values())):
        return NotImplemented
    return PerClient(func(input.stack, *args, **kwargs))


def _dropout(step: ChunkStep, func: Function, input: Tensor, p: float, training: bool, inplace: bool) -> Any:
    dim = 1 + (step.streams.next_sample_dim() if step.streams else 0)
    is_each = func is functional.dropout
    if not 0 <= p <= 1 or not (input.ndim if is_each else input.ndim == 2 + int(func.__name__[-2])):
        return NotImplemented
    if not (training and p):
        return input
    stack = step.stacked(input)
    if not is_each:
        channels = stack.new_ones(*stack.shape[:3], *[1] * (stack.ndim - 3)).movedim(dim, 1)
        dropped = stack * drop(step.kernels, step.mask(p), channels).movedim(1, dim)
    elif dim == 1:
        dropped = drop(step.kernels, step.mask(p), stack)
    else:
        dropped = drop(step.kernels, step.mask(p), stack.movedim(dim, 1)).movedim(1, dim)
    return PerClient(stack.copy_(dropped) if inplace and isinstance(input, PerClient) else dropped)


def _layer_norm(
    step: ChunkStep, func: Function, input: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    if step.is_frozen(weight, bias):
        return _elementwise(step, lambda stack: func(stack, shape, weight, bias, eps), input)
    if weight is None or bias is None or not isinstance(input, PerClient) or len(shape) > input.ndim:
        return NotImplemented
    if step.kernels and are_float32(input, weight, bias) and weight.shape == bias.shape == input.shape[-len(shape) :]:
        return PerClient(layer_norm(step.kernels, input.stack, step.stacked(weight), step.stacked(bias), eps))
    scale, shift = (shapes.aligned(step, own, input.ndim) for own in (weight, bias))
    return PerClient(torch.addcmul(shift, func(input.stack, shape, eps=eps), scale))


def _relu(step: ChunkStep, func: Function, input: object, *args: Any, **kwargs: Any) -> Any:
    fused = fusion.relu(func, input, *args, **kwargs)
    return _elementwise(step, func, input, *args, **kwargs) if fused is NotImplemented else fused


def _hardtanh(
    step: ChunkStep, func: Function, input: object, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Any:
    is_relu = isinstance(min_val, int | float) and isinstance(max_val, int | float) and min_val == 0 < max_val
    fused = fusion.capped_relu(input, max_val, inplace) if is_relu else NotImplemented
    return _elementwise(step, func, input, min_val, max_val, inplace) if fused is NotImplemented else fused


def _relu6(step: ChunkStep, func: Function, input: object, inplace: bool = False) -> Any:
    return _hardtanh(step, functional.hardtanh, input, 0.0, 6.0, inplace)


def _arithmetic(step: ChunkStep, func: Function, left: object, right: object = None, **kwargs: Any) -> Any:
    if id(left) in step.buffers and isinstance(right, int | float) and not kwargs:
        return PerClient(func(step.stack_of(left), right))
    if isinstance(left, PerClient) and not kwargs:
        if isinstance(right, int | float):
            return PerClient(func(left.stack, right))
        if isinstance(right, PerClient) and left.ndim == right.ndim:
            return PerClient(func(left.stack, right.stack))
        # Among tensors of other types, one with no dimensions would count for more once it has the clients'.
        if isinstance(right, Tensor) and left.dtype == right.dtype and left.ndim >= right.ndim:
            return PerClient(func(left.stack, shapes.aligned(step, right, left.ndim)))
    return NotImplemented


def _add(step: ChunkStep, func: Function, left: object, right: object = None, **kwargs: Any) -> Any:
    fused = NotImplemented if kwargs else fusion.add(func, left, right)
    return _arithmetic(step, func, left, right, **kwargs) if fused is NotImplemented else fused


def _detached(step: ChunkStep, func: Function, input: Tensor) -> Any:
    stack = step.stack_of(input)
    return NotImplemented if stack is None else PerClient(stack.detach())


def _requires_grad(step: ChunkStep, func: Function, input: Tensor) -> Any:
    return (input.stack if isinstance(input, PerClient) else input).requires_grad


def _python_value(step: ChunkStep, func: Function, input: Tensor) -> Any:
    """`if`, `assert` and the like can go on for as long as every client gets the same answer."""
    stack = step.stack_of(input)
    if stack is None:
        return NotImplemented
    if math.prod(input.shape) and not (stack == stack[:1]).all():
        raise NotBatchable("its Python code depends on the values in a tensor, which differ between clients")
    return func(stack[0].detach())


def _functions(owner: object, names: str) -> list[Function]:
    return [getattr(owner, name) for name in names.split()]


_ELEMENTWISE = (
    _functions(functional, "leaky_relu elu selu gelu silu mish softplus hardswish")
    + _functions(torch, "tanh sigmoid")
    + _functions(Tensor, "tanh sigmoid float")
)

RULES: dict[Function, Callable[..., Any]] = {
    Tensor.requires_grad.__get__: _requires_grad,  # type: ignore[attr-defined]
    functional.linear: _linear,
    functional.embedding: _embedding,
    functional.layer_norm: _layer_norm,
    functional.scaled_dot_product_attention: attention.scaled_dot_product,
    functional.multi_head_attention_forward: attention.multi_head,
    **dict.fromkeys(DROPOUTS, _dropout),
    functional.group_norm: images.group_norm,
    functional.batch_norm: images.batch_norm,
    **dict.fromkeys(_functions(functional, "conv1d conv2d"), images.convolution),
    **dict.fromkeys(_functions(functional, "avg_pool2d adaptive_avg_pool2d"), images.pool),
    **dict.fromkeys(_functions(functional, "max_pool1d max_pool2d"), images.max_pool),
    **dict.fromkeys(RELUS, _relu),
    functional.relu6: _relu6,
    functional.hardtanh: _hardtanh,
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_functions(Tensor, "add add_"), _add),
    **dict.fromkeys(_functions(Tensor, "sub mul div"), _arithmetic),
    **dict.fromkeys([torch.flatten, Tensor.flatten], shapes.flatten),
    **dict.fromkeys([torch.reshape, Tensor.reshape, Tensor.view], shapes.reshape),
    Tensor.view_as: shapes.view_as,
    **dict.fromkeys(_functions(Tensor, "transpose unsqueeze mean sum softmax"), shapes.along),
    Tensor.__getitem__: shapes.sliced,
    **dict.fromkeys([Tensor.detach, Tensor.data.__get__], _detached),  # type: ignore[attr-defined]
    **dict.fromkeys(PYTHON_VALUES, _python_value),
    **dict.fromkeys(_functions(torch, "lstm gru rnn_tanh rnn_relu"), recurrent),
}
