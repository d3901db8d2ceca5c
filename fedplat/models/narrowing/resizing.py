"""Makes a narrow copy of a module, whose layers state their new sizes."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from fedplat.models.clone import copy_of
from fedplat.models.narrowing import adapters
from fedplat.models.narrowing.groups import Coupling, cut, size_of


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, under every name that they have."""
    return dict((*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)))


def narrowed(module: nn.Module, coupling: Coupling, width: float) -> nn.Module:
    own = copy_of(module)
    if width == 1:
        return own
    before = {name: tensor.shape for name, tensor in tensors_of(own).items()}
    cut(tensors := tensors_of(own), coupling, functools.cache(lambda group: group.window(width, 0)))
    changed = {name.rpartition(".")[0] for name, tensor in tensors.items() if tensor.shape != before[name]}
    for name, layer in own.named_modules():
        if name in coupling.norms:
            sizes = tuple(size_of(dim, width) for dim in coupling.norms[name])
            _resize_norm(layer, sizes, name in coupling.fewer_groups)
        elif name in changed:
            _resize(layer)
    adapters.note_ranks(own)
    return own


def _resize_norm(layer: nn.Module, sizes: tuple[int, ...], loses_groups: bool) -> None:
    if isinstance(layer, nn.GroupNorm):
        if loses_groups:
            layer.num_groups = layer.num_groups * sizes[0] // layer.num_channels
        layer.num_channels = sizes[0]
    elif isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        layer.normalized_shape = sizes
    elif isinstance(layer, nn.modules.batchnorm._NormBase):
        layer.num_features = sizes[0]


def _resize(layer: Any) -> None:
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    elif isinstance(layer, nn.modules.conv._ConvNd):
        first, second = layer.weight.shape[:2]
        if 1 < layer.groups == layer.in_channels:
            layer.groups = first if layer.transposed else first * layer.groups // layer.out_channels
        sizes = first, second * layer.groups
        layer.in_channels, layer.out_channels = sizes if layer.transposed else sizes[::-1]
    elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        layer.embedding_dim = layer.weight.shape[1]
    elif isinstance(layer, nn.PReLU):
        layer.num_parameters = len(layer.weight)
    elif isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        layer.input_size, layer.hidden_size = (weight.shape[1] for weight in list(layer.parameters())[:2])
