"""A model with peft's LoRA adapters is narrowed in their rank alone. Their `scaling` stays the whole model's."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from fedplat.models.narrowing.groups import Coupling, Group, fixed
from fedplat.models.narrowing.refusal import CannotNarrow, named


def _factors(module: nn.Module) -> Iterator[tuple[str, Any, str, Tensor, Tensor]]:
    """For each adapter of each layer: the layer's name, the layer, the adapter's name, A and B."""
    lora = sys.modules.get("peft.tuners.lora")
    layer: Any
    for name, layer in module.named_modules():
        if lora is None or not isinstance(layer, lora.LoraLayer):
            continue
        for firsts, seconds in ((layer.lora_A, layer.lora_B), (layer.lora_embedding_A, layer.lora_embedding_B)):
            for adapter, first in firsts.items():
                yield name, layer, adapter, getattr(first, "weight", first), getattr(b := seconds[adapter], "weight", b)


def coupling_of(module: nn.Module) -> Coupling | None:
    """None if it has no adapter."""
    names, tensors = {id(own): name for name, own in module.named_parameters()}, {}
    for name, layer, adapter, first, second in _factors(module):
        rank = layer.r[adapter]
        if not (first.shape[0] == second.shape[1] == rank and id(first) in names and id(second) in names):
            raise CannotNarrow(f"{named(name, layer)} has a kind of adapter whose rank cannot be cut")
        group = Group(rank, rank)
        for factor, at in ((first, 0), (second, 1)):
            dims = [((group, 1),) if dim == at else fixed(size) for dim, size in enumerate(factor.shape)]
            tensors[names[id(factor)]] = tuple(dims)
    return Coupling(tensors) if tensors else None


def note_ranks(module: nn.Module) -> None:
    """Have the layers state the ranks that their factors now have."""
    for _, layer, adapter, first, _ in _factors(module):
        layer.r[adapter] = len(first)
