"""Finds the parameters and buffers that the user has named as local."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from fedplat.core.errors import InputError
from fedplat.core.names import matching
from fedplat.core.weights import Layout
from fedplat.core.work import LAST, NORM
from fedplat.models.clone import copy_of

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
#: Passes a batch through a module.
Forward = Callable[[nn.Module], object]


def local_names(module: nn.Module, key: str, patterns: Sequence[str], forward: Forward) -> tuple[str, ...]:
    """Of what would otherwise travel. A tied tensor is local if any of its names is."""
    tensors = dict[str, Tensor](module.named_parameters(remove_duplicate=False))
    tensors |= module.named_buffers(remove_duplicate=False)
    whole, found = Layout.of(module), set[int]()
    travelling = {name: id(tensors[name]) for name in (*whole.shapes, *whole.buffer_names)}
    for pattern in patterns:
        if pattern == NORM:
            named = [tensor for layer in module.modules() if _is_norm(layer) for tensor in _tensors_in(layer)]
        elif pattern == LAST:
            named = _last_layer(module, forward)
        else:
            named = [tensors[name] for name in matching(key, [pattern], tensors)]
        if not (own := set(map(id, named)) & set(travelling.values())):
            raise InputError(f"{key}: {_nothing_trained(pattern)}")
        found |= own
    return tuple(name for name, identity in travelling.items() if identity in found)


def _nothing_trained(pattern: str) -> str:
    if pattern == NORM:
        return (
            f"{NORM} stands for the normalisation layers, and the model has none that trains. Add one, such as "
            "nn.BatchNorm2d, or name other layers in train.local."
        )
    return f"{pattern!r} names nothing that trains. What is frozen is never sent, so it need not be local."


def _is_norm(layer: nn.Module) -> bool:
    """Libraries have classes of their own, such as LlamaRMSNorm and LayerNorm2d."""
    name = type(layer).__name__.rstrip("123d")
    return isinstance(layer, _NORMS) or (name.endswith("Norm") and all(p.ndim < 2 for p in layer.parameters()))


def _tensors_in(layer: nn.Module) -> list[Tensor]:
    return [*layer.parameters(), *layer.buffers()]


def _last_layer(module: nn.Module, forward: Forward) -> list[Tensor]:
    """The last layer with trainable weights that a batch enters, whatever order the layers were defined in."""
    copy, entered = copy_of(module, training=False), list[str]()
    for name, layer in copy.named_modules():
        if any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
            # A parametrised weight is worked out by a module within its layer.
            layer.register_forward_pre_hook(partial(_note, entered, name.partition(".parametrizations.")[0]))
    forward(copy)
    layers = [module.get_submodule(name) for name in entered]
    with_matrices = [layer for layer in layers if any(tensor.ndim > 1 for tensor in _own_tensors(layer))]
    return _own_tensors((with_matrices or layers or [module])[-1])


def _own_tensors(layer: nn.Module) -> list[Tensor]:
    """Not those of the layers within it."""
    within = _tensors_in(layer.get_submodule("parametrizations")) if hasattr(layer, "parametrizations") else []
    return [*layer.parameters(recurse=False), *layer.buffers(recurse=False), *within]


def _note(entered: list[str], name: str, *_: object) -> None:
    entered.append(name)
