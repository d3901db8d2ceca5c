"""How each well-known torch function is done for many clients at once.

A rule takes the chunk's step, the function and its arguments. It returns NotImplemented to leave the call to vmap.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedplat.clients.engines.batched import fusion, images
from fedplat.clients.engines.batched.client_tensor import (
    PYTHON_VALUES,
    RELUS,
    ChunkStep,
    Function,
    NotBatchable,
    PerClient,
)
from fedplat.clients.engines.batched.recurrent import recurrent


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
    tables = step.stack_of(weight)
    if tables is None:
        return NotImplemented
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        raise NotBatchable("it uses max_norm or scale_grad_by_freq")
    tokens, words = step.stacked(input), len(weight)
    # The tables lie end to end, where a token out of range would read a neighbour's.
    # Such a token is sent past all of them instead, where torch refuses it, and a GPU need not be waited for.
    tokens = torch.where((tokens < 0) | (tokens >= words), step.active * words, tokens)
    offsets = torch.arange(step.active, device=tokens.device).view(-1, *[1] * input.ndim) * words
    vectors = functional.embedding(tokens + offsets, tables.flatten(0, 1))
    if padding_idx is not None:
        vectors = torch.where((tokens == padding_idx % words)[..., None], vectors.detach(), vectors)
    return PerClient(vectors)


def _elementwise(step: ChunkStep, func: Function, input: object, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, PerClient) or any(isinstance(other, Tensor) for other in (*args, *kwargs.values())):
        return NotImplemented
    return PerClient(func(input.stack, *args, **kwargs))


def _relu(step: ChunkStep, func: Function, input: object, *args: Any, **kwargs: Any) -> Any:
    fused = fusion.relu(func, input, *args, **kwargs)
    return _elementwise(step, func, input, *args, **kwargs) if fused is NotImplemented else fused


def _arithmetic(step: ChunkStep, func: Function, left: object, right: object = None, **kwargs: Any) -> Any:
    if isinstance(left, PerClient) and not kwargs:
        if isinstance(right, int | float):
            return PerClient(func(left.stack, right))
        if isinstance(right, PerClient) and left.ndim == right.ndim:
            return PerClient(func(left.stack, right.stack))
    return NotImplemented


def _flatten(step: ChunkStep, func: Function, input: object, start_dim: object = 0, end_dim: object = -1) -> Any:
    if not (isinstance(input, PerClient) and input.ndim and isinstance(start_dim, int) and isinstance(end_dim, int)):
        return NotImplemented
    return PerClient(input.stack.flatten(start_dim + (start_dim >= 0), end_dim + (end_dim >= 0)))


def _reshape(step: ChunkStep, func: Function, input: object, *shape: Any, **kwargs: Any) -> Any:
    # A view becomes a reshape, since the stack may lie in memory otherwise than one client's tensor would.
    shape = (*shape, *kwargs.values())
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    if not isinstance(input, PerClient) or not all(isinstance(size, numbers.Integral) for size in sizes):
        return NotImplemented
    return PerClient(input.stack.reshape(step.active, *sizes))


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
    _functions(functional, "relu6 leaky_relu elu selu gelu silu mish softplus hardtanh hardswish dropout")
    + _functions(torch, "tanh sigmoid")
    + _functions(Tensor, "tanh sigmoid float")
)

RULES: dict[Function, Callable[..., Any]] = {
    Tensor.requires_grad.__get__: _requires_grad,  # type: ignore[attr-defined]
    functional.linear: _linear,
    functional.embedding: _embedding,
    functional.group_norm: images.group_norm,
    functional.batch_norm: images.batch_norm,
    **dict.fromkeys(_functions(functional, "conv1d conv2d"), images.convolution),
    **dict.fromkeys(_functions(functional, "avg_pool2d adaptive_avg_pool2d"), images.pool),
    **dict.fromkeys(_functions(functional, "max_pool1d max_pool2d"), images.max_pool),
    **dict.fromkeys(RELUS, _relu),
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_functions(Tensor, "add add_ sub mul div"), _arithmetic),
    **dict.fromkeys([torch.flatten, Tensor.flatten], _flatten),
    **dict.fromkeys([torch.reshape, Tensor.reshape, Tensor.view], _reshape),
    **dict.fromkeys([Tensor.detach, Tensor.data.__get__], _detached),  # type: ignore[attr-defined]
    **dict.fromkeys(PYTHON_VALUES, _python_value),
    **dict.fromkeys(_functions(torch, "lstm gru rnn_tanh rnn_relu"), recurrent),
}
