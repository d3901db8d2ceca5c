"""The native convolution of convolution.c, as a torch operation over (clients, batch, channels, ...)."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedplat.clients.engines.batched.native import Kernels

Sizes = tuple[int, ...]
_SIZES = ("inputs", "padded", "channels", "taps", "positions", "windows", "window", "relu")
_TABLES = ("place", "tap", "position", "member", "next", "kernel", "plane")


class _Shape(ctypes.Structure):
    _fields_ = [*((name, ctypes.c_int64) for name in _SIZES), *((name, ctypes.c_void_p) for name in _TABLES)]


@dataclass(frozen=True)
class Layer:
    """A convolution, and what is done to its outputs in the same pass."""

    image: Sizes
    weight: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    relu: bool = False
    #: A max-pooling's size and stride.
    pool: tuple[Sizes, Sizes] | None = None

    @cached_property
    def padded(self) -> Sizes:
        return tuple(side + 2 * more for side, more in zip(self.image[1:], self.padding, strict=True))

    @cached_property
    def convolved(self) -> Sizes:
        reach = tuple((size - 1) * gap + 1 for size, gap in zip(self.weight[2:], self.dilation, strict=True))
        return _fitting(self.padded, reach, self.stride)

    @cached_property
    def outputs(self) -> Sizes:
        return self.weight[0], *(_fitting(self.convolved, *self.pool) if self.pool else self.convolved)


def _fitting(sides: Sizes, window: Sizes, stride: Sizes) -> Sizes:
    return tuple((side - size) // step + 1 for side, size, step in zip(sides, window, stride, strict=True))


def grid(within: Sizes, counts: Sizes, steps: Sizes) -> NDArray[np.int64]:
    """The flat places, in an array of the shape `within`, of a grid that starts at its corner."""
    points = np.indices(counts).reshape(len(counts), -1) * np.array(steps)[:, None]
    return np.asarray(np.ravel_multi_index(tuple(points), within))


@lru_cache(256)
def _shape(layer: Layer, lanes: int) -> tuple[_Shape, list[NDArray[np.int32]]]:
    """The arrays are returned only to keep them alive."""
    padded, ones = (layer.image[0], *layer.padded), (1,) * len(layer.stride)
    channels, taps, positions = layer.weight[0], math.prod(layer.weight[1:]), math.prod(layer.convolved)
    window, hop = layer.pool or (ones, ones)
    members = grid(layer.convolved, layer.outputs[1:], hop)[:, None] + grid(layer.convolved, window, ones)
    tables = (
        grid(padded, layer.image, (1, *ones)) + np.ravel_multi_index((0, *layer.padding), padded),
        grid(padded, layer.weight[1:], (1, *layer.dilation)),
        grid(layer.padded, layer.convolved, layer.stride),
        members,
        np.arange(channels * max(taps, positions)),
        np.arange(channels) * taps,
        np.arange(channels) * positions,
    )
    arrays = [np.ascontiguousarray(table * 4 * lanes, np.int32) for table in tables]
    sizes = math.prod(layer.image), math.prod(padded), channels, taps, positions, *members.shape, layer.relu
    return _Shape(*sizes, *(array.ctypes.data for array in arrays)), arrays


@lru_cache(4096)
def _cohort(clients: int, batch: int, lanes: int) -> tuple[int, int, int, int]:
    """Spread each batch over as many lanes as leaves the fewest empty. Taking up weights costs a part of a row."""
    split = min(range(1, lanes + 1), key=lambda split: -(-clients * split // lanes) * (-(-batch // split) + 0.3))
    return clients, batch, split, -(-batch // split)


def _call(function: Any, layer: Layer, lanes: int, *tensors: Tensor | None) -> None:
    assert tensors[0] is not None
    shape, _alive = _shape(layer, lanes)
    cohort = (ctypes.c_int64 * 4)(*_cohort(*tensors[0].shape[:2], lanes))
    if not function(ctypes.byref(shape), cohort, *(ctypes.c_void_p(t if t is None else t.data_ptr()) for t in tensors)):
        raise MemoryError


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, b: Tensor | None, layer: Layer, kernels: Kernels) -> Tensor:
        clients, batch, split, rows = _cohort(*x.shape[:2], kernels.lanes)
        y = x.new_empty(clients, batch, *layer.outputs)
        groups = -(-clients * split // kernels.lanes)
        winners = x.new_empty(groups, rows, *layer.outputs, kernels.lanes, dtype=torch.int32)
        _call(kernels.library.forward, layer, kernels.lanes, x, w, b, y, winners)
        ctx.save_for_backward(x, w, winners)
        ctx.layer, ctx.kernels = layer, kernels
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, w, winners), kernels, wanted = ctx.saved_tensors, ctx.kernels, ctx.needs_input_grad
        dx = torch.empty_like(x) if wanted[0] else None
        dw = torch.zeros_like(w) if wanted[1] else None
        db = w.new_zeros(w.shape[:2]) if wanted[2] else None
        _call(kernels.library.backward, ctx.layer, kernels.lanes, x, w, dy.contiguous(), winners, dx, dw, db)
        return dx, dw, db, None, None


def convolve(kernels: Kernels, layer: Layer, inputs: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
    """The tensors are float32, on the CPU, with the clients first and then the shapes that `layer` says."""
    whole = (None if tensor is None else tensor.contiguous() for tensor in (inputs, weights, biases))
    outputs: Tensor = _Convolution.apply(*whole, layer, kernels)  # type: ignore[no-untyped-call]
    return outputs
