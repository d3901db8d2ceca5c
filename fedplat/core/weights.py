"""A model as one flat vector of trainable parameters, with its buffers beside it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

#: A client algorithm's extras travel as buffers do, with this before their names. No module's buffer can have it.
EXTRA = "."
#: Marks a normalisation layer that keeps its running statistics as they are.
FROZEN = "_fedplat_frozen"
#: The name of the model as the user built it. A transform may make other variants of it.
WHOLE = "whole"


def extras_in(buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(EXTRA): tensor for name, tensor in buffers.items() if name.startswith(EXTRA)}


def as_buffers(extras: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {EXTRA + name: tensor for name, tensor in extras.items()}


def assign(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Copy in those of `tensors` that the module has as parameters or buffers."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()) if tensors else ():
        if name in tensors:
            tensor.detach().copy_(tensors[name])


@dataclass(frozen=True)
class Weights:
    """One version of the global model. Frozen parameters and local layers are not part of it."""

    vector: Tensor
    buffers: dict[str, Tensor]
    version: int = 0


@dataclass(frozen=True)
class Layout:
    """Where each parameter that travels lies in the vector. A tied parameter appears once."""

    shapes: dict[str, tuple[int, ...]]
    buffer_names: tuple[str, ...]
    module_buffer_bytes: int
    #: The first values of what the client algorithm has travel beside the model.
    extras: dict[str, Tensor] = field(default_factory=dict)
    #: The trainable parameters and the buffers that stay on each client, and so are none of the above.
    local: tuple[str, ...] = ()

    @classmethod
    def of(cls, module: nn.Module, local: Sequence[str] = ()) -> Layout:
        saved = module.state_dict().keys() - local
        still = {id(buffer) for layer in module.modules() if hasattr(layer, FROZEN) for buffer in layer.buffers()}
        buffers = {name: buffer for name, buffer in module.named_buffers() if name in saved and id(buffer) not in still}
        return cls(
            shapes={
                name: tuple(p.shape) for name, p in module.named_parameters() if p.requires_grad and name not in local
            },
            buffer_names=tuple(buffers),
            module_buffer_bytes=sum(buffer.nbytes for buffer in buffers.values()),
            local=tuple(local),
        )

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def buffer_bytes(self) -> int:
        return self.module_buffer_bytes + sum(extra.nbytes for extra in self.extras.values())

    def first(self, module: nn.Module, device: torch.device, version: int = 0) -> Weights:
        """The module's weights, with all that travels beside them."""
        built = self.read(module)
        buffers = built.buffers | as_buffers({name: extra.clone() for name, extra in self.extras.items()})
        return Weights(built.vector.to(device), {name: buffer.to(device) for name, buffer in buffers.items()}, version)

    def views(self, vector: Tensor) -> dict[str, Tensor]:
        pieces = vector.split(self.sizes) if self.sizes else ()
        return {name: piece.view(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)}

    def read(self, module: nn.Module) -> Weights:
        """A copy of the module's weights."""
        import torch

        parameters, buffers = dict(module.named_parameters()), dict(module.named_buffers(remove_duplicate=False))
        return Weights(
            torch.cat([parameters[name].detach().reshape(-1) for name in self.shapes])
            if self.shapes
            else next(module.parameters()).new_zeros(0, dtype=torch.float32),
            {name: buffers[name].detach().clone() for name in self.buffer_names},
        )

    def release(self, module: nn.Module) -> None:
        """Free the values that travel, in a module that is from now on only copied and then written to."""
        for name, parameter in module.named_parameters():
            if name in self.shapes and parameter.is_contiguous():
                parameter.data = parameter.new_zeros(()).expand(parameter.shape)

    def write(self, module: nn.Module, weights: Weights) -> None:
        parameters = dict(module.named_parameters())
        for name, value in self.views(weights.vector).items():
            parameters[name].detach().copy_(value)
        for name, value in weights.buffers.items():
            if not name.startswith(EXTRA):
                module.get_buffer(name).detach().copy_(value)
