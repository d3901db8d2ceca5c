"""Private copies of a user's module. The user's own is never run or changed."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Mapping
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fedplat.core.errors import InputError
from fedplat.core.weights import FROZEN
from fedplat.models import frozen

#: Marks a layer that the user put in eval() while the rest of the module trains.
_STAYS_IN_EVAL = "_fedplat_stays_in_eval"
#: What every module has for PyTorch's own books.
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training"}
_PLAIN = (type(None), bool, int, float, str, bytes)
_DEEPEST, _MOST_ITEMS, _MOST_VALUES = 4, 1000, 10**5


def first_copy(module: nn.Module) -> nn.Module:
    """The first copy of a user's module. Layers in eval() stay so in training, unless the whole module is in eval()."""
    own = _deep_copy(module, shared := frozen.stand_ins(module))
    frozen.share(own, shared)
    # from_pretrained leaves a model in eval(), and peft then adds layers that are not. The user chose neither.
    is_as_loaded = (base := frozen.adapted_in(own)) is not None and not base.training
    if not is_as_loaded and any(layer.training for layer in own.modules()):
        for layer in own.modules():
            if not layer.training:
                setattr(layer, _STAYS_IN_EVAL, True)
    _set_mode(own, training=True)
    return own


def copy_of(module: nn.Module, device: torch.device | str = "cpu", *, training: bool = True) -> nn.Module:
    own = _deep_copy(module, {})
    frozen.move(own, device)
    _set_mode(own, training)
    return own


def _deep_copy(module: nn.Module, stand_ins: Mapping[int, Tensor]) -> nn.Module:
    # deepcopy alone refuses a tensor with a history, as pruning, weight_norm or an earlier forward pass
    # leave behind, and a lazy layer's buffers.
    replacements: dict[int, Any] = dict(stand_ins)
    for layer in module.modules():
        for value in (*vars(layer).values(), *layer.buffers(recurse=False)):
            if isinstance(value, nn.UninitializedBuffer):
                replacements[id(value)] = nn.UninitializedBuffer()
            elif isinstance(value, Tensor) and not value.is_leaf:
                replacements[id(value)] = value.detach().clone()
    for name, parameter in module.named_parameters():
        if not nn.parameter.is_lazy(parameter) and parameter._backward_hooks:
            raise InputError(
                f"model: {name} has a gradient hook, which copies of the module would lose. Apply it in forward."
            )
    return copy.deepcopy(module, replacements)


def _set_mode(module: nn.Module, training: bool) -> None:
    """Through each layer's own train(), which the user may have written."""
    module.train(training)
    wanted = [
        (layer, layer.training and not (hasattr(layer, FROZEN) or hasattr(layer, _STAYS_IN_EVAL)))
        for layer in module.modules()
    ]
    # Outer layers come first, and each sets those within it too.
    for layer, is_training in wanted:
        if layer.training != is_training:
            layer.train(is_training)


def is_stock(module: nn.Module) -> bool:
    """Whether all of the module's Python is torch.nn's own, so that it keeps no state and has no side effects."""
    everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return not everywhere and all(
        type(layer).__module__.startswith("torch.nn.modules.")
        and not (layer._forward_hooks or layer._forward_pre_hooks)
        and all(getattr(v, "__module__", "").startswith("torch.") for v in vars(layer).values() if callable(v))
        for layer in module.modules()
    )


def _tensor_state(tensor: Tensor) -> object:
    """A change through `.data` leaves the version as it was, so a small tensor's values count too."""
    is_small = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.numel() <= _MOST_VALUES
    return id(tensor), tensor._version, repr(tensor.detach().sum().item()) if is_small else None


def attributes(module: nn.Module, *, tensors: bool = True) -> list[object]:
    """A value that changes when a plain Python attribute of a layer does. Without `tensors`, all tensors are alike."""

    def state(value: Any, depth: int) -> object:
        if isinstance(value, _PLAIN):
            return repr(value) if isinstance(value, float) else value
        if isinstance(value, Tensor):
            return _tensor_state(value) if tensors and not isinstance(value, nn.Parameter) else Tensor
        if isinstance(value, nn.Module | type | FunctionType | MethodType) or depth > _DEEPEST:
            return type(value)
        items = value if isinstance(value, list | tuple | set | dict) else getattr(value, "__dict__", None)
        if items is None:
            # Such as an array or a counter, whose text shows its state.
            return repr(value)
        if len(items) > _MOST_ITEMS:
            return len(items)
        return [state(item, depth + 1) for item in (items.items() if isinstance(items, dict) else items)]

    return [
        (name, state(value, 0))
        for layer in module.modules()
        for name, value in vars(layer).items()
        if name not in _TORCH_ATTRIBUTES
    ]


def structure(module: nn.Module) -> str:
    """A hash of the layers and shapes, and not of the values. Those of a pretrained model's files follow, as words."""
    layers = [(name, type(layer).__name__) for name, layer in module.named_modules()]
    tensors = [
        (name, tuple(t.shape), t.requires_grad) for name, t in (*module.named_parameters(), *module.named_buffers())
    ]
    origin = (f"{name}={digest}" for name, digest in frozen.origin_of(module).items())
    return " ".join([hashlib.sha256(repr((layers, tensors)).encode()).hexdigest(), *origin])
