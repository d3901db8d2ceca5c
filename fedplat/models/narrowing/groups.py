"""Groups of coupled channels, and the entries of a tensor that a window over each group takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Group:
    """Channels that are cut alike wherever they appear. They are `sections` equal runs of `blocks` equal blocks.

    A window takes the same blocks of every section. Only GroupNorm needs several sections, or several channels in a
    block. A group that stays whole is one block.
    """

    size: int
    blocks: int
    sections: int = 1
    #: The fewest blocks that a window takes.
    fewest: int = 1
    #: Whether its blocks are whole groups of GroupNorm.
    loses_groups: bool = False

    def blocks_at(self, width: float) -> int:
        # Rounding keeps a product such as 0.07 * 100 from coming out just above a whole number.
        return min(max(math.ceil(round(width * self.blocks, 9)), self.fewest), self.blocks)

    def channels(self, blocks: Tensor) -> Tensor:
        """The channels in those blocks."""
        return torch.arange(self.size).view(self.sections, self.blocks, -1)[:, blocks].flatten()

    def window(self, width: float, shift: int) -> Tensor:
        return self.channels((torch.arange(self.blocks_at(width)) + shift % self.blocks) % self.blocks)


#: A dimension is groups laid end to end, each with the number of entries in a row that one of its channels has.
Dim = tuple[tuple[Group, int], ...]
#: Gives the channels that are taken from a group.
Choice = Callable[[Group], Tensor]


@dataclass
class Coupling:
    """Where the groups are in a module. All its keys are names."""

    #: The dimensions of each parameter and buffer that is cut.
    tensors: dict[str, tuple[Dim, ...]]
    #: The input channels of each weight that has some cut.
    fan_in: dict[str, Dim] = field(default_factory=dict)
    #: The channels of each normalisation layer.
    norms: dict[str, tuple[Dim, ...]] = field(default_factory=dict)
    #: The GroupNorm layers that lose whole groups. The others lose channels from each of theirs.
    fewer_groups: set[str] = field(default_factory=set)


def fixed(size: int) -> Dim:
    return ((Group(size, 1), 1),)


def is_cut(dim: Dim) -> bool:
    return any(group.blocks > 1 for group, _ in dim)


def size_of(dim: Dim, width: float = 1) -> int:
    return sum(group.size // group.blocks * group.blocks_at(width) * repeats for group, repeats in dim)


def places_along(dim: Dim, choice: Choice) -> Tensor:
    pieces, start = [], 0
    for group, repeats in dim:
        pieces.append((start + choice(group)[:, None] * repeats + torch.arange(repeats)).flatten())
        start += group.size * repeats
    return torch.cat(pieces)


def places_in(dims: Sequence[Dim], choice: Choice) -> Tensor:
    """The place of each chosen entry in the flattened tensor."""
    places, stride = torch.zeros((), dtype=torch.int64), 1
    # From the last dimension, so that only the final sum is as large as the result.
    for dim in reversed(dims):
        along = places_along(dim, choice) if is_cut(dim) else torch.arange(size_of(dim))
        places = (along * stride).view(-1, *[1] * places.ndim) + places
        stride *= size_of(dim)
    return places


def cut(tensors: Mapping[str, Tensor], coupling: Coupling, choice: Choice) -> None:
    """Leave each tensor with the chosen entries. It stays the same object, so tied weights stay tied."""
    for name, dims in coupling.tensors.items():
        values = tensors[name].detach()
        for at, dim in enumerate(dims):
            if is_cut(dim):
                values = values.index_select(at, places_along(dim, choice))
        tensors[name].data = values
