"""Low-rank factors of linear and convolutional layers, and the way back to the user's module.

A weight, as a matrix of outputs x (inputs x kernel), is U S V'. Its layer becomes sqrt(S) V' with the original kernel,
stride and padding, and then U sqrt(S) with a kernel of one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fedplat.models.calling import scores_in

Layer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Factored(nn.Module):
    """Stands in for a layer. Its factors have no values until `factors` gives them."""

    def __init__(self, layer: Layer, rank: int) -> None:
        super().__init__()
        outputs, inputs, *kernel = layer.weight.shape
        self.first: Layer
        self.second: Layer
        if isinstance(layer, nn.Linear):
            self.first, self.second = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
        else:
            geometry: dict[str, Any] = {
                name: getattr(layer, name) for name in ("stride", "padding", "dilation", "padding_mode")
            }
            self.first = type(layer)(inputs, rank, tuple(kernel), bias=False, **geometry)  # type: ignore[arg-type]
            self.second = type(layer)(rank, outputs, 1, bias=False)
        self.bias = layer.bias
        # A user's forward may read a layer's sizes.
        vars(self).update({name: getattr(layer, name) for name in layer.__constants__ if hasattr(layer, name)})

    @property
    def weight(self) -> Tensor:
        product = self.second.weight.flatten(1) @ self.first.weight.flatten(1)
        return product.view(len(product), *self.first.weight.shape[1:])

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.second(self.first(inputs))
        return outputs if self.bias is None else outputs + self.bias.view(-1, *[1] * (self.first.weight.ndim - 2))


def factors(weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The weights of the first and the second layer."""
    left, values, right = torch.linalg.svd(weight.flatten(1).cpu().double(), full_matrices=False)
    root = values[:rank].sqrt()
    first, second = (root[:, None] * right[:rank]).to(weight), (left[:, :rank] * root).to(weight)
    return first.reshape(rank, *weight.shape[1:]), second.reshape(len(weight), rank, *[1] * (weight.ndim - 2))


def choose_ranks(module: nn.Module, run: Callable[[nn.Module], Any], ratio: float, keep_first: int) -> dict[str, int]:
    """The layers that factorising shrinks. The last to be called, and any as wide as the scores, are classifiers.

    `module` is `run` on a batch, so it should be a copy.
    """
    called = list[str]()
    uses = Counter(id(p) for layer in module.modules() for p in layer.parameters(recurse=False))
    with ExitStack() as hooks, torch.enable_grad():
        for name, layer in module.named_modules():
            if isinstance(layer, _TYPES):
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_, name=name: called.append(name)))
        classes = (*scores_in(run(module)).shape, 1, 1)[1]
    ranks = {}
    for name in list(dict.fromkeys(called))[keep_first:]:
        layer = module.get_submodule(name)
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        # A subclass, a hook or a tied weight would be lost with the layer.
        plain = type(layer) in _TYPES and not (
            layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
        )
        if name == called[-1] or weight is None or not (plain and weight.requires_grad and uses[id(weight)] == 1):
            continue
        rows, columns = weight.flatten(1).shape
        rank = max(int(min(rows, columns) * ratio), 1)
        extras = layer.state_dict().keys() - {"weight", "bias"} or any(True for _ in layer.buffers())
        if (
            getattr(layer, "groups", 1) == 1
            and not extras
            and rows != classes
            and rank * (rows + columns) < rows * columns
        ):
            ranks[name] = rank
    return ranks


def factorise(module: nn.Module, ranks: Mapping[str, int]) -> None:
    """Replace those layers, under every name that they have."""
    replacements = {}
    for name, rank in ranks.items():
        layer = module.get_submodule(name)
        assert isinstance(layer, _TYPES)
        replacements[id(layer)] = Factored(layer, rank)
    for name, layer in list(module.named_modules(remove_duplicate=False)):
        if id(layer) in replacements:
            module.set_submodule(name, replacements[id(layer)])


def split_weights(tensors: Mapping[str, Tensor], ranks: Mapping[str, int]) -> dict[str, Tensor]:
    """A module's tensors under the names that its factorised form has."""
    split = dict(tensors)
    for name, rank in ranks.items():
        split[f"{name}.first.weight"], split[f"{name}.second.weight"] = factors(split.pop(f"{name}.weight"), rank)
    return split


def whole_state(module: nn.Module) -> dict[str, Any]:
    """A state dict for the user's own module, with any factors multiplied out."""
    state = module.state_dict()
    for name, layer in module.named_modules(remove_duplicate=False):
        if isinstance(layer, Factored):
            del state[f"{name}.first.weight"], state[f"{name}.second.weight"]
            state[f"{name}.weight"] = layer.weight.detach()
    return state
