"""Rules for functions that name dimensions. In a stack, each of those is one further on."""

from __future__ import annotations

import numbers
from typing import Any

from torch import Tensor

from fedplat.clients.engines.batched.client_tensor import ChunkStep, Function, PerClient


def aligned(step: ChunkStep, value: Tensor, ndim: int) -> Tensor:
    """Every client's `value`, so that it broadcasts against a stack of tensors with `ndim` dimensions."""
    stack = step.stack_of(value)
    return value if stack is None else stack[(slice(None), *[None] * (ndim - value.ndim))]


def flatten(step: ChunkStep, func: Function, input: object, start_dim: object = 0, end_dim: object = -1) -> Any:
    if not (isinstance(input, PerClient) and input.ndim and isinstance(start_dim, int) and isinstance(end_dim, int)):
        return NotImplemented
    return PerClient(input.stack.flatten(start_dim + (start_dim >= 0), end_dim + (end_dim >= 0)))


def reshape(step: ChunkStep, func: Function, input: object, *shape: Any, **kwargs: Any) -> Any:
    # A view becomes a reshape, since the stack may lie in memory otherwise than one client's tensor would.
    shape = (*shape, *kwargs.values())
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    stack = step.stack_of(input) if all(isinstance(size, numbers.Integral) for size in sizes) else None
    return NotImplemented if stack is None else PerClient(stack.reshape(step.active, *sizes))


def view_as(step: ChunkStep, func: Function, input: object, other: Tensor) -> Any:
    return reshape(step, func, input, other.shape)


def along(step: ChunkStep, func: Function, input: object, *dims: Any, **kwargs: Any) -> Any:
    """For a method whose arguments are all dimensions, but for `keepdim`."""
    dims = (*dims, kwargs.pop("dim")) if "dim" in kwargs else dims
    if not (isinstance(input, PerClient) and input.ndim and dims) or kwargs.keys() - {"keepdim"}:
        return NotImplemented
    if not all(type(dim) is int and -input.ndim <= dim <= input.ndim for dim in dims):
        return NotImplemented
    return PerClient(func(input.stack, *(dim + (dim >= 0) for dim in dims), **kwargs))


def sliced(step: ChunkStep, func: Function, input: object, index: object) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    bounds = (
        own for part in parts for own in ((part.start, part.stop, part.step) if isinstance(part, slice) else (part,))
    )
    if not isinstance(input, PerClient) or not all(own is None or own is ... or type(own) is int for own in bounds):
        return NotImplemented
    return PerClient(input.stack[(slice(None), *parts)])
