"""A native convolution or normalisation waits until its outputs are needed, so that more layers can join its pass.

A ReLU can join either, a max-pooling can join a convolution, and a residual link or a ReLU6 a normalisation.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedplat.clients.engines.batched.client_tensor import ChunkStep, Function, NotBatchable, PerClient
from fedplat.clients.engines.batched.convolution import Layer, Sizes, convolve
from fedplat.clients.engines.batched.normalisation import Norm
from fedplat.clients.engines.batched.products import is_exact
from fedplat.clients.engines.batched.structures import are_float32
from fedplat.clients.engines.batched.wide_convolution import LARGEST_WINDOW, convolve_wide

#: A lane's weights, image and outputs, in values. Past this they fall out of the cache.
_LARGEST_LANE = 100_000
#: With fewer filters, each client's convolution has a lane of its own, and not whole vectors.
_WIDE_FILTERS = 16
#: The inputs, the weights and the biases, and then what a residual link adds.
Operands = tuple[Tensor, *tuple[Tensor | None, ...]]


class Deferred(PerClient):
    """The outputs of `layer`, which are worked out when `stack` is first read."""

    kernel: Callable[..., Tensor]
    layer: Layer | Norm
    operands: Operands
    conditions: tuple[bool, list[int]]
    outputs: Tensor | None

    def __new__(cls, kernel: Callable[..., Tensor], layer: Layer | Norm, operands: Operands) -> Deferred:
        inputs = operands[0]
        shape = (inputs.shape[1], *layer.outputs) if isinstance(layer, Layer) else inputs.shape[1:]
        self: Deferred = Tensor._make_wrapper_subclass(cls, shape, dtype=inputs.dtype, device=inputs.device)
        self.kernel, self.layer, self.operands, self.outputs = kernel, layer, operands, None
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
                    raise NotBatchable("it changes a layer's input in place")
                self.outputs = self.kernel(self.layer, *self.operands)
        return self.outputs


def _each(value: object, sides: int) -> Sizes | None:
    """An option's value for each side, if it is given in whole numbers."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, sides) or set(map(type, values)) != {int}:
        return None
    return values * (sides // len(values))


def convolution(
    step: ChunkStep,
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Deferred | None:
    """None for what the kernels do not do, and for whatever torch must be left to refuse."""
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
        are_float32(inputs, weight, bias)
        and layer.image[0] == groups * weight.shape[1]
        and (groups == 1 or weight.shape[:2] == (groups, 1))
        and (bias is None or bias.shape == weight.shape[:1])
        and min(layer.outputs) >= 1
    )
    # A convolution goes on in the layout of its inputs where it can, since a change takes a pass over them.
    is_last = inputs.stride(2) == 1 if layer.image[0] > 3 else True
    is_wide = (
        groups > 1
        or lane > _LARGEST_LANE
        or (len(weight) >= _WIDE_FILTERS and (is_last or len(weight) > 2 * _WIDE_FILTERS))
    )
    if not is_sound or (is_wide and not is_exact()):
        return None
    if is_wide and (parameter := step.parameters.get(id(weight))):
        parameter.keep_channels_last()
    operands = inputs, step.stacked(weight), None if bias is None else step.stacked(bias)
    return Deferred(partial(convolve_wide if is_wide else convolve, step.kernels), layer, operands)


def relu(func: Function, input: object, inplace: bool = False) -> Any:
    if not (isinstance(input, Deferred) and input.is_open):
        return NotImplemented
    return _continued(input, replace(input.layer, relu=True), inplace or func.__name__.endswith("_"))


def capped_relu(input: object, ceiling: float, inplace: bool) -> Any:
    if not (isinstance(input, Deferred) and input.is_open and isinstance(input.layer, Norm)):
        return NotImplemented
    return _continued(input, replace(input.layer, relu=True, ceiling=min(ceiling, input.layer.ceiling)), inplace)


def _continued(input: Deferred, layer: Layer | Norm, inplace: bool) -> Deferred:
    if inplace:
        input.layer = layer
        return input
    return Deferred(input.kernel, layer, input.operands)


def add(func: Function, left: object, right: object) -> Any:
    if not (isinstance(left, PerClient) and isinstance(right, PerClient) and left is not right):
        return NotImplemented
    is_in_place = func is Tensor.add_
    for own, other in ((left, right), (right, left))[: 2 - is_in_place]:
        is_bare = isinstance(own, Deferred) and isinstance(own.layer, Norm) and not own.layer.relu
        if isinstance(own, Deferred) and is_bare and own.is_open and len(own.operands) == 3:
            if (other.shape, other.dtype) != (own.shape, own.dtype):
                break
            joined = Deferred(own.kernel, own.layer, (*own.operands, other.stack))
            if not is_in_place:
                return joined
            own.operands, own.conditions = joined.operands, joined.conditions
            return own
    return NotImplemented


def max_pool(
    input: object,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if not (isinstance(input, Deferred) and input.is_open and isinstance(input.layer, Layer)):
        return NotImplemented
    if input.layer.pool or ceil_mode or return_indices:
        return NotImplemented
    sides = len(input.layer.stride)
    window, hop = _each(kernel_size, sides), _each(stride or kernel_size, sides)
    is_plain = _each(padding, sides) == (0,) * sides and _each(dilation, sides) == (1,) * sides
    if not (window and hop and is_plain) or min(*window, *hop) < 1 or math.prod(window) > LARGEST_WINDOW:
        return NotImplemented
    layer = replace(input.layer, pool=(window, hop))
    return Deferred(input.kernel, layer, input.operands) if min(layer.outputs) >= 1 else NotImplemented
