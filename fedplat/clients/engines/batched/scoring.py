"""Runs a convolutional model on a test set through the native kernels, as a chunk of one client."""

from __future__ import annotations

from contextlib import suppress

from torch import Tensor, nn

from fedplat.clients.engines.batched.chunks import has_convolutions
from fedplat.clients.engines.batched.client_tensor import ChunkStep, PerClient
from fedplat.clients.engines.batched.function_mode import BatchedMode, suited_to_vmap
from fedplat.clients.engines.batched.native import Kernels
from fedplat.models.calling import scores_in


class _NativeModule(nn.Module):
    def __init__(self, module: nn.Module, kernels: Kernels) -> None:
        super().__init__()
        self.module = module
        self._step = ChunkStep(parameters={}, buffers={}, active=1, real=None, kernels=kernels)

    def forward(self, inputs: Tensor) -> Tensor:
        # The lone sample has a mode of its own.
        if len(inputs) > 2:
            batch = PerClient(inputs.clone()[None])
            buffers = [(layer, dict(layer._buffers)) for layer in self.module.modules()]
            # The self-check saw the module only in training. Whatever is its own fault is raised below.
            with suppress(Exception):
                with suited_to_vmap(), BatchedMode(self._step):
                    outputs = self.module(batch)
                if all(layer._buffers[name] is own[name] for layer, own in buffers for name in own):
                    return self._step.stacked(scores_in(outputs))[0]
            # A buffer that it has assigned would stay a stand-in.
            for layer, own in buffers:
                layer._buffers.update(own)
        plain: Tensor = self.module(inputs)
        return plain


def with_native_kernels(module: nn.Module, kernels: Kernels | None) -> nn.Module:
    return _NativeModule(module, kernels) if kernels and has_convolutions(module) else module
