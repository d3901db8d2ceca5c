"""A native convolution waits until its outputs are needed, so that a ReLU and a max-pooling can join its pass."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedplat.clients.engines.batched.client_tensor import ChunkStep, Function, NotBatchable, PerClient
from fedplat.clients.engines.batched.convolution import Layer, Sizes, convolve
from fedplat.clients.engines.batched.native import Kernels

#: A lane's weights, image and outputs, in values. Past this they fall out of the cache, and oneDNN is as quick.
_LARGEST_LANE = 100_000


class LazyConvolution(PerClient):
    """The outputs of `layer`, which are worked out when `stack` is first read."""

    layer: Layer
    kernels: Kernels
    operands: tuple[Tensor, Tensor, Tensor | None]
    conditions: tuple[bool, list[int]]
    outputs: Tensor | None

    def __new__(cls, kernels: Kernels, layer: Layer, operands: tuple[Tensor, Tensor, Tensor | None]) -> LazyConvolution:
        inputs = operands[0]
        shape = (inputs.shape[1], *layer.outputs)
        self: LazyConvolution = Tensor._make_wrapper_subclass(cls, shape, dtype=inputs.dtype, device=inputs.device)
        self.kernels, self.layer, self.operands, self.outputs = kernels, layer, operands, None
        self.conditions = self._conditions_now()
        return self

    def _conditions_now(self) -> tuple[bool, list[int]]:
        return torch.is_grad_enabled(), [operand._version for operand in self.operands if operand is not None]

    @property
    def is_open(self) -> bool:
        """Whether more can join its pass."""
        return self.outputs is None and self.conditions == self._conditions_now()

    @property
    def stack(self) -> Tensor:  # type: ignore[override]
        if self.outputs is None:
            has_gradient, versions = self.conditions
            with torch._C.DisableTorchFunction(), torch.set_grad_enabled(has_gradient):
                if versions != self._conditions_now()[1]:
                    raise NotBatchable("it changes a convolution's input in place")
                self.outputs = convolve(self.kernels, self.layer, *self.operands)
        return self.outputs


def _each(value: object, sides: int) -> Sizes | None:
    """An option's value for each side, if it is given in whole numbers."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, sides) or not all(type(item) is int for item in values):
        return None
    return values * (sides // len(values))


def convolution(
    step: ChunkStep, inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any
) -> LazyConvolution | None:
    """None for what the kernel does not do, and for whatever torch must be left to refuse."""
    operands = inputs, step.stacked(weight), None if bias is None else step.stacked(bias)
    sides = weight.ndim - 2
    strides, gaps = _each(stride, sides), _each(dilation, sides)
    if padding == "same" and gaps and strides == (1,) * sides and all(size % 2 for size in weight.shape[2:]):
        padding = [size // 2 * gap for size, gap in zip(weight.shape[2:], gaps, strict=True)]
    margins = _each(0 if padding == "valid" else padding, sides)
    if not (step.kernels and strides and gaps and margins) or min(*strides, *gaps) < 1 or min(margins) < 0:
        return None
    layer = Layer(tuple(inputs.shape[2:]), tuple(weight.shape), strides, margins, gaps)
    lane = weight.numel() + layer.image[0] * math.prod(layer.padded) + math.prod(layer.outputs)
    is_sound = (
        all(operand is None or (operand.dtype == torch.float32 and operand.numel()) for operand in operands)
        and layer.image[0] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and min(layer.outputs) >= 1
    )
    return LazyConvolution(step.kernels, layer, operands) if is_sound and lane <= _LARGEST_LANE else None


def relu(func: Function, input: object, inplace: bool = False) -> Any:
    if not (isinstance(input, LazyConvolution) and input.is_open):
        return NotImplemented
    layer = replace(input.layer, relu=True)
    if inplace or func.__name__.endswith("_"):
        input.layer = layer
        return input
    return LazyConvolution(input.kernels, layer, input.operands)


def max_pool(
    input: object,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if not (isinstance(input, LazyConvolution) and input.is_open) or input.layer.pool or ceil_mode or return_indices:
        return NotImplemented
    sides = len(input.layer.stride)
    window, hop = _each(kernel_size, sides), _each(stride or kernel_size, sides)
    is_plain = _each(padding, sides) == (0,) * sides and _each(dilation, sides) == (1,) * sides
    if not (window and hop and is_plain) or min(*window, *hop) < 1:
        return NotImplemented
    layer = replace(input.layer, pool=(window, hop))
    return LazyConvolution(input.kernels, layer, input.operands) if min(layer.outputs) >= 1 else NotImplemented
