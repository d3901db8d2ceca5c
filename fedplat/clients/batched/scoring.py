"""Runs a convolutional model on a test set through the native kernels, as a chunk of one client."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from fedplat.clients.batched.mode import ManyClients, suited_to_vmap
from fedplat.clients.batched.native import Kernels
from fedplat.clients.batched.stage import PerClient, Stage


class _Native(nn.Module):
    def __init__(self, module: nn.Module, kernels: Kernels) -> None:
        super().__init__()
        self.module, self._stage = module, Stage({}, {}, 1, None, kernels)

    def forward(self, inputs: Tensor) -> Tensor:
        # The lone sample has a mode of its own.
        if len(inputs) > 2:
            batch = PerClient(inputs.clone()[None])
            try:
                with suited_to_vmap(), ManyClients(self._stage):
                    outputs = self.module(batch)
                return self._stage.stacked(outputs)[0]
            except Exception:
                # The trial saw the module only in training. Whatever is its own fault is raised below.
                pass
        plain: Tensor = self.module(inputs)
        return plain


def quickened(module: nn.Module, kernels: Kernels | None) -> nn.Module:
    has_convolutions = any(isinstance(layer, torch.nn.Conv1d | torch.nn.Conv2d) for layer in module.modules())
    return _Native(module, kernels) if kernels and has_convolutions else module
