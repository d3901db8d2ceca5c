"""Private copies of a user's module. The user's own is never run or changed."""

from __future__ import annotations

import copy
import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from fedplat.core.errors import InputError
from fedplat.core.weights import FROZEN


def copy_of(module: nn.Module, device: torch.device | str = "cpu", *, training: bool = True) -> nn.Module:
    # deepcopy alone refuses a tensor with a history, as pruning, weight_norm or an earlier forward pass
    # leave behind, and a lazy layer's buffers.
    stand_ins: dict[int, Any] = {}
    for layer in module.modules():
        for value in (*vars(layer).values(), *layer.buffers(recurse=False)):
            if isinstance(value, nn.UninitializedBuffer):
                stand_ins[id(value)] = nn.UninitializedBuffer()
            elif isinstance(value, Tensor) and not value.is_leaf:
                stand_ins[id(value)] = value.detach().clone()
    for name, parameter in module.named_parameters():
        if not nn.parameter.is_lazy(parameter) and parameter._backward_hooks:
            raise InputError(
                f"model: {name} has a gradient hook, which copies of the module would lose. Apply it in forward."
            )
    own = copy.deepcopy(module, stand_ins)
    # Not chained, since a user's train() may return nothing.
    own.to(device)
    own.train(training)
    for layer in own.modules():
        layer.training &= not hasattr(layer, FROZEN)
    return own


def structure(module: nn.Module) -> str:
    """A hash of the layers and shapes, and not of the values."""
    layers = [(name, type(layer).__name__) for name, layer in module.named_modules()]
    tensors = [
        (name, tuple(t.shape), t.requires_grad) for name, t in (*module.named_parameters(), *module.named_buffers())
    ]
    return hashlib.sha256(repr((layers, tensors)).encode()).hexdigest()
