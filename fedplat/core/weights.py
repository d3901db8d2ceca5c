"""A model as one flat vector of trainable parameters, with its buffers beside it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

#: SCAFFOLD's control variate travels as a buffer does. No module's buffer can have this name.
CONTROL = ".control"
#: Marks a normalisation layer that keeps its running statistics as they are.
FROZEN = "_fedplat_frozen"


@dataclass(frozen=True)
class Weights:
    """One version of the global model. Frozen parameters never change, so they are not part of it."""

    vector: Tensor
    buffers: dict[str, Tensor]
    version: int = 0


@dataclass(frozen=True)
class Layout:
    """Where each trainable parameter lies in the vector. A tied parameter appears once."""

    shapes: dict[str, tuple[int, ...]]
    buffer_names: tuple[str, ...]
    module_buffer_bytes: int
    is_controlled: bool = False

    @classmethod
    def of(cls, module: nn.Module, is_controlled: bool = False) -> Layout:
        saved = module.state_dict().keys()
        still = {id(buffer) for layer in module.modules() if hasattr(layer, FROZEN) for buffer in layer.buffers()}
        buffers = {name: buffer for name, buffer in module.named_buffers() if name in saved and id(buffer) not in still}
        return cls(
            shapes={name: tuple(p.shape) for name, p in module.named_parameters() if p.requires_grad},
            buffer_names=tuple(buffers),
            module_buffer_bytes=sum(buffer.nbytes for buffer in buffers.values()),
            is_controlled=is_controlled,
        )

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def buffer_bytes(self) -> int:
        return self.module_buffer_bytes + 4 * self.size * self.is_controlled

    def first(self, module: nn.Module, device: torch.device, version: int = 0) -> Weights:
        """The module's weights, with all that travels beside them."""
        built = self.read(module)
        buffers = built.buffers | ({CONTROL: torch.zeros_like(built.vector)} if self.is_controlled else {})
        return Weights(built.vector.to(device), {name: buffer.to(device) for name, buffer in buffers.items()}, version)

    def views(self, vector: Tensor) -> dict[str, Tensor]:
        pieces = vector.split(self.sizes)
        return {name: piece.view(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)}

    def read(self, module: nn.Module) -> Weights:
        """A copy of the module's weights."""
        parameters, buffers = (dict(module.named_parameters()), dict(module.named_buffers(remove_duplicate=False)))
        return Weights(
            torch.cat([parameters[name].detach().reshape(-1) for name in self.shapes]),
            {name: buffers[name].detach().clone() for name in self.buffer_names},
        )

    @torch.no_grad()
    def write(self, module: nn.Module, weights: Weights) -> None:
        parameters = dict(module.named_parameters())
        for name, value in self.views(weights.vector).items():
            parameters[name].copy_(value)
        for name, value in weights.buffers.items():
            if name != CONTROL:
                module.get_buffer(name).copy_(value)
